"""Overdue work is abandoned wherever the interruption lands, and its clean-up is left to finish."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psutil
import pytest

from acctrain.deadline.interrupts import NUDGE, Interrupts
from acctrain.launching import fork


@pytest.fixture
def interrupts():
    """Interrupts with a watchdog, for which an attempt is overdue once its `cutoff` has passed."""
    interrupts, done = Interrupts(), threading.Event()

    def watch():
        while not done.wait(0.01):
            if time.monotonic() > interrupts.cutoff:
                interrupts.too_late = interrupts.attempts
            interrupts.nudge()

    watchdog = threading.Thread(target=watch)
    with interrupts.handling_signals():
        watchdog.start()
        yield interrupts
        done.set()
        watchdog.join()


def stall():
    time.sleep(20)
    return "outlasted"


def catch_everything():
    with suppress(BaseException):
        stall()


class StallsWhenFreed:
    def __del__(self):
        stall()


@pytest.mark.parametrize("swallow", [catch_everything, StallsWhenFreed])
def test_work_that_swallows_the_interruption_is_interrupted_again(interrupts, monkeypatch, swallow):
    monkeypatch.setattr("sys.unraisablehook", lambda _: None)

    def work():
        swallow()
        return stall()

    assert interrupts.attempt(work, seconds=0.1, grace=0) is None


def test_the_result_of_work_that_has_swallowed_an_interruption_is_not_used(interrupts):
    def read_what_can_be_read():
        catch_everything()
        return "one example short"

    assert interrupts.attempt(read_what_can_be_read, seconds=0.1, grace=0) is None
    assert interrupts.attempt(lambda: "whole", seconds=30, grace=0) == "whole"


def test_a_clean_up_is_not_interrupted(interrupts):
    cleaned = []

    def batches():
        try:
            yield
        finally:
            time.sleep(0.1)
            cleaned.append("generator")

    def work():
        try:
            for _ in batches():
                stall()
        finally:
            time.sleep(0.1)
            cleaned.append("work")

    assert interrupts.attempt(work, seconds=0.1, grace=0) is None
    assert sorted(cleaned) == ["generator", "work"]


def test_an_interruption_that_is_kept_does_not_spare_the_next_attempt(interrupts):
    kept = []

    def work():
        try:
            return stall()
        except BaseException as error:
            kept.append(error)
            raise

    assert [interrupts.attempt(work, seconds=0.1, grace=0) for _ in range(2)] == [None, None]
    assert len(kept) == 2


def test_work_that_is_abandoned_as_it_forks_leaves_no_process(interrupts, monkeypatch):
    real_fork, pids = os.fork, []

    def fork_and_be_late():
        if pid := real_fork():
            pids.append(pid)
            interrupts.too_late = interrupts.attempts
            signal.raise_signal(NUDGE)
        return pid

    monkeypatch.setattr(os, "fork", fork_and_be_late)
    assert interrupts.attempt(lambda: fork.in_a_fork(stall), seconds=30, grace=0) is None
    assert [psutil.pid_exists(pid) for pid in pids] == [False]


def test_a_program_that_a_fork_starts_can_be_terminated():
    def start_and_end():
        with subprocess.Popen(["sleep", "2"]) as program:
            program.terminate()
        return program.returncode

    assert fork.in_a_fork(start_and_end) == -signal.SIGTERM
