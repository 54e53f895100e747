"""Replaces `model/` in a bucket so that a kill leaves a whole model, and the user's own files.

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
    may_replace_card,
    name_aside,
    plan_replacement,
    read_record,
)
from acctrain.folder.replacing import files_below, warn_of_file_kept_aside

MODEL, STAGED = "model", ".model.new"


class RemoteFiles:
    """The files that a folder in a bucket held when it was listed."""

    def __init__(self, bucket: Bucket, folder: str, watch: Watch, patience: float) -> None:
        self._bucket, self._folder, self._watch, self._patience = bucket, folder, watch, patience
        self._sizes = {name.removeprefix(f"{folder}/"): size for name, size in bucket.sizes(folder, watch).items()}

    def names(self) -> list[str]:
        return list(self._sizes)

    def size(self, name: str) -> int | None:
        return self._sizes.get(name)

    def read(self, name: str, start: int, stop: int) -> bytes:
        return self._bucket.read_part(f"{self._folder}/{name}", start, stop, self._watch, self._patience)


class RemoteModel:
    def __init__(self, bucket: Bucket, watch: Watch, patience: float) -> None:
        self._bucket, self._watch, self._patience = bucket, watch, patience

    def download(self, folder: Path) -> None:
        """Fetch the newest whole model into `folder`."""
        staged = self._files(STAGED)
        source, files = (STAGED, staged) if read_record(staged) else (MODEL, self._files(MODEL))
        wanted = {f"{source}/{name}": folder / name for name in files.names() if not name.startswith(".git/")}
        self._bucket.download(wanted, self._watch, self._patience)

    def upload(self, folder: Path) -> bool:
        """Make the export in `folder` the bucket's. Return whether acctrain may write the README there."""
        self._finish_staged()
        there = self._files(MODEL)
        plan = plan_replacement(there, LocalFiles(folder), files_below(folder), is_a_runs=True)
        may_write_card = may_replace_card(there)

        def send(names: Iterable[str], target: str = MODEL) -> None:
            self._bucket.upload({f"{target}/{name}": folder / name for name in names}, self._watch, self._patience)

        touched = {*plan.changed, *plan.stale, *plan.in_the_way} - {CARD}
        if len(touched) <= 1 or not (plan.ours or plan.in_the_way):
            self._replace(plan, there, send)
        else:
            send(plan.new, STAGED)
            self._bucket.write(f"{STAGED}/{RECORD}", plan.record().encode(), self._watch)
            self._finish_staged(plan)
        return may_write_card

    def _finish_staged(self, plan: Replacement | None = None) -> None:
        """Move a whole staged model into `model/`, and delete whatever has been staged."""
        staged = self._files(STAGED)
        if record := read_record(staged):
            there = self._files(MODEL)
            self._replace(plan or plan_replacement(there, staged, record["files"], is_a_runs=True), there, self._copy)
            self._bucket.delete([f"{STAGED}/{RECORD}"], self._watch)
        self._bucket.delete([f"{STAGED}/{name}" for name in staged.names()], self._watch)

    def _replace(self, plan: Replacement, there: Files, put: Callable[[list[str]], None]) -> None:
        """Write the weights last, so that a first model cannot be loaded before it is whole."""
        asides = {name: name_aside(name, list(there.names())) for name in plan.in_the_way}
        copies = {f"{MODEL}/{name}": f"{MODEL}/{aside}" for name, aside in asides.items()}
        self._bucket.copy(copies, self._watch, self._patience)
        for name, aside in asides.items():
            warn_of_file_kept_aside(self._bucket.url / MODEL, name, aside)
        self._bucket.write(f"{MODEL}/{RECORD}", plan.interim_record().encode(), self._watch)
        for are_weights in (False, True):
            put([name for name in plan.changed if name.endswith(WEIGHTS) == are_weights])
        self._bucket.delete([f"{MODEL}/{name}" for name in {*plan.stale, *asides} - plan.new.keys()], self._watch)
        self._bucket.write(f"{MODEL}/{RECORD}", plan.record().encode(), self._watch)

    def _copy(self, names: list[str]) -> None:
        self._bucket.copy({f"{STAGED}/{name}": f"{MODEL}/{name}" for name in names}, self._watch, self._patience)

    def _files(self, folder: str) -> RemoteFiles:
        return RemoteFiles(self._bucket, folder, self._watch, self._patience)
