"""A run's files other than its checkpoints, from the working copy to the bucket."""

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
"""The folder in the working copy that holds what is being sent."""
RECORDS = ("run.json", "config.yaml", "tables.json", "result.json")
"""The files that are small whatever the run's length."""


class Mirror:
    def __init__(
        self, folder: RunFolder, bucket: Bucket, history: RemoteHistory, patience: float, *, in_step: bool
    ) -> None:
        """`in_step` says that the working copy's records have just come from the bucket."""
        self._folder, self._bucket, self._history, self._patience = folder, bucket, history, patience
        self._sent = {name: self._stamp(name) if in_step else () for name in (*RECORDS, folder.metrics.name)}

    def is_behind(self) -> bool:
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
        """The result says that all else is there, so it goes last."""
        self.send_records(checkpoint, watch)
        self.send_metrics(watch)
        self._send(self._extras(), checkpoint, watch)
        if with_result:
            self._send([self._folder.result.name], checkpoint, watch)

    def resend_journal(self) -> None:
        self._sent[self._folder.journal.name] = ()

    def send_model(self, watch: Watch) -> None:
        if RemoteModel(self._bucket, watch, self._patience).upload(self._folder.model):
            self._sent["model/README.md"] = self._stamp("model/README.md")
        else:  # the bucket's is the user's own
            self._sent.pop("model/README.md", None)

    def _extras(self) -> list[str]:
        card = ["model/README.md"] * ("model/README.md" in self._sent)  # it is written after the last evaluation
        return [*card, *(self._name(path) for path in self._folder.trackers.rglob("*") if path.is_file())]

    def _send(self, names: Iterable[str], checkpoint: str | None, watch: Watch) -> None:
        changed = self._changed(names)
        # A file that grows while it is sent would break the request's length.
        copies = {name: copy for name in changed if (copy := self._copy(name, checkpoint))}
        self._bucket.delete(changed.keys() - copies.keys(), watch)
        self._bucket.upload(copies, watch, self._patience)
        self._sent |= changed

    def _changed(self, names: Iterable[str]) -> dict[str, tuple[int, ...] | None]:
        return {name: stamp for name in names if (stamp := self._stamp(name)) != self._sent.get(name)}

    def _stamp(self, name: str) -> tuple[int, ...] | None:
        with suppress(FileNotFoundError):
            status = (self._folder.path / name).stat()
            return status.st_size, status.st_mtime_ns, status.st_ino
        return None

    def _copy(self, name: str, checkpoint: str | None) -> Path | None:
        (copy := self._folder.path / OUTBOX / "records" / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(self._folder.path / name, copy)
        except FileNotFoundError:
            return None
        if name == self._folder.journal.name:  # it must not tell of a checkpoint that only this machine has
            copy.write_text(json.dumps((atomic.read_json(copy) or {}) | {"checkpoint": checkpoint}, indent=2))
        return copy

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder.path).as_posix()
