"""Failures among ranks whose collectives block, as NCCL's do, on the stand-in device or sharded on the CPU."""

import os
import signal
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import torch
from harness import Job, assert_close, exported, flags, free_port, result_of
from test_healing import SETTINGS, Faulty, saved_steps
from toys import Toy, fit, rank

import acctrain

MAIN = """
import os, sys, blocking
blocking.install(on_device="ACCELERATE_USE_FSDP" not in os.environ)
from acctrain.cli import main
sys.argv.insert(1, "train")
sys.exit(main())
"""


@dataclass
class Sudden(Faulty):
    """Beside the faults of `plan`, in a pass, `late` strikes once the host has queued all of step 6."""

    late: str = ""

    def loss(self, model, batch):
        if self.late and model.training and acctrain.progress().step == 5 and rank() == self.fault_rank:
            import blocking

            def never(*_):
                time.sleep(0.5)
                if self.late == "network":
                    threading.Event().wait()
                os.kill(os.getpid(), getattr(signal, self.late))
                threading.Event().wait()

            blocking.Group._sum = never
        return super().loss(model, batch)


class Ranks(ExitStack):
    """Two processes that nothing ends but themselves, as under srun."""

    def __init__(self, folder, env=None, **settings):
        super().__init__()
        words = flags(output_dir=folder, recipe__dropout=0.0, **SETTINGS | settings)
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared |= {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"} | (env or {})  # as torchrun sets it
        self.jobs = [
            self.enter_context(
                Job(sys.executable, "-c", MAIN, f"{__file__}:Sudden", *words, env=shared | {"RANK": n, "LOCAL_RANK": n})
            )
            for n in "01"
        ]

    @property
    def output(self):
        return "\n".join(job.output for job in self.jobs)


def assert_saved_step_five(folder, ranks):
    assert saved_steps(folder) == [5], ranks.output
    assert result_of(folder)["status"] == "failed"
    fit(Toy(), folder, **SETTINGS)
    fit(Toy(), folder / "unbroken", **SETTINGS)
    assert_close(exported(folder), exported(folder / "unbroken"))


SHARDED = {"ACCELERATE_USE_FSDP": "true"}
long = pytest.mark.long


@pytest.mark.parametrize(
    ("env", "fault"),
    [
        pytest.param(None, {"recipe__plan": "6:1:raise"}, id="raises", marks=long),
        pytest.param(None, {"recipe__late": "SIGKILL", "recipe__fault_rank": 1}, id="dies with its sum queued"),
        pytest.param(None, {"recipe__late": "SIGKILL", "recipe__fault_rank": 0}, id="rank 0 dies", marks=long),
        pytest.param(None, {"recipe__plan": "6:1:SIGKILL"}, id="dies in a pass", marks=long),
        pytest.param(SHARDED, {"recipe__plan": "6:1:raise"}, id="raises when sharded"),
    ],
)
def test_the_survivors_save_within_seconds(tmp_path, env, fault):
    with Ranks(tmp_path, env, **fault) as ranks:
        ranks.jobs[0].until(lambda: any(job.code for job in ranks.jobs) or (tmp_path / "result.json").exists())
        start = time.monotonic()
        assert all(job.wait().code for job in ranks.jobs) and time.monotonic() - start < 15
        assert_saved_step_five(tmp_path, ranks)


@long
def test_a_sharded_job_ends_soon_after_a_rank_has_died(tmp_path):
    with Ranks(tmp_path, SHARDED, recipe__plan="6:1:SIGKILL", save_every=2) as ranks:
        died = ranks.jobs[1].wait().seconds
        assert ranks.jobs[0].wait().seconds < died + 10
        assert "Another process of this job is gone" in result_of(tmp_path)["message"]
        assert saved_steps(tmp_path)[-1] == 4


@pytest.mark.parametrize("late", ["SIGSTOP", pytest.param("network", marks=long)])
def test_the_deadline_holds_when_a_rank_is_frozen_or_the_network_hangs(tmp_path, late):
    with Ranks(tmp_path, recipe__late=late, recipe__fault_rank=1, time_limit=25) as ranks:
        assert ranks.jobs[0].wait().seconds < 25, ranks.output
        assert result_of(tmp_path)["stop_reason"] == "hang"
        assert_saved_step_five(tmp_path, ranks)


@long
def test_a_signal_is_heard_while_the_main_thread_is_blocked(tmp_path):
    with Ranks(tmp_path, recipe__late="SIGSTOP", recipe__fault_rank=1) as ranks:
        main, frozen = ranks.jobs
        main.until(lambda: frozen.process.status() == "stopped").process.terminate()
        start = time.monotonic()
        assert main.wait().code == 1 and time.monotonic() - start < 20  # It waits 10 s for the other.
        assert_saved_step_five(tmp_path, ranks)


@long
def test_two_ranks_on_devices_train_as_one_process_does(tmp_path):
    with Ranks(tmp_path / "two", ema_decay=0.5) as ranks:
        assert [job.wait().code for job in ranks.jobs] == [0, 0] and "standin" in ranks.output, ranks.output
    fit(Toy(), tmp_path / "one", ema_decay=0.5, **SETTINGS)
    assert_close(exported(tmp_path / "two"), exported(tmp_path / "one"))


@long
def test_two_processes_on_one_gpu_are_told_what_to_do(tmp_path):
    with Ranks(tmp_path, {"SHARED_GPU": "one"}) as ranks:
        assert ranks.jobs[0].wait().code == 2
        assert ranks.jobs[0].output.count("\n") == 1 and "have 1 GPU between them" in ranks.output, ranks.output


def test_state_that_an_aborted_collective_has_written_is_not_trusted(monkeypatch):
    from acctrain.launching.heartbeat import Heartbeat
    from acctrain.parallel import collectives

    class Event:
        is_done = True
        record = staticmethod(lambda: None)
        query = classmethod(lambda cls: cls.is_done)

    monkeypatch.setattr(collectives, "blocks_on_failure", lambda: True)
    monkeypatch.setattr(collectives, "_DRAINING_SECONDS", 0.05)
    monkeypatch.setattr(torch.mps, "Event", Event)
    for Event.is_done in (True, False):
        own = collectives.Collectives(torch.device("mps"), Heartbeat(1, 2))
        own.note_write()
        assert own.abort() is Event.is_done
