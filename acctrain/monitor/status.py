"""This module describes the state of a run, from its folder."""

import time
from contextlib import suppress
from typing import Any

import yaml

from acctrain.bucket.folder import view_folder
from acctrain.checkpoint.catalog import Catalog
from acctrain.config.units import format_duration
from acctrain.folder.history import read_history
from acctrain.folder.layout import RunFolder
from acctrain.folder.sweep import Sweep, read_sweep
from acctrain.monitor.console import format_metrics, format_rows
from acctrain.monitor.sweep import label_of, standings, verdict
from acctrain.redaction import remember_secrets


def goodput(folder: RunFolder, status: str, journal: dict[str, Any]) -> float | None:
    """Return the share of the jobs' time that went into updates which were kept, or None if it was not counted."""
    if "trained_seconds" not in journal or not journal["elapsed"]:
        return None
    kept = journal["trained_seconds"]
    if status in ("killed", "failed"):  # what came after the last checkpoint is lost
        checkpoints = list(Catalog(folder).names().values())
        newest = folder.store.read(checkpoints[-1], "state.json") if checkpoints else None
        kept = newest["run"].get("trained_seconds", kept) if newest else 0.0
    return min(kept / journal["elapsed"], 1.0)


def describe_run(folder: RunFolder) -> str:
    """Return the text that `acctrain status` prints."""
    sweep = read_sweep(folder)
    if not sweep:
        return _table(_run_rows(folder))
    rows = _run_rows(folder) if sweep.winner else _search_rows(folder, sweep)
    if sweep.winner:  # The run has counted its own time alone.
        result = folder.read_result()
        own = result.elapsed if result and result.elapsed else folder.read_journal().get("elapsed", 0.0)
        rows["elapsed"] = format_duration(sweep.elapsed + max(own - sweep.trial(sweep.winner).elapsed, 0.0))
    trials = f"\n\n{sweep.metric_name} at each rung:\n{format_rows(standings(sweep))}" if sweep.trials else ""
    return f"{_table(rows)}{trials}\n{verdict(sweep)}"


def _table(rows: dict[str, Any]) -> str:
    return "\n".join(f"{name:<11} {value}" for name, value in rows.items() if value is not None)


def _search_rows(folder: RunFolder, sweep: Sweep) -> dict[str, Any]:
    status = folder.status()
    result = folder.read_result() if status != "running" else None
    elapsed = sweep.elapsed
    training = None
    if status == "running" and sweep.running:
        trial = sweep.trial(sweep.running)
        journal = view_folder(folder.shown / trial.folder).read_journal()
        elapsed += max(journal.get("elapsed", 0.0) - trial.elapsed, 0.0)
        training = f"{label_of(trial)}, at step {journal.get('step', 0)}"
    return {
        "status": f"{status} ({result.stop_reason})" if result else status,
        "training": training,
        "elapsed": format_duration(elapsed),
        "time left": format_duration(sweep.time_budget - elapsed) if sweep.time_budget else None,
        "message": result and result.message,
    }


def _run_rows(folder: RunFolder) -> dict[str, Any]:
    status = folder.status()
    journal = folder.read_journal()
    with suppress(yaml.YAMLError):
        remember_secrets(folder.read_config())  # an older run recorded them, and its message may quote one
    result = folder.read_result() if status != "running" else None
    latest: dict[str, float] = {}
    for row in read_history(folder.metrics, last_bytes=1 << 20):
        latest |= row
    step = result.step if result else max(journal.get("step", 0), latest.get("step", 0))
    if result and result.metrics:
        metrics = result.metrics
    else:
        metrics = {name: value for name, value in latest.items() if "/" in name}
    left = journal.get("seconds_left") if status == "running" else None
    checkpoints = list(Catalog(folder).names().values())
    share = goodput(folder, status, journal)
    return {
        "status": f"{status} ({result.stop_reason})" if result else status,
        "step": f"{step} ({journal['progress']:.0%})" if journal.get("progress") else step,
        "elapsed": format_duration(result.elapsed if result else journal.get("elapsed", 0.0)),
        "time left": None if left is None else format_duration(left - (time.time() - journal["updated"])),
        "goodput": None if share is None else f"{share:.0%}",
        "slow ranks": ", ".join(map(str, journal.get("slow_ranks", ()))) or None,
        "metrics": format_metrics(metrics) or None,
        "checkpoint": folder.shown / "checkpoints" / checkpoints[-1] if checkpoints else "none yet",
        "dropped": ", ".join(result.dropped) if result and result.dropped else None,
        "message": result and result.message,
    }
