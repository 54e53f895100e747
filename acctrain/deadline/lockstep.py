"""Let a sharded model stop generating when time is up. Its passes hold collectives, so nothing may interrupt them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from acctrain.deadline.interrupts import Interrupts


@dataclass
class Watch:
    """A watch notes whether work has been told to stop, and so is incomplete."""

    interrupts: Interrupts
    has_stopped: bool = False


_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching(interrupts: Interrupts) -> Iterator[Watch]:
    """Let `should_stop` cut the block's work short once the current attempt is overdue."""
    watch = Watch(interrupts)
    token = _watch.set(watch)
    try:
        yield watch
    finally:
        _watch.reset(token)


def should_stop() -> bool:
    """Return whether this rank wants to leave a loop of passes. The ranks have yet to agree on the last one."""
    watch = _watch.get()
    if watch is None or not watch.interrupts.overdue:
        return False
    watch.has_stopped = True
    return True
