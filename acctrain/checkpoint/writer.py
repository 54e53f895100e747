"""Write checkpoints: take a snapshot in the training thread, then do everything slow in the background."""

import json
import logging
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from acctrain.checkpoint import format
from acctrain.checkpoint.catalog import Catalog, checkpoint_name
from acctrain.checkpoint.relay import Relay
from acctrain.checkpoint.snapshots import Snapshot, Snapshots, in_place
from acctrain.config.units import format_duration
from acctrain.errors import RunFailed
from acctrain.folder.growth import bytes_in
from acctrain.parallel.group import ProcessGroup

logger = logging.getLogger(__name__)


class CheckpointWriter:
    """This writes a job's checkpoints in a background thread, one at a time, and prunes the old ones."""

    def __init__(
        self,
        catalog: Catalog,
        group: ProcessGroup,
        writers: int,
        keep: int,
        validate: Callable[[dict[str, Any]], None],
        patience: float,
        snapshots: Snapshots,
    ) -> None:
        """Set up the first `writers` ranks to write files. `validate` sees each snapshot. Every rank must call it.

        A write that adds no byte for `patience` seconds has hung.
        """
        self._rank = group.rank
        self._hang_timeout = patience
        self._writing: str | None = None
        self._size = 0
        self._checked_at = 0.0
        self._grew_at = 0.0
        self._catalog = catalog
        self._group = group
        self._writers = writers
        self._keep = keep
        self._validate = validate
        self._parts = group.new_store()  # where the other ranks' threads say what they have written
        self._relay = Relay(catalog.folder, group, "writing")
        self.store = self._relay.store
        self._snapshots = snapshots
        self._saves = 0
        self._thread: threading.Thread | None = None
        self._finished = threading.Event()  # set once the checkpoint is safe, even if pruning is still under way
        self._closed = False
        self._error: Exception | None = None
        self._has_raised = False
        self._committed: list[str] = []
        self.seconds = 0.0  # how long the last checkpoint took
        self._pruning_seconds = 0.0

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def save(self, step: int, collect: Callable[[], Mapping[str, Any]], *, background: bool) -> None:
        """Store the named state that `collect` returns. Every rank must call it."""
        self.wait()
        start = time.monotonic()
        entries = collect()
        self._saves += 1
        if self._rank >= self._writers:
            return
        summary, tree = format.split(entries)
        self._finished.clear()
        snapshot = self._snapshots.take(tree) if background else in_place(tree)
        self._in_background(self._write, checkpoint_name(step), snapshot, summary, start)
        self._writing = checkpoint_name(step)
        if not background:
            self._wait_for(self._finished.wait)

    def save_after_failure(self, step: int, entries: Mapping[str, Any]) -> str | None:
        """Save without a collective, and return the new checkpoint's name, or None if none was written.

        Where one rank holds all the state, any rank may stand in for rank 0.
        """
        if self._error:  # it may well be the failure
            return None
        self.wait()
        if self._writers == 1:
            self._rank = 0
            self.store = self._catalog.store
        if self._writing == checkpoint_name(step):
            return None
        if self._writers == 1 and max(self._catalog.names(), default=0) >= step:
            return None
        self._saves = -1  # The ranks may have begun different numbers of saves.
        self.save(step, lambda: entries, background=False)
        return self._writing

    def warm_up(self, entries: Mapping[str, Any]) -> None:
        """Fault the snapshot's memory in while training goes on, so that the first save is as quick as later ones."""
        if self._rank < self._writers and self._thread is None:
            self._in_background(self._snapshots.reserve, format.split(entries)[1])

    def wait(self) -> None:
        self._wait_for(self._has_ended)

    def take_committed(self) -> list[str]:
        """Return the checkpoints that have been committed since the last call. Only rank 0 has any."""
        self._check()
        return [self._committed.pop(0) for _ in range(len(self._committed))]

    def close(self) -> None:
        """Let a checkpoint that is under way finish, even after a failure, unless it lacks other ranks' parts."""
        self._closed = True
        if not self._has_raised:  # an error may have come since the last look, as in pruning after the last save
            try:
                self.wait()
            except Exception as error:
                if not self._rank:
                    logger.warning("%s", error)
        self._relay.close()

    def _has_ended(self, seconds: float) -> bool:
        if self._thread:
            self._thread.join(seconds)
        return not self.busy

    def _wait_for(self, happened: Callable[[float], bool]) -> None:
        while not happened(0.1):
            self._group.heartbeat.beat()
            self._check()
        self._check()

    def _check(self) -> None:
        """Raise the write's error, if any. Only rank 0 looks for a hang: its folder grows with every rank's part."""
        now = time.monotonic()
        if self.busy and not self._rank and now - self._checked_at > min(self._hang_timeout / 4, 1.0):
            size = bytes_in(self._catalog.folder.checkpoints)
            self._checked_at = now
            if size != self._size:
                self._size = size
                self._grew_at = now
            elif now - self._grew_at > self._hang_timeout:
                self._error = RunFailed(
                    f"Writing a checkpoint to {self._catalog.folder.checkpoints} has been stuck for "
                    f"{format_duration(self._hang_timeout)}. Earlier checkpoints are intact. If the disk is only slow, "
                    "raise hang_timeout.",
                    "hang",
                )
        if self._error:
            self._has_raised = True
            raise self._error

    def _in_background(self, work: Callable[..., Any], *arguments: Any) -> None:
        self._thread = threading.Thread(target=work, args=arguments, daemon=True)
        self._checked_at = self._grew_at = time.monotonic()
        self._thread.start()

    def _write(self, name: str, snapshot: Snapshot, summary: str, start: float) -> None:
        rank = self._rank
        tree = snapshot.tree
        try:
            snapshot.await_arrival()
            self._validate(tree)
            with self.store.put(name, commit=not rank) as folder:
                files = format.write_rank(folder, rank, tree)
                if not rank:
                    for other in range(1, self._writers):
                        files |= self._await_part(other, folder)
                    format.write_summary(folder, summary, files)
                    self._catalog.folder.sync_metrics()
            if rank:
                self._parts.set(f"{self._saves}/{rank}", json.dumps(files))
                if rank in self._relay.far:
                    self._relay.send(folder, files, 0)
                    for file in files:
                        (folder / file).unlink()
            else:
                self.seconds = time.monotonic() - start + self._pruning_seconds
                self._committed.append(name)
                self._finished.set()
                self._prune()
        except Exception as error:
            self._error = _explained(error, self._catalog.folder.checkpoints / name)
            if rank:
                self._parts.set(f"{self._saves}/{rank}", json.dumps(str(self._error)))
        finally:
            self._finished.set()

    def _prune(self) -> None:
        start = time.monotonic()
        try:
            self._catalog.prune(self._keep)
        except OSError as error:
            self._error = RunFailed(
                f"Could not delete an old checkpoint in {self._catalog.folder.checkpoints}: {error.strerror or error}. "
                "The newest one is intact. Fix the folder's permissions, or delete the old one yourself."
            )
        self._pruning_seconds = time.monotonic() - start

    def _await_part(self, rank: int, folder: Path) -> dict[str, Any]:
        key = f"{self._saves}/{rank}"
        while not self._parts.check([key]):
            if self._closed:
                raise RunFailed(f"Rank {rank} did not write its part of the checkpoint.")
            time.sleep(0.02)
        part = json.loads(self._parts.get(key))
        if isinstance(part, str):
            raise RunFailed(part)
        if rank in self._relay.far:
            self._relay.receive(folder, {name: file["size"] for name, file in part.items()}, rank)
        return part


def _explained(error: Exception, path: Path) -> Exception:
    # torch.save wraps a failed write's OSError in an error of its own. safetensors gives only a message.
    cause = next((cause for cause in (error, error.__context__) if isinstance(cause, OSError | SafetensorError)), None)
    if cause is None:
        return error
    failure = RunFailed(
        f"Could not write the checkpoint {path}: {getattr(cause, 'strerror', cause)}. Earlier checkpoints are intact. "
        "Free some disk space or fix the folder's permissions, then run the same command."
    )
    failure.__cause__ = cause
    return failure
