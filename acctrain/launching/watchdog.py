"""A thread in each process that acts when the main thread cannot: on hangs, others' failures, signals and deadlines."""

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
_FROZEN_AT_DEADLINE, _FROZEN_AFTER_SIGNAL = 2.0, 10.0  # seconds without a sign of life, after which a rank is given up
_RESUMES = "The same command resumes from the last checkpoint."


class Watchdog:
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
        """`abort` ends the collectives that the main thread may be blocked in. Without a `lifeline`, they raise."""
        self._heartbeat, self._interrupts, self._store, self._failures = heartbeat, interrupts, store, failures
        self._abort, self._lifeline = abort, lifeline
        self._rank, self._size, self._hang_timeout = heartbeat.rank, heartbeat.size, hang_timeout
        self._watched = threading.get_ident()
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
        beats, since = -1, monotonic()
        while not self._done.wait(_TICK * (1 + self._size / 64)):
            if heartbeat.beats != beats or heartbeat.is_untimed:
                beats, since = heartbeat.beats, monotonic()
            silence = monotonic() - since
            try:
                self._tick()
                if self._failures.elsewhere():
                    self._follow_failure()
                    return
                if silence > self._hang_timeout:
                    self._look_into_silence(beats)
                elif silence > _HURRIED_GRACE and self._size > 1:
                    self._look_into_silence_early(beats)
            except dist.DistError:  # the store dies with its launcher; this machine's is heard as a signal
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
        interrupts = self._interrupts
        attempt = interrupts.attempts
        if self._rank == 0 and monotonic() > interrupts.cutoff and attempt == interrupts.attempts:
            self._store.set("too late", str(attempt))
        interrupts.too_late = int(self._store.get("too late")) or -1
        if interrupts.request and interrupts.request.stop_reason == "signal":
            self._store.set("signal", interrupts.request.message or "")
        elif self._store.check(["signal"]):
            interrupts.ask(Request("signal", self._store.get("signal").decode()))

    def _look_into_silence(self, beats: int) -> None:
        limit = format_duration(self._hang_timeout)
        advice = f"If it was only slow, raise hang_timeout. {_RESUMES}"
        if self._heartbeat.is_waiting:
            self._look_at_peers(beats, 2 * _GRACE, f"for {limit}", advice, blames_network=True)
            return
        stack = traceback.extract_stack(sys._current_frames()[self._watched])
        if f"torch{os.sep}distributed" in stack[-1].filename and not self._survives(beats, _GRACE):
            return
        place = f"{stack[-1].name} ({stack[-1].filename}, line {stack[-1].lineno})"
        self._fail(
            self._rank, f"Rank {self._rank} has been stuck in {place} for {limit}. {advice}", "".join(stack.format())
        )

    def _look_into_silence_early(self, beats: int) -> None:
        """A deadline or a signal leaves no time to wait for `hang_timeout`."""
        if self._heartbeat.is_late(_FROZEN_AT_DEADLINE):
            self._look_at_peers(beats, _FROZEN_AT_DEADLINE, "up to the deadline", _RESUMES, blames_network=True)
        elif self._interrupts.signalled and self._heartbeat.rescue_by is not None and self._heartbeat.can_rescue:
            self._look_at_peers(beats, _FROZEN_AFTER_SIGNAL, "since a signal came", _RESUMES, blames_network=False)

    def _look_at_peers(self, beats: int, seconds: float, since: str, advice: str, *, blames_network: bool) -> None:
        """A stuck process reports itself, unless even its watchdog cannot run."""
        before, waiting = self._ticks("alive"), self._ticks("waiting")
        if not self._survives(beats, seconds):
            return
        for rank, (then, now) in enumerate(zip(before, self._ticks("alive"), strict=True)):
            if rank != self._rank and now == then:
                self._fail(rank, f"Rank {rank} has not responded {since}: it is stopped or frozen. {advice}")
        if blames_network and all(now > then for now, then in zip(self._ticks("waiting"), waiting, strict=True)):
            message = f"All ranks have waited {since}: a device or the network between them hangs. {advice}"
            self._fail(self._rank, message)

    def _ticks(self, kind: str) -> list[int]:
        return [self._store.add(f"{kind} {rank}", 0) for rank in range(self._size)]

    def _survives(self, beats: int, seconds: float) -> bool:
        """Whether the silence lasts another `seconds`. This process goes on showing that it is alive."""
        for _ in range(round(seconds / _TICK)):
            self._tick()
            self._store.add(f"waiting {self._rank}", int(self._heartbeat.is_waiting))
            if self._done.wait(_TICK) or self._heartbeat.beats != beats or self._failures.elsewhere():
                return False
        return True

    def _fail(self, rank: int, message: str, stack: str = "") -> None:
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
        """A frozen worker of the same launcher would not hear its SIGTERM, and may be holding the run folder."""
        launcher, pid = json.loads(self._store.get(f"process {rank}"))
        with suppress(psutil.Error):
            if launcher and launcher == launcher_id() and (process := psutil.Process(pid)).ppid() == os.getppid():
                process.kill()

    def _exit(self) -> None:
        """The main thread is in compiled code. Should it come back, its error stops it from changing anything."""
        self._failures.wind_up()
        if not self._done.is_set():
            for child in multiprocessing.active_children():
                child.kill()
            os._exit(1)
