"""This module lets one job at a time use a folder. The kernel holds the lock, so a dead job's blocks nobody.

filelock is not used, because it cannot ask whether a lock is held without write access, as `acctrain status` must.
"""

import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from acctrain.errors import Refusal

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0  # `is_locked` holds the lock for an instant, and so does a job that is just dying
_held: set[IO[str]] = set()


@contextmanager
def locked(path: Path, run: Path | str) -> Iterator[None]:
    """Hold the lock file `path`, or refuse if another job does. `run` names the folder in the message."""
    with _acquire(path, run) as file:
        _held.add(file)
        try:
            file.truncate(0)
            print(this_process(), file=file, flush=True)
            yield
        finally:
            _held.discard(file)
            path.unlink(missing_ok=True)


def _acquire(path: Path, run: Path | str) -> IO[str]:
    deadline = time.monotonic() + _RETRY_SECONDS
    while True:
        file = path.open("a+", encoding="utf-8")
        if _try_lock(file, fcntl.LOCK_EX) and os.fstat(file.fileno()).st_nlink:  # not one that its holder just removed
            return file
        with file:
            file.seek(0)
            holder = file.readline().strip()
        if time.monotonic() > deadline:
            raise already_running(run, holder)
        time.sleep(0.05)


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def already_running(run: Path | str, holder: str) -> Refusal:
    return Refusal(
        f"Another job is already running in {run} ({holder}). "
        f"Wait for it, pause it with `acctrain stop {run}`, or choose another output_dir."
    )


def is_locked(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8") as file:
            return not _try_lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(file: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        logger.warning("This file system has no locks (%s), so a second job in the folder would go unnoticed.", error)
    return True


def _close_in_child() -> None:
    """Close the locks in a forked worker, which would otherwise keep them if it outlived its job."""
    while _held:
        _held.pop().close()


os.register_at_fork(after_in_child=_close_in_child)
