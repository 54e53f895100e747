"""Keep the token cache within a size. The files that were used longest ago go first, and never one in use."""

import fcntl
import os
import shutil
import stat
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from acctrain import UsageError

_VARIABLE = "ACCTRAIN_CACHE_LIMIT"
_DEFAULT = "10GB"
_DRAFT_SECONDS = 86400  # after which a draft that has not grown is a killed job's
_LOCKED_IN_USE = (".arrow", ".lock", ".used")


def size_limit() -> int:
    try:
        text = os.environ.get(_VARIABLE) or _DEFAULT
        return TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        raise UsageError(f"{_VARIABLE} is {text!r}. Give a size such as 500MB or 20GB.") from None


def hold(path: Path) -> int:
    """Mark a file as just used, and as in use until the descriptor is closed."""
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # a file system without locks
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    with suppress(OSError):  # a cache that can only be read
        os.utime(descriptor)
    return descriptor


def prune(folder: Path, limit: int) -> None:
    """Delete whole entries: a key's records, or the blocks and drafts that jobs have left on the way to them."""
    entries = defaultdict[str, dict[Path, os.stat_result]](dict)
    for path in folder.rglob("*"):
        with suppress(OSError):  # another job may be pruning too
            status = path.stat()
            if path.suffix == ".tmp" and time.time() - status.st_mtime > _DRAFT_SECONDS:
                path.unlink()
            elif stat.S_ISREG(status.st_mode):
                entries[path.relative_to(folder).parts[0].partition(".")[0]][path] = status

    def last_use(key: str) -> int:
        return max((status.st_mtime_ns for path, status in entries[key].items() if path.suffix != ".lock"), default=0)

    size = sum(status.st_size for files in entries.values() for status in files.values())
    for key in sorted(entries, key=last_use):
        if size <= limit:
            return
        with suppress(OSError), ExitStack() as held:
            for path in entries[key].keys() & {folder / f"{key}{suffix}" for suffix in _LOCKED_IN_USE}:
                fcntl.flock(held.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path, status in entries[key].items():
                path.unlink()
                size -= status.st_size
            shutil.rmtree(folder / f"{key}.data", ignore_errors=True)
