"""The places where a script can step into a run."""

from pathlib import Path
from typing import Any


class Callback:
    """Override what you need. Each method runs on every process, at the same step and with the same values."""

    def on_step(self, trainer: Any, metrics: dict[str, float]) -> None:
        """After an update, with its `lr` and `train/` metrics."""

    def on_eval(self, trainer: Any, metrics: dict[str, float]) -> None:
        """After an evaluation, with its `eval/` metrics."""

    def on_save(self, trainer: Any, path: Path) -> None:
        """Once a checkpoint is safely on disk. It is written in the background, so `trainer.step` may be ahead."""

    def state_dict(self) -> dict[str, Any]:
        """State of the callback's own to checkpoint. The main process's copy is saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned, on every process."""
