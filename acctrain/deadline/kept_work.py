"""This module notes the work of a job's start-up that the next job will not repeat, such as tokens in a cache.

A job whose deadline comes during start-up has failed, unless it has done such work. Then it has only paused.
"""

_latest: str | None = None


def note_kept_work(state: str) -> None:
    """Record how far the work has got, as a clause for the job's last line."""
    global _latest
    _latest = state


def kept_work() -> str | None:
    """Return this job's latest note."""
    return _latest


def forget_kept_work() -> None:
    """Begin a job without the note of an earlier one in this process."""
    global _latest
    _latest = None
