"""This module runs a user's code in forks, so that what it opens, caches, counts or draws has no side effects here."""

import fcntl
import os
import pickle
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

import psutil
import torch
from accelerate.utils import patch_environment

from acctrain.deadline.interrupts import NUDGE, blocking
from acctrain.errors import first_line
from acctrain.launching.cpu import die_with_parent

T = TypeVar("T")

_FD_FOLDER = "/proc/self/fd"
_ONE_TOKENIZER_THREAD = {"TOKENIZERS_PARALLELISM": "false"}

# A fork may be idle this long. If it waits for a lock, a thread that did not survive the fork probably holds it.
_STUCK_SECONDS = 3.0
_LOCKED_SECONDS = 0.05


class ForkFailed(Exception):
    """The work raised, got stuck or took too long. It may need what a fork lacks: a GPU, a thread, a connection."""


def in_a_fork(work: Callable[[], T], seconds: float = 120.0) -> T:
    """Return what `work` returns in a fork, which prints nothing and is gone on return."""
    if not can_isolate_forks():
        raise ForkFailed("it needs Linux")
    ours, theirs = Pipe(duplex=False)
    with ours, ExitStack() as cleanup:
        with theirs:
            try:
                pid = _fork(lambda: _serve(work, theirs), cleanup)
            except OSError as error:
                raise ForkFailed(error.strerror) from None
        try:
            _await_answer(ours, psutil.Process(pid), monotonic() + seconds)
            answer = pickle.loads(ours.recv_bytes())
            if isinstance(answer, ForkFailed):
                raise answer
            return answer
        except (EOFError, psutil.Error):
            raise ForkFailed("it died") from None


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

    def work_in_isolation() -> None:
        _isolate()
        work()

    ours, theirs = Pipe(duplex=False)
    with ours, patch_environment(**_ONE_TOKENIZER_THREAD), ExitStack() as cleanup:
        with theirs, suppress(OSError):
            _fork(work_in_isolation, cleanup)
        ours.poll(_STUCK_SECONDS)  # The pipe closes once the fork has its own position in each file.
        yield


def own_read_positions() -> None:
    """Reopen a forked worker's read-only files. Forks share file positions, so one's seek moves another's read."""
    if can_isolate_forks():
        files = {descriptor: f"{_FD_FOLDER}/{descriptor}" for descriptor, mode in _descriptors() if stat.S_ISREG(mode)}
    else:
        files = {file.fd: file.path for file in psutil.Process().open_files()}
    for descriptor, path in files.items():
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            _reopen(descriptor, path)


def can_isolate_forks() -> bool:
    """Return whether a fork can be cut off from this process's files and sockets, which takes Linux."""
    return os.path.isdir(_FD_FOLDER)


def _fork(work: Callable[[], None], cleanup: ExitStack) -> int:
    """Start `work` in a fork that `cleanup` kills, and return its process id."""
    with blocking(NUDGE):  # A fork's hooks cannot be abandoned: Python would print the exception, and go on.
        pid = os.fork()
        if pid == 0:
            try:
                work()
            finally:
                os._exit(0)
        cleanup.callback(_kill, pid)
    return pid


def _await_answer(connection: Connection, child: psutil.Process, deadline: float) -> None:
    """Wait for the fork's answer. Raise if it stops running, or at the `deadline`."""
    activity = None
    since = monotonic()
    while not connection.poll(0.04):
        before = activity
        activity = [child.cpu_times()]
        with suppress(psutil.Error):  # a thread may have just ended
            activity += [psutil.Process(thread.id).num_ctx_switches() for thread in child.threads()]
        if activity != before:
            since = monotonic()
        now = monotonic()
        idle_limit = _LOCKED_SECONDS if _is_locked(child) else _STUCK_SECONDS
        if now > min(deadline, since + idle_limit):
            raise ForkFailed("it got stuck")


def _is_locked(child: psutil.Process) -> bool:
    """Return whether all the fork's threads are waiting for locks."""
    with suppress(OSError):
        waits = [path.read_text() for path in Path(f"/proc/{child.pid}/task").glob("*/wchan")]
        return bool(waits) and all("futex" in wait for wait in waits)
    return False


def _serve(work: Callable[[], Any], connection: Connection) -> None:
    try:
        _isolate(keeping=connection.fileno())
        # OpenMP would hang in this thread, whose pool was left behind. A new thread gets a new pool.
        pool = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),))
        connection.send_bytes(pickle.dumps(pool.submit(work).result()))
    except Exception as error:
        connection.send_bytes(pickle.dumps(ForkFailed(f"{type(error).__name__}: {first_line(error)}")))


def _isolate(keeping: int | None = None) -> None:
    """Cut a new fork off from its parent's files, sockets and terminal, but for one descriptor."""
    die_with_parent()
    os.environ.update(_ONE_TOKENIZER_THREAD)
    nowhere = os.open(os.devnull, os.O_RDWR)
    unusable = os.open(os.devnull, os.O_PATH)
    descriptors = list(_descriptors())
    for descriptor, mode in descriptors:
        if stat.S_ISREG(mode):
            _reopen(descriptor, f"{_FD_FOLDER}/{descriptor}")
    for descriptor, mode in descriptors:
        if (stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode)) and descriptor != keeping:
            os.dup2(unusable, descriptor)  # using it here would corrupt the parent's traffic
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)
    sys.stdout = sys.stderr = os.fdopen(nowhere, "w")


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _descriptors() -> Iterator[tuple[int, int]]:
    """Yield each open file descriptor, with its mode."""
    with suppress(OSError):
        for descriptor in map(int, os.listdir(_FD_FOLDER)):
            with suppress(OSError):  # such as the one that listed them
                yield descriptor, os.fstat(descriptor).st_mode


def _reopen(descriptor: int, path: str) -> None:
    """Give a descriptor a file position of its own, by opening `path` again in its place."""
    with suppress(OSError):
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        own = os.open(path, flags)
        os.lseek(own, position, os.SEEK_SET)
        os.dup2(own, descriptor, inheritable=False)
        os.close(own)
