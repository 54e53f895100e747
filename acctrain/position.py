"""Where the run stands, for the code that it calls."""

from typing import NamedTuple


class Position(NamedTuple):
    step: int = 0
    """The updates that lie behind."""
    fraction: float = 0.0
    """From 0 to 1: the share of the run's steps, or of its time budget, that lies behind."""


_current = Position()


def progress() -> Position:
    """The `step` and the `fraction` of the run that is calling, as in a loss. They are the same on every process."""
    return _current


def move_to(position: Position) -> None:
    global _current
    _current = position
