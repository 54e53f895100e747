"""What survives a failure, and jobs that start again by themselves."""

import json
import os
import re
import shutil
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from harness import (
    BIN,
    TRAIN,
    Job,
    assert_close,
    assert_identical,
    exported,
    flags,
    free_port,
    launcher,
    on_ranks,
    result_of,
    rows_of,
    run,
)
from toys import Recorder, StopAt, Toy, batches_of, fit, plain_training, points, rank, sleep_for_ever, told, weights_of

import acctrain
from acctrain import Callback, Data, RunFailed
from acctrain.checkpoint import tensor_files
from acctrain.checkpoint.format import Checkpoint
from acctrain.cli import main
from acctrain.errors import collecting_warnings
from acctrain.folder import atomic

SETTINGS = {"steps": 12, "batch_size": 8, "micro_batch_size": 4, "log_every": 4}
BATCHES = batches_of(50, 8, 12)
FAULTY = f"{__file__}:Faulty"


@dataclass
class Faulty(Toy):
    """`plan` has faults as step:rank:kind. With a `marks` folder, each strikes once over all jobs."""

    plan: str = ""
    marks: str = ""

    def loss(self, model, batch):
        scores = super().loss(model, batch)
        for fault in filter(None, self.plan.split(",")):
            step, on_rank, kind = fault.split(":")
            if model.training and (acctrain.progress().step + 1, rank()) == (int(step), int(on_rank)):
                if self.marks and Path(self.marks, fault).exists():
                    continue
                if self.marks:
                    Path(self.marks, fault).touch()
                if kind == "raise":
                    raise ZeroDivisionError("the recipe's own error")
                sleep_for_ever() if kind == "sleep" else os.kill(os.getpid(), getattr(signal, kind))
        return scores


class Broken(list):
    def __init__(self, examples, broken):
        super().__init__(examples)
        self.broken = broken

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError(f"picture {index} is torn")
        return super().__getitem__(index)


@dataclass
class Torn(Toy):
    broken: tuple = ()

    def build_data(self):
        return Data(Broken(points(self.size, 1), self.broken))


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


def losses(folder):
    return {row["step"]: pytest.approx(row["train/loss"], rel=1e-4) for row in rows_of(folder) if "train/loss" in row}


def test_a_batch_that_raises_costs_no_update(tmp_path):
    options = {"batch_norm": True, "dropout": 0.2}
    with pytest.raises(ZeroDivisionError) as failure:
        fit(Faulty(plan="6:0:raise", **options), tmp_path / "run", **SETTINGS)
    note = f"step 6, in the training examples {', '.join(map(str, sorted(BATCHES[5][:4])))}."
    assert note in failure.value.__notes__[0] and note in result_of(tmp_path / "run")["message"]
    assert saved_steps(tmp_path / "run") == [5]
    resumed, unbroken = (fit(Toy(**options), tmp_path / name, **SETTINGS) for name in ("run", "unbroken"))
    assert_identical(weights_of(resumed.model), weights_of(unbroken.model))


class Counting(Faulty):
    def state_dict(self):
        return {"calls": self.calls}


class Remembering(Faulty):
    def loss(self, model, batch):
        model.passes = getattr(model, "passes", 0) + 1
        return super().loss(model, batch)


class HalfAStep(Toy):
    def build_optimizer(self, model, config):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer.register_step_post_hook(lambda *_: 1 / (acctrain.progress().step - 5))
        return optimizer


@pytest.mark.parametrize("recipe", [Counting(plan="6:0:raise"), Remembering(plan="6:0:raise"), HalfAStep()])
def test_state_that_is_half_changed_is_not_saved(tmp_path, recipe):
    with pytest.raises(ZeroDivisionError):
        fit(recipe, tmp_path, save_every=3, **SETTINGS)
    assert saved_steps(tmp_path) == [3]


def test_an_error_in_the_evaluation_or_a_stream_costs_no_update(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(Toy(fault="raise", fault_in="eval", fault_after=0), tmp_path / "eval", eval_every=5, **SETTINGS)
    assert saved_steps(tmp_path / "eval") == [5]

    class Stream(torch.utils.data.IterableDataset):
        fails = True

        def __iter__(self):
            for example in points(200, 1):
                yield 1 / 0 if self.fails and example[2] == 43 else example

    class Streamed(Toy):
        def build_data(self):
            return Data(Stream())

    with pytest.raises(ZeroDivisionError, match="stream's batch for step 6"):
        fit(Streamed(), tmp_path / "run", **SETTINGS)
    assert saved_steps(tmp_path / "run") == [5]
    Stream.fails = False
    assert_identical(*(weights_of(fit(Streamed(), tmp_path / name, **SETTINGS).model) for name in ("run", "unbroken")))


@pytest.mark.parametrize(
    ("how", "fault"), [("torchrun", "6:1:raise"), ("torchrun", "6:0:SIGKILL"), ("fsdp", "6:1:raise")]
)
def test_the_survivors_save_the_last_whole_update(tmp_path, how, fault):
    words = flags(output_dir=tmp_path / "run", recipe__plan=fault, recipe__dropout=0.2, **SETTINGS)
    output = run(*launcher(how), TRAIN, FAULTY, *words, ok=False).stdout
    assert saved_steps(tmp_path / "run") == [5], output
    assert result_of(tmp_path / "run")["status"] == "failed"
    for name in ("run", "unbroken"):
        fit(Toy(dropout=0.2), tmp_path / name, **SETTINGS)
    assert_close(exported(tmp_path / "run"), exported(tmp_path / "unbroken"))
    assert losses(tmp_path / "run") == {row["step"]: row["train/loss"] for row in rows_of(tmp_path / "unbroken")}


class DyingUnheard(Toy):
    """Rank 0 is killed when the others have the update of step 8, and it has not logged that."""

    def build_optimizer(self, model, config):
        def die(*_):
            if (acctrain.progress().step + 1, rank()) == (8, 0):
                os.kill(os.getpid(), signal.SIGKILL)

        optimizer = super().build_optimizer(model, config)
        optimizer.register_step_post_hook(die)
        return optimizer


def logged(folder):
    """Return the log's lines without the values that depend on the clock."""
    return [{key: row[key] for key in row.keys() - {"elapsed", "examples_per_second"}} for row in rows_of(folder)]


def test_a_survivor_saves_the_lines_that_rank_0_took_with_it(tmp_path):
    settings = SETTINGS | {"eval_every": 3}
    words = flags(output_dir=tmp_path / "run", **settings)
    output = run(*launcher("torchrun"), TRAIN, f"{__file__}:DyingUnheard", *words, ok=False).stdout
    assert saved_steps(tmp_path / "run") == [8], output
    assert rows_of(tmp_path / "run")[-1]["step"] == 6
    shutil.copytree(tmp_path / "run", tmp_path / "vanished")
    (tmp_path / "vanished" / "metrics.jsonl").unlink()  # A machine that vanishes takes all that it had not uploaded.
    for name in ("run", "vanished", "unbroken"):
        fit(Toy(), tmp_path / name, **settings)
    expected = [pytest.approx(row, rel=1e-4) for row in logged(tmp_path / "unbroken")]
    assert logged(tmp_path / "run") == logged(tmp_path / "vanished") == expected


def test_the_log_is_on_the_disk_before_a_checkpoint_or_the_result_is(tmp_path, monkeypatch):
    flushed = []

    def sync(path):
        if path.name == "metrics.jsonl":
            flushed.append((rows_of(tmp_path), saved_steps(tmp_path), (tmp_path / "result.json").exists()))

    monkeypatch.setattr(atomic, "sync", sync)
    fit(Toy(), tmp_path, save_every=8, background_saves=False, **SETTINGS)
    found = [(rows[-1]["step"], saved, has_result) for rows, saved, has_result in flushed]
    assert found == [(8, [], False), (12, [8], False), (12, [8, 12], False)]
    assert flushed[-1][0] == rows_of(tmp_path)


def test_a_resume_restores_a_last_line_that_was_cut_as_it_was_rewritten(tmp_path):
    class Logging(Callback):
        def on_step(self, trainer, metrics):
            trainer.log({"own": trainer.step})

    fit(Toy(), tmp_path, Logging(), StopAt(7), **SETTINGS)
    *earlier, last = rows_of(tmp_path)
    log = tmp_path / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-20])
    fit(Toy(), tmp_path, Logging(), **SETTINGS)
    rows = rows_of(tmp_path)
    assert rows[: len(earlier)] == earlier and rows[len(earlier)]["train/loss"] == last["train/loss"]
    assert [(row["step"], row["own"]) for row in rows] == [(step, step) for step in range(1, 13)]


class Lagging(Faulty):
    """Rank 0 is still at work, and changing buffers, long after rank 1 has raised."""

    def loss(self, model, batch):
        if acctrain.progress().step == 3 and model.training == (self.fault_in == "step"):
            assert not rank()
            while True:
                super().loss(model, batch)
        return super().loss(model, batch)


def test_a_rank_that_is_still_at_work_stops_before_it_saves(tmp_path):
    def both():
        for place in ("step", "eval"):
            with pytest.raises((AssertionError, RunFailed)):
                fit(Lagging(batch_norm=True, fault_in=place), tmp_path / place, eval_every=3, **SETTINGS)
            torch.distributed.barrier()

    on_ranks(2, both)
    for place in ("step", "eval"):
        saved = Checkpoint(tmp_path / place / "checkpoints" / "step-00000003", trusted=True)
        assert saved["model"]["1.num_batches_tracked"] == 3


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unreadable_example_is_named(tmp_path, workers):
    index = BATCHES[3][2]
    with pytest.raises(OSError, match=f"step 4, in the training example {index}, which cannot be read"):
        fit(Torn(broken=(index,)), tmp_path, loader_workers=workers, **SETTINGS)
    assert saved_steps(tmp_path) == [3]


TORN = (BATCHES[0][0], BATCHES[2][7], *BATCHES[4])
SKIPPING = {"steps": 12, "batch_size": 8, "lr": 0.01, "schedule": "constant", "max_skipped_examples": len(TORN)}


def skip(folder, **settings):
    with collecting_warnings("acctrain") as warnings:
        fit(Torn(broken=TORN), folder, StopAt(3), **SKIPPING | settings)
        result = fit(Torn(broken=TORN), folder, **SKIPPING | settings).result
    return result, [int(found[1]) for text in warnings if (found := re.match(r"Skipping .* example (\d+)", text))]


@pytest.mark.parametrize(("how", "workers"), [("python", 0), ("torchrun", 1), ("fsdp", 0)])
def test_unreadable_examples_are_skipped_alike_on_any_processes(tmp_path, how, workers):
    def train():
        return skip(tmp_path, loader_workers=workers)

    result, logged = train() if how == "python" else on_ranks(2, train, how=how)[0]
    kept = [batch for batch in ([index for index in batch if index not in TORN] for batch in BATCHES) if batch]
    assert_close(exported(tmp_path), plain_training(Toy(), kept, lr=0.01))
    assert sorted(logged) == sorted(TORN) == json.loads((tmp_path / "run.json").read_text())["skipped_examples"]
    assert result.metrics["train/skipped_examples"] == len(TORN)


def test_the_limit_on_skipped_examples_holds(tmp_path):
    assert "more than max_skipped_examples (2)" in told(
        Torn(broken=TORN), tmp_path, **SKIPPING | {"max_skipped_examples": 2}
    )
    assert saved_steps(tmp_path) == [4]


def train(folder, *, ok=True, **settings):
    words = flags(output_dir=folder / "run", **SETTINGS | settings)
    return run(sys.executable, "-m", "acctrain", "train", FAULTY, *words, ok=ok)


def test_killed_frozen_and_hung_workers_are_restarted(tmp_path, capsys):
    plan = "2:1:SIGKILL,4:0:SIGKILL,6:1:raise,8:0:SIGSTOP,10:1:sleep"
    start = time.monotonic()
    train(
        tmp_path, processes=2, max_restarts=5, hang_timeout=2, resume=False, recipe__plan=plan, recipe__marks=tmp_path
    )
    journal = json.loads((tmp_path / "run" / "run.json").read_text())
    assert [job["start_step"] for job in journal["jobs"]] == [0, 1, 3, 5, 7, 9]
    assert 0.5 < journal["elapsed"] / (time.monotonic() - start) < 1.25  # with the margin for the exit
    assert not (tmp_path / "run" / "previous-1").exists()
    assert_close(exported(tmp_path / "run"), weights_of(fit(Toy(), tmp_path / "unbroken", **SETTINGS).model))


def test_an_error_that_repeats_is_not_tried_again(tmp_path):
    done = train(tmp_path, max_restarts=9, recipe__plan="3:0:raise", ok=False)
    assert done.returncode == 1 and done.stdout.count("Restart ") == 1 and "twice at the same step" in done.stdout


def test_restarts_share_the_time_limit_and_a_signal_ends_them(tmp_path):
    settings = {"max_restarts": 2, "steps": 10**6, "recipe__plan": "3:0:SIGKILL", "recipe__marks": tmp_path}
    start = time.monotonic()
    assert "Restart 1 of 2" in train(tmp_path, time_limit=20, **settings).stdout
    assert time.monotonic() - start < 20 and result_of(tmp_path / "run")["stop_reason"] == "time_limit"
    words = flags(output_dir=tmp_path / "run", **SETTINGS | settings)
    with Job(sys.executable, "-m", "acctrain", "train", FAULTY, *words) as job:
        job.until(lambda: "resuming" in job.output).process.terminate()
        assert job.wait().code == 0 and "Restart" not in job.output and not job.survivors()
    assert result_of(tmp_path / "run")["stop_reason"] == "signal"


@pytest.mark.parametrize(
    ("statement", "outcome"),
    [
        ("time.sleep(2 if os.environ['RANK'] == '0' else 0)", "the result"),
        ("multiprocessing.Process(target=time.sleep, args=(600,), daemon=True).start(); time.sleep(1)", "the result"),
        ("sys.pool = ProcessPoolExecutor(1); sys.pool.submit(time.sleep, 1).result()", "the result"),
        (
            "(child := multiprocessing.Process(target=time.sleep, args=(600,))).start(); atexit.register(child.kill)",
            "the result",
        ),
        ("sys.exit(0) if os.environ['RANK'] == '0' else sys.exit()", "exited without a result"),
        ("os._exit(0)", "exited without a result"),
        ("raise KeyboardInterrupt", "exit code 130"),
    ],
    ids=["apart", "with a child", "with a pool", "with an exit handler", "by exit", "at once", "by an interrupt"],
)
def test_a_job_with_restarts_is_gone_however_its_workers_end(statement, outcome):
    program = f"""
import atexit, multiprocessing, os, sys, time
from concurrent.futures import ProcessPoolExecutor
from acctrain.launching.elastic import run_on_processes

def work():
    {statement}
    return "the result"

print(run_on_processes(work, (), 2, time.monotonic(), max_restarts=1))
"""
    with Job(sys.executable, "-c", program) as job:
        job.wait()
        assert outcome in job.output and "restarts.py" not in job.output and not job.survivors(), job.output
        assert job.code == (0 if outcome == "the result" else 1), job.output


def test_a_killed_worker_is_restarted_although_its_child_lives_on(tmp_path):
    program = """
import os, pathlib, signal, time
from acctrain.launching.elastic import run_on_processes

def work():
    first, second = pathlib.Path("first"), pathlib.Path("second")
    if first.exists():
        second.touch()
        return "the result"
    first.touch()
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    while not second.exists():
        time.sleep(0.1)
    os._exit(0)

print(run_on_processes(work, (), 1, time.monotonic(), max_restarts=1))
"""
    assert "the result" in run(sys.executable, "-c", program, cwd=tmp_path).stdout


def test_a_failed_worker_does_not_wait_for_its_unfinished_collective():
    program = """
import os, time, torch
from acctrain import UsageError
from acctrain.launching.elastic import run_on_processes
from acctrain.parallel.connect import connect

def work():
    connect(None)
    if os.environ["RANK"] == "0":
        torch.distributed.all_reduce(torch.ones(4), async_op=True)
        raise UsageError("a mistake")
    time.sleep(600)

run_on_processes(work, (), 2, time.monotonic(), max_restarts=1)
"""
    assert "a mistake" in run(sys.executable, "-c", program, ok=False).stdout


def test_the_result_of_a_failed_attempt_is_not_the_jobs(tmp_path):
    program = """
import os, pathlib, signal, time
from acctrain.launching.elastic import run_on_processes

def work():
    failed = pathlib.Path("failed")
    if failed.exists():
        os.kill(os.getpid(), signal.SIGKILL)
    if os.environ["RANK"] == "1":
        time.sleep(2)
        failed.touch()
        raise OSError("a late error")
    return "the result"

print(run_on_processes(work, (), 2, time.monotonic(), max_restarts=1))
"""
    with Job(sys.executable, "-c", program, cwd=tmp_path) as job:
        job.wait()
        assert job.code == 1 and "SIGKILL" in job.output, job.output


def test_a_signal_that_comes_before_the_workers_have_started_ends_a_job_with_restarts(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("""
import signal, sys

if "acctrain.launching.restarts" in sys.orig_argv:
    from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler as Handler

    meet = Handler.next_rendezvous
    Handler.next_rendezvous = lambda handler: signal.raise_signal(signal.SIGTERM) or meet(handler)
""")
    words = flags(output_dir=tmp_path / "run", max_restarts=1, **SETTINGS)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    with Job(sys.executable, "-m", "acctrain", "train", FAULTY, *words, env={"PYTHONPATH": path}) as job:
        assert job.wait().code == 130 and "Training" not in job.output and not job.survivors(), job.output


def test_a_job_that_was_told_to_stop_is_not_restarted_when_its_pause_fails(store):
    words = flags(output_dir=store.url, steps=10**6, max_restarts=3, hang_timeout=2)
    with Job(sys.executable, "-m", "acctrain", "train", FAULTY, *words) as job:
        job.until(lambda: store.fs.exists(f"{store.url}/run.json"))
        store.link.mode = "down"
        job.process.terminate()
        assert job.wait().code == 1 and "Restart" not in job.output and "Traceback" not in job.output, job.output


def test_restarts_that_cannot_be_made_are_named(tmp_path):
    assert "max_restarts has no effect" in told(Toy(), tmp_path, steps=1, max_restarts=1)


class Until(Callback):
    """Holds the run back until the test has seen what it waits for."""

    def __init__(self, flag):
        self.flag = flag

    def on_step(self, trainer, metrics):
        time.sleep(0 if os.path.exists(self.flag) else 0.25)


MACHINE = """
import sys
from test_healing import *
fit(Toy(dropout=0.2), sys.argv[1], Until(sys.argv[2]), **SETTINGS | {"steps": 600, "save_every": 2})
"""


def test_machines_join_and_leave(store, tmp_path):
    """The rendezvous has a server of its own, so the main machine can go too."""
    server = torch.distributed.TCPStore("127.0.0.1", port := free_port(), is_master=True, wait_for_workers=False)
    (script := tmp_path / "machine.py").write_text(MACHINE)

    def machine(address):
        options = "is_host=0,last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=4"
        words = "--nnodes=1:3", "--max-restarts=9", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"
        words += f"--rdzv-conf={options}", "--rdzv-id=run", f"--local-addr={address}"
        variables = store.machine() | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return Job(BIN / "torchrun", *words, script, store.url, tmp_path / "hurry", env=variables)

    def trains_on(processes):
        if not store.fs.exists(path := f"{store.url}/run.json"):
            return False
        job = json.loads(store.fs.cat(path))["jobs"][-1]
        return job["num_processes"] == processes and job["end_step"] > job["start_step"]

    with machine("127.0.0.1") as first:
        first.until(lambda: trains_on(1))
        with machine("127.0.0.2") as second:
            second.until(lambda: trains_on(2))
            first.process.terminate()
            second.until(lambda: trains_on(1))
            (tmp_path / "hurry").touch()
            assert second.wait().code == 0, second.output
    del server
    unbroken = fit(Toy(dropout=0.2), tmp_path / "unbroken", **SETTINGS | {"steps": 600})
    assert_close(exported(store.copy()), weights_of(unbroken.model))


class StuckExport(Toy):
    def export(self, model, folder):
        sleep_for_ever()


class SlowExport(Toy):
    def export(self, model, folder):
        for number in range(8):
            (folder / f"part-{number}").write_text("weights")
            time.sleep(0.3)


def test_a_hang_in_the_export_is_found_and_a_slow_one_is_none(tmp_path):
    assert "stuck in sleep_for_ever" in told(StuckExport(), tmp_path, steps=2, hang_timeout=1)
    assert (result_of(tmp_path)["stop_reason"], saved_steps(tmp_path)) == ("hang", [2])
    assert fit(SlowExport(), tmp_path, steps=2, hang_timeout=1).result.model_step == 2


def test_a_hang_in_a_background_save_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "save_file", lambda *_: sleep_for_ever())
    with pytest.raises(RunFailed, match=r"Writing a checkpoint .* has been stuck"):
        fit(Toy(step_seconds=0.01), tmp_path, steps=10**6, save_every="0.5s", hang_timeout=1)
    assert result_of(tmp_path)["stop_reason"] == "hang"


def test_a_rank_that_is_always_slow_is_named_but_not_one_with_more_to_do(tmp_path, capsys):
    def both():
        slow = told(Toy(step_seconds=0.05 * rank()), tmp_path / "slow", steps=20)
        return slow, told(Toy(step_seconds=0.05), tmp_path / "busy", steps=20, micro_batch_size=32)

    slow, busy = on_ranks(2, both)[0]
    assert "Rank 1 is slow" in slow and not busy
    main(["status", str(tmp_path / "slow")])
    assert "slow ranks  1" in capsys.readouterr().out


def test_goodput_counts_only_the_updates_that_were_kept(tmp_path, capsys):
    def goodput():
        main(["status", str(tmp_path)])
        journal = json.loads((tmp_path / "run.json").read_text())
        return int(re.search(r"goodput +(\d+)%", capsys.readouterr().out)[1]) / 100 * journal["elapsed"]

    class Failing(Recorder):
        def on_step(self, trainer, metrics):
            time.sleep(0.1)
            assert trainer.step < 19

    with pytest.raises(AssertionError):
        fit(Toy(step_seconds=0.1), tmp_path, Failing(), steps=20, save_every=10)
    assert 0.95 < goodput() < 1.7
    fit(Toy(step_seconds=0.1), tmp_path, steps=20)
    assert 1.95 < goodput() < 2.8
