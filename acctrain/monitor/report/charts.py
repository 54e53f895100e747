"""This module computes the geometry of the curves. The template turns it into SVG."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from acctrain.monitor.report.axis import Axis, step_axis, value_axis
from acctrain.monitor.report.runs import Run, Series

MAX_POINTS = 240
MAX_DOTS = 40
TITLES = {"lr": "learning rate", "examples_per_second": "examples per second"}  # these axes start at zero


class Point(NamedTuple):
    """A point is a logged value, or the mean and range of several neighbours."""

    step: float
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Curve:
    """A curve is one metric of one run."""

    run: Run
    metric: str
    points: list[Point]

    @property
    def is_eval(self) -> bool:
        return self.metric.startswith("eval/")

    @property
    def dots(self) -> list[Point]:
        return self.points if len(self.points) <= (MAX_DOTS if self.is_eval else 1) else []


@dataclass(frozen=True)
class Chart:
    """A chart holds the curves of one quantity, and maps their points to SVG coordinates."""

    title: str
    curves: list[Curve]
    steps: Axis
    values: Axis
    wide: bool = False

    height = 220
    left = 46
    top = 10
    bottom = 196

    @property
    def width(self) -> int:
        return 774 if self.wide else 380

    @property
    def right(self) -> int:
        return self.width - 14

    def x(self, step: float) -> float:
        return round(self.left + self.steps.share(step) * (self.right - self.left), 1)

    def y(self, value: float) -> float:
        return round(self.bottom - self.values.share(value) * (self.bottom - self.top), 1)

    def line(self, curve: Curve) -> str:
        return " ".join(f"{self.x(point.step)},{self.y(point.mean)}" for point in curve.points)

    def band(self, curve: Curve) -> str:
        """Return the outline of the range that averaging hides, so that one spike in a million steps still shows."""
        if all(point.low == point.high for point in curve.points):
            return ""
        outline = [(p.step, p.high) for p in curve.points] + [(p.step, p.low) for p in reversed(curve.points)]
        return " ".join(f"{self.x(step)},{self.y(value)}" for step, value in outline)

    @property
    def compares_train_with_eval(self) -> bool:
        return len({curve.is_eval for curve in self.curves}) > 1


def make_charts(runs: Sequence[Run]) -> list[Chart]:
    """Return a chart for each quantity, which all runs share, as do its training and evaluation curves."""
    groups: dict[str, list[Curve]] = defaultdict(list)
    for run in runs:
        for metric, series in run.series.items():
            groups[metric.removeprefix("train/").removeprefix("eval/")].append(Curve(run, metric, _downsample(series)))
    steps = step_axis(max(run.step for run in runs))

    def sort_key(name: str) -> tuple[bool, bool, bool]:
        return name != "loss", not any(curve.is_eval for curve in groups[name]), name not in TITLES

    charts = [_make_chart(name, groups[name], steps) for name in sorted(groups, key=sort_key)]
    if len(charts) % 3 == 2:  # the first chart takes the place that rows of three would leave empty
        charts[0] = replace(charts[0], wide=True)
    return charts


def _make_chart(name: str, curves: list[Curve], steps: Axis) -> Chart:
    points = [point for curve in curves for point in curve.points]
    low, high = min(point.low for point in points), max(point.high for point in points)
    may_be_log = name.endswith(("loss", "perplexity", "norm"))
    values = value_axis(min(low, 0) if name in TITLES else low, high, may_be_log=may_be_log)
    metrics = {curve.metric for curve in curves}
    title = TITLES.get(name) or (name if len(metrics) > 1 else metrics.pop())
    return Chart(title, sorted(curves, key=lambda curve: curve.is_eval), steps, values)


def _downsample(series: Series) -> list[Point]:
    """Average neighbouring values, so that at most `MAX_POINTS` are left."""
    size = math.ceil(len(series.steps) / MAX_POINTS)
    points = []
    for start in range(0, len(series.steps), size):
        values = series.values[start : start + size]
        points.append(Point(fmean(series.steps[start : start + size]), fmean(values), min(values), max(values)))
    return points
