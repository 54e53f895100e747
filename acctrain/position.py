"""This module tells the code that a run calls, such as a loss, how far the run has come."""

from typing import NamedTuple


class Position(NamedTuple):
    """A position says how far a run has come."""

    step: int = 0
    """This is the number of updates made so far."""
    fraction: float = 0.0
    """This is the share of the run's steps, or of its time budget, that has been used, from 0 to 1."""


_current = Position()


def progress() -> Position:
    """Return the `step` and the `fraction` of the calling run, as for a loss. They are the same on every process."""
    return _current


def move_to(position: Position) -> None:
    """Set the position that `progress` returns."""
    global _current
    _current = position
