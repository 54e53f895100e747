"""Calling a recipe's builders, in a way that a signal or the deadline can cut short."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Any

from torch import nn

from acctrain.core.data import Data, eval_sets, size_of
from acctrain.core.order import seed_generators
from acctrain.core.recipe import Recipe
from acctrain.errors import UsageError
from acctrain.runtime.team import Team
from acctrain.settings.config import TrainConfig, best_metric, resolve
from acctrain.training.learner import Learner


def build(recipe: Recipe, given: TrainConfig, team: Team, deadline: float = math.inf) -> Learner | None:
    """The built recipe, or None if that was cut short. Every process must call it."""
    seed = resolve(given, recipe.defaults).seed

    def attempt(builder: Callable[[], Any], kind: type) -> Any:
        seed_generators(seed, team.device)
        outcome = team.interrupts.attempt(lambda: [builder()], seconds=deadline - monotonic(), grace=0.0)
        if outcome and not isinstance(outcome[0], kind):
            raise UsageError(
                f"{builder.__name__} returned a {type(outcome[0]).__name__}. It must return a {kind.__name__}."
            )
        return outcome and outcome[0]

    with team.accelerator.main_process_first():
        data = attempt(recipe.build_data, Data)
    if not all(team.gather(data is not None)):
        return None
    config = resolve(given, recipe.defaults)  # a recipe's defaults may depend on its data
    _check(config, data, team)
    model = attempt(recipe.build_model, nn.Module)
    if not all(team.gather(model is not None)):
        return None
    return Learner(recipe, config, data, model, team)


def _check(config: TrainConfig, data: Data, team: Team) -> None:
    if best_metric(config) and not eval_sets(data):
        raise UsageError("best_metric needs evaluation data. Return Data(train, eval=...), or set best_metric to none.")
    sizes = team.gather([size_of(dataset) for dataset in (data.train, *eval_sets(data).values())])
    if any(other != sizes[0] for other in sizes):
        raise UsageError(
            f"build_data returned datasets of different sizes on different processes: {sizes}. "
            "Return the whole data on each; the trainer shares it out."
        )
