"""A thread in each process that acts when the main thread cannot: on hangs, others' failures, signals and deadlines."""

import multiprocessing
import os
import sys
import threading
import traceback
from contextlib import suppress
from time import monotonic
from typing import NoReturn

import torch.distributed as dist

from acctrain.errors import RunFailed
from acctrain.runtime.failure import Failure, Failures
from acctrain.runtime.interrupts import Request
from acctrain.runtime.launcher import is_dedicated
from acctrain.runtime.team import Team
from acctrain.settings.units import format_duration

_TICK = 0.1
_GRACE = 2.0  # for a likelier culprit to speak up, or for the main thread to unwind by itself


class Watchdog:
    def __init__(self, team: Team, store: dist.Store, failures: Failures, hang_timeout: float) -> None:
        self._team, self._store, self._failures = team, store, failures
        self._hang_timeout = hang_timeout
        self._watched = threading.get_ident()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="acctrain-watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        self._store.add("too late", 0)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join(_GRACE)

    def _watch(self) -> None:
        team = self._team
        pulse, since = -1, monotonic()
        while not self._done.wait(_TICK * (1 + team.size / 64)):
            if team.pulse != pulse or team.is_patient:
                pulse, since = team.pulse, monotonic()
            with suppress(dist.DistError):  # the store dies with the launcher, and that is heard as a signal
                self._store.add(f"alive {team.rank}", 1)
                self._relay_interrupts()
                if self._failures.elsewhere() and not self._done.wait(_GRACE):
                    self._failures.echo()
                    _exit()
                if monotonic() - since > self._hang_timeout:
                    self._look_into_silence(pulse)
            team.interrupts.nudge()

    def _relay_interrupts(self) -> None:
        interrupts = self._team.interrupts
        attempt = interrupts.attempts
        if self._team.is_main and monotonic() > interrupts.cutoff and attempt == interrupts.attempts:
            self._store.set("too late", str(attempt))
        interrupts.too_late = int(self._store.get("too late")) or -1
        if interrupts.request and interrupts.request.stop_reason == "signal":
            self._store.set("signal", interrupts.request.message or "")
        elif self._store.check(["signal"]):
            interrupts.ask(Request("signal", self._store.get("signal").decode()))

    def _look_into_silence(self, pulse: int) -> None:
        team, limit = self._team, format_duration(self._hang_timeout)
        advice = "If it was only slow, raise hang_timeout. The same command resumes from the last checkpoint."
        if team.is_waiting:
            # A stuck process reports itself, unless even its watchdog cannot run.
            before = [self._store.add(f"alive {rank}", 0) for rank in range(team.size)]
            if self._survives(pulse, 2 * _GRACE):
                for rank, beats in enumerate(before):
                    if rank != team.rank and self._store.add(f"alive {rank}", 0) == beats:
                        self._fail(
                            rank, f"Rank {rank} has not responded for {limit}: it is stopped or frozen. {advice}", ""
                        )
            return
        stack = traceback.extract_stack(sys._current_frames()[self._watched])
        if f"torch{os.sep}distributed" in stack[-1].filename and not self._survives(pulse, _GRACE):
            return
        place = f"{stack[-1].name} ({stack[-1].filename}, line {stack[-1].lineno})"
        self._fail(
            team.rank, f"Rank {team.rank} has been stuck in {place} for {limit}. {advice}", "".join(stack.format())
        )

    def _survives(self, pulse: int, seconds: float) -> bool:
        """Whether the silence lasts another `seconds`. This process goes on showing that it is alive."""
        for _ in range(round(seconds / _TICK)):
            self._store.add(f"alive {self._team.rank}", 1)
            if self._done.wait(_TICK) or self._team.pulse != pulse or self._failures.elsewhere():
                return False
        return True

    def _fail(self, rank: int, message: str, stack: str) -> None:
        if not self._failures.claim(Failure("hang", message, rank)):
            return
        alone = self._team.size == 1
        with suppress(OSError):
            print(f"Stack of rank {rank}:\n{stack}" if stack else "", end="", file=sys.stderr, flush=True)
        if alone:  # nobody else is waiting, so a notebook can keep its kernel
            self._team.interrupts.nudge(RunFailed(message, "hang"))
            if self._done.wait(None if not is_dedicated() else _GRACE):
                return
        with suppress(OSError):
            print(f"error: {message}", file=sys.stderr, flush=True)
        _exit()


def _exit() -> NoReturn:
    """Leave at once: the main thread is somewhere that it will not come back from."""
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(1)
