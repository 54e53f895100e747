"""A run folder in a bucket. Its paths are those of a working copy on this machine."""

import hashlib
import logging
import os
import re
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
from acctrain.bucket.unsent import Unsent
from acctrain.bucket.uploads import Uploads
from acctrain.checkpoint.manifest import MANIFEST, find_damage
from acctrain.config.url import Url, locate
from acctrain.errors import CutShort, Refusal, RunFailed, UsageError
from acctrain.folder import atomic
from acctrain.folder.history import Line
from acctrain.folder.layout import CHECKPOINT, Limits, RunFolder, not_a_run
from acctrain.folder.provenance import is_own_run
from acctrain.folder.result import Result, write_result
from acctrain.folder.store import Store

logger = logging.getLogger(__name__)

_OUTAGE_SECONDS = 60.0  # that a job waits for the store, at its start and at its end
_LAST_WORDS = 1.0  # seconds for a request on the way out, which may fail


def job_folder(place: Path | str, *, trusted: bool) -> RunFolder:
    """For a job. The working copy of a URL stays in the cache, so that what was not uploaded is not lost."""
    if not isinstance(url := locate(place), Url):
        return RunFolder(url)
    stores = [os.environ.get(name) for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST")]
    name = f"{re.sub(r'[^A-Za-z0-9]+', '-', url)[-60:]}-{hashlib.sha256(repr([url, stores]).encode()).hexdigest()[:12]}"
    return BucketFolder(url, Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "acctrain", "runs", name), trusted)


def view_folder(place: Path | str, *, trusted: bool = False) -> RunFolder:
    """Open a folder to read it; of a URL, in a temporary copy. Only the user's own run on a disk is trusted unasked."""
    if not isinstance(url := locate(place), Url):
        local = RunFolder(url)
        local.trusted = trusted or is_own_run(local)
        return local
    folder = BucketFolder(url, Path(tempfile.mkdtemp(prefix="acctrain-")), trusted)
    weakref.finalize(folder, _remove, folder.path, os.getpid())
    folder.fetch()
    return folder


def existing_folder(place: Path | str, *, trusted: bool = False) -> RunFolder:
    if not (folder := view_folder(place, trusted=trusted)).holds_a_run():
        advice = (
            "Check the bucket's name and the path"
            if folder.is_remote
            else "Give the output_dir of a run, such as runs/digits"
        )
        raise UsageError(f"{folder.shown} is not a run folder. {advice}.")
    return folder


class BucketFolder(RunFolder):
    is_remote = True
    closing_seconds = 2.0

    def __init__(self, url: Url, working_copy: Path, trusted: bool) -> None:
        super().__init__(working_copy)
        self.shown, self._url, self.trusted = url, url, trusted
        self._unsent = Unsent(self.path)
        self._names: set[str] = set()
        self._limits = Limits()
        self._uploads: Uploads | None = None
        self._is_claimed = False
        self._history = RemoteHistory(self, self._limits.hang_timeout)

    @cached_property
    def _client(self) -> Bucket:
        return Bucket(self._url)

    @property
    def _bucket(self) -> Bucket:
        """A job sits out a short outage, while a command such as `status` fails at once."""
        return self._client.outlasting(self._outage if self._is_claimed else 0.0)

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
        self._limits, self._lease, self._gave_up = limits, Lease(self._client), False
        self._stopped = self._warned = False
        with ExitStack() as stack:
            stack.enter_context(super().claimed())
            self._history = RemoteHistory(self, limits.hang_timeout)
            self._is_claimed = True
            stack.callback(setattr, self, "_is_claimed", False)
            with self._bucket.reaching():
                self._refuse_strangers_files()
                last = self._lease.acquire(self._unsent.holder, self._watch, self._outage)
                stack.callback(self._let_go)
                self._lease.keep(
                    self._follow_stop, lambda error: self._uploads.notice(error) if self._uploads else None
                )
                self._begin(is_ahead=self._is_ahead(was_last=last == self._unsent.holder))
            yield
            if self._gave_up:
                return
            self.flush()
            if (result := self.read_result()) and result.status == "finished":
                for path in (self.checkpoints, self.model):
                    shutil.rmtree(path, ignore_errors=True)

    def set_aside(self) -> None:
        self.flush()
        bucket, ours = self._bucket, {STAGED, *(path.name for path in self._contents())}
        with self._bucket.reaching():
            names = self._lease.confirm(self._watch)
            single = (self.metrics.name, self.recent_metrics.name, *RECORDS[::-1])
            files = [name for name in single if name in names]
            files += [file for name in ours.difference(single) & names for file in bucket.files(name, self._watch)]
            if files:
                home = next(name for number in count(1) if (name := f"previous-{number}") not in names)
                bucket.copy({file: f"{home}/{file}" for file in files}, self._watch, self._limits.hang_timeout)
                bucket.delete([file for file in files if file.endswith((MANIFEST, self.result.name))], self._watch)
                bucket.delete(files, self._watch)
                logger.warning("Starting afresh. What the folder held is now in %s.", self.shown / home)
            self._begin(is_ahead=False)

    def prepare(self, keep: int, checkpoint_bytes: int, *, has_deadline: bool) -> None:
        assert self._uploads
        self._uploads.keep = keep
        self._unsent.add(self._uploads.newest and self.store.read(self._uploads.newest, MANIFEST))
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
        if not (uploads := self._uploads):  # start-up was cut short
            if self._unsent and (names := self._local_checkpoints()):
                raise self._not_safe(f"There was no time to reach {self.shown}.", names[-1], lasting=True)
            return
        uploads.catch_up()
        try:
            if uploads.wait(self._limits.seconds_left() + self.closing_seconds - _LAST_WORDS / 2, self._outage):
                self._unsent.clear()
                return
            cause = f"The last upload to {self.shown} failed: {uploads.error or 'the time limit came first'}."
            lasting = self._limits.seconds_left() < 0
        except LeaseLost as error:
            cause, lasting = str(error), True
        self._gave_up = True
        raise self._not_safe(cause, uploads.unsent, lasting=lasting)

    def send_model(self) -> bool:
        uploads = self._uploads
        assert uploads
        size = sum(path.stat().st_size for path in self.model.rglob("*"))
        if size / uploads.speed > 3 * max(self._limits.seconds_left(), 0.1):  # so the earlier model is left as it is
            return False
        uploads.wants_model = True
        uploads.catch_up()
        sent = uploads.wait(self._limits.seconds_left() + _LAST_WORDS / 2, self._outage)
        uploads.wants_model = False
        return sent

    def record_failure(self, result: Result) -> None:
        """Only the process that holds the lease can."""
        if self._uploads:
            write_result(self.result, result)
            if not self._gave_up:
                self.flush()

    def _not_safe(self, cause: str, unsent: str | None, *, lasting: bool) -> BucketError:
        state = "Its last checkpoint has been uploaded. Run the same command to write the rest."
        if unsent:
            state = (
                f"The newest checkpoint is only on this machine, in {self.checkpoints / unsent}. Run the same command "
                "on this machine, which uploads it."
            )
        return BucketError(f"{cause} {state}", lasting=lasting)

    def _begin(self, *, is_ahead: bool) -> None:
        if self._uploads:
            self._uploads.close()
        if not is_ahead:
            self._unsent.clear()
        self._unsent.hold(self._lease.token)
        if not is_ahead:
            self.fetch()
        self._names = self._bucket.names(self._watch)
        self.stop.unlink(missing_ok=True)
        self._follow_stop(self._names)
        self._open_store(remote := self._remote())
        patience = self._limits.hang_timeout
        self._uploads = Uploads(self, self._client, self._history, self._lease, patience, in_step=not is_ahead)
        for name in self._local_checkpoints()[-1:] if is_ahead else ():
            path = self.checkpoints / name
            if atomic.read_json(path / MANIFEST) != remote.manifest(name) and not find_damage(path):
                self._uploads.offer(path)
        self._uploads.start(next(reversed(remote.names()), None))

    def _is_ahead(self, *, was_last: bool) -> bool:
        """Whether an earlier job here has left more than it could upload, and no job elsewhere has trained since."""
        if not self._unsent or was_last:
            return bool(self._unsent)
        remote = self._remote()
        theirs = re.search(rb'"id": "(\w+)"', self._bucket.read(self.journal.name, self._watch) or b"")
        is_same_run = theirs and theirs[1].decode() == self.read_journal().get("id")
        if is_same_run and all(self._unsent.descends_from(remote.manifest(name)) for name in remote.names()[-1:]):
            return True
        if (ours := self._local_checkpoints()[-1:]) > remote.names()[-1:]:
            logger.warning("%s has changed since this machine saved %s, which is dropped.", self.shown, ours[0])
        return False

    def _refuse_unsafe_protocol(self) -> None:
        if not protocol_of(self._url).holds_runs:
            raise Refusal(
                f"{self._url.protocol}:// cannot hold a run safely, since two jobs could both take it, or a kill could "
                "leave half a file. Give a folder, or a URL that begins with s3://, gs:// or az://."
            )

    def _refuse_strangers_files(self) -> None:
        names = self._bucket.names(self._watch)
        ours = sorted(names & {path.name for path in self._contents()})
        if ours and not any(map(LEASE.fullmatch, names)) and not self._remote().names():
            copy = view_folder(self._url)
            if "jobs" not in copy.read_journal() and not copy.read_result():
                raise not_a_run(self.shown, ours[0])

    def _refuse_strangers(self) -> None:
        """All that the working copy holds is ours."""

    def _committed(self, checkpoint: Path) -> None:
        assert self._uploads
        self._unsent.add(atomic.read_json(checkpoint / MANIFEST))
        self._uploads.offer(checkpoint)
        if not (self.trusted or self._warned) and any(checkpoint.glob("*.pickle")):
            self._warned = True
            logger.warning(
                "Some state of the recipe, an optimizer or a callback is neither tensors nor plain values, so it is "
                "pickled. To resume from %s, you will need --trust-checkpoint (trust_checkpoint=True in Python).",
                self.shown,
            )

    def _follow_stop(self, names: set[str]) -> None:
        if self.stop.name in names:
            self.stop.touch()

    def _let_go(self) -> None:
        uploads, self._uploads = self._uploads, None
        if uploads:
            uploads.close()
            with suppress(RunFailed):
                spare = self._limits.seconds_left() + self.closing_seconds - _LAST_WORDS
                uploads.tidy_up(_for_at_most(min(spare, _LAST_WORDS if self._gave_up else self._outage)))
        watch = _for_at_most(min(max(self._limits.seconds_left() + self.closing_seconds, _LAST_WORDS), 5.0))
        with suppress(BucketError):
            if self._stopped and self.stop.exists():
                self._client.delete([self.stop.name], watch)
        self._lease.release(watch)
        self.store, self._limits = Store(self.checkpoints), Limits()

    @property
    def _outage(self) -> float:
        return min(_OUTAGE_SECONDS, self._limits.hang_timeout)

    def _watch(self) -> None:
        if self._limits.is_signalled() or self._limits.seconds_left() < 0:
            raise CutShort(f"Gave up waiting for {self.shown}.")

    def _remote(self) -> RemoteCheckpoints:
        return RemoteCheckpoints(self._bucket, self._watch, self._limits.hang_timeout)

    def _open_store(self, remote: RemoteCheckpoints) -> None:
        self.store = BucketStore(
            self.checkpoints,
            remote,
            self._committed,
            lambda name: self._uploads.discard(name) if self._uploads else None,
        )

    def _local_checkpoints(self) -> list[str]:
        return sorted(filter(CHECKPOINT.fullmatch, Store(self.checkpoints).list()), key=step_of)

    def _download(self, names: list[str]) -> None:
        self._bucket.download({name: self.path / name for name in names}, self._watch, self._limits.hang_timeout)


def _for_at_most(seconds: float) -> Watch:
    end = monotonic() + seconds

    def watch() -> None:
        if monotonic() > end:
            raise BucketError("there is no time left")

    return watch


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(path, ignore_errors=True)
