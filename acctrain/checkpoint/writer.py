"""Writing checkpoints: a snapshot in the training thread, then everything slow in the background."""

import json
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from acctrain.checkpoint import format
from acctrain.checkpoint.catalog import Catalog, checkpoint_name
from acctrain.checkpoint.tensors import Snapshots
from acctrain.errors import RunFailed
from acctrain.parallel.group import ProcessGroup


class CheckpointWriter:
    def __init__(
        self, catalog: Catalog, group: ProcessGroup, writers: int, keep: int, validate: Callable[[dict[str, Any]], None]
    ) -> None:
        """The first `writers` ranks write a file each. `validate` sees each snapshot. Every rank must call it."""
        self._catalog, self._group, self._writers, self._keep, self._validate = catalog, group, writers, keep, validate
        self._parts = group.new_store()  # where the other ranks' threads say what they have written
        self._snapshots = Snapshots()
        self._saves = 0
        self._thread: threading.Thread | None = None
        self._landed = threading.Event()  # the checkpoint is safe, though older ones may still be being deleted
        self._closed = False
        self._error: Exception | None = None
        self._committed: list[str] = []
        self.seconds = self._pruning = 0.0  # that the last checkpoint took

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def save(self, step: int, collect: Callable[[], Mapping[str, Any]], *, background: bool) -> None:
        """Store the named state that `collect` returns. Every rank must call it."""
        self.wait()
        start, entries = time.monotonic(), collect()
        self._saves += 1
        if self._group.rank >= self._writers:
            return
        summary, tree = format.split(entries)
        self._landed.clear()
        self._in_background(self._write, checkpoint_name(step), self._snapshots.take(tree, background), summary, start)
        if not background:
            self._landed.wait()
            if self._error:
                raise self._error

    def warm_up(self, entries: Mapping[str, Any]) -> None:
        """Fault the snapshot's memory in while training goes on, so that the first save is as quick as later ones."""
        if self._group.rank < self._writers and self._thread is None:
            self._in_background(self._snapshots.take, entries, True)

    def wait(self) -> None:
        with self._group.heartbeat.untimed():
            if self._thread:
                self._thread.join()
        if self._error:
            raise self._error

    def take_committed(self) -> list[str]:
        """On rank 0: the checkpoints that have been committed since the last call."""
        if self._error:
            raise self._error
        return [self._committed.pop(0) for _ in range(len(self._committed))]

    def close(self) -> None:
        """Let a checkpoint that is under way land, even when the run has failed, unless it lacks others' parts."""
        self._closed = True
        if self._thread:
            self._thread.join()

    def _in_background(self, work: Callable[..., Any], *arguments: Any) -> None:
        self._thread = threading.Thread(target=work, args=arguments)
        self._thread.start()

    def _write(self, name: str, tree: dict[str, Any], summary: str, start: float) -> None:
        rank = self._group.rank
        try:
            self._validate(tree)
            with self._catalog.store.put(name, commit=not rank) as folder:
                files = format.write_rank(folder, rank, tree)
                if not rank:
                    for other in range(1, self._writers):
                        files |= self._await_part(other)
                    format.write_summary(folder, summary, files)
            if rank:
                self._parts.set(f"{self._saves}/{rank}", json.dumps(files))
            else:
                self.seconds = time.monotonic() - start + self._pruning
                self._committed.append(name)
                self._landed.set()
                start = time.monotonic()
                self._catalog.prune(self._keep)
                self._pruning = time.monotonic() - start
        except Exception as error:
            self._error = _explained(error, self._catalog.folder.checkpoints / name)
            if rank:
                self._parts.set(f"{self._saves}/{rank}", json.dumps(str(self._error)))
        finally:
            self._landed.set()

    def _await_part(self, rank: int) -> dict[str, Any]:
        while not self._parts.check([key := f"{self._saves}/{rank}"]):
            if self._closed:
                raise RunFailed(f"Rank {rank} did not write its part of the checkpoint.")
            time.sleep(0.02)
        if isinstance(part := json.loads(self._parts.get(key)), str):
            raise RunFailed(part)
        return part


def _explained(error: Exception, path: Path) -> Exception:
    # torch.save reports a failed write as an error of its own, with the real one behind it. safetensors has only words.
    cause = next((cause for cause in (error, error.__context__) if isinstance(cause, OSError | SafetensorError)), None)
    if cause is None:
        return error
    failure = RunFailed(
        f"Could not write the checkpoint {path}: {getattr(cause, 'strerror', cause)}. Earlier checkpoints are intact. "
        "Free some disk space or fix the folder's permissions, then run the same command."
    )
    failure.__cause__ = cause
    return failure
