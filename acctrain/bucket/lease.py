"""This module lets only one job at a time use a URL.

Leases are numbered files, and the highest is the current one. Each is made by a conditional write, so of two jobs that
try for the next number, one gets it. Its holder rewrites it every few seconds, and stops writing once it sees
another's.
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

SECONDS = 20.0  # how long a lease lasts; it is renewed seven times in that time
LEASE = re.compile(r"\.lease-(\d+)")
_CLOCK = ".clock"


class LeaseLost(RunFailed):
    """This job no longer holds the lease, and must not write to the bucket."""

    lasting = True


def read_lease(bucket: Bucket, names: set[str], watch: Watch | None = None) -> tuple[int, dict[str, Any]]:
    """Return the number and the contents of the current lease, given the `names` at the bucket's top."""
    if number := _highest_number(names):
        with suppress(json.JSONDecodeError, UnicodeDecodeError):
            return number, json.loads(bucket.read(f".lease-{number}", watch) or b"{}")
    return number, {}


def is_held(bucket: Bucket, names: set[str]) -> bool:
    """Return whether a job holds the lease. It uses this machine's clock, since asking the store's takes a write."""
    number, lease = read_lease(bucket, names)
    return bool(lease.get("seconds")) and time.time() - bucket.modified(f".lease-{number}") < lease["seconds"]


class Lease:
    """A lease is one job's exclusive right to write under a URL."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self.token = uuid.uuid4().hex
        self._number = 0
        self._renewals = 0
        self._renewed = monotonic()
        self._lost: LeaseLost | None = None
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        self._error: BucketError | None = None

    def acquire(self, dead: str, watch: Watch, outage: float = 0.0) -> str | None:
        """Take the lease, and return its last holder's token. `dead` is the token of a job known to be gone."""
        bucket = self._bucket.with_retries(outage)
        names = bucket.names(watch)
        number, last = read_lease(bucket, names, watch)
        if last.get("seconds") and last["token"] != dead:
            self._await_expiry(bucket, number, last, watch)
        self._number = number + 1
        self._renewed = monotonic()
        # The client's own retry may have been first, and a store may ignore the condition, so the file is read back.
        bucket.create(f".lease-{self._number}", self._contents(SECONDS), watch)
        _, current = read_lease(bucket, bucket.names(watch), watch)
        if current.get("token") != self.token:
            raise self._refusal(current)
        bucket.delete([name for name in names if LEASE.fullmatch(name)], watch)
        return last.get("token")

    def keep(self, on_listing: Callable[[set[str]], None], on_result: Callable[[BucketError | None], None]) -> None:
        """Renew the lease in a thread. Each renewal gives `on_listing` the top's names, and `on_result` any error."""

        def renew() -> None:
            while not self._ended.wait(SECONDS / 7):
                try:
                    start = monotonic()
                    on_listing(self.confirm(self._raise_if_ended))
                    self._bucket.write(f".lease-{self._number}", self._contents(SECONDS), self._raise_if_ended)
                    self._renewed = start
                    self._error = None
                except BucketError as error:
                    self._error = error
                except LeaseLost:
                    return
                on_result(self._error)

        self._thread = threading.Thread(target=renew, name="acctrain-lease", daemon=True)
        self._thread.start()

    def confirm(self, watch: Watch) -> set[str]:
        """Ask the store whether this job still has the lease, as before each write. Return the names at the top."""
        self.check()
        names = self._bucket.names(watch)
        number, current = read_lease(self._bucket, names, watch)
        if current.get("token") != self.token:
            cause = "another job has taken it over" if number else "its files have been deleted"
            self._lost = LeaseLost(f"This job has lost {self._bucket.url}: {cause}. It writes there no more.")
        self.check()
        return names

    def check(self) -> None:
        """Raise if the lease is known to be lost. It makes no request."""
        if self._lost:
            raise self._lost

    def check_fresh(self) -> None:
        """Raise if the lease is lost or has run out, since another job may then be writing. It makes no request."""
        self.check()
        if monotonic() - self._renewed > SECONDS:
            raise self._error or BucketError("the lease could not be renewed")

    def release(self, watch: Watch) -> None:
        """Mark the lease as ended, or let it run out if that fails. Its file stays, so no number is used twice."""
        self._ended.set()
        if self._thread:
            self._thread.join()
        with suppress(BucketError):
            if not self._lost:
                self._bucket.write(f".lease-{self._number}", self._contents(0), watch)

    def _await_expiry(self, bucket: Bucket, number: int, lease: dict[str, Any], watch: Watch) -> None:
        """Wait until another job's lease has run out, by the store's clock. Refuse if that job renews it."""
        bucket.write(_CLOCK, b"", watch)
        age = bucket.modified(_CLOCK, watch) - bucket.modified(f".lease-{number}", watch) - 1  # in whole seconds
        bucket.delete([_CLOCK], watch)
        end = monotonic() + lease["seconds"] - max(age, 0.0)
        log_at = monotonic() + lease["seconds"] / 4
        seen = lease
        while True:
            newest, contents = read_lease(bucket, bucket.names(watch), watch)
            if newest == number and not contents.get("seconds"):
                return
            # After an outage, a store may apply a dead job's earlier renewal last. Only a higher count shows life.
            if contents.get("token") != lease["token"] or contents["renewals"] > lease["renewals"]:
                raise self._refusal(contents)
            if contents != seen:  # Such a late write may have hidden a live job's renewal, so wait for its next ones.
                seen = contents
                end = max(end, monotonic() + lease["seconds"] / 2)
            if monotonic() > end:
                return
            if monotonic() > log_at:
                log_at = end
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

    def _raise_if_ended(self) -> None:
        if self._ended.is_set():
            raise LeaseLost("The lease has been given up.")


def _highest_number(names: set[str]) -> int:
    return max((int(found[1]) for found in map(LEASE.fullmatch, names) if found), default=0)
