"""A real one-node Slurm on loopback. Opt in with ACCTRAIN_TEST_SLURM=1, as root, with Debian's slurm-wlm and munge."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest
from harness import BIN, ROOT, TOY, Job, assert_identical, exported, flags, free_port, result_of
from toys import Toy, fit

pytestmark = pytest.mark.skipif(not os.environ.get("ACCTRAIN_TEST_SLURM"), reason="opt-in; it takes minutes")

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller}
SlurmdPort={node}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(
        CONFIG.format(host=host, folder=folder, controller=free_port(), node=free_port())
    )
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    env = {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT / "tests"),
    }

    def command(*words):
        return subprocess.run(
            words, env=os.environ | env, cwd=folder, capture_output=True, text=True, timeout=60, check=True
        ).stdout

    with ExitStack() as daemons:
        files = [
            f"--{option}={folder / name}"
            for option, name in [
                ("socket", "munge.socket"),
                ("key-file", "key"),
                ("pid-file", "pid"),
                ("seed-file", "seed"),
            ]
        ]
        daemons.enter_context(Job("munged", "--foreground", "--force", *files)).until((folder / "munge.socket").exists)
        for daemon in ("slurmctld", "slurmd"):
            daemons.enter_context(Job(daemon, "-D", env=env))
        yield command


@pytest.mark.timeout(900)
def test_a_run_finishes_over_three_jobs_and_a_failed_one_is_not_requeued(tmp_path, slurm):
    for name, extra in {"run": "--recipe.step-seconds=0.5", "failing": "--recipe.fault=raise"}.items():
        slurm(
            "sbatch",
            "--time=1",
            ROOT / "recipes/slurm.sbatch",
            tmp_path / name,
            TOY,
            extra,
            *flags(steps=230, recipe__dropout=0.2),
        )
    while slurm("squeue", "-h"):
        time.sleep(2)

    def jobs(name):
        return [job["stop_reason"] for job in json.loads((tmp_path / name / "run.json").read_text())["jobs"]]

    assert jobs("run") == ["time_limit", "time_limit", "completed"]
    assert (len(jobs("failing")), result_of(tmp_path / "failing")["status"]) == (1, "failed")
    fit(Toy(dropout=0.2), tmp_path / "unbroken", steps=230)
    assert_identical(exported(tmp_path / "run"), exported(tmp_path / "unbroken"))
