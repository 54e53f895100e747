"""Find the picture or the recording that a table's cell holds or names."""

import hashlib
import os
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from acctrain.files.fields import Field
from acctrain.files.rows import Row
from acctrain.files.table import Table

Place = bytes | Path | tuple[zipfile.ZipFile, zipfile.ZipInfo]


class Unreadable(Exception):
    """This error means that a row's picture or recording is left out. Its message follows the words "3 rows"."""


def locate(table: Table, row: Row, field: Field, kind: str) -> bytes | Path:
    """Return the bytes that a cell holds, or the path that it names. Messages call the file a `kind`."""
    value = field.value(row)
    if isinstance(value, dict) and value.keys() & {"bytes", "path"}:  # as Hugging Face stores a file
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return value
    text = row.spell(value, field.name)
    if not text.strip():
        raise Unreadable(f"without a {kind}")
    if re.match(r"\s*\w{2,}://", text):
        raise Unreadable(f"whose {kind} is a URL (nothing is downloaded)")
    folder = table.folder_of(row)
    exact = folder / text
    return exact if os.path.lexists(exact) else folder / os.path.expanduser(text.strip().replace("\\", "/"))


def stamp_files(table: Table, place_of: Callable[[Row], Place]) -> str:
    """Return a hash that changes with any file that a table refers to. It reads none: they may be gigabytes."""
    digest = hashlib.sha256()
    for row in table.rows():
        stamp: Any = None
        with suppress(Unreadable, OSError, ValueError):
            place = place_of(row)
            if isinstance(place, Path):
                status = place.stat()
                stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            elif isinstance(place, tuple):
                stamp = place[1].CRC, place[1].file_size
        digest.update(repr(stamp).encode())
    return digest.hexdigest()[:32]


def without_bytes(value: Any) -> Any:
    """Return a cell as it can be shown or written out. A dataset's file becomes its name, if it has one."""
    if isinstance(value, dict) and "bytes" in value:
        return value.get("path")
    if isinstance(value, list):
        return [without_bytes(item) for item in value]
    return None if isinstance(value, bytes) else value
