"""This module describes the state of a run, from its folder."""

import time
from contextlib import suppress
from typing import Any

import yaml

from acctrain.checkpoint.catalog import Catalog
from acctrain.config.units import format_duration
from acctrain.folder.history import read_history
from acctrain.folder.layout import RunFolder
from acctrain.monitor.console import format_metrics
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
    rows = {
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
    return "\n".join(f"{name:<11} {value}" for name, value in rows.items() if value is not None)
