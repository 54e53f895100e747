"""`Deadline` and `DeadlineCallback`. benchmarks/own_loops.py times them from outside."""

import json
import runpy
import signal
import sys
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from harness import Job, launcher, on_ranks, run
from transformers import TrainerControl

from acctrain import Deadline, DeadlineCallback, UsageError

LOOPS = Path(__file__).parent / "loops.py"


def end_of(folder):
    first, second = (json.loads((folder / f"end-{rank}").read_text()) for rank in (0, 1))
    assert first == second
    return first


def loop(*words):
    sys.argv = [str(word) for word in (LOOPS, *words)]
    runpy.run_path(str(LOOPS), run_name="__main__")


def loop_on_two(kind, *words):
    """The loop on Accelerate checks that transformers' Trainer is not imported, so it needs a launch of its own."""
    if kind == "accelerate":
        run(*launcher("torchrun"), LOOPS, kind, *words)
    else:
        on_ranks(2, loop, kind, *words)


@pytest.mark.parametrize("kind", ["accelerate", "trainer"])
def test_a_signal_to_every_process_stops_all_on_one_step_and_the_resume_is_exact(tmp_path, kind):
    loop_on_two(kind, tmp_path / "unbroken", 40, 0)
    with Job(*launcher("torchrun"), LOOPS, kind, folder := tmp_path / "paused", 40, 0.3) as job:
        job.until(lambda: (folder / "at-1").exists())
        for process in job.process.children(recursive=True):  # as Slurm does, loader workers included
            process.send_signal(signal.SIGTERM)
        assert job.wait().code == 0, job.output
        assert not job.survivors()
    step, reason, _ = end_of(folder)
    assert (reason, step < 40) == ("signal", True)
    loop_on_two(kind, folder, 40, 0)
    assert end_of(folder) == end_of(tmp_path / "unbroken") == [40, None, end_of(folder)[2]]


def test_trl_stops_for_the_end_of_the_slurm_job_with_a_checkpoint(tmp_path):
    run(
        *launcher("accelerate"),
        LOOPS,
        "trl",
        tmp_path,
        1000,
        0.3,
        env={"SLURM_JOB_END_TIME": str(int(time.time()) + 20)},
    )
    step, reason, _ = end_of(tmp_path)
    assert (reason, [path.name for path in tmp_path.glob("checkpoint-*")]) == ("time_limit", [f"checkpoint-{step}"])
    assert (tmp_path / f"checkpoint-{step}/optimizer.pt").exists()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in ("deadline.clock", "own_loop.callback"):
        monkeypatch.setattr(f"acctrain.{module}.monotonic", lambda: clock.now)
    return clock


@pytest.mark.parametrize(
    ("first_step", "pause", "save", "told", "earliest"),
    [(1, 0, 0, None, 985), (400, 0, 0, None, 985), (1, 100, 0, None, 885), (1, 0, 100, None, 755), (1, 0, 0, 200, 525)],
)
def test_time_is_kept_for_the_longest_step_and_save(clock, first_step, pause, save, told, earliest):
    accelerator = Accelerator(cpu=True)
    accelerator.save_state = lambda: setattr(clock, "now", clock.now + save)
    before = signal.getsignal(signal.SIGTERM), accelerator.save_state
    with Deadline(accelerator, 1000, save_time=told) as deadline:
        clock.now += first_step
        while not deadline.reached():
            clock.now += 1
            if clock.now == 50:
                clock.now += pause
                accelerator.save_state()
        assert earliest <= clock.now <= earliest + 5
        assert deadline.reached()
    assert deadline.reason == "time_limit"
    assert (signal.getsignal(signal.SIGTERM), accelerator.save_state) == before


@pytest.mark.parametrize("every", range(20, 200, 9))
@pytest.mark.parametrize("kind", ["save, then ask", "ask, then save", "callback"])
def test_a_regular_save_just_before_the_last_one_does_not_overrun(clock, kind, every):
    def save():
        clock.now += 100

    def own_loop():
        with Deadline(accelerator, 1000) as deadline:
            for step in count(1):
                clock.now += 1
                if kind == "save, then ask" and not step % every:
                    accelerator.save_state()
                if deadline.reached():
                    return accelerator.save_state()
                if kind == "ask, then save" and not step % every:
                    accelerator.save_state()

    def trainer_loop():
        args = SimpleNamespace(distributed_state=accelerator, save_only_model=False, save_strategy="steps")
        state, control = SimpleNamespace(global_step=0, max_steps=9999, epoch=0.5), TrainerControl()
        (callback := DeadlineCallback(1000)).on_train_begin(args, state, control, model=torch.nn.Linear(1, 1))
        while not control.should_training_stop:
            clock.now, state.global_step = clock.now + 1, state.global_step + 1
            control.should_save = not state.global_step % every
            callback.on_step_end(args, state, control)
            if control.should_save:
                save()
                callback.on_save(args, state, control)
        callback.on_train_end(args, state, control)

    accelerator = Accelerator(cpu=True)
    accelerator.save_state = save
    (trainer_loop if kind == "callback" else own_loop)()
    assert 850 < clock.now < 990


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Deadline("2h"), "takes your Accelerator first"),
        (lambda: Deadline(Accelerator(cpu=True), "soon"), "time_limit cannot be 'soon'"),
        (lambda: DeadlineCallback(save_time=-1), "save_time cannot be -1"),
        (lambda: Deadline(Accelerator(cpu=True)).reached(), "inside the block"),
    ],
)
def test_misuse_is_named(use, message):
    with pytest.raises(UsageError, match=message):
        use()
