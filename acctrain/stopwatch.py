"""This module adds up the time spent in one activity."""

from time import monotonic


class Stopwatch:
    """A stopwatch times each `with` block. `last` is the latest block's seconds, and `total` their sum."""

    def __init__(self) -> None:
        self.total = 0.0
        self.last = 0.0
        self._start = 0.0

    def __enter__(self) -> None:
        self._start = monotonic()

    def __exit__(self, *_: object) -> None:
        self.last = monotonic() - self._start
        self.total += self.last
