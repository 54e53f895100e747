"""Where a run stands, read from its folder."""

import time

from acctrain.checkpoint.catalog import Catalog
from acctrain.config.units import format_duration
from acctrain.folder.layout import RunFolder
from acctrain.monitor.console import format_metrics
from acctrain.monitor.history import read_history


def describe_run(folder: RunFolder) -> str:
    status, journal = folder.status(), folder.read_journal()
    result = folder.read_result() if status != "running" else None
    latest: dict[str, float] = {}
    for row in read_history(folder.metrics, last_bytes=1 << 20):
        latest |= row
    step = result.step if result else max(journal.get("step", 0), latest.get("step", 0))
    metrics = (
        result.metrics if result and result.metrics else {name: value for name, value in latest.items() if "/" in name}
    )
    left = journal.get("seconds_left") if status == "running" else None
    checkpoints = list(Catalog(folder).names().values())
    rows = {
        "status": f"{status} ({result.stop_reason})" if result else status,
        "step": f"{step} ({journal['progress']:.0%})" if journal.get("progress") else step,
        "elapsed": format_duration(result.elapsed if result else journal.get("elapsed", 0.0)),
        "time left": None if left is None else format_duration(left - (time.time() - journal["updated"])),
        "metrics": format_metrics(metrics) or None,
        "checkpoint": folder.shown / "checkpoints" / checkpoints[-1] if checkpoints else "none yet",
        "dropped": ", ".join(result.dropped) if result and result.dropped else None,
        "message": result and result.message,
    }
    return "\n".join(f"{name:<11} {value}" for name, value in rows.items() if value is not None)
