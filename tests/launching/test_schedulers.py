"""The tasks of srun and mpirun, submitit and Ray. tests/deadline/test_slurm.py has a real Slurm."""

import json
import os
import shutil
import signal
import sys
from contextlib import ExitStack

import psutil
import pytest
import torch
from harness import BIN, ROOT, TOY, Job, assert_close, exported, flags, result_of, rows_of, run
from toys import Toy, fit

from acctrain import UsageError
from acctrain.launching import cluster, cpu
from acctrain.parallel import devices

SETTINGS = {"batch_size": 8, "micro_batch_size": 4, "log_every": 1}


def jobs(folder):
    return json.loads((folder / "run.json").read_text())["jobs"]


def assert_unbroken(folder, steps):
    fit(Toy(dropout=0.2), unbroken := folder.with_name("unbroken"), steps=steps, **SETTINGS)
    assert_close(exported(folder), exported(unbroken))


def srun_task(rank, nodes="here", per_node="2", node=0, size=2):
    names = "STEP_NUM_TASKS STEP_TASKS_PER_NODE STEP_NODELIST PROCID LOCALID NODEID JOB_ID STEP_ID JOB_END_TIME"
    values = size, per_node, nodes, rank, rank % 2, node, os.getpid(), 0, 2**33
    return {f"SLURM_{name}": str(value) for name, value in zip(names.split(), values, strict=True)}


def adopted(monkeypatch, env):
    monkeypatch.setattr(os, "environ", dict(env))
    monkeypatch.setattr(cluster, "is_dedicated", lambda: True)
    cluster.adopt_cluster_ranks()
    return [os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")]


def test_a_task_of_srun_finds_its_place(monkeypatch):
    task = srun_task(17, "rack[3-4]-gpu[07,09-12],login", "8(x2),4", node=2, size=20)
    assert adopted(monkeypatch, task) == ["17", "20", "1", "4", "rack3-gpu07"]
    assert adopted(monkeypatch, task | {"WORLD_SIZE": "20", "MASTER_ADDR": "mine"}) == ["17", "20", "1", "4", "mine"]


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"},  # a batch script
        srun_task(0) | {"SLURM_PTY_PORT": "1"},
        srun_task(0) | {"WORLD_SIZE": "1"},
        srun_task(0, per_node="1", size=1),
    ],
)
def test_a_lone_task_stays_alone(monkeypatch, env):
    assert adopted(monkeypatch, env)[0] is None


def test_mpirun_on_several_machines_says_what_it_lacks(monkeypatch):
    task = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1"}
    with pytest.raises(UsageError, match="MASTER_ADDR"):
        adopted(monkeypatch, task)
    assert adopted(monkeypatch, task | srun_task(0) | {"SLURM_JOB_NODELIST": "n[1-2]"}) == ["1", "2", "0", "1", "n1"]


def as_tasks(words_of):
    with ExitStack() as stack:
        commands = ([BIN / "acctrain", "train", TOY, *words_of(rank)] for rank in range(2))
        tasks = [stack.enter_context(Job(*words, env=srun_task(rank))) for rank, words in enumerate(commands)]
        return [task.wait().code for task in tasks], tasks[0].output


def test_the_tasks_of_srun_form_one_job(tmp_path):
    codes, output = as_tasks(lambda _: flags(output_dir=tmp_path / "run", steps=4, recipe__dropout=0.2, **SETTINGS))
    assert codes == [0, 0] and result_of(tmp_path / "run")["num_processes"] == 2, output
    assert_unbroken(tmp_path / "run", 4)


@pytest.mark.long
@pytest.mark.parametrize("words", [["--output-dir=run-{}"], ["--processes=2"]])
def test_tasks_that_are_not_one_job_are_told_how_to_stay_apart(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    codes, output = as_tasks(lambda rank: [word.format(rank) for word in words])
    starting, error = output.splitlines()
    assert codes == [2, 2] and starting.startswith("Starting") and "WORLD_SIZE=1" in error
    assert not list(tmp_path.iterdir())


@pytest.mark.long
@pytest.mark.parametrize(
    "mpirun", [["mpirun.mpich"], ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-H", "localhost:2"]]
)
def test_the_tasks_of_mpirun_form_one_job(tmp_path, mpirun):
    if not shutil.which(mpirun[0]):
        pytest.skip(f"needs {mpirun[0]}")
    words = flags(output_dir=tmp_path / "run", steps=4, recipe__dropout=0.2, **SETTINGS)
    output = run(*mpirun, "-n", 2, BIN / "acctrain", "train", TOY, *words).stdout
    assert result_of(tmp_path / "run")["num_processes"] == 2 and output.count("Finished") == 1
    assert_unbroken(tmp_path / "run", 4)


@pytest.mark.parametrize(("sharers", "threads"), [(1, 4), (8, 1)])
def test_a_task_that_is_bound_to_cores_of_its_own_uses_them_all(monkeypatch, sharers, threads):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(cpu.joblib, "cpu_count", lambda: 4)
    monkeypatch.setattr(cpu, "threads_were_chosen", lambda: False)
    with cpu.fair_threads(8, sharers):
        assert torch.get_num_threads() == threads


def test_each_process_needs_a_gpu_of_its_own(monkeypatch):
    devices.refuse_shared_devices([("a", "0"), ("a", "1"), ("b", "0"), None, None])
    with pytest.raises(UsageError, match=r"3 processes were started on b, and they have 2 GPUs.*--processes 2"):
        devices.refuse_shared_devices([("a", "0"), ("b", "0"), ("b", "1"), ("b", "0")])
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    devices.refuse_several_on_apple_gpu(1)
    with pytest.raises(UsageError, match="Start one, or set ACCELERATE_USE_CPU"):
        devices.refuse_several_on_apple_gpu(2)


def test_sigusr2_pauses_the_run_and_then_reaches_the_program_s_own_handler(tmp_path):
    seen = []
    previous = signal.signal(signal.SIGUSR2, lambda *_: seen.append(result_of(tmp_path)["step"]))
    try:
        result = fit(Toy(fault="SIGUSR2", fault_after=3), tmp_path, steps=9).result
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert (result.stop_reason, result.step, seen) == ("signal", 3, [3])


EXAMPLE = """
import sys
sys.path.insert(0, {recipes!r})
import acctrain, toys
recipe = toys.Toy(dropout=0.2, step_seconds=0.2)
config = acctrain.TrainConfig(output_dir=sys.argv[1], steps=40, save_every=4, **{settings!r})
"""


def example(folder, lines, before=(), **options):
    code = EXAMPLE.format(recipes=str(ROOT / "recipes"), settings=SETTINGS) + lines
    return Job(*before, sys.executable, "-c", code, folder / "run", cwd=folder, **options)


@pytest.mark.long
def test_submitit_requeues_a_preempted_job(tmp_path):
    lines = """
import cloudpickle, on_submitit
cloudpickle.register_pickle_by_value(on_submitit)
print(on_submitit.submit(recipe, config, "local").results()[0].status)
"""
    with example(tmp_path, lines) as job:
        job.until(lambda: len(rows_of(tmp_path / "run")) > 5)
        (controller,) = job.process.children()
        for task in controller.children():
            task.send_signal(signal.SIGUSR2)
        assert job.wait().code == 0 and "finished" in job.output, job.output
    first, second = jobs(tmp_path / "run")
    assert (first["stop_reason"], second["start_step"], second["num_processes"]) == ("signal", first["end_step"], 2)
    assert_unbroken(tmp_path / "run", 40)


@pytest.mark.long
def test_ray_replaces_a_lost_worker(tmp_path):
    lines = """
import ray, on_ray
ray.cloudpickle.register_pickle_by_value(on_ray)
ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
on_ray.train_on_ray(recipe, config)
"""
    alone = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "HOME": str(tmp_path)}
    apart = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    pytest.importorskip("ray.train")
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2, to keep Ray in a network namespace")
    with example(tmp_path, lines, env=alone, before=apart) as job:
        job.until(lambda: len(rows_of(tmp_path / "run")) > 9)
        holder = int((tmp_path / "run/.lock").read_text().split()[1])
        psutil.Process(holder).kill()
        assert job.wait().code == 0, job.output
    first, second = jobs(tmp_path / "run")
    assert first["stop_reason"] is None and second["start_step"] >= 8 and second["num_processes"] == 2
    assert_unbroken(tmp_path / "run", 40)
