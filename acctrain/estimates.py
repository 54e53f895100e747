"""Scores that know how uncertain they are, on as many examples as they were measured on."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_Z = 1.96  # The standard errors on either side of a 95% interval.
_RESAMPLES = 200


class Estimate(float):
    """An estimate is a score with its 95% confidence interval, from `low` to `high`. It is a float in all else."""

    low: float
    high: float

    def __new__(cls, value: float, low: float, high: float) -> "Estimate":
        estimate = super().__new__(cls, value)
        estimate.low = float(low)
        estimate.high = float(high)
        return estimate

    def __getnewargs__(self) -> tuple[Any, ...]:
        return float(self), self.low, self.high

    @staticmethod
    def mean(values: Any, counts: Any = None, highest: float = math.inf) -> float:
        """Return the mean of a value for each example or, with a count for each, the ratio of the two sums.

        Booleans get Wilson's interval, which is not empty when all are alike. One example gives a plain float.
        """
        are_counted = np.asarray(values).dtype.kind in "biu"
        values = np.asarray(values, np.float64)
        counts = np.ones_like(values) if counts is None else np.asarray(counts, np.float64)
        values = values[counts > 0]
        counts = counts[counts > 0]
        size = len(values)
        value = float(values.sum() / counts.sum()) if size else math.nan
        if size < 2 or not math.isfinite(value):
            return value
        is_share = are_counted and bool(((values >= 0) & (values <= counts)).all())
        if value == highest == 1 or (is_share and ((counts == 1).all() or value in (0, 1))):
            return _wilson(value, size)

        from scipy.special import stdtrit

        error = math.sqrt(np.square(values - value * counts).sum() * size / (size - 1)) / counts.sum()
        margin = stdtrit(size - 1, 0.975) * error
        lowest = 0 if (values >= 0).all() else -math.inf
        return Estimate(value, max(value - margin, lowest), min(value + margin, 1 if is_share else highest))

    @staticmethod
    def bootstrap(
        scores: Callable[[np.ndarray], Mapping[str, float]], size: int, bounds: tuple[float, float] = (0, 1)
    ) -> dict[str, float]:
        """Return scores that are no means, such as F1, with intervals from resampling the `size` examples.

        `scores` gets how often each example is drawn. `bounds` are the lowest and the highest score that can be.
        """
        values = scores(np.ones(size, np.int64))
        if size < 2:
            return dict(values)
        random = np.random.RandomState(0)
        draws = [scores(np.bincount(random.randint(size, size=size), minlength=size)) for _ in range(_RESAMPLES)]
        lowest, highest = bounds

        def estimate(name: str, value: float) -> Estimate:
            margin = _Z * np.std([draw[name] for draw in draws], ddof=1)
            if not margin and bounds == (0, 1):  # No resampling finds a mistake that the examples do not have.
                return _wilson(value, size)
            return Estimate(value, max(value - margin, lowest), min(value + margin, highest))

        return {name: estimate(name, value) for name, value in values.items()}


def _wilson(share: float, size: int) -> Estimate:
    prior = _Z**2 / size
    middle = (share + prior / 2) / (1 + prior)
    margin = math.sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
    return Estimate(share, 0 if share == 0 else middle - margin, 1 if share == 1 else middle + margin)
