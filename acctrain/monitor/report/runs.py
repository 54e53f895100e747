"""This module reads what the report shows of each run from its folder."""

import os
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acctrain.bucket.folder import existing_folder
from acctrain.errors import UsageError
from acctrain.folder.atomic import read_json
from acctrain.folder.comparison import Change, caption_of, changes_of
from acctrain.folder.history import read_history
from acctrain.folder.layout import RunFolder
from acctrain.monitor.status import goodput
from acctrain.redaction import redacted_settings, remember_secrets, safe_text

COLORS = 8  # as many as page.css has
ACTIVITIES = {"startup": "start-up", "waiting": "waiting for other ranks"}
DRAWABLE = 1e300  # NaN, infinity and values so near it that an axis would overflow are left out


@dataclass
class Series:
    """A series holds one metric's steps and values, in arrays because a long run logs millions of them."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


@dataclass(frozen=True, kw_only=True)
class Run:
    """This class holds what the report shows of one run."""

    name: str
    color: int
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
    return [
        _read_run(folder, str(path.relative_to(common)), index % COLORS)
        for index, (path, folder) in enumerate(folders.items())
    ]


def _read_run(folder: RunFolder, name: str, color: int) -> Run:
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
        color=color,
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
