"""This module implements the run folder in a bucket, whose paths are those of a local working copy."""

import json
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from time import monotonic

from acctrain.bucket.checkpoints import BucketStore, RemoteCheckpoints, step_of
from acctrain.bucket.client import Bucket, BucketError, Watch
from acctrain.bucket.history import RemoteHistory
from acctrain.bucket.lease import LEASE, Lease, LeaseLost, is_held
from acctrain.bucket.mirror import RECORDS
from acctrain.bucket.model import STAGED, RemoteModel
from acctrain.bucket.protocols import protocol_of
from acctrain.bucket.unsent import SyncState
from acctrain.bucket.uploads import Uploads
from acctrain.checkpoint.manifest import MANIFEST, find_damage
from acctrain.config.url import Url
from acctrain.errors import CutShort, Refusal, RunFailed
from acctrain.folder import atomic
from acctrain.folder.history import Line
from acctrain.folder.layout import CHECKPOINT, Limits, RunFolder, not_a_run
from acctrain.folder.result import Result, write_result
from acctrain.folder.store import Store

logger = logging.getLogger(__name__)

_OUTAGE_SECONDS = 60.0  # how long a job waits for the store, at its start and at its end
_EXIT_REQUEST_SECONDS = 1.0  # for a request on the way out, which may fail


class BucketFolder(RunFolder):
    """This run folder lives in a bucket. A job works on a local copy, which a thread uploads."""

    is_remote = True
    closing_seconds = 2.0

    def __init__(self, url: Url, working_copy: Path, trusted: bool) -> None:
        super().__init__(working_copy)
        self.shown = url
        self._url = url
        self.trusted = trusted
        self._sync_state = SyncState(self.path)
        self._names: set[str] = set()
        self._limits = Limits()
        self._uploads: Uploads | None = None
        self._is_claimed = False
        self._history = RemoteHistory(self, self._limits.hang_timeout)

    @staticmethod
    def temporary_copy(url: Url, *, trusted: bool = False) -> "BucketFolder":
        """Fetch a URL into a working copy that lasts as long as the returned folder does."""
        folder = BucketFolder(url, Path(tempfile.mkdtemp(prefix="acctrain-")), trusted)
        weakref.finalize(folder, _remove, folder.path, os.getpid())
        folder.fetch()
        return folder

    @cached_property
    def _client(self) -> Bucket:
        return Bucket(self._url)

    @property
    def _bucket(self) -> Bucket:
        """Return the client. A job's waits out a short outage, while that of a command such as `status` does not."""
        return self._client.with_retries(self._outage if self._is_claimed else 0.0)

    # Reading

    def fetch(self) -> None:
        """Make the working copy what the bucket holds. A checkpoint is downloaded once it is asked for."""
        with self._bucket.reaching():
            self._names = self._bucket.names(self._watch)
            for name in RECORDS:
                (self.path / name).unlink(missing_ok=True)
            self._download([name for name in RECORDS if name in self._names])
            self._history.fetch_end(self._bucket, self._names, self._watch)
            for path in (self.model, self.trackers):
                shutil.rmtree(path, ignore_errors=True)
            remote = self._remote()
            for path in self.checkpoints.glob("step-*"):
                is_newest = [path.name] == remote.names()[-1:]
                if (
                    not is_newest
                    or atomic.read_json(path / MANIFEST) != remote.manifest(path.name)
                    or find_damage(path)
                ):
                    atomic.remove_folder(path)
            self._open_store(remote)

    def fetch_model(self) -> Path:
        with self._bucket.reaching():
            if self._url.endswith(".safetensors"):
                parent = Bucket(Url(self._url.rpartition("/")[0]))
                parent.download({self._url.name: self.path / self._url.name}, self._watch, self._limits.hang_timeout)
            elif self.has_model():
                RemoteModel(self._bucket, self._watch, self._limits.hang_timeout).download(self.model)
            elif any(name.endswith(".safetensors") for name in self._names):
                self._download(self._bucket.files("", self._watch))
        return super().fetch_model()

    def fetch_metrics(self) -> Path:
        with self._bucket.reaching():
            self._history.fetch_all(self._bucket, self._watch)
        return self.metrics

    def last_metrics(self, step: int) -> Line | None:
        with self._bucket.reaching():
            return self._history.rewind(self._bucket, step, self._watch)

    def exists(self) -> bool:
        return bool(self._names)

    def holds_a_run(self) -> bool:
        return self.journal.exists() or self.result.exists() or any(map(LEASE.fullmatch, self._names))

    def has_model(self) -> bool:
        return "model" in self._names

    def is_running(self) -> bool:
        with self._bucket.reaching():
            return is_held(self._bucket, self._names)

    def request_stop(self) -> None:
        self._refuse_unsafe_protocol()
        with self._bucket.reaching():
            self._bucket.write(self.stop.name, b"")

    # Writing

    @contextmanager
    def claimed(self, limits: Limits = Limits()) -> Iterator[None]:
        self._refuse_unsafe_protocol()
        self._lease = Lease(self._client)
        self._limits = limits
        self._gave_up = False
        self._stopped = False
        self._warned_of_pickle = False
        with ExitStack() as stack:
            stack.enter_context(super().claimed())
            self._history = RemoteHistory(self, limits.hang_timeout)
            self._is_claimed = True
            stack.callback(setattr, self, "_is_claimed", False)
            with self._bucket.reaching():
                self._refuse_foreign_remote_files()
                last_holder = self._lease.acquire(self._sync_state.holder, self._watch, self._outage)
                stack.callback(self._release)
                self._lease.keep(self._copy_stop_file, self._report_renewal)
                self._begin(is_ahead=self._is_ahead(was_last=last_holder == self._sync_state.holder))
            yield
            if self._gave_up:
                return
            self.flush()
            result = self.read_result()
            if result and result.status == "finished":
                for path in (self.checkpoints, self.model):
                    shutil.rmtree(path, ignore_errors=True)

    def set_aside(self, *, with_sweep: bool = True) -> None:
        self.flush()
        bucket = self._bucket
        ours = {STAGED, *(path.name for path in self._contents(with_sweep=with_sweep))}
        with self._bucket.reaching():
            names = self._lease.confirm(self._watch)
            single = (self.metrics.name, self.recent_metrics.name, *RECORDS[::-1])
            files = [name for name in single if name in names & ours]
            files += [file for name in ours.difference(single) & names for file in bucket.files(name, self._watch)]
            if files:
                candidates = (f"previous-{number}" for number in count(1))
                archive = next(name for name in candidates if name not in names)
                bucket.copy({file: f"{archive}/{file}" for file in files}, self._watch, self._limits.hang_timeout)
                bucket.delete([file for file in files if file.endswith((MANIFEST, self.result.name))], self._watch)
                bucket.delete(files, self._watch)
                logger.warning("Starting afresh. What the folder held is now in %s.", self.shown / archive)
            self._begin(is_ahead=False)

    def prepare(self, keep: int, checkpoint_bytes: int, *, has_deadline: bool) -> None:
        assert self._uploads
        self._uploads.keep = keep
        self._sync_state.add(self._uploads.newest and self.store.read(self._uploads.newest, MANIFEST))
        if has_deadline:
            self._uploads.measure(checkpoint_bytes)

    def upload_seconds(self, model_bytes: int) -> tuple[float, float]:
        assert self._uploads
        return self._uploads.checkpoint_bytes / self._uploads.speed, model_bytes / self._uploads.speed

    def check(self) -> None:
        self._lease.check()

    def clear_stop(self) -> None:
        self._stopped = True

    def flush(self) -> None:
        uploads = self._uploads
        if not uploads:  # start-up was cut short
            if self._sync_state.has_unsent and (names := self._local_checkpoints()):
                raise self._upload_error(f"There was no time to reach {self.shown}.", names[-1], lasting=True)
            return
        uploads.catch_up()
        seconds = self._limits.seconds_left() + self.closing_seconds - _EXIT_REQUEST_SECONDS / 2
        try:
            if uploads.wait(seconds, self._outage):
                self._sync_state.clear()
                return
            cause = f"The last upload to {self.shown} failed: {uploads.error or 'the time limit came first'}."
            lasting = self._limits.seconds_left() < 0
        except LeaseLost as error:
            cause = str(error)
            lasting = True
        self._gave_up = True
        raise self._upload_error(cause, uploads.unsent, lasting=lasting)

    def send_model(self) -> bool:
        uploads = self._uploads
        assert uploads
        size = sum(path.stat().st_size for path in self.model.rglob("*"))
        if size / uploads.speed > 3 * max(self._limits.seconds_left(), 0.1):  # so the earlier model is left as it is
            return False
        uploads.wants_model = True
        uploads.catch_up()
        sent = uploads.wait(self._limits.seconds_left() + _EXIT_REQUEST_SECONDS / 2, self._outage)
        uploads.wants_model = False
        return sent

    def record_failure(self, result: Result) -> None:
        """Write and upload a failed job's result, if this process holds the lease."""
        if self._uploads:
            write_result(self.result, result)
            if not self._gave_up:
                self.flush()

    def _upload_error(self, cause: str, unsent: str | None, *, lasting: bool) -> BucketError:
        """Return the error for a job whose uploads did not finish, with advice on how to finish them."""
        state = "Its last checkpoint has been uploaded. Run the same command to write the rest."
        if unsent:
            state = (
                f"The newest checkpoint is only on this machine, in {self.checkpoints / unsent}. Run the same command "
                "on this machine, which uploads it."
            )
        return BucketError(f"{cause} {state}", lasting=lasting)

    def _begin(self, *, is_ahead: bool) -> None:
        """Start the uploads. Unless the working copy `is_ahead` of the bucket, it is first fetched anew."""
        if self._uploads:
            self._uploads.close()
        if not is_ahead:
            self._sync_state.clear()
        self._sync_state.hold(self._lease.token)
        if not is_ahead:
            self.fetch()
        self._names = self._bucket.names(self._watch)
        self.stop.unlink(missing_ok=True)
        self._copy_stop_file(self._names)
        remote = self._remote()
        self._open_store(remote)
        timeout = self._limits.hang_timeout
        self._uploads = Uploads(self, self._client, self._history, self._lease, timeout, in_sync=not is_ahead)
        if is_ahead and (local := self._local_checkpoints()):
            path = self.checkpoints / local[-1]
            if atomic.read_json(path / MANIFEST) != remote.manifest(path.name) and not find_damage(path):
                self._uploads.offer(path)
        self._uploads.start(next(reversed(remote.names()), None))

    def _is_ahead(self, *, was_last: bool) -> bool:
        """Return whether an earlier job here left more than it could upload, and no other has trained since."""
        if not self._sync_state.has_unsent:
            return False
        if was_last:
            return True
        remote = self._remote()
        theirs = remote.names()[-1:]
        run_id = self._remote_run_id()
        is_same_run = run_id and run_id == self.read_journal().get("id")
        if is_same_run and all(self._sync_state.has_checkpoint(remote.manifest(name)) for name in theirs):
            return True
        ours = self._local_checkpoints()[-1:]
        if ours > theirs:
            logger.warning("%s has changed since this machine saved %s, which is dropped.", self.shown, ours[0])
        return False

    def _remote_run_id(self) -> str | None:
        data = self._bucket.read(self.journal.name, self._watch)
        with suppress(ValueError, AttributeError):
            return json.loads(data or b"{}").get("id")
        return None

    def _refuse_unsafe_protocol(self) -> None:
        if not protocol_of(self._url).holds_runs:
            raise Refusal(
                f"{self._url.protocol}:// cannot hold a run safely, since two jobs could both take it, or a kill could "
                "leave half a file. Give a folder, or a URL that begins with s3://, gs:// or az://."
            )

    def _refuse_foreign_remote_files(self) -> None:
        """Refuse a URL that holds no run, but holds files of the user's with the names of a run's files."""
        names = self._bucket.names(self._watch)
        ours = sorted(names & {path.name for path in self._contents()})
        if ours and not any(map(LEASE.fullmatch, names)) and not self._remote().names():
            copy = self.temporary_copy(self._url)
            if not copy.has_run_records():
                raise not_a_run(self.shown, ours[0])

    def _refuse_foreign_files(self) -> None:
        """Refuse nothing, since acctrain wrote all that the working copy holds."""

    def _on_commit(self, checkpoint: Path) -> None:
        """Queue a newly committed checkpoint for upload."""
        assert self._uploads
        self._sync_state.add(atomic.read_json(checkpoint / MANIFEST))
        self._uploads.offer(checkpoint)
        if not (self.trusted or self._warned_of_pickle) and any(checkpoint.glob("*.pickle")):
            self._warned_of_pickle = True
            logger.warning(
                "Some state of the recipe, an optimizer or a callback is neither tensors nor plain values, so it is "
                "pickled. To resume from %s, you will need --trust-checkpoint (trust_checkpoint=True in Python).",
                self.shown,
            )

    def _copy_stop_file(self, names: set[str]) -> None:
        """Copy the bucket's STOP file, if `names` has it, to the working copy, where the job looks for it."""
        if self.stop.name in names:
            self.stop.touch()

    def _report_renewal(self, error: BucketError | None) -> None:
        if self._uploads:
            self._uploads.report_outage(error)

    def _discard_remote(self, name: str) -> None:
        if self._uploads:
            self._uploads.discard(name)

    def _release(self) -> None:
        """End the uploads, tidy the bucket as far as time allows, and release the lease."""
        uploads = self._uploads
        self._uploads = None
        if uploads:
            uploads.close()
            with suppress(RunFailed):
                spare = self._limits.seconds_left() + self.closing_seconds - _EXIT_REQUEST_SECONDS
                wanted = _EXIT_REQUEST_SECONDS if self._gave_up else self._outage
                uploads.tidy_up(_cancel_after(min(spare, wanted)))
        seconds = max(self._limits.seconds_left() + self.closing_seconds, _EXIT_REQUEST_SECONDS)
        watch = _cancel_after(min(seconds, 5.0))
        with suppress(BucketError):
            if self._stopped and self.stop.exists():
                self._client.delete([self.stop.name], watch)
        self._lease.release(watch)
        self.store = Store(self.checkpoints)
        self._limits = Limits()

    @property
    def _outage(self) -> float:
        return min(_OUTAGE_SECONDS, self._limits.hang_timeout)

    def _watch(self) -> None:
        """Cancel the current request if a signal has come or the time is up."""
        if self._limits.is_signalled() or self._limits.seconds_left() < 0:
            raise CutShort(f"Gave up waiting for {self.shown}.")

    def _remote(self) -> RemoteCheckpoints:
        return RemoteCheckpoints(self._bucket, self._watch, self._limits.hang_timeout)

    def _open_store(self, remote: RemoteCheckpoints) -> None:
        self.store = BucketStore(self.checkpoints, remote, self._on_commit, self._discard_remote)

    def _local_checkpoints(self) -> list[str]:
        return sorted(filter(CHECKPOINT.fullmatch, Store(self.checkpoints).list()), key=step_of)

    def _download(self, names: list[str]) -> None:
        self._bucket.download({name: self.path / name for name in names}, self._watch, self._limits.hang_timeout)


def _cancel_after(seconds: float) -> Watch:
    """Return a watch that cancels requests once `seconds` have passed."""
    end = monotonic() + seconds

    def watch() -> None:
        if monotonic() > end:
            raise BucketError("there is no time left")

    return watch


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(path, ignore_errors=True)
