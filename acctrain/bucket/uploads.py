"""The thread that keeps a bucket up to date. It sends only the newest checkpoint, so a slow link skips the others."""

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

_RECORD_SECONDS, _RETRY_SECONDS = 5.0, 1.0
_RECORD_SHARE = 0.1  # of the link's time, which is the most that metrics and trackers' files take between checkpoints
_PROBES = [f".probe-{number}" for number in range(4)]
_PROBE_BYTES, _PROBE_SECONDS = (1 << 18, 1 << 26), 1.0
_NEARLY_DONE = 0.75


class _GivenUp(Exception):
    pass


class Uploads:
    def __init__(
        self, folder: RunFolder, bucket: Bucket, history: RemoteHistory, lease: Lease, patience: float, *, in_step: bool
    ) -> None:
        self._bucket, self._history, self._lease, self._patience = bucket, history, lease, patience
        self._outbox = folder.path / OUTBOX
        shutil.rmtree(self._outbox, ignore_errors=True)
        self._outbox.mkdir()
        self._mirror = Mirror(folder, bucket, history, patience, in_step=in_step)
        self._large = {folder.checkpoints.name, folder.trackers.name, folder.metrics.name, MODEL, STAGED, *_PROBES}
        self._has_leftovers = True  # whether an upload may have been left unfinished, as by a killed job
        self._arrived: set[str] = set()  # the files of the checkpoint that is being sent
        self._records_due = 0.0
        self.keep = 0  # checkpoints; 0 keeps all
        self._speeds: list[float] = []
        self._litter: list[str] = []
        self.checkpoint_bytes = 0
        self.newest: str | None = None  # in the bucket
        self.error: Exception | None = None  # of the last try
        self.wants_model = False
        self._next: str | None = None
        self._sending: str | None = None
        self._damaged: set[str] = set()
        self._probing = self._hurried = self._closed = self._troubled = False
        self._asked = self._answered = 0  # requests to catch up
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="acctrain-uploads", daemon=True)

    @property
    def unsent(self) -> str | None:
        """The newest checkpoint that the bucket lacks."""
        return self._next or self._sending

    @property
    def speed(self) -> float:
        """In bytes a second. Neither a guess nor one upload that met an outage may end a job early."""
        return median_high(self._speeds[-3:]) if self._speeds else math.inf

    @property
    def has_caught_up(self) -> bool:
        return self._answered == self._asked

    def start(self, newest: str | None) -> None:
        self.newest = newest
        self._thread.start()

    def offer(self, checkpoint: Path) -> None:
        """Hard links keep its files from being pruned, and take no room until they would have been."""
        with self._lock:
            shutil.rmtree(self._outbox / "next", ignore_errors=True)
            shutil.copytree(checkpoint, self._outbox / "next", copy_function=os.link)
            self._next, self.checkpoint_bytes = checkpoint.name, _size(checkpoint)
        self._wake.set()

    def discard(self, name: str) -> None:
        with self._lock:
            self._damaged.add(name)
        self._wake.set()

    def measure(self, checkpoint_bytes: int) -> None:
        """Time the link now, since a deadline may come before any checkpoint has."""
        self.checkpoint_bytes, self._probing = self.checkpoint_bytes or checkpoint_bytes, True
        self._wake.set()

    def catch_up(self) -> None:
        """Send all there is, the result too, and let no older checkpoint hold that up."""
        self._hurried, self._probing = True, False
        self._asked += 1
        self._wake.set()

    def wait(self, seconds: float, outage: float) -> bool:
        """Until it has caught up. False after `seconds`, or after `outage` seconds in which each try has failed."""
        end, failing = monotonic() + seconds, math.inf
        while not self.has_caught_up:
            self._lease.check()
            failing = min(failing, monotonic()) if self._troubled else math.inf
            if monotonic() > min(end, failing + outage) or not self._thread.is_alive():
                return False
            time.sleep(0.01)
        return True

    def notice(self, error: Exception | None) -> None:
        """Warn once for each outage."""
        if error and not self._troubled and not self._closed:
            logger.warning("Cannot write to %s: %s. Trying again; the job goes on.", self._bucket.url, error)
        elif self._troubled and not (error or self.error):
            logger.info("%s can be reached again.", self._bucket.url)
        self._troubled = bool(error or self.error)

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join()
        shutil.rmtree(self._outbox, ignore_errors=True)

    def tidy_up(self, watch: Watch) -> None:
        """After `close`: leave no unfinished upload, and one whole `metrics.jsonl`. It may fail at no loss."""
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
                self._round()
                self.error = None
            except _GivenUp:
                self._has_leftovers = True
                continue
            except LeaseLost:
                return
            except (BucketError, OSError) as error:
                self.error, self._has_leftovers = error, True
            self.notice(self.error)
            self._wake.wait(_RETRY_SECONDS if self.error else _RECORD_SECONDS)

    def _round(self) -> None:
        asked, before = self._asked, self.newest
        if self._has_leftovers:
            self._lease.confirm(self._watch)
            self._abort_leftovers(self._watch)
        if self._probing:
            self._probe()
        with self._lock:
            if self._next:
                shutil.rmtree(self._outbox / "sending", ignore_errors=True)
                (self._outbox / "next").rename(self._outbox / "sending")
                self._sending, self._next = self._next, None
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
        self._bucket.delete(self._litter, self._watch)
        self._answered, self._litter = asked, []
        if self.newest and self.newest != before and not self._hurried:
            self._settle_metrics(step_of(self.newest))

    def _abort_leftovers(self, watch: Watch) -> None:
        if self._has_leftovers:
            self._bucket.abort_unfinished(self._large, watch)
            self._has_leftovers = False

    def _settle_metrics(self, step: int) -> None:
        def watch() -> None:
            self._watch()
            if self._hurried:
                raise _GivenUp

        try:
            self._history.settle(self._bucket, step, watch, final=False)
        except BucketError:  # The lines are in the bucket either way.
            self._has_leftovers = True

    def _send_checkpoint(self, damaged: set[str]) -> None:
        folder, moved = self._outbox / "sending", Callback()
        size = _size(folder)

        def watch() -> None:
            self._watch()
            if self._hurried and self._next and moved.value < _NEARLY_DONE * size:
                raise _GivenUp

        def before_commit() -> None:
            if moved.value > size / 2:
                self._speeds = [*self._speeds[-2:], moved.value / (monotonic() - start)]
            self._send_records()
            self._mirror.send_metrics(self._watch)  # so that they reach as far as the checkpoint
            self._lease.confirm(self._watch)

        self._send_records()
        remote = RemoteCheckpoints(self._bucket, watch, self._patience)
        for name in damaged:
            remote.discard(name)
            self._damaged.remove(name)
        if self._sending:
            start = monotonic()
            remote.upload(folder, self._sending, moved, before_commit, self._arrived)
        self.newest, self._sending, size = next(reversed(remote.names()), None), None, 0
        self._mirror.resend_journal()
        self._records_due = 0.0
        shutil.rmtree(folder, ignore_errors=True)
        remote.prune(self.keep)

    def _send_model(self) -> None:
        def watch() -> None:
            self._watch()
            if not self.wants_model:
                raise _GivenUp

        self._send_records()
        self._mirror.send_model(watch)
        self.wants_model = False

    def _send_records(self) -> None:
        self._lease.confirm(self._watch)
        self._mirror.send_records(self.newest, self._watch)

    def _probe(self) -> None:
        """With ever more bytes, until the time says more about the link's speed than about its latency."""
        noise = self._outbox / "noise"
        files = dict.fromkeys(_PROBES, noise)
        size, most, speeds = _PROBE_BYTES[0], min(self.checkpoint_bytes, _PROBE_BYTES[1]), list[float]()

        def watch() -> None:
            self._watch()
            if not self._probing:
                raise _GivenUp

        self._lease.confirm(self._watch)
        self._litter, is_repeat = list(files), False
        while self._probing:
            noise.write_bytes(os.urandom(size // len(files)))
            start = monotonic()
            self._bucket.upload(files, watch, self._patience)
            speeds.append(size / (seconds := monotonic() - start))
            if seconds < _PROBE_SECONDS and size < most:
                size, is_repeat = 4 * size, False
            elif is_repeat:
                self._speeds, self._probing = [max(speeds)], False
            else:  # one alone may have met a hiccup
                is_repeat = True

    def _watch(self) -> None:
        if self._closed:
            raise _GivenUp
        self._lease.check_fresh()


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*"))
