"""This module remembers which runs this user has trained, and which prediction files acctrain has written for them.

The notes are kept in the user's home. In a run folder they would travel with a copy, which could then vouch for itself.
Losing them is harmless: a command then asks for `--trust-checkpoint` or `--overwrite`.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from acctrain.folder.atomic import read_json, write_json
from acctrain.folder.layout import RunFolder


def note_own_run(folder: RunFolder, recipe: str, code: Iterable[str]) -> None:
    """Note that the user has run the recipe of this reference in this folder, with the `code` that its fields name."""
    for key in _keys(folder):
        _write("run", key, {"recipe": _resolved(recipe), "code": [_resolved(reference) for reference in code]})


def is_own_run(folder: RunFolder, reference: str | None = None) -> bool:
    """Return whether the user has trained in this very folder, and with this recipe or other code if one is given."""
    notes = filter(None, (_read("run", key) for key in _keys(folder)))
    return any(
        reference is None or _resolved(reference) in [note.get("recipe"), *note.get("code", ())] for note in notes
    )


def note_own_file(path: Path) -> None:
    _write("file", str(path.resolve()), _describe(path))


def may_replace_file(path: Path) -> bool:
    """Return whether nothing would be lost: the file is missing, is empty, or is just as acctrain wrote it."""
    size = path.stat().st_size if path.is_file() else 0
    if not size:
        return True
    note = _read("file", str(path.resolve()))
    return note.get("size") == size and note == _describe(path)


def _keys(folder: RunFolder) -> list[str]:
    """Return the keys of a run, each its id and a place. Its inode survives a rename, and its path a new mount."""
    run_id = folder.read_journal().get("id")
    if not run_id:
        return []
    places = [folder.shown] if folder.is_remote else [folder.path.resolve(), folder.path.stat().st_ino]
    return [f"{run_id} {place}" for place in places]


def _resolved(recipe: str) -> str:
    """Return a recipe's reference with its file, if it names one, made absolute."""
    file, _, name = recipe.partition(":")
    return f"{Path(file).expanduser().resolve()}:{name}" if file.endswith(".py") else recipe


def _describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"size": path.stat().st_size, "xxh3": hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()}


def _path_of(kind: str, key: str) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return home / "acctrain" / f"{kind}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}.json"


def _read(kind: str, key: str) -> dict[str, Any]:
    with suppress(OSError, RuntimeError):  # a container may have no home
        return read_json(_path_of(kind, key)) or {}
    return {}


def _write(kind: str, key: str, note: dict[str, Any]) -> None:
    with suppress(OSError, RuntimeError):
        path = _path_of(kind, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, note, durable=False)
