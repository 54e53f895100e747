"""This module tunes the use of the CPU for the length of a run: threads, the allocator, and forked workers."""

import ctypes
import os
import platform
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import joblib
import psutil
import torch

from acctrain.launching.launcher import is_fork, threads_were_chosen

_GLIBC = platform.system() == "Linux" and platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_PR_SET_PDEATHSIG = 1


def usable_cores() -> int:
    """Return the number of physical cores, within this process's affinity and its container's quota."""
    return min(psutil.cpu_count(logical=False) or 1, joblib.cpu_count())


def own_cores() -> set[tuple[str, int]]:
    """Return the cores that this process may run on, each with its machine's name."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return {(socket.gethostname(), core) for core in cores}


@contextmanager
def fair_threads(local_processes: int, sharers: int) -> Iterator[None]:
    """Give this process its share of the cores, unless the user has chosen a thread count.

    `sharers` is the number of processes that may run on its cores. `srun` and `mpirun` can bind each to cores of its
    own.
    """
    before = torch.get_num_threads()
    physical = psutil.cpu_count(logical=False) or 1
    share = max(min(physical // local_processes, joblib.cpu_count() // sharers), 1)
    if is_fork():  # OpenMP hangs in a fork of a process that has used it
        torch.set_num_threads(1)
    elif not threads_were_chosen():
        torch.set_num_threads(share if "OMP_NUM_THREADS" in os.environ else min(before, share))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed tensors' pages. By default glibc returns each large one, and the next step faults it in again."""
    if not _GLIBC:
        yield
        return
    libc = _libc()
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:  # These are the values that glibc's own tuning reaches in a program that frees large blocks.
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)


def return_large_blocks() -> None:
    """Undo `reusing_memory` for blocks of several megabytes, where memory counts for more than speed."""
    if _GLIBC:
        _libc().mallopt(_M_MMAP_MAX, 65536)
        _libc().mallopt(_M_MMAP_THRESHOLD, 4 << 20)


def release_freed_pages() -> None:
    if _GLIBC:
        _libc().malloc_trim(0)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def die_with_parent() -> None:
    """Have Linux kill this worker when its parent is gone, however that came about."""
    if platform.system() == "Linux":
        _libc().prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
