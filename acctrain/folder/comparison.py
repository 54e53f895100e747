"""Lay a run's scores out beside those that it began with, for the console, the report and the model card."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from acctrain.folder.result import Result, format_value


class Change(NamedTuple):
    """A change is one metric before and after training, as text. What is unknown is empty."""

    metric: str
    before: str
    before_interval: str
    after: str
    after_interval: str


def changes_of(result: Result) -> list[Change]:
    """Return a row for each `eval/` metric, or none if there is neither a baseline nor an interval to show."""
    if not (result.baseline or result.intervals):
        return []
    return [
        Change(
            name,
            format_value(result.baseline.get(name, "")),
            format_interval(result.baseline_intervals, name),
            format_value(value),
            format_interval(result.intervals, name),
        )
        for name, value in result.metrics.items()
        if name.startswith("eval/")
    ]


def caption_of(result: Result) -> str:
    """Return the words that say what the scores were measured on."""
    examples = f"{result.eval_examples:,} evaluation examples" if result.eval_examples else "the evaluation data"
    return f"on {examples}, with 95% intervals" if result.intervals else f"on {examples}"


def format_interval(intervals: Mapping[str, Sequence[float | None]], name: str) -> str:
    bounds = [bound for bound in intervals.get(name, ()) if bound is not None]  # JSON has null for an infinity.
    if len(bounds) < 2:
        return ""
    return " to ".join(format_value(bound if abs(bound) >= 100 else float(f"{bound:.3g}")) for bound in bounds)


def with_interval(value: str, interval: str) -> str:
    return f"{value} ({interval})" if interval else value
