"""Starting a run from Python: in this process, or in several new ones."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from acctrain.runtime.elastic import run_on_processes
from acctrain.runtime.launcher import job_start
from acctrain.trainer import Trainer

if TYPE_CHECKING:
    from acctrain.core.recipe import Recipe
    from acctrain.folder.result import Result
    from acctrain.settings.config import TrainConfig


def train(recipe: Recipe, config: TrainConfig | None = None) -> Result:
    """Train in this process, which may be one of a launcher's. Hand this function to `notebook_launcher`."""
    return Trainer(recipe, config).fit()


def launch(recipe: Recipe, config: TrainConfig | None = None, *, processes: int) -> Result:
    """Train on new processes of this machine. An interrupt pauses the run, and its result is returned as usual."""
    return run_on_processes(train, (recipe, config), processes, job_start() or time.monotonic())
