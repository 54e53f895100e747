"""This module has a thread act when the main thread cannot: on hangs, others' failures, signals and deadlines."""

import json
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

import psutil
import torch.distributed as dist

from acctrain.config.units import format_duration
from acctrain.deadline.interrupts import Interrupts, Request
from acctrain.errors import PeerLost, RunFailed
from acctrain.launching.failure import Failure, Failures
from acctrain.launching.heartbeat import Heartbeat
from acctrain.launching.launcher import is_dedicated
from acctrain.launching.lifeline import Lifeline
from acctrain.launching.rounds import launcher_id

_TICK = 0.1
_GRACE = 2.0  # for a likelier culprit to speak up, or for the main thread to unwind by itself
_HURRIED_GRACE = 0.5  # the same, once the deadline has come
# A rank is given up after this many seconds without a sign of life.
_FROZEN_AT_DEADLINE = 2.0
_FROZEN_AFTER_SIGNAL = 10.0
_RESUMES = "The same command resumes from the last checkpoint."


class Watchdog:
    """A watchdog monitors one rank from a thread, and talks to the other ranks' through the store."""

    def __init__(
        self,
        heartbeat: Heartbeat,
        interrupts: Interrupts,
        store: dist.Store,
        failures: Failures,
        hang_timeout: float,
        abort: Callable[..., object],
        lifeline: Lifeline | None,
    ) -> None:
        """Create the watchdog. `abort` ends the collectives that the main thread may be blocked in.

        `lifeline` is None where collectives raise by themselves when a rank dies.
        """
        self._heartbeat = heartbeat
        self._interrupts = interrupts
        self._store = store
        self._failures = failures
        self._abort = abort
        self._lifeline = lifeline
        self._rank = heartbeat.rank
        self._size = heartbeat.size
        self._hang_timeout = hang_timeout
        self._watched_thread = threading.get_ident()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="acctrain-watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        self._store.add("too late", 0)
        self._store.set(f"process {self._rank}", json.dumps([launcher_id(), os.getpid()]))
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._interrupts.nudge()  # takes back an error that has not been raised
        self._thread.join(_GRACE)
        if self._lifeline:
            self._lifeline.close()

    def _watch(self) -> None:
        heartbeat = self._heartbeat
        beats = -1
        since = monotonic()
        while not self._done.wait(_TICK * (1 + self._size / 64)):
            if heartbeat.beats != beats or heartbeat.is_untimed:
                beats = heartbeat.beats
                since = monotonic()
            silence = monotonic() - since
            try:
                self._tick()
                if self._failures.failed_elsewhere():
                    self._follow_failure()
                    return
                if silence > self._hang_timeout:
                    self._diagnose_hang(beats)
                elif silence > _HURRIED_GRACE and self._size > 1:
                    self._diagnose_hang_early(beats)
            except dist.DistError:  # The store died with its launcher. A local launcher's death is a signal.
                if silence > self._hang_timeout or (silence > _GRACE and heartbeat.is_late()):
                    self._fail(self._rank, "The job's main machine is gone, and this process is stuck without it.")

    def _tick(self) -> None:
        """Show that this process is alive, and pass on what the main thread has to know."""
        self._interrupts.listen()
        if self._lifeline and self._lifeline.is_broken():
            self._abort(with_default_group=True)  # The main thread then raises, as it does with gloo.
        try:
            self._store.add(f"alive {self._rank}", 1)
            self._relay_interrupts()
        finally:
            self._interrupts.nudge()

    def _follow_failure(self) -> None:
        """End this rank after another's failure: wait for it to unwind, then interrupt it, and at last exit."""
        if self._done.wait(self._grace):
            return
        self._interrupts.nudge(PeerLost("Another process of this job has failed."))
        self._abort()
        if not self._done.wait(self._grace):
            self._failures.echo()
            self._exit()

    @property
    def _grace(self) -> float:
        return _HURRIED_GRACE if self._heartbeat.is_late(2 * _GRACE) else _GRACE

    def _relay_interrupts(self) -> None:
        """Share rank 0's cutoff and any rank's signal through the store."""
        interrupts = self._interrupts
        attempt = interrupts.attempts
        if self._rank == 0 and monotonic() > interrupts.cutoff and attempt == interrupts.attempts:
            self._store.set("too late", str(attempt))
        interrupts.too_late = int(self._store.get("too late")) or -1
        if interrupts.request and interrupts.request.stop_reason == "signal":
            self._store.set("signal", interrupts.request.message or "")
        elif self._store.check(["signal"]):
            interrupts.ask(Request("signal", self._store.get("signal").decode()))

    def _diagnose_hang(self, beats: int) -> None:
        """Find and report the rank that hangs, once the main thread has been silent for `hang_timeout`."""
        limit = format_duration(self._hang_timeout)
        advice = f"If it was only slow, raise hang_timeout. {_RESUMES}"
        if self._heartbeat.is_waiting:
            self._check_peers(beats, 2 * _GRACE, f"for {limit}", advice, blames_network=True)
            return
        stack = traceback.extract_stack(sys._current_frames()[self._watched_thread])
        if f"torch{os.sep}distributed" in stack[-1].filename and not self._stays_silent(beats, _GRACE):
            return
        place = f"{stack[-1].name} ({stack[-1].filename}, line {stack[-1].lineno})"
        self._fail(
            self._rank, f"Rank {self._rank} has been stuck in {place} for {limit}. {advice}", "".join(stack.format())
        )

    def _diagnose_hang_early(self, beats: int) -> None:
        """Look for a frozen rank when a deadline or a signal leaves no time to wait for `hang_timeout`."""
        if self._heartbeat.is_late(_FROZEN_AT_DEADLINE):
            self._check_peers(beats, _FROZEN_AT_DEADLINE, "up to the deadline", _RESUMES, blames_network=True)
        elif self._interrupts.signalled and self._heartbeat.rescue_by is not None and self._heartbeat.can_rescue:
            self._check_peers(beats, _FROZEN_AFTER_SIGNAL, "since a signal came", _RESUMES, blames_network=False)

    def _check_peers(self, beats: int, seconds: float, since: str, advice: str, *, blames_network: bool) -> None:
        """Report a rank whose watchdog has stopped, or the network if all ranks wait. A stuck rank reports itself."""
        before = self._ticks("alive")
        waiting = self._ticks("waiting")
        if not self._stays_silent(beats, seconds):
            return
        for rank, (then, now) in enumerate(zip(before, self._ticks("alive"), strict=True)):
            if rank != self._rank and now == then:
                self._fail(rank, f"Rank {rank} has not responded {since}: it is stopped or frozen. {advice}")
        if blames_network and all(now > then for now, then in zip(self._ticks("waiting"), waiting, strict=True)):
            message = f"All ranks have waited {since}: a device or the network between them hangs. {advice}"
            self._fail(self._rank, message)

    def _ticks(self, kind: str) -> list[int]:
        """Return each rank's count of the ticks in which it was "alive", or "waiting"."""
        return [self._store.add(f"{kind} {rank}", 0) for rank in range(self._size)]

    def _stays_silent(self, beats: int, seconds: float) -> bool:
        """Return whether the silence lasts another `seconds`. This process goes on showing that it is alive."""
        for _ in range(round(seconds / _TICK)):
            self._tick()
            self._store.add(f"waiting {self._rank}", int(self._heartbeat.is_waiting))
            if self._done.wait(_TICK) or self._heartbeat.beats != beats or self._failures.failed_elsewhere():
                return False
        return True

    def _fail(self, rank: int, message: str, stack: str = "") -> None:
        """Report a hang of `rank` and end this process's job, unless another process has failed first."""
        if not self._failures.claim(Failure("hang", message, rank, is_loss=rank != self._rank)):
            return
        self._interrupts.nudge(RunFailed(message, "hang"))
        if rank != self._rank:
            self._kill(rank)
        self._abort()
        with suppress(OSError):
            print(f"Stack of rank {rank}:\n{stack}" if stack else "", end="", file=sys.stderr, flush=True)
        is_notebook = self._size == 1 and not is_dedicated()  # nobody else is waiting, so it can keep its kernel
        if self._done.wait(None if is_notebook else self._grace):
            return
        with suppress(OSError):
            print(f"error: {message}", file=sys.stderr, flush=True)
        self._exit()

    def _kill(self, rank: int) -> None:
        """Kill a frozen worker of the same launcher. It would not handle SIGTERM, and may hold the run folder."""
        launcher, pid = json.loads(self._store.get(f"process {rank}"))
        with suppress(psutil.Error):
            if launcher and launcher == launcher_id():
                process = psutil.Process(pid)
                if process.ppid() == os.getppid():
                    process.kill()

    def _exit(self) -> None:
        """Wind up and exit, since the main thread is stuck in compiled code.

        Should that thread come back, its pending error stops it from changing anything.
        """
        self._failures.wind_up()
        if not self._done.is_set():
            for child in multiprocessing.active_children():
                child.kill()
            os._exit(1)
