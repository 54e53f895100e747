"""This module reads what the report shows of each run from its folder."""

import os
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from acctrain.bucket.folder import existing_folder, view_folder
from acctrain.errors import UsageError
from acctrain.folder.atomic import read_json
from acctrain.folder.comparison import Change, caption_of, changes_of
from acctrain.folder.history import read_history
from acctrain.folder.layout import RunFolder
from acctrain.folder.sweep import read_sweep
from acctrain.monitor.status import goodput
from acctrain.monitor.sweep import label_of, standings, verdict
from acctrain.redaction import redacted_settings, remember_secrets, safe_text

COLORS = 8  # as many as page.css has
ACTIVITIES = {"startup": "start-up", "waiting": "waiting for other ranks"}
DRAWABLE = 1e300  # NaN, infinity and values so near it that an axis would overflow are left out


@dataclass
class Series:
    """A series holds one metric's steps and values, in arrays because a long run logs millions of them."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


class Standings(NamedTuple):
    """The standings hold a row for each of a sweep's trials, with its values of the metric."""

    metric: str
    rows: list[dict[str, Any]]
    verdict: str


@dataclass(frozen=True, kw_only=True)
class Run:
    """This class holds what the report shows of one run."""

    name: str
    color: int = 0
    status: str
    reason: str
    message: str | None
    step: int
    elapsed: float
    goodput: float | None
    jobs: int
    pauses: list[int]
    scores: dict[str, float]
    changes: list[Change]
    measured: str
    """These words say what the `changes` were measured on."""
    series: dict[str, Series]
    seconds: dict[str, float]
    settings: dict[str, Any]
    environment: dict[str, Any]
    tables: dict[str, list[dict[str, Any]]]
    sweep: Standings | None = None

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())


def read_runs(paths: Sequence[Path | str]) -> list[Run]:
    """Read the runs, and name each by as much of its path as tells it from the others."""
    if not paths:
        raise UsageError("Name at least one run folder, such as runs/digits.")
    folders = {
        Path("/", folder.shown) if folder.is_remote else Path(os.path.abspath(folder.path)): folder
        for folder in map(existing_folder, paths)
    }
    common = os.path.commonpath([path.parent for path in folders])
    runs = [run for path, folder in folders.items() for run in _read_folder(folder, str(path.relative_to(common)))]
    return [replace(run, color=index % COLORS) for index, run in enumerate(runs)]


def _read_folder(folder: RunFolder, name: str) -> Iterator[Run]:
    """Yield a folder's run. If that is a sweep's, the curves of its other trials follow."""
    run = _read_run(folder, name)
    sweep = read_sweep(folder)
    if not sweep:
        yield run
        return
    yield replace(run, sweep=Standings(sweep.metric_name, standings(sweep), safe_text(verdict(sweep))))
    for trial in sweep.trials:
        own = view_folder(folder.shown / trial.folder)
        if trial.number != sweep.winner and own.holds_a_run():
            other = _read_run(own, safe_text(label_of(trial)))
            if other.status not in ("running", "failed"):
                other = replace(other, status=sweep.status_of(trial), reason="", message=None)
            yield replace(other, pauses=[], changes=[], tables={})


def _read_run(folder: RunFolder, name: str) -> Run:
    status = folder.status()
    journal = folder.read_journal()
    series = _read_series(folder.fetch_metrics())
    result = folder.read_result() if status != "running" else None
    jobs = journal.get("jobs", [])
    settings = folder.read_config() or {}
    remember_secrets(settings)  # an older run recorded them
    latest = {metric: logged.values[-1] for metric, logged in series.items()}
    metrics = result.metrics if result and result.metrics else latest
    pauses = sorted({job["start_step"] for job in jobs if job["start_step"]})
    reached = [result.step if result else journal.get("step", 0), *pauses, *(s.steps[-1] for s in series.values())]
    hardware = {key: job.get(key) for job in jobs[-1:] for key in ("device", "precision", "num_processes")}
    return Run(
        name=name,
        status=status,
        reason=result.stop_reason.replace("_", " ") if result and result.stop_reason != "completed" else "",
        message=safe_text(result.message) if result and result.message else None,
        step=max(reached),
        elapsed=result.elapsed if result else journal.get("elapsed", 0.0),
        goodput=goodput(folder, status, journal),
        jobs=len(jobs),
        pauses=pauses,
        scores={key: value for key, value in metrics.items() if key == "train/loss" or key.startswith("eval/")},
        changes=changes_of(result) if result else [],
        measured=caption_of(result) if result else "",
        series=series,
        seconds={ACTIVITIES.get(key, key): max(spent, 0) for key, spent in journal.get("seconds", {}).items()},
        settings=_flatten(redacted_settings(settings)) | {"output_dir": None},  # the name says as much
        environment=journal.get("versions", {}) | hardware,
        tables={title: rows for title, rows in (read_json(folder.tables) or {}).items() if rows},
    )


def _read_series(path: Path) -> dict[str, Series]:
    series: dict[str, Series] = defaultdict(Series)
    for row in read_history(path):
        for metric, value in row.items():
            if metric not in ("step", "elapsed") and isinstance(value, int | float) and abs(value) < DRAWABLE:
                series[metric].steps.append(row["step"])
                series[metric].values.append(value)
    return dict(series)


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Spell nested settings as their flags do: `recipe.model`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            flat[f"{prefix}{key}"] = ", ".join(map(str, value)) or None
        else:
            flat[f"{prefix}{key}"] = value
    return flat
