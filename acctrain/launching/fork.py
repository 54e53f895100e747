"""Forks of this process that leave it as it was, however a user's code in them opens, caches, counts or draws."""

import fcntl
import os
import pickle
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from time import monotonic
from typing import Any, NoReturn, TypeVar

import psutil
import torch

from acctrain.errors import first_line
from acctrain.launching.cpu import die_with_parent

T = TypeVar("T")

_OPEN = "/proc/self/fd"
_TOKENIZER_THREADS = "TOKENIZERS_PARALLELISM"

# How long a fork may not run at all. If it waits for a lock, that is likely one of a thread that it does not have.
_STUCK_SECONDS, _LOCKED_SECONDS = 3.0, 0.05


class ForkFailed(Exception):
    """The work raised, got stuck or took too long. It may need what a fork lacks: a GPU, a thread, a connection."""


def in_a_fork(work: Callable[[], T], seconds: float = 120.0) -> T:
    """What `work` returns in a fork, which prints nothing and is gone on return."""
    if not can_isolate_forks():
        raise ForkFailed("it needs Linux")
    ours, theirs = Pipe(duplex=False)
    with ours:
        with theirs:
            try:
                pid = os.fork()
            except OSError as error:
                raise ForkFailed(error.strerror) from None
            if not pid:
                _serve(work, theirs)
        try:
            _await_answer(ours, psutil.Process(pid), monotonic() + seconds)
            if isinstance(answer := pickle.loads(ours.recv_bytes()), ForkFailed):
                raise answer
            return answer
        except (EOFError, psutil.Error):
            raise ForkFailed("it died") from None
        finally:
            _end(pid)


def without_a_mark(work: Callable[[], T]) -> T:
    """Run `work` in a fork if it can run there, and otherwise here, where its errors are raised as usual."""
    with suppress(ForkFailed):
        return in_a_fork(work)
    return work()


@contextmanager
def in_the_background(work: Callable[[], object]) -> Iterator[None]:
    """Run `work` in a fork that prints nothing and is gone on exit. It may fail, or not even start, in silence.

    Meanwhile tokenizers keep to one thread here too, since the forks use the other cores.
    """
    before, pid = os.environ.get(_TOKENIZER_THREADS), None
    os.environ[_TOKENIZER_THREADS] = "false"
    ours, theirs = Pipe(duplex=False)
    try:
        with ours:
            with theirs, suppress(OSError):
                if (pid := os.fork()) == 0:
                    try:
                        _isolate()
                        work()
                    finally:
                        os._exit(0)
            ours.poll(_STUCK_SECONDS)  # The pipe closes once the fork has its own position in each file.
        yield
    finally:
        if pid:
            _end(pid)
        if before is None:
            del os.environ[_TOKENIZER_THREADS]
        else:
            os.environ[_TOKENIZER_THREADS] = before


def own_read_positions() -> None:
    """In a forked worker: forks share each open file's position, so one's seek would move another's read."""
    if can_isolate_forks():
        files = {descriptor: f"{_OPEN}/{descriptor}" for descriptor, mode in _descriptors() if stat.S_ISREG(mode)}
    else:
        files = {file.fd: file.path for file in psutil.Process().open_files()}
    for descriptor, path in files.items():
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            _reopen(descriptor, path)


def can_isolate_forks() -> bool:
    """Whether a fork can be cut off from this process's files and sockets, which takes Linux."""
    return os.path.isdir(_OPEN)


def _await_answer(connection: Connection, child: psutil.Process, deadline: float) -> None:
    activity, since = None, monotonic()
    while not connection.poll(0.04):
        before, activity = activity, [child.cpu_times()]
        with suppress(psutil.Error):  # a thread may have just ended
            activity += [psutil.Process(thread.id).num_ctx_switches() for thread in child.threads()]
        if activity != before:
            since = monotonic()
        if monotonic() > min(deadline, since + (_LOCKED_SECONDS if _is_locked(child) else _STUCK_SECONDS)):
            raise ForkFailed("it got stuck")


def _is_locked(child: psutil.Process) -> bool:
    with suppress(OSError):
        waits = [path.read_text() for path in Path(f"/proc/{child.pid}/task").glob("*/wchan")]
        return bool(waits) and all("futex" in wait for wait in waits)
    return False


def _serve(work: Callable[[], Any], connection: Connection) -> NoReturn:
    try:
        _isolate(keeping=connection.fileno())
        # OpenMP would hang in this thread, whose pool was left behind. A new thread gets a new pool.
        pool = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),))
        connection.send_bytes(pickle.dumps(pool.submit(work).result()))
    except Exception as error:
        connection.send_bytes(pickle.dumps(ForkFailed(f"{type(error).__name__}: {first_line(error)}")))
    finally:
        os._exit(0)


def _isolate(keeping: int | None = None) -> None:
    """Cut a new fork off from its parent's files, sockets and terminal, but for one descriptor."""
    die_with_parent()
    os.environ[_TOKENIZER_THREADS] = "false"
    nowhere, unusable = os.open(os.devnull, os.O_RDWR), os.open(os.devnull, os.O_PATH)
    descriptors = list(_descriptors())
    for descriptor, mode in descriptors:
        if stat.S_ISREG(mode):
            _reopen(descriptor, f"{_OPEN}/{descriptor}")
    for descriptor, mode in descriptors:
        if (stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode)) and descriptor != keeping:
            os.dup2(unusable, descriptor)  # a word from here would garble the parent's conversation
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)
    sys.stdout = sys.stderr = os.fdopen(nowhere, "w")


def _end(pid: int) -> None:
    with suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _descriptors() -> Iterator[tuple[int, int]]:
    with suppress(OSError):
        for descriptor in map(int, os.listdir(_OPEN)):
            with suppress(OSError):  # such as the one that listed them
                yield descriptor, os.fstat(descriptor).st_mode


def _reopen(descriptor: int, path: str) -> None:
    with suppress(OSError):
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        os.lseek(own := os.open(path, flags), position, os.SEEK_SET)
        os.dup2(own, descriptor, inheritable=False)
        os.close(own)
