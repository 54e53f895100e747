"""This module writes `run.json`: a run's jobs, progress and use of time, for `status`, `report` and the next job."""

import platform
import time
import uuid
from importlib.metadata import version
from typing import Any

from acctrain import __version__
from acctrain.folder.atomic import write_json
from acctrain.folder.layout import RunFolder


class Journal:
    """A journal writes `run.json` for one job, carrying on from what the earlier jobs wrote.

    Its keys are id, versions, step, progress, elapsed, seconds_left, updated, checkpoint, seconds, trained_seconds,
    costs, slow_ranks, skipped_examples, and jobs.
    """

    def __init__(self, folder: RunFolder, earlier: dict[str, Any], job: dict[str, Any]) -> None:
        self._path = folder.journal
        self._job = job
        self._seconds_before = earlier.get("seconds", {})
        versions = {name: version(name) for name in ("torch", "accelerate", "transformers")}
        self.values: dict[str, Any] = {
            **earlier,
            "id": earlier.get("id", uuid.uuid4().hex),
            "versions": {"acctrain": __version__, "python": platform.python_version(), **versions},
            "jobs": [*earlier.get("jobs", []), job],
        }

    def write(self, seconds: dict[str, float], stop_reason: str | None = None, **values: Any) -> None:
        """Write the file with these `values`. This job's `seconds` for each activity are added to earlier jobs'."""
        self.values |= values | {"updated": time.time()}
        self.values["seconds"] = {
            name: round(self._seconds_before.get(name, 0.0) + spent, 3) for name, spent in seconds.items()
        }
        self._job.update(end_step=values["step"], end_elapsed=values["elapsed"], stop_reason=stop_reason)
        write_json(self._path, self.values, durable=False)
