"""This module defines the hooks through which a script can act during a run."""

from pathlib import Path
from typing import Any


class Callback:
    """A callback acts on a run's events. Override the methods that you need.

    Each method runs on every process, at the same step and with the same values.
    """

    def on_step(self, trainer: Any, metrics: dict[str, float]) -> None:
        """Act after an update, given its `lr` and `train/` metrics."""

    def on_eval(self, trainer: Any, metrics: dict[str, float]) -> None:
        """Act after an evaluation, given its `eval/` metrics."""

    def on_save(self, trainer: Any, path: Path) -> None:
        """Act once a checkpoint is on disk. It is written in the background, so `trainer.step` may be ahead of it."""

    def state_dict(self) -> dict[str, Any]:
        """Return the callback's own state, for a checkpoint. The main process's copy is saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. It runs on every process."""
