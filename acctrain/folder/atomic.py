"""This module makes writes that a kill or a full disk cannot leave half done."""

import json
import math
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON, in which a number that is not finite becomes null."""

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: clean(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [clean(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(clean(value), indent=indent, default=str)


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    """Replace a file in one step. If `durable`, its contents are flushed to the disk first."""
    partial = _sibling(path, "partial")
    try:
        partial.write_text(text, encoding="utf-8")
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    write_text(path, to_json(value, indent=2) + "\n", durable=durable)


def read_json(path: Path) -> Any:
    """Return the file's value, or None if it is missing or is not JSON."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def staging(path: Path) -> Path:
    """Return the temporary path at which the folder `path` is built."""
    return _sibling(path, "partial")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which takes the place of `path` once it is complete and on the disk."""
    partial = staging(path)
    old = _sibling(path, "old")
    partial.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        for item in [*partial.rglob("*"), partial]:
            if not item.is_symlink() and (item.is_file() or item.is_dir()):
                sync(item)
        if path.exists():
            _delete(old)
            path.rename(old)
        partial.rename(path)
        sync(path.parent)
    finally:
        _delete(partial)
        _delete_or_restore(old)


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file a second name, or copy it where the file system has no hard links."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def remove_folder(path: Path) -> None:
    """Take a folder away in one step, so that a kill leaves no half of it under its name."""
    shutil.rmtree(path.rename(_sibling(path, "removed.partial")), ignore_errors=True)


def recover(path: Path) -> None:
    """Tidy up after a job that was killed while it wrote `path`, whose name may be a pattern."""
    for old in path.parent.glob(_sibling(path, "old").name):
        _delete_or_restore(old)
    for partial in path.parent.glob(staging(path).name):
        if partial.is_dir():
            _delete(partial)
        else:
            partial.unlink()


def _delete_or_restore(old: Path) -> None:
    """Delete a folder that has been replaced, or put it back if its replacement never arrived."""
    path = old.with_name(old.stem.removeprefix("."))
    if path.exists():
        _delete(old)
    elif old.exists():
        old.rename(path)


def _delete(folder: Path) -> None:
    """Delete a folder if it is there, even one with read-only folders in it, as git-annex makes them."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists() and not folder.is_symlink():
        for parent, _, _ in os.walk(folder):
            with suppress(OSError):
                os.chmod(parent, 0o700)
        shutil.rmtree(folder, ignore_errors=True)


def _sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def follow_umask(folder: Path) -> None:
    """Give the folder's private files the umask's mode. safetensors leaves files that only their owner may read."""
    probe = folder / ".mode"  # Reading the mask with `os.umask` would change it under other threads.
    probe.mkdir()
    allowed = probe.stat().st_mode & 0o777
    probe.rmdir()
    for path in folder.rglob("*"):
        status = path.lstat()
        if status.st_mode == stat.S_IFREG | 0o600 and status.st_nlink == 1:
            with suppress(OSError):  # as on a file system that has no modes
                path.chmod(allowed & 0o666)
