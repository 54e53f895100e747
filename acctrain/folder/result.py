"""How a job ended."""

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
    """The fields of `result.json`."""

    status: Status
    stop_reason: str
    step: int
    num_processes: int
    metrics: dict[str, float] = field(default_factory=dict)
    """The latest `train/` metrics, and the `eval/` metrics of the weights in `model/`."""
    baseline: dict[str, float] = field(default_factory=dict)
    """The `eval/` metrics of the weights that the run began with, if they were scored."""
    elapsed: float = 0.0
    """Seconds that the run has taken, over all its jobs."""
    model_step: int | None = None
    """The step whose weights are in `model/`, if this job exported any."""
    dropped: list[str] = field(default_factory=list)
    """What there was no time for: "evaluation", "export"."""
    message: str | None = None
    """The error of a failed run, the reason given to `request_stop`, or how a run ended worse than it began."""
    rank: int | None = None
    """The process that failed."""
    reused: bool = field(default=False, compare=False)
    """Whether the folder's run had finished already, so that this job trained nothing and hands back its result."""
    ignored_settings: dict[str, Any] = field(default_factory=dict)
    """The recipe's field that has given a `reused` result other evaluation data, which the run itself never had."""

    def _repr_html_(self) -> str:
        shown = {name for name, value in vars(self).items() if value or type(value) is int} - {"metrics", "baseline"}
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
    values = read_json(path)
    try:
        for kind in {"metrics", "baseline"} & {*values}:
            values[kind] = {name: math.nan if value is None else value for name, value in values[kind].items()}
        return Result(**{item.name: values[item.name] for item in dataclasses.fields(Result) if item.name in values})
    except (KeyError, TypeError):
        return None
