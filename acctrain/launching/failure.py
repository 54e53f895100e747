"""This module has each failure reported once: the first process to fail reports it, and the others keep quiet."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from acctrain.errors import PeerLost, Refusal, RunFailed, UsageError, with_notes
from acctrain.launching.heartbeat import Heartbeat
from acctrain.launching.reporting import assign_reporter
from acctrain.redaction import safe_text

_WINDING_UP_SECONDS = 90.0  # the limit on winding up, on top of hang_timeout; a device may never answer again
_LATE_SECONDS = 5.0


class Failure(NamedTuple):
    """A failure says what ended a job, in the form that the ranks share through the store."""

    stop_reason: str
    message: str
    rank: int
    is_loss: bool = False  # whether a process has been lost, with its state
    is_refusal: bool = False
    machine: str | None = None


WindUp = Callable[[Failure, bool, dist.Store], None]
"""This function ends a failed job, given its first failure, whether this process reports it, and the store."""


class Failures:
    """This class settles which process reports a job's first failure, and winds the job up after it."""

    def __init__(self, store: dist.Store, heartbeat: Heartbeat, wind_up: WindUp, hang_timeout: float) -> None:
        self._store = store
        self._wind_up = wind_up
        self._hang_timeout = hang_timeout
        self._heartbeat = heartbeat
        self._rank = heartbeat.rank
        self._machine = os.environ.get("GROUP_RANK")
        self._first: Failure | None = None
        self._winding_up: threading.Thread | None = None
        self._lock = threading.Lock()
        self.is_reporter = False

    def claim(self, failure: Failure) -> bool:
        """Make this process the one that reports the failure. Return False if another has failed first."""
        if self.is_reporter:
            return True
        failure = failure._replace(message=safe_text(failure.message), machine=self._machine)
        with suppress(dist.DistError):  # the store died with its launcher: better two reports than none
            own = json.dumps([*failure, self._rank]).encode()
            if self._first or self._store.compare_set("failure", "", own.decode()) != own:
                self.failed_elsewhere()
                return False
        self._first = failure
        self.is_reporter = True
        return True

    def failed_elsewhere(self) -> bool:
        """Return whether another process has claimed the job's first failure."""
        if not self._first and self._store.check(["failure"]):
            *fields, rank = json.loads(self._store.get("failure"))
            if not self._first and rank != self._rank:  # another thread may have set it meanwhile
                self._first = Failure(*fields)
        return self._first is not None and not self.is_reporter

    def handle(self, error: Exception) -> None:
        """Settle who reports, and wind up, before `error` leaves the trainer."""
        expected = isinstance(error, UsageError | RunFailed)
        if expected and self._rank:
            time.sleep(0.5)  # most of these are raised everywhere, and then the main process should speak
        message = with_notes(error) if expected else "".join(traceback.format_exception_only(error)).strip()
        reason = error.reason if isinstance(error, RunFailed) else "error"
        is_loss = isinstance(error, PeerLost)
        is_refusal = isinstance(error, Refusal)
        reports = self.claim(Failure(reason, message, self._rank, is_loss, is_refusal))
        assign_reporter(error, reports=reports, is_late=self._heartbeat.is_late(_LATE_SECONDS))
        if not reports:
            self.echo()
        elif self._rank and not expected:
            error.add_note(f"Raised on rank {self._rank}.")
        self.wind_up()

    def wind_up(self) -> None:
        """Wind the job up after a failure, only once, whether the main thread or the watchdog gets here first."""
        if not self._first or self._first.is_refusal:
            return
        with self._lock:
            if self._winding_up is None:
                arguments = self._first, self.is_reporter, self._store
                self._winding_up = threading.Thread(target=self._wind_up, args=arguments, daemon=True)
                self._winding_up.start()
        self._winding_up.join(self._hang_timeout + _WINDING_UP_SECONDS)

    def echo(self) -> None:
        """Print the failure of another machine, whose log the reader of this one's may not have."""
        if self._first and self._first.machine != self._machine and os.environ.get("LOCAL_RANK") == "0":
            with suppress(OSError):
                print(f"error on rank {self._first.rank}: {self._first.message}", file=sys.stderr, flush=True)
