"""Durations, intervals and counts, as people type and read them."""

import math
import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_SECONDS = {
    spelling: seconds
    for seconds, spellings in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}

Duration = float | str | timedelta


def parse_duration(value: Duration) -> float:
    """Return the seconds in a number, in `1h30m`, or in Slurm's `MM:SS`, `HH:MM:SS` and `D-HH[:MM[:SS]]`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    seconds = _seconds_in(str(value).strip().lower())
    if not 0 < seconds < math.inf:
        raise ValueError("write a positive duration such as 90s, 20m, 1h30m, 02:00:00 or 1-12:00:00")
    return seconds


def _seconds_in(text: str) -> float:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if match := re.fullmatch(r"(\d+)-(\d+)(?::([0-5]?\d))?(?::([0-5]?\d))?", text):
        return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
    if re.fullmatch(r"\d+(:[0-5]?\d){1,2}", text):
        return sum(float(part) * 60**power for power, part in enumerate(reversed(text.split(":"))))
    term = rf"({_NUMBER})\s*([a-z]+)\s*"
    if re.fullmatch(f"(?:{term})+", text):
        return sum(float(amount) * _SECONDS.get(unit, math.nan) for amount, unit in re.findall(term, text))
    return math.nan


def format_duration(seconds: float) -> str:
    """Spell seconds as people read them: 3.2s, 45s, 2m05s or 1h30m."""
    if seconds < 9.95:
        return f"{max(seconds, 0):.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def counted(number: float, noun: str) -> str:
    """Spell a number with its noun: 1 step, or 1,200 steps."""
    return f"{number:,.12g} {noun}{'' if number == 1 else 's'}"


@dataclass(frozen=True)
class Interval:
    """How often something happens."""

    amount: float
    unit: Literal["steps", "epochs", "seconds", "never"]

    @staticmethod
    def parse(value: int | str | None) -> "Interval":
        """Read a number of steps, a number of epochs, a duration, or never."""
        text = str(value).strip().lower()
        if text in ("none", "never", "0"):
            return Interval(math.inf, "never")
        if match := re.fullmatch(r"0*([1-9]\d*)\s*(steps?)?", text):
            return Interval(int(match[1]), "steps")
        if (match := re.fullmatch(rf"({_NUMBER})?\s*epochs?", text)) and float(match[1] or 1) > 0:
            return Interval(float(match[1] or 1), "epochs")
        if not re.fullmatch(_NUMBER, text) and 0 < (seconds := _seconds_in(text)) < math.inf:
            return Interval(seconds, "seconds")
        raise ValueError("write a number of steps (500), of epochs (1epoch), a time (10m), or never")
