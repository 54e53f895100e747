"""How the benchmarks print repeated measurements."""

from collections.abc import Sequence
from statistics import median


def spread(values: Sequence[float], form: str = ".0f") -> str:
    """The median, with the lowest and highest value."""
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
