"""This module inspects the launcher of this process: when it started, what it was told, and whether it still lives.

Accelerate and torchrun tell their workers none of this, so it is read from the parent process.
"""

import multiprocessing
import os
import signal
import sys
import sysconfig
import threading
import time
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import yaml

_LAUNCHERS = {"accelerate", "accelerate-launch", "accelerate.commands.launch", "accelerate.commands.accelerate_cli"}
_LAUNCHERS |= {"torchrun", "torch.distributed.run", "torch.distributed.launch", "mpirun", "mpiexec"}
_jobs_begun: set[int] = set()
_declared_start: float | None = None


def declare_job(start: float) -> None:
    """Say that this process exists for one run, whose job started at this `time.monotonic()`."""
    global _declared_start
    _declared_start = start


def find_launcher() -> psutil.Process | None:
    """Return the parent process if it is a known launcher."""
    with suppress(psutil.Error):
        process = psutil.Process()
        parent = process.parent()
        if parent and not is_fork() and _LAUNCHERS.intersection(Path(word).name for word in parent.cmdline()[:4]):
            return parent
    return None


def is_fork() -> bool:
    """Return whether this is a forked worker, as those of `notebook_launcher` are."""
    if _declared_start is not None:  # acctrain forks its own workers before doing any work, so they do not count
        return False
    parent = multiprocessing.parent_process()
    with suppress(psutil.Error):
        return parent is not None and psutil.Process(parent.pid).cmdline() == psutil.Process().cmdline()
    return False


def is_dedicated() -> bool:
    """Return whether this process exists for the run, unlike a notebook, a prompt or a program that hosts it."""
    if _declared_start is not None or is_fork() or find_launcher():
        return True
    script = getattr(sys.modules["__main__"], "__file__", None)
    return bool(script) and not any(
        Path(str(script)).is_relative_to(sysconfig.get_path(kind)) for kind in ("purelib", "scripts")
    )


def job_start() -> float | None:
    """Return the `time.monotonic()` at which the launcher or the script started.

    Return None if it was not started for this run: in a process that only hosts runs, and on every call but the first.
    """
    first = os.getpid() not in _jobs_begun
    _jobs_begun.add(os.getpid())
    if not first or not is_dedicated():
        return None
    return launch_time() if _declared_start is None else _declared_start


def launch_time() -> float:
    """Return the `time.monotonic()` at which the launcher started, or this process if it has none."""
    return started_at(find_launcher() or psutil.Process())


def started_at(process: psutil.Process) -> float:
    """Return the `time.monotonic()` at which a process started."""
    created = process.create_time()
    if hasattr(time, "CLOCK_BOOTTIME"):  # psutil's boot time is in whole seconds; taking it out again is exact
        return time.monotonic() - (time.clock_gettime(time.CLOCK_BOOTTIME) - (created - psutil.boot_time()))
    return time.monotonic() - (time.time() - created)


def launcher_option(name: str) -> Any:
    """Return an option that the launcher does not pass on, from its flags or else from its config file."""
    launcher = find_launcher()
    if launcher is None:
        return None
    with suppress(psutil.Error, OSError, yaml.YAMLError):
        words = launcher.cmdline()
        ours = sys.orig_argv[:]
        while ours and words[-1] == ours.pop():  # the script and its own arguments
            words.pop()
        parts = [part for word in words for part in word.split("=", 1)]
        flags = {flag[2:].replace("-", "_"): value for flag, value in pairwise(parts) if flag.startswith("--")}
        if name in flags:
            return flags[name]
        if "config_file" in flags:
            return yaml.safe_load(Path(launcher.cwd(), flags["config_file"]).read_bytes()).get(name)
    return None


def threads_were_chosen() -> bool:
    """Return whether OMP_NUM_THREADS is the user's choice. Launchers set it to 1 when it is not."""
    if "OMP_NUM_THREADS" not in os.environ:
        return False
    launcher = find_launcher()
    with suppress(psutil.Error):
        if launcher and "OMP_NUM_THREADS" not in launcher.environ():
            return launcher_option("num_cpu_threads_per_process") is not None
    return True


@cache
def follow_parent(parent: int) -> None:
    """Send this process SIGTERM when `parent` dies. Launchers leave their workers running when they are killed."""

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, name="acctrain-lifeline", daemon=True).start()


def follow_launcher() -> None:
    if launcher := find_launcher():
        follow_parent(launcher.pid)
