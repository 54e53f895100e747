"""This module exports a run's final model."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TypeVar

from torch import nn

from acctrain.data.order import seed_generators
from acctrain.errors import RunFailed, UsageError, silenced
from acctrain.folder.atomic import follow_umask
from acctrain.update.building import build_model
from acctrain.update.state import TrainState
from acctrain.weights import evaluating

T = TypeVar("T")
Staging = Callable[[Path], AbstractContextManager[Path]]


def export_model(
    state: TrainState,
    path: Path,
    staging: Staging,
    seconds: float = math.inf,
    export: Callable[[nn.Module, Path], None] | None = None,
) -> bool:
    """Export the best weights, else the averaged, else the current. Every rank must call it.

    `export` takes the place of the recipe's own. Return False if `seconds` ran out, in which case `path` is unchanged.
    """
    group = state.group
    end = monotonic() + seconds

    def build() -> nn.Module:
        seed_generators(state.config.seed)
        with silenced("acctrain"):  # It has all been said when the job built its own.
            return build_model(state.recipe)

    def write(whole_model: AbstractContextManager[nn.Module]) -> bool | UsageError:
        try:
            if group.is_main:
                with whole_model as model, staging(path) as folder, group.heartbeat.writing(folder), evaluating(model):
                    (export or state.recipe.export)(model, folder)
                    follow_umask(folder)
                    group.interrupts.confirm_whole()
        except UsageError as refusal:  # every rank has to raise it, or the others would wait
            return refusal
        return True

    def attempt(work: Callable[[], T], *, interruptible: bool) -> T | None:
        try:
            return group.interrupts.attempt(
                work, seconds=end - monotonic(), grace=math.inf, interruptible=interruptible
            )
        except OSError as error:
            raise RunFailed(f"Could not write the model to {path}: {error}. Make room, then try again.") from error

    best = state.best
    state.recipe.before_export(best.chosen.tables if best.chosen and not best.is_stale else {})
    with state.holding(best.chosen_weights):
        whole_model = attempt(lambda: state.strategy.whole_model(build, path.parent), interruptible=False)
        if whole_model is None:
            return False
        outcomes = group.all_gather(attempt(partial(write, whole_model), interruptible=True))
    if isinstance(outcomes[0], UsageError):
        raise outcomes[0]
    return all(outcomes)
