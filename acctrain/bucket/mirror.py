"""This module uploads a run's files, other than its checkpoints, from the working copy to the bucket."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from acctrain.bucket.client import Bucket, Watch
from acctrain.bucket.history import RemoteHistory
from acctrain.bucket.model import RemoteModel
from acctrain.folder import atomic
from acctrain.folder.layout import RunFolder

OUTBOX = ".outbox"
"""This folder of the working copy holds what is being sent."""
RECORDS = ("run.json", "config.yaml", "tables.json", "sweep.json", "result.json")
"""These files are small whatever the run's length."""
_CARD = "model/README.md"


class Mirror:
    """A mirror uploads the records, the metrics, the trackers' files and the model when they have changed."""

    def __init__(
        self, folder: RunFolder, bucket: Bucket, history: RemoteHistory, timeout: float, *, in_sync: bool
    ) -> None:
        """Create the mirror. `in_sync` says that the working copy's records have just come from the bucket."""
        self._folder = folder
        self._bucket = bucket
        self._history = history
        self._timeout = timeout
        self._sent = {name: self._stamp(name) if in_sync else () for name in (*RECORDS, folder.metrics.name)}

    def is_behind(self) -> bool:
        """Return whether any file has changed since it was last sent."""
        return bool(self._changed([*RECORDS, self._folder.metrics.name, *self._extras()]))

    def send_records(self, checkpoint: str | None, watch: Watch) -> None:
        """Send what has to be there before a checkpoint or a model is. `checkpoint` is the bucket's newest."""
        journal, *others, result = RECORDS
        if self._changed([result]):
            self._bucket.delete([result], watch)
            self._sent[result] = None
        self._send([journal], checkpoint, watch)  # It marks the folder as a run's.
        self._send(others, checkpoint, watch)

    def send_metrics(self, watch: Watch) -> None:
        if changed := self._changed([self._folder.metrics.name]):
            if self._folder.metrics.exists():
                self._history.send(self._bucket, watch)
            self._sent |= changed

    def send_all(self, checkpoint: str | None, watch: Watch, *, with_result: bool) -> None:
        """Send all the files that have changed. The result goes last, since it says that all else is there."""
        self.send_records(checkpoint, watch)
        self.send_metrics(watch)
        self._send(self._extras(), checkpoint, watch)
        if with_result:
            self._send([self._folder.result.name], checkpoint, watch)

    def mark_journal_unsent(self) -> None:
        self._sent[self._folder.journal.name] = ()

    def send_model(self, watch: Watch) -> None:
        if RemoteModel(self._bucket, watch, self._timeout).upload(self._folder.model):
            self._sent[_CARD] = self._stamp(_CARD)
        else:  # the bucket's README is the user's own
            self._sent.pop(_CARD, None)

    def _extras(self) -> list[str]:
        """Return the names of the trackers' files, and of the model card if acctrain may write it."""
        card = [_CARD] if _CARD in self._sent else []  # it is written after the last evaluation
        return [*card, *(self._name(path) for path in self._folder.trackers.rglob("*") if path.is_file())]

    def _send(self, names: Iterable[str], checkpoint: str | None, watch: Watch) -> None:
        changed = self._changed(names)
        # A file that grows while it is sent would break the request's length.
        copies = {name: copy for name in changed if (copy := self._copy_to_outbox(name, checkpoint))}
        self._bucket.delete(changed.keys() - copies.keys(), watch)
        self._bucket.upload(copies, watch, self._timeout)
        self._sent |= changed

    def _changed(self, names: Iterable[str]) -> dict[str, tuple[int, ...] | None]:
        """Return the current stamp of each of these files that has changed since it was sent."""
        return {name: stamp for name in names if (stamp := self._stamp(name)) != self._sent.get(name)}

    def _stamp(self, name: str) -> tuple[int, ...] | None:
        """Return a value that changes when the file does, or None if there is no such file."""
        with suppress(FileNotFoundError):
            status = (self._folder.path / name).stat()
            return status.st_size, status.st_mtime_ns, status.st_ino
        return None

    def _copy_to_outbox(self, name: str, checkpoint: str | None) -> Path | None:
        """Copy a file into the outbox and return the copy, or None if there is no such file."""
        copy = self._folder.path / OUTBOX / "records" / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(self._folder.path / name, copy)
        except FileNotFoundError:
            return None
        if name == self._folder.journal.name:  # it must not tell of a checkpoint that only this machine has
            journal = atomic.read_json(copy) or {}
            copy.write_text(json.dumps(journal | {"checkpoint": checkpoint}, indent=2))
        return copy

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder.path).as_posix()
