"""This module keeps a bucket up to date from a thread. A slow link skips all but the newest checkpoint."""

import logging
import math
import os
import shutil
import threading
import time
from pathlib import Path
from statistics import median_high
from time import monotonic

from fsspec.callbacks import Callback

from acctrain.bucket.checkpoints import RemoteCheckpoints, step_of
from acctrain.bucket.client import Bucket, BucketError, Watch
from acctrain.bucket.history import RemoteHistory
from acctrain.bucket.lease import Lease, LeaseLost
from acctrain.bucket.mirror import OUTBOX, Mirror
from acctrain.bucket.model import MODEL, STAGED
from acctrain.folder.layout import RunFolder

logger = logging.getLogger(__name__)

_RECORD_SECONDS = 5.0
_RETRY_SECONDS = 1.0
_RECORD_SHARE = 0.1  # the most of the link's time that metrics and trackers' files take between checkpoints
_PROBES = [f".probe-{number}" for number in range(4)]
_MIN_PROBE_BYTES = 1 << 18
_MAX_PROBE_BYTES = 1 << 26
_PROBE_SECONDS = 1.0
_NEARLY_DONE = 0.75  # the share of an upload past which it is not cancelled for a newer checkpoint


class _Cancelled(Exception):
    """A watch raises this to cancel an upload that is no longer wanted."""


class Uploads:
    """This class runs the thread that uploads a working copy. Its public methods are for the other threads."""

    def __init__(
        self, folder: RunFolder, bucket: Bucket, history: RemoteHistory, lease: Lease, timeout: float, *, in_sync: bool
    ) -> None:
        self._bucket = bucket
        self._history = history
        self._lease = lease
        self._timeout = timeout
        self._outbox = folder.path / OUTBOX
        shutil.rmtree(self._outbox, ignore_errors=True)
        self._outbox.mkdir()
        self._mirror = Mirror(folder, bucket, history, timeout, in_sync=in_sync)
        self._multipart_names = {
            folder.checkpoints.name,
            folder.trackers.name,
            folder.metrics.name,
            MODEL,
            STAGED,
            *_PROBES,
        }
        self._has_leftovers = True  # whether an upload may have been left unfinished, as by a killed job
        self._arrived: set[str] = set()  # the files of the checkpoint in transit that are already there
        self._records_due = 0.0
        self.keep = 0  # how many checkpoints the bucket keeps; 0 keeps all
        self._speeds: list[float] = []
        self._probe_files: list[str] = []
        self.checkpoint_bytes = 0
        self.newest: str | None = None  # the bucket's newest checkpoint
        self.error: Exception | None = None  # the last try's error
        self.wants_model = False
        self._next: str | None = None
        self._sending: str | None = None
        self._damaged: set[str] = set()
        self._probing = False
        self._catching_up = False
        self._closed = False
        self._in_outage = False
        self._asked = 0  # how many times `catch_up` has been called
        self._answered = 0  # how many of those calls have been served
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._work, name="acctrain-uploads", daemon=True)

    @property
    def unsent(self) -> str | None:
        """Return the name of the newest checkpoint that the bucket lacks."""
        return self._next or self._sending

    @property
    def speed(self) -> float:
        """Return the link's bytes a second, or infinity until it has been timed.

        Neither a guess nor one upload that met an outage may end a job early.
        """
        return median_high(self._speeds[-3:]) if self._speeds else math.inf

    @property
    def has_caught_up(self) -> bool:
        return self._answered == self._asked

    def start(self, newest: str | None) -> None:
        self.newest = newest
        self._thread.start()

    def offer(self, checkpoint: Path) -> None:
        """Queue a checkpoint in place of any that waits. Hard links keep its files from being pruned, at no cost."""
        with self._lock:
            shutil.rmtree(self._outbox / "next", ignore_errors=True)
            shutil.copytree(checkpoint, self._outbox / "next", copy_function=os.link)
            self._next = checkpoint.name
            self.checkpoint_bytes = _size(checkpoint)
        self._wake.set()

    def discard(self, name: str) -> None:
        """Have a damaged checkpoint deleted from the bucket."""
        with self._lock:
            self._damaged.add(name)
        self._wake.set()

    def measure(self, checkpoint_bytes: int) -> None:
        """Have the link timed now, since a deadline may come before any checkpoint has been uploaded."""
        self.checkpoint_bytes = self.checkpoint_bytes or checkpoint_bytes
        self._probing = True
        self._wake.set()

    def catch_up(self) -> None:
        """Have everything sent, the result too, and let no older checkpoint hold that up."""
        self._catching_up = True
        self._probing = False
        self._asked += 1
        self._wake.set()

    def wait(self, seconds: float, outage: float) -> bool:
        """Wait for `catch_up` to be done. Return False after `seconds`, or after `outage` seconds of failures."""
        end = monotonic() + seconds
        failing_since = math.inf
        while not self.has_caught_up:
            self._lease.check()
            failing_since = min(failing_since, monotonic()) if self._in_outage else math.inf
            if monotonic() > min(end, failing_since + outage) or not self._thread.is_alive():
                return False
            time.sleep(0.01)
        return True

    def report_outage(self, error: Exception | None) -> None:
        """Warn once when an outage begins, and say when it is over."""
        if error and not self._in_outage and not self._closed:
            logger.warning("Cannot write to %s: %s. Trying again; the job goes on.", self._bucket.url, error)
        elif self._in_outage and not (error or self.error):
            logger.info("%s can be reached again.", self._bucket.url)
        self._in_outage = bool(error or self.error)

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()
        shutil.rmtree(self._outbox, ignore_errors=True)

    def tidy_up(self, watch: Watch) -> None:
        """Abort unfinished uploads and make `metrics.jsonl` whole, after `close`. A failure here loses nothing."""
        self._lease.check_fresh()
        try:
            if self.newest and not self._mirror.is_behind():
                self._history.settle(self._bucket, step_of(self.newest), watch, final=True)
        except BucketError:
            self._has_leftovers = True
        self._abort_leftovers(watch)

    def _work(self) -> None:
        while not self._closed:
            self._wake.clear()
            try:
                self._sync()
                self.error = None
            except _Cancelled:
                self._has_leftovers = True
                continue
            except LeaseLost:
                return
            except (BucketError, OSError) as error:
                self.error = error
                self._has_leftovers = True
            self.report_outage(self.error)
            self._wake.wait(_RETRY_SECONDS if self.error else _RECORD_SECONDS)

    def _sync(self) -> None:
        """Send what is due: the queued checkpoint, the model if it is wanted, and the files that have changed."""
        asked = self._asked
        before = self.newest
        if self._has_leftovers:
            self._lease.confirm(self._watch)
            self._abort_leftovers(self._watch)
        if self._probing:
            self._probe()
        with self._lock:
            if self._next:
                shutil.rmtree(self._outbox / "sending", ignore_errors=True)
                (self._outbox / "next").rename(self._outbox / "sending")
                self._sending = self._next
                self._next = None
                self._arrived.clear()
            damaged = set(self._damaged)
        if self._sending or damaged:
            self._send_checkpoint(damaged)
        if self.wants_model:
            self._send_model()
        is_awaited = asked > self._answered
        if self._mirror.is_behind() and (is_awaited or monotonic() > self._records_due):
            self._lease.confirm(self._watch)
            start = monotonic()
            self._mirror.send_all(self.newest, self._watch, with_result=is_awaited)
            self._records_due = start + (monotonic() - start) / _RECORD_SHARE
        self._bucket.delete(self._probe_files, self._watch)
        self._answered = asked
        self._probe_files = []
        if self.newest and self.newest != before and not self._catching_up:
            self._settle_metrics(step_of(self.newest))

    def _abort_leftovers(self, watch: Watch) -> None:
        if self._has_leftovers:
            self._bucket.abort_unfinished(self._multipart_names, watch)
            self._has_leftovers = False

    def _settle_metrics(self, step: int) -> None:
        def watch() -> None:
            self._watch()
            if self._catching_up:
                raise _Cancelled

        try:
            self._history.settle(self._bucket, step, watch, final=False)
        except BucketError:  # The lines are in the bucket either way.
            self._has_leftovers = True

    def _send_checkpoint(self, damaged: set[str]) -> None:
        folder = self._outbox / "sending"
        moved = Callback()
        size = _size(folder)

        def watch() -> None:
            self._watch()
            if self._catching_up and self._next and moved.value < _NEARLY_DONE * size:
                raise _Cancelled

        def before_commit() -> None:
            if moved.value > size / 2:
                self._speeds = [*self._speeds[-2:], moved.value / (monotonic() - start)]
            self._send_records()
            self._mirror.send_metrics(self._watch)  # so that they reach as far as the checkpoint
            self._lease.confirm(self._watch)

        self._send_records()
        remote = RemoteCheckpoints(self._bucket, watch, self._timeout)
        for name in damaged:
            remote.discard(name)
            self._damaged.remove(name)
        if self._sending:
            start = monotonic()
            remote.upload(folder, self._sending, moved, before_commit, self._arrived)
        self.newest = next(reversed(remote.names()), None)
        self._sending = None
        size = 0  # so that `watch` does not cancel the pruning for a newer checkpoint
        self._mirror.mark_journal_unsent()
        self._records_due = 0.0
        shutil.rmtree(folder, ignore_errors=True)
        remote.prune(self.keep)

    def _send_model(self) -> None:
        def watch() -> None:
            self._watch()
            if not self.wants_model:
                raise _Cancelled

        self._send_records()
        self._mirror.send_model(watch)
        self.wants_model = False

    def _send_records(self) -> None:
        self._lease.confirm(self._watch)
        self._mirror.send_records(self.newest, self._watch)

    def _probe(self) -> None:
        """Time ever larger uploads, until the time says more about the link's speed than about its latency."""
        noise = self._outbox / "noise"
        files = dict.fromkeys(_PROBES, noise)
        size = _MIN_PROBE_BYTES
        max_size = min(self.checkpoint_bytes, _MAX_PROBE_BYTES)
        speeds: list[float] = []

        def watch() -> None:
            self._watch()
            if not self._probing:
                raise _Cancelled

        self._lease.confirm(self._watch)
        self._probe_files = list(files)
        is_repeat = False
        while self._probing:
            noise.write_bytes(os.urandom(size // len(files)))
            start = monotonic()
            self._bucket.upload(files, watch, self._timeout)
            seconds = monotonic() - start
            speeds.append(size / seconds)
            if seconds < _PROBE_SECONDS and size < max_size:
                size = 4 * size
                is_repeat = False
            elif is_repeat:
                self._speeds = [max(speeds)]
                self._probing = False
            else:  # a single timing may have met a hiccup
                is_repeat = True

    def _watch(self) -> None:
        if self._closed:
            raise _Cancelled
        self._lease.check_fresh()


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*"))
