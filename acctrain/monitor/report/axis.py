"""This module lays out a chart's axes, with round ticks."""

import math
from dataclasses import dataclass

LOG_SPAN = 100  # beyond this ratio, a linear axis would flatten all but the first steps


@dataclass(frozen=True)
class Axis:
    """An axis is a linear or logarithmic range of values, with its ticks."""

    low: float
    high: float
    ticks: list[float]
    log: bool = False

    def share(self, value: float) -> float:
        """Return a value's position on the axis, which is 0 at the low end and 1 at the high end."""
        if self.log:
            return (math.log(value) - math.log(self.low)) / (math.log(self.high) - math.log(self.low))
        return (value - self.low) / (self.high - self.low)

    def label(self, tick: float) -> str:
        for size, suffix in ((1e12, ""), (1e9, "G"), (1e6, "M"), (1e3, "k")):
            if abs(tick) >= size and self.high >= 10 * size:
                return f"{tick / size:.8g}{suffix}" if suffix else f"{tick:.8g}"
        small = (tick if self.log else max(self.high, -self.low)) < 0.001
        if small and tick:
            digits, exponent = f"{tick:.7e}".split("e")
            return f"{float(digits):.8g}e{int(exponent)}"
        return f"{tick:.8g}"


def step_axis(last: int) -> Axis:
    last = max(last, 1)
    return Axis(0, last, list(range(0, last + 1, math.ceil(_round_spacing(max(last / 6, 1))))))


def value_axis(low: float, high: float, *, may_be_log: bool = False) -> Axis:
    if may_be_log and low > 0 and high > LOG_SPAN * low:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        powers = [10.0**power for power in range(first, last + 1, math.ceil((last - first) / 6))]
        low, high = low / 1.3, high * 1.3
        return Axis(low, high, [power for power in powers if low <= power <= high], log=True)
    if math.isclose(low, high, rel_tol=1e-5):
        low = min(0, low)
        high = max(0, high) if high else 1
    spacing = _round_spacing((high - low) / 5)
    ticks = [index * spacing for index in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]
    return Axis(ticks[0], ticks[-1], ticks)


def _round_spacing(at_least: float) -> float:
    """Return the smallest of 1, 2 or 5 times a power of ten that is `at_least` this large."""
    power = 10.0 ** math.floor(math.log10(at_least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= at_least)
