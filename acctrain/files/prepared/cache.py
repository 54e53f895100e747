"""Write a file's tokens or pixels once to the user's cache folder, where every process then memory-maps them."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock

from acctrain import UsageError
from acctrain.files.prepared.cache_limit import prune, size_limit
from acctrain.files.prepared.records import Records

log = logging.getLogger(__name__)

_FORMAT_VERSION = 4  # Raise it when a file would be written otherwise from the same key.
_PLACES_SHOWN = 5


@contextmanager
def cache_entry(key: Any) -> Iterator[Path]:
    """Yield the path, less a suffix, of all that the cache holds for a key. Errors of the disk become a message."""
    hub_home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = Path(hub_home, "acctrain").expanduser().absolute()
    try:
        yield folder / hashlib.sha256(json.dumps([_FORMAT_VERSION, key]).encode()).hexdigest()[:32]
    except OSError as error:
        raise UsageError(
            f"Cannot cache the prepared data in {folder}: {error}. Set HF_HOME to a writable folder with room."
        ) from error


def cached_records(key: Any, write: Callable[[Path], None]) -> Records:
    """Return the records that `write` stores, from the cache if `key` was seen before. Either way, log their notes."""
    limit = size_limit()
    with cache_entry(key) as entry:
        path = entry.with_suffix(".arrow")
        if (records := _open(path)) is not None:
            for warning in records.notes["reader"]:
                log.warning(warning)
        else:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(entry.with_suffix(".lock")):
                prune(entry.parent, limit)  # This job too may be killed before it is done.
                if _open(path) is None:  # Another job may have written it while this one waited.
                    write(path)
                records = Records(path)
            prune(entry.parent, limit)
    for fate in ("dropped", "truncated", "found"):
        for reason, note in records.notes[fate].items():
            log.warning(f"{fate.capitalize()} {rows_noted(reason, note)}.")
    return records


def rows_noted(reason: str, note: dict[str, Any]) -> str:
    count = note["count"]
    places = "; ".join(note["where"][:_PLACES_SHOWN])
    rest = f"; and {count - _PLACES_SHOWN:,} more" if count > _PLACES_SHOWN else ""
    rows = "rows" if count > 1 else "row"
    return f"{count:,} {rows} {reason}: {places}{rest}"


def _open(path: Path) -> Records | None:
    try:
        return Records(path)
    except (FileNotFoundError, pa.ArrowInvalid):
        return None
