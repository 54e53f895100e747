"""Checkpoints in a bucket, which cannot rename a folder. One is committed by writing its manifest, last of all.

A step may be saved twice. The files that are to be replaced are then first copied to `.NAME.old`, with the manifest,
and until the new manifest is written, those copies stand in for them.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsspec.callbacks import Callback

from acctrain.bucket.client import Bucket, Watch
from acctrain.checkpoint.manifest import MANIFEST
from acctrain.folder import atomic
from acctrain.folder.layout import CHECKPOINT
from acctrain.folder.store import Store

_FILE = re.compile(r"(manifest|state)\.json|rank-[\d-]+\.(json|safetensors|pickle|pt)")


class RemoteCheckpoints:
    """What the bucket held when it was last listed."""

    def __init__(self, bucket: Bucket, watch: Watch, patience: float) -> None:
        self.bucket, self._watch, self._patience = bucket, watch, patience
        self._files = set(bucket.files("checkpoints", watch))

    def names(self) -> list[str]:
        """The committed ones, oldest first."""
        folders = {path.split("/")[1] for path in self._files if path.endswith(f"/{MANIFEST}")}
        names = {folder.removeprefix(".").removesuffix(".old") for folder in folders}
        return sorted(filter(CHECKPOINT.fullmatch, names), key=step_of)

    def manifest(self, name: str) -> Any:
        return self.read(name, MANIFEST)

    def read(self, name: str, file: str) -> Any:
        with suppress(ValueError):
            return json.loads(self.bucket.read(self._source(name, file), self._watch) or b"null")
        return None

    def download(self, name: str, folder: Path) -> None:
        files = {self._source(name, file): folder / file for file in (*_listed(self.manifest(name)), MANIFEST)}
        self.bucket.download(files, self._watch, self._patience)

    def upload(
        self, folder: Path, name: str, moved: Callback, before_commit: Callable[[], None], arrived: set[str]
    ) -> None:
        """Send the files that have not `arrived` in an earlier try, and then commit."""
        new = _listed(atomic.read_json(folder / MANIFEST))
        old = _listed(self.manifest(name)) if name in self.names() else {}
        same = {file for file in new if new[file] == old.get(file) and self._source(name, file) == _own(name, file)}
        same &= {file for file in new if _own(name, file) in self._files}
        if old:
            self._set_aside(name, sorted(old.keys() & new.keys() - same))
        changed = {_own(name, file): folder / file for file in new.keys() - same}
        self.bucket.upload(changed, self._watch, self._patience, moved, arrived)
        before_commit()
        self.bucket.upload({_own(name, MANIFEST): folder / MANIFEST}, self._watch, self._patience)
        self._files |= {*changed, _own(name, MANIFEST)}
        self._delete(self._files_of(name) - {_own(name, file) for file in (*new, MANIFEST)})

    def discard(self, name: str) -> None:
        self._delete(self._files_of(name))

    def prune(self, keep: int) -> None:
        """What a killed job left half uploaded goes too."""
        folders = {path.split("/")[1].removeprefix(".").removesuffix(".old") for path in self._files}
        for name in set(filter(CHECKPOINT.fullmatch, folders)).difference(self.names()[-keep:]):
            self.discard(name)

    def _source(self, name: str, file: str) -> str:
        is_replaced = _own(name, MANIFEST) not in self._files and _old(name, file) in self._files
        return _old(name, file) if is_replaced else _own(name, file)

    def _set_aside(self, name: str, files: list[str]) -> None:
        if _own(name, MANIFEST) in self._files:  # any copies are of a version before
            self._delete({path for path in self._files if path.startswith(_old(name, ""))})
        for group in (files, [MANIFEST]):
            lacking = [
                file for file in group if _own(name, file) in self._files and _old(name, file) not in self._files
            ]
            self.bucket.copy({_own(name, file): _old(name, file) for file in lacking}, self._watch, self._patience)
            self._files |= {_old(name, file) for file in lacking}
        self._delete({_own(name, MANIFEST)})

    def _files_of(self, name: str) -> set[str]:
        return {path for path in self._files if path.startswith((_own(name, ""), _old(name, "")))}

    def _delete(self, paths: set[str]) -> None:
        manifests = {path for path in paths if path.endswith(f"/{MANIFEST}")}
        for group in (manifests, paths - manifests):
            self.bucket.delete(group, self._watch)
            self._files -= group


class BucketStore(Store):
    """The working copy's checkpoints, and those that the bucket held at the start, which are downloaded on demand."""

    def __init__(
        self, root: Path, remote: RemoteCheckpoints, committed: Callable[[Path], None], damaged: Callable[[str], None]
    ) -> None:
        super().__init__(root)
        self._remote, self._committed, self._damaged = remote, committed, damaged
        self._far = set(remote.names()).difference(super().list())

    def list(self) -> list[str]:
        return [*self._far.union(super().list())]

    def committed(self, name: str) -> None:
        self._far.discard(name)
        self._committed(self._root / name)

    def get(self, name: str) -> Path:
        if name in self._far:
            with self._remote.bucket.reaching(), atomic.new_folder(self._root / name) as folder:
                self._remote.download(name, folder)
            self._far.discard(name)
        return self._root / name

    def read(self, name: str, file: str) -> Any:
        with self._remote.bucket.reaching():
            return self._remote.read(name, file) if name in self._far else super().read(name, file)

    def delete(self, name: str) -> None:
        """The bucket's own are pruned only once a newer one has arrived there."""
        if name in self._far:
            self._far.remove(name)
        else:
            super().delete(name)

    def rename(self, name: str, new_name: str) -> None:
        super().rename(name, new_name)
        self._damaged(name)


def step_of(name: str) -> int:
    return int(name.removeprefix("step-"))


def _listed(manifest: Any) -> dict[str, Any]:
    """A manifest from a bucket may name anything, so only our own kinds of file count."""
    files = manifest.get("files") if isinstance(manifest, dict) else None
    return {name: entry for name, entry in files.items() if _FILE.fullmatch(name)} if isinstance(files, dict) else {}


def _own(name: str, file: str) -> str:
    return f"checkpoints/{name}/{file}"


def _old(name: str, file: str) -> str:
    return f"checkpoints/.{name}.old/{file}"
