"""One failure, one report: the first process to fail tells the story, and the others keep quiet."""

import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from acctrain.errors import Refusal, RunFailed, UsageError
from acctrain.launching.reporting import assign


class Failure(NamedTuple):
    stop_reason: str
    message: str
    rank: int


class Failures:
    def __init__(self, store: dist.Store, rank: int, record: Callable[[Failure], None]) -> None:
        self._store, self._rank, self._record = store, rank, record
        self._machine = os.environ.get("GROUP_RANK")
        self.is_reporter = False

    def claim(self, failure: Failure, *, record: bool = True) -> bool:
        """Record `failure` and return True, unless another process has failed first."""
        if self.is_reporter:
            return True
        with suppress(dist.DistError):  # the store died with its launcher: better two reports than none
            if self._store.add("failures", 1) > 1:
                return False
            self._store.set("failure", json.dumps([*failure, self._machine]))
        self.is_reporter = True
        if record:
            with suppress(OSError):  # a full disk must not hide the error itself
                self._record(failure)
        return True

    def elsewhere(self) -> bool:
        return not self.is_reporter and self._store.check(["failure"])

    def handle(self, error: Exception) -> None:
        """Settle who reports, before `error` leaves the trainer."""
        expected = isinstance(error, UsageError | RunFailed)
        if expected and self._rank:
            time.sleep(0.5)  # most of these are raised everywhere, and then the main process should speak
        message = str(error) if expected else "".join(traceback.format_exception_only(error)).strip()
        failure = Failure(error.reason if isinstance(error, RunFailed) else "error", message, self._rank)
        reports = self.claim(failure, record=not isinstance(error, Refusal))
        assign(error, reports=reports)
        if not reports:
            self.echo()
        elif self._rank and not expected:
            error.add_note(f"Raised on rank {self._rank}.")

    def echo(self) -> None:
        """Repeat the failure of another machine, whose log this one's reader may not have."""
        with suppress(dist.DistError, OSError):
            if os.environ.get("LOCAL_RANK") == "0" and self._store.check(["failure"]):
                _, message, rank, machine = json.loads(self._store.get("failure"))
                if machine != self._machine:
                    print(f"error on rank {rank}: {message}", file=sys.stderr, flush=True)
