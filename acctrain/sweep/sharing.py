"""This module lets several runs of one recipe read its data once."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from acctrain.data.datasets import Data, eval_sets, is_stream
from acctrain.recipe import Recipe, has_own_state


class SharedRecipe:
    """A shared recipe is lent to one run after another, each time as it was when it had just read its data.

    It is the same object each time, since the data may hold its bound methods.
    """

    def __init__(self, make: Callable[[], Recipe]) -> None:
        self._make = make
        self._recipe: Recipe | None = None
        self._attributes: dict[str, Any] = {}

    def lend(self) -> Recipe:
        """Return the recipe for the next run. If it has read its data before, `build_data` just returns that."""
        if self._recipe is not None:
            return self._recipe
        recipe = self._make()
        vars(recipe)["before_budget"] = lambda budget: None  # The trials share a model, or the sweep chooses theirs.
        vars(recipe)["build_data"] = partial(self._read, recipe)
        return recipe

    def take_back(self) -> None:
        """Forget what the last run has left on the recipe, such as a teacher model."""
        if self._recipe is not None:
            vars(self._recipe).clear()
            vars(self._recipe).update(self._attributes)

    def _read(self, recipe: Recipe) -> Data:
        del vars(recipe)["build_data"]
        data = recipe.build_data()
        if isinstance(data, Data) and not _changes_in_training(recipe, data):
            self._recipe = recipe
            self._attributes = vars(recipe) | {"build_data": lambda: data}
        return data


def _changes_in_training(recipe: Recipe, data: Data) -> bool:
    """Return whether one run would leave its mark on the next."""
    has_modules = any(isinstance(value, nn.Module) for value in vars(recipe).values())
    return has_own_state(recipe) or has_modules or any(map(is_stream, [data.train, *eval_sets(data).values()]))
