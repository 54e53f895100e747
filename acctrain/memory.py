"""This module measures how much of the machine's memory this process holds, and may hold."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
# For each version of control groups: where they are, the limit, and the line of memory.stat without cached files.
_CGROUP_FILES = {"": (".", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


def private_bytes() -> int:
    """Return this process's resident memory without mapped files, which the system can drop and read again."""
    held = psutil.Process().memory_info()
    return held.rss - getattr(held, "shared", 0)


def total_bytes() -> int:
    """Return the machine's memory, or what a container or Slurm allows the job if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups())])


def free_bytes() -> int:
    """Return how much more memory this process can allocate."""
    available = psutil.virtual_memory().available
    for limit, used in [*_cgroups(), *_ulimits()]:
        available = min(available, limit - used)
    return max(available, 0)


def process_limit() -> int:
    """Return the most memory that one process can hold."""
    return min([total_bytes(), *(limit for limit, _ in _ulimits())])


def format_bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def _ulimits() -> Iterator[tuple[int, int]]:
    """Yield the limit and the current use for each memory ulimit that is set."""
    mapped = psutil.Process().memory_info()
    for kind, used in ((resource.RLIMIT_AS, mapped.vms), (resource.RLIMIT_DATA, getattr(mapped, "data", 0))):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit, used


def _cgroups() -> Iterator[tuple[int, int]]:
    """Yield the limit and the use of this process's control group and of each ancestor, where one has a limit."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller in _CGROUP_FILES:
                root, limit, use = _CGROUP_FILES[controller]
                own = Path(name.lstrip("/"))
                for group in (own, *own.parents):
                    with suppress(OSError, ValueError, KeyError):  # the limit is "max" where there is none
                        folder = _CGROUPS / root / group
                        stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                        yield int((folder / limit).read_text()), int(stat[use])
