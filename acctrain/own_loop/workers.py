"""This module keeps a user's loader workers alive through a signal that was meant for the whole job.

Launchers and Slurm signal every process. A `DataLoader` whose worker has died raises in the middle of the step, before
the loop can save. The workers cannot simply ignore SIGTERM, since that is also how their parent ends them.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from acctrain.deadline.interrupts import PAUSE_SIGNALS

_shielding_pids: list[int] = []


@contextmanager
def shielding_workers() -> Iterator[None]:
    """Make the processes that are forked in the block ignore a pause signal, unless their parent has sent it."""
    _shielding_pids.append(os.getpid())
    try:
        yield
    finally:
        _shielding_pids.pop()


def _shield_child() -> None:
    if os.getppid() in _shielding_pids:
        signal.pthread_sigmask(signal.SIG_BLOCK, PAUSE_SIGNALS)
        threading.Thread(target=_await_parent, args=(os.getppid(),), daemon=True).start()


def _await_parent(parent: int) -> None:
    """Exit once the parent sends a pause signal, or dies."""
    while os.getppid() == parent:
        received = signal.sigtimedwait(PAUSE_SIGNALS, 1.0)
        if received and received.si_pid == parent:
            break
    os._exit(0)


if hasattr(signal, "sigtimedwait"):  # macOS cannot tell who sent a signal, and spawns its loader workers anyway
    os.register_at_fork(after_in_child=_shield_child)
