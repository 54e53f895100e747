"""This module records how a job ended."""

import dataclasses
import html
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from acctrain.folder.atomic import read_json, write_json

Status = Literal["finished", "paused", "failed"]

STATUS: dict[str, Status] = {
    **dict.fromkeys(["completed", "time_budget", "early_stopping"], "finished"),
    **dict.fromkeys(["time_limit", "signal", "stop_file", "requested"], "paused"),
    **dict.fromkeys(["error", "non_finite", "hang", "drift"], "failed"),
}


@dataclass(frozen=True, kw_only=True)
class Result:
    """A result says how a job ended. Its fields are those of `result.json`."""

    status: Status
    stop_reason: str
    step: int
    num_processes: int
    metrics: dict[str, float] = field(default_factory=dict)
    """These are the latest `train/` metrics, and the `eval/` metrics of the weights in `model/`."""
    baseline: dict[str, float] = field(default_factory=dict)
    """These are the `eval/` metrics of the weights that the run began with, if they were scored."""
    intervals: dict[str, list[float]] = field(default_factory=dict)
    """These are the 95% confidence intervals of those `metrics` that have one."""
    baseline_intervals: dict[str, list[float]] = field(default_factory=dict)
    eval_examples: int | None = None
    """The scores were measured on this many examples."""
    elapsed: float = 0.0
    """The run has taken this many seconds, over all its jobs."""
    model_step: int | None = None
    """This is the step whose weights are in `model/`, if this job exported any."""
    dropped: list[str] = field(default_factory=list)
    """This lists what there was no time for: "evaluation", "export"."""
    message: str | None = None
    """This is a failed run's error, the reason given to `request_stop`, or how a run ended worse than it began."""
    rank: int | None = None
    """This is the rank of the process that failed."""
    reused: bool = field(default=False, compare=False)
    """This is true if the run had already finished, so that this job trained nothing and returns the old result."""
    ignored_settings: dict[str, Any] = field(default_factory=dict)
    """This holds the recipe's field that gave a `reused` result other evaluation data than the run itself had."""

    def _repr_html_(self) -> str:
        shown = {name for name, value in vars(self).items() if value or type(value) is int}
        shown -= {"metrics", "baseline", "intervals", "baseline_intervals"}
        values = {name: value for name, value in vars(self).items() if name in shown}
        rows = (
            f"<tr><th>{html.escape(name)}</th><td>{html.escape(format_value(value))}</td></tr>"
            for name, value in (values | self.metrics).items()
        )
        return f"<table>{''.join(rows)}</table>"


def format_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)


def write_result(path: Path, result: Result) -> None:
    write_json(path, dataclasses.asdict(result))


def read_result(path: Path) -> Result | None:
    """Return the result in a file, or None if the file is missing or holds none."""
    values = read_json(path)
    try:
        for kind in {"metrics", "baseline"} & {*values}:
            values[kind] = {name: math.nan if value is None else value for name, value in values[kind].items()}
        return Result(**{item.name: values[item.name] for item in dataclasses.fields(Result) if item.name in values})
    except (AttributeError, KeyError, TypeError):
        return None
