"""This module keeps checkpoints in a bucket, which cannot rename a folder, so writing the manifest last commits one.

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
    """This class reads and writes a bucket's checkpoints. It lists them once, and then tracks its own changes."""

    def __init__(self, bucket: Bucket, watch: Watch, timeout: float) -> None:
        self.bucket = bucket
        self._watch = watch
        self._timeout = timeout
        self._files = set(bucket.files("checkpoints", watch))

    def names(self) -> list[str]:
        """Return the names of the committed checkpoints, oldest first."""
        folders = {path.split("/")[1] for path in self._files if path.endswith(f"/{MANIFEST}")}
        names = {folder.removeprefix(".").removesuffix(".old") for folder in folders}
        return sorted(filter(CHECKPOINT.fullmatch, names), key=step_of)

    def manifest(self, name: str) -> Any:
        return self.read(name, MANIFEST)

    def read(self, name: str, file: str) -> Any:
        """Return the value of a checkpoint's JSON file, or None if it is missing or unreadable."""
        with suppress(json.JSONDecodeError, UnicodeDecodeError):
            return json.loads(self.bucket.read(self._source(name, file), self._watch) or b"null")
        return None

    def download(self, name: str, folder: Path) -> None:
        files = {self._source(name, file): folder / file for file in (*_listed_files(self.manifest(name)), MANIFEST)}
        self.bucket.download(files, self._watch, self._timeout)

    def upload(
        self, folder: Path, name: str, moved: Callback, before_commit: Callable[[], None], arrived: set[str]
    ) -> None:
        """Upload the files that have not `arrived` in an earlier try, and then commit the checkpoint."""
        new = _listed_files(atomic.read_json(folder / MANIFEST))
        old = _listed_files(self.manifest(name)) if name in self.names() else {}
        same = {
            file
            for file in new
            if new[file] == old.get(file)
            and _path(name, file) in self._files
            and self._source(name, file) == _path(name, file)
        }
        if old:
            self._back_up(name, sorted(old.keys() & new.keys() - same))
        changed = {_path(name, file): folder / file for file in new.keys() - same}
        self.bucket.upload(changed, self._watch, self._timeout, moved, arrived)
        before_commit()
        self.bucket.upload({_path(name, MANIFEST): folder / MANIFEST}, self._watch, self._timeout)
        self._files |= {*changed, _path(name, MANIFEST)}
        self._delete(self._files_of(name) - {_path(name, file) for file in (*new, MANIFEST)})

    def discard(self, name: str) -> None:
        self._delete(self._files_of(name))

    def prune(self, keep: int) -> None:
        """Delete all but the newest `keep` checkpoints, and any that a killed job left half uploaded. 0 keeps all."""
        folders = {path.split("/")[1].removeprefix(".").removesuffix(".old") for path in self._files}
        for name in set(filter(CHECKPOINT.fullmatch, folders)).difference(self.names()[-keep:]):
            self.discard(name)

    def _source(self, name: str, file: str) -> str:
        """Return the path to read a checkpoint's file from, which is its backup while it is being replaced."""
        is_replaced = _path(name, MANIFEST) not in self._files and _backup_path(name, file) in self._files
        return _backup_path(name, file) if is_replaced else _path(name, file)

    def _back_up(self, name: str, files: list[str]) -> None:
        """Back up `files` and then the manifest, and delete the manifest, so that readers use the backups."""
        if _path(name, MANIFEST) in self._files:  # any backups are of an earlier version
            self._delete({path for path in self._files if path.startswith(_backup_path(name, ""))})
        for group in (files, [MANIFEST]):
            lacking = [
                file
                for file in group
                if _path(name, file) in self._files and _backup_path(name, file) not in self._files
            ]
            backups = {_path(name, file): _backup_path(name, file) for file in lacking}
            self.bucket.copy(backups, self._watch, self._timeout)
            self._files.update(backups.values())
        self._delete({_path(name, MANIFEST)})

    def _files_of(self, name: str) -> set[str]:
        return {path for path in self._files if path.startswith((_path(name, ""), _backup_path(name, "")))}

    def _delete(self, paths: set[str]) -> None:
        """Delete the manifests first, so that no checkpoint looks committed while it lacks files."""
        manifests = {path for path in paths if path.endswith(f"/{MANIFEST}")}
        for group in (manifests, paths - manifests):
            self.bucket.delete(group, self._watch)
            self._files -= group


class BucketStore(Store):
    """This store holds the working copy's checkpoints, and downloads on demand those that the bucket had at first."""

    def __init__(
        self, root: Path, remote: RemoteCheckpoints, on_commit: Callable[[Path], None], on_damage: Callable[[str], None]
    ) -> None:
        super().__init__(root)
        self._remote = remote
        self._on_commit = on_commit
        self._on_damage = on_damage
        self._remote_only = set(remote.names()).difference(super().list())

    def list(self) -> list[str]:
        return [*self._remote_only.union(super().list())]

    def committed(self, name: str) -> None:
        self._remote_only.discard(name)
        self._on_commit(self._root / name)

    def get(self, name: str) -> Path:
        if name in self._remote_only:
            with self._remote.bucket.reaching(), atomic.new_folder(self._root / name) as folder:
                self._remote.download(name, folder)
            self._remote_only.discard(name)
        return self._root / name

    def read(self, name: str, file: str) -> Any:
        with self._remote.bucket.reaching():
            return self._remote.read(name, file) if name in self._remote_only else super().read(name, file)

    def delete(self, name: str) -> None:
        """Delete a checkpoint locally. The bucket's copy is pruned only once a newer one has arrived there."""
        if name in self._remote_only:
            self._remote_only.remove(name)
        else:
            super().delete(name)

    def rename(self, name: str, new_name: str) -> None:
        super().rename(name, new_name)
        self._on_damage(name)


def step_of(name: str) -> int:
    return int(name.removeprefix("step-"))


def _listed_files(manifest: Any) -> dict[str, Any]:
    """Return a manifest's entries for acctrain's own kinds of file, since one from a bucket may name anything."""
    files = manifest.get("files") if isinstance(manifest, dict) else None
    return {name: entry for name, entry in files.items() if _FILE.fullmatch(name)} if isinstance(files, dict) else {}


def _path(name: str, file: str) -> str:
    return f"checkpoints/{name}/{file}"


def _backup_path(name: str, file: str) -> str:
    return f"checkpoints/.{name}.old/{file}"
