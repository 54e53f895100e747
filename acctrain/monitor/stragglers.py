"""This module names a rank that all the others keep waiting for."""

import logging
from statistics import median

from acctrain.config.units import format_duration
from acctrain.parallel.group import ProcessGroup

logger = logging.getLogger(__name__)

_WINDOW = 8
_WINDOWS_IN_A_ROW = 2
# A slow rank has to be slower than the others by both of these.
_FACTOR = 1.5
_SECONDS = 0.01


class Stragglers:
    """This class compares the ranks' step times, and warns once of each rank that stays slow."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._steps: list[tuple[float, int]] = []
        self._streaks = [0] * group.size
        self.slow: list[int] = []  # the ranks that are slow at present
        self._warned: set[int] = set()

    def stepped(self, seconds: float, examples: int) -> None:
        """Record this rank's `seconds` for a step, without its waits. Every rank must call it."""
        self._steps.append((seconds, examples))
        if len(self._steps) < _WINDOW:
            return
        ranks = self._group.all_gather([median(column) for column in zip(*self._steps, strict=True)])
        self._steps = []
        for rank, (own, share) in enumerate(ranks):
            others = [(time, count) for number, (time, count) in enumerate(ranks) if number != rank and count]
            if not others:
                others = [(own, share or 1)]
            usual = median(time for time, _ in others)
            per_example = median(time / count for time, count in others)
            # A rank is not slow merely because it has more examples than the others.
            is_slow = own > max(_FACTOR * usual, usual + _SECONDS, _FACTOR * per_example * share)
            self._streaks[rank] = self._streaks[rank] + 1 if is_slow else 0
            if self._streaks[rank] >= _WINDOWS_IN_A_ROW and rank not in self._warned:
                self._warned.add(rank)
                logger.warning(
                    "Rank %d is slow: it takes %s for a step that takes the others %s, and they wait for it. Look at "
                    "its machine: its load, its disk, its device.",
                    rank,
                    format_duration(own),
                    format_duration(usual),
                )
        self.slow = [rank for rank, streak in enumerate(self._streaks) if streak >= _WINDOWS_IN_A_ROW]
