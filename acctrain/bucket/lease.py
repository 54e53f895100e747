"""One job at a time on a URL.

Leases are numbered files, and the highest stands. Each is made by a conditional write, so of two jobs that reach for
the next number, one gets it. Its holder writes it again every few seconds, and stops writing once it sees another's.
"""

import json
import logging
import re
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from acctrain.bucket.client import Bucket, BucketError, Watch
from acctrain.config.units import format_duration
from acctrain.errors import Refusal, RunFailed
from acctrain.folder.lock import already_running, this_process

logger = logging.getLogger(__name__)

SECONDS = 20.0  # that a lease lasts; it is renewed seven times in them
LEASE = re.compile(r"\.lease-(\d+)")
_CLOCK = ".clock"


class LeaseLost(RunFailed):
    lasting = True


def read_lease(bucket: Bucket, names: set[str], watch: Watch | None = None) -> tuple[int, dict[str, Any]]:
    """The number and the contents of the lease that stands."""
    if number := _highest(names):
        with suppress(ValueError):
            return number, json.loads(bucket.read(f".lease-{number}", watch) or b"{}")
    return number, {}


def is_held(bucket: Bucket, names: set[str]) -> bool:
    """For a reader, who may not write, and so has only its own clock."""
    number, lease = read_lease(bucket, names)
    return bool(lease.get("seconds")) and time.time() - bucket.modified(f".lease-{number}") < lease["seconds"]


class Lease:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket, self.token = bucket, uuid.uuid4().hex
        self._number = self._renewals = 0
        self._renewed = monotonic()
        self._lost: LeaseLost | None = None
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        self._error: BucketError | None = None

    def acquire(self, dead: str, watch: Watch, outage: float = 0.0) -> str | None:
        """Return the token of the job before. `dead` is that of a job which is known to be gone."""
        bucket = self._bucket.outlasting(outage)
        number, last = read_lease(bucket, names := bucket.names(watch), watch)
        if last.get("seconds") and last["token"] != dead:
            self._outlast(bucket, number, last, watch)
        self._number, self._renewed = number + 1, monotonic()
        # The client's own retry may have been first, and a store may ignore the condition, so the file is read back.
        bucket.create(f".lease-{self._number}", self._contents(SECONDS), watch)
        if (standing := read_lease(bucket, bucket.names(watch), watch)[1]).get("token") != self.token:
            raise self._refusal(standing)
        bucket.delete([name for name in names if LEASE.fullmatch(name)], watch)
        return last.get("token")

    def keep(self, listed: Callable[[set[str]], None], failed: Callable[[BucketError | None], None]) -> None:
        """Renew it from now on. `listed` gets the names that each renewal sees, and `failed` its error or None."""

        def renew() -> None:
            while not self._ended.wait(SECONDS / 7):
                try:
                    start = monotonic()
                    listed(self.confirm(self._unless_ended))
                    self._bucket.write(f".lease-{self._number}", self._contents(SECONDS), self._unless_ended)
                    self._renewed, self._error = start, None
                except BucketError as error:
                    self._error = error
                except LeaseLost:
                    return
                failed(self._error)

        self._thread = threading.Thread(target=renew, name="acctrain-lease", daemon=True)
        self._thread.start()

    def confirm(self, watch: Watch) -> set[str]:
        """Ask the store whether the lease is still this job's, as before each write. Returns the names at the top."""
        self.check()
        number, standing = read_lease(self._bucket, names := self._bucket.names(watch), watch)
        if standing.get("token") != self.token:
            cause = "another job has taken it over" if number else "its files have been deleted"
            self._lost = LeaseLost(f"This job has lost {self._bucket.url}: {cause}. It writes there no more.")
        self.check()
        return names

    def check(self) -> None:
        if self._lost:
            raise self._lost

    def check_fresh(self) -> None:
        """While a write is under way: once the lease has run out, another job may be there."""
        self.check()
        if monotonic() - self._renewed > SECONDS:
            raise self._error or BucketError("the lease could not be renewed")

    def release(self, watch: Watch) -> None:
        """The file stays, so that its number is never used again. If this fails, the lease runs out."""
        self._ended.set()
        if self._thread:
            self._thread.join()
        with suppress(BucketError):
            if not self._lost:
                self._bucket.write(f".lease-{self._number}", self._contents(0), watch)

    def _outlast(self, bucket: Bucket, number: int, lease: dict[str, Any], watch: Watch) -> None:
        """Wait until the lease has run out, by the store's clock. A renewal shows that its job is alive."""
        bucket.write(_CLOCK, b"", watch)
        age = bucket.modified(_CLOCK, watch) - bucket.modified(f".lease-{number}", watch) - 1  # in whole seconds
        bucket.delete([_CLOCK], watch)
        end, told = monotonic() + lease["seconds"] - max(age, 0.0), monotonic() + lease["seconds"] / 4
        while True:
            newest, now = read_lease(bucket, bucket.names(watch), watch)
            if newest == number and not now.get("seconds"):
                return
            if (newest, now) != (number, lease):
                raise self._refusal(now)
            if monotonic() > end:
                return
            if monotonic() > told:
                told = end
                left = format_duration(end - monotonic())
                logger.info("The last job (%s) seems to be dead. Its lease runs out in %s.", lease["holder"], left)
            watch()
            time.sleep(0.25)

    def _contents(self, seconds: float) -> bytes:
        self._renewals += 1
        lease = {"token": self.token, "holder": this_process(), "seconds": seconds, "renewals": self._renewals}
        return json.dumps(lease).encode()

    def _refusal(self, lease: dict[str, Any]) -> Refusal:
        return already_running(self._bucket.url, lease.get("holder", "just starting"))

    def _unless_ended(self) -> None:
        if self._ended.is_set():
            raise LeaseLost("The lease has been given up.")


def _highest(names: set[str]) -> int:
    return max((int(found[1]) for found in map(LEASE.fullmatch, names) if found), default=0)
