"""Show where a run stands: running, paused, finished, failed or killed."""

import argparse
import time

from acctrain.folder.history import read_history
from acctrain.folder.run import RunFolder
from acctrain.monitoring.console import format_metrics
from acctrain.settings.units import format_duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder")


def run(args: argparse.Namespace) -> None:
    folder = RunFolder.existing(args.run)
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
    checkpoints = folder.list_checkpoints()
    rows = {
        "status": f"{status} ({result.stop_reason})" if result else status,
        "step": f"{step} ({journal['progress']:.0%})" if journal.get("progress") else step,
        "elapsed": format_duration(result.elapsed if result else journal.get("elapsed", 0.0)),
        "time left": None if left is None else format_duration(left - (time.time() - journal["updated"])),
        "metrics": format_metrics(metrics) or None,
        "checkpoint": folder.shown / "checkpoints" / checkpoints[-1].name if checkpoints else "none yet",
        "dropped": ", ".join(result.dropped) if result and result.dropped else None,
        "message": result and result.message,
    }
    print("\n".join(f"{name:<11} {value}" for name, value in rows.items() if value is not None))
