"""Let a sharded model stop generating when time is up. Its passes hold collectives, so nothing may interrupt them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from acctrain.deadline.interrupts import Interrupts
from acctrain.errors import Abandoned


@dataclass
class _Watch:
    interrupts: Interrupts
    has_stopped: bool = False


_watch: ContextVar[_Watch | None] = ContextVar("watch", default=None)


@contextmanager
def stopping_when_overdue(interrupts: Interrupts) -> Iterator[None]:
    """Let `should_stop` cut the block's work short. Its results are then incomplete, so it ends in `Abandoned`."""
    watch = _Watch(interrupts)
    token = _watch.set(watch)
    try:
        yield
    finally:
        _watch.reset(token)
    if watch.has_stopped:
        raise Abandoned


def should_stop() -> bool:
    """Return whether this rank wants to leave a loop of passes. The ranks have yet to agree on the last one."""
    watch = _watch.get()
    if watch is None or not watch.interrupts.overdue:
        return False
    watch.has_stopped = True
    return True
