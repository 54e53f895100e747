"""This module replaces `model/` in a bucket so that a kill leaves a whole model, and the user's own files.

A store replaces one object in one step, which is enough when only one file changes. Otherwise the new model is first
uploaded to `.model.new/`, with its record last, and then copied over inside the store. Until that has ended, readers
take it from there.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

from acctrain.bucket.client import Bucket, Watch
from acctrain.folder.ownership import (
    CARD,
    RECORD,
    WEIGHTS,
    Files,
    LocalFiles,
    Replacement,
    backup_name,
    may_replace_card,
    plan_replacement,
    read_record,
)
from acctrain.folder.replacing import files_below, warn_of_backup

MODEL = "model"
STAGED = ".model.new"


class RemoteFiles:
    """This class gives the `Files` of a folder in a bucket, as they were when it was listed."""

    def __init__(self, bucket: Bucket, folder: str, watch: Watch, timeout: float) -> None:
        self._bucket = bucket
        self._folder = folder
        self._watch = watch
        self._timeout = timeout
        self._sizes = {name.removeprefix(f"{folder}/"): size for name, size in bucket.sizes(folder, watch).items()}

    def names(self) -> list[str]:
        return list(self._sizes)

    def size(self, name: str) -> int | None:
        return self._sizes.get(name)

    def read(self, name: str, start: int, stop: int) -> bytes:
        return self._bucket.read_part(f"{self._folder}/{name}", start, stop, self._watch, self._timeout)


class RemoteModel:
    """This class uploads and downloads the `model/` folder of a run in a bucket."""

    def __init__(self, bucket: Bucket, watch: Watch, timeout: float) -> None:
        self._bucket = bucket
        self._watch = watch
        self._timeout = timeout

    def download(self, folder: Path) -> None:
        """Fetch the newest whole model into `folder`."""
        staged = self._files(STAGED)
        source = STAGED if read_record(staged) else MODEL
        files = staged if source == STAGED else self._files(MODEL)
        wanted = {f"{source}/{name}": folder / name for name in files.names() if not name.startswith(".git/")}
        self._bucket.download(wanted, self._watch, self._timeout)

    def upload(self, folder: Path) -> bool:
        """Make the export in `folder` the bucket's. Return whether acctrain may write the README there."""
        self._finish_staged()
        existing = self._files(MODEL)
        plan = plan_replacement(existing, LocalFiles(folder), files_below(folder), in_run_folder=True)
        may_write_card = may_replace_card(existing)

        def send(names: Iterable[str], target: str = MODEL) -> None:
            self._bucket.upload({f"{target}/{name}": folder / name for name in names}, self._watch, self._timeout)

        touched = {*plan.changed, *plan.stale, *plan.in_the_way} - {CARD}
        if len(touched) <= 1 or not (plan.ours or plan.in_the_way):
            self._replace(plan, existing, send)
        else:
            send(plan.new, STAGED)
            self._bucket.write(f"{STAGED}/{RECORD}", plan.record().encode(), self._watch)
            self._finish_staged(plan)
        return may_write_card

    def _finish_staged(self, plan: Replacement | None = None) -> None:
        """Move a whole staged model into `model/`, and delete whatever has been staged."""
        staged = self._files(STAGED)
        if record := read_record(staged):
            existing = self._files(MODEL)
            self._replace(
                plan or plan_replacement(existing, staged, record["files"], in_run_folder=True), existing, self._copy
            )
            self._bucket.delete([f"{STAGED}/{RECORD}"], self._watch)
        self._bucket.delete([f"{STAGED}/{name}" for name in staged.names()], self._watch)

    def _replace(self, plan: Replacement, existing: Files, put: Callable[[list[str]], None]) -> None:
        """Carry out `plan`. The weights go last, so that a first model cannot be loaded before it is whole."""
        backups = {name: backup_name(name, list(existing.names())) for name in plan.in_the_way}
        copies = {f"{MODEL}/{name}": f"{MODEL}/{backup}" for name, backup in backups.items()}
        self._bucket.copy(copies, self._watch, self._timeout)
        for name, backup in backups.items():
            warn_of_backup(self._bucket.url / MODEL, name, backup)
        self._bucket.write(f"{MODEL}/{RECORD}", plan.interim_record().encode(), self._watch)
        put([name for name in plan.changed if not name.endswith(WEIGHTS)])
        put([name for name in plan.changed if name.endswith(WEIGHTS)])
        self._bucket.delete([f"{MODEL}/{name}" for name in {*plan.stale, *backups} - plan.new.keys()], self._watch)
        self._bucket.write(f"{MODEL}/{RECORD}", plan.record().encode(), self._watch)

    def _copy(self, names: list[str]) -> None:
        self._bucket.copy({f"{STAGED}/{name}": f"{MODEL}/{name}" for name in names}, self._watch, self._timeout)

    def _files(self, folder: str) -> RemoteFiles:
        return RemoteFiles(self._bucket, folder, self._watch, self._timeout)
