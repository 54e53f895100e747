"""The learning rate, as a function of progress."""

import math

_WSD_DECAY = 0.2


def rate_factor(schedule: str, warmup: float, start: float, end: float) -> float:
    """The share of the peak rate for the update that takes the run's progress from `start` to `end`.

    Warm-up is read at the update's end and decay at its start, so neither the first update nor the last is wasted.
    """
    if start < warmup:
        return min(end / warmup, 1.0)
    decayed = min((start - warmup) / (1 - warmup), 1.0)
    match schedule:
        case "linear":
            return 1 - decayed
        case "cosine":
            return (1 + math.cos(math.pi * decayed)) / 2
        case "wsd":
            return min((1 - decayed) / _WSD_DECAY, 1.0)
    return 1.0
