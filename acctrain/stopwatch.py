"""Adding up the time spent in one activity."""

from time import monotonic


class Stopwatch:
    def __init__(self) -> None:
        self.total = self.last = self._start = 0.0

    def __enter__(self) -> None:
        self._start = monotonic()

    def __exit__(self, *_: object) -> None:
        self.last = monotonic() - self._start
        self.total += self.last
