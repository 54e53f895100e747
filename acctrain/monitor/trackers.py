"""This module sets up Accelerate's trackers so that a resumed job continues the same curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from acctrain.config.fields import check_names
from acctrain.errors import UsageError


def check_trackers(names: Sequence[str]) -> None:
    """Raise if a tracker is unknown or is not installed."""
    check_names(names, LOGGER_TYPE_TO_CLASS, "tracker in log_with,")
    for name in names:
        if name not in map(str, get_available_trackers()):
            command = (
                'pip install ".[tensorboard]" in the acctrain clone' if name == "tensorboard" else f"pip install {name}"
            )
            raise UsageError(f"log_with names {name}, which is not installed. Run: {command}")


def start_tracker(name: str, project: str, folder: Path, run_id: str, step: int, settings: dict[str, Any]) -> Any:
    kind = LOGGER_TYPE_TO_CLASS[name]
    if name == "tensorboard":  # it hides the points of updates that were lost, from `purge_step` on
        tracker = kind(name, str(folder), purge_step=step + 1)
    elif kind.requires_logging_directory:
        tracker = kind(project, str(folder))
    elif name == "wandb":
        tracker = kind(project, id=run_id, resume="allow")
    else:
        tracker = kind(project)
    tracker.start()
    if name != "tensorboard" and not step:  # TensorBoard would show the settings as a run of their own
        tracker.store_init_configuration({key: str(value) for key, value in settings.items()})
    return tracker
