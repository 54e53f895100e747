"""Calling a recipe's builders, in a way that a signal or the deadline can cut short."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from torch import nn

from acctrain.checkpoint.format import Checkpoint
from acctrain.config.recipes import recipe_fields
from acctrain.config.settings import TrainConfig, resolve
from acctrain.data.datasets import Data, eval_sets, size_of
from acctrain.data.order import seed_generators
from acctrain.errors import Abandoned, UsageError
from acctrain.job.budget import budget_of
from acctrain.job.initial import Source, rebuilt
from acctrain.job.settings import kept_settings
from acctrain.parallel.choice import choose_strategy
from acctrain.parallel.group import ProcessGroup
from acctrain.parallel.strategy import Strategy
from acctrain.recipe import Recipe
from acctrain.reference.component import make_reference
from acctrain.update.building import build_model, fill_in, starting_checksum
from acctrain.update.state import TrainState

T = TypeVar("T")


def build(
    recipe: Recipe, given: TrainConfig, group: ProcessGroup, saved: Checkpoint | None, deadline: float = math.inf
) -> TrainState | None:
    """Build the recipe, or return None if that was cut short. Every rank must call it."""
    with suppress(Abandoned):
        builder = Builder(recipe, given, group, saved, deadline)
        data = builder.build_data()
        return builder.build_state(data, choose_strategy(builder.config, group))
    return None


class Builder:
    """Calls a recipe's builders. Every rank must call each method, which raises `Abandoned` on all if cut short."""

    def __init__(
        self, recipe: Recipe, given: TrainConfig, group: ProcessGroup, saved: Checkpoint | None, deadline: float
    ) -> None:
        """Resolve the settings. A run that resumes from `saved` keeps its own, and tells the recipe its fields."""
        self._recipe = recipe
        self._given = given
        self._group = group
        self._saved = saved
        self._deadline = deadline
        self.config = self._resolve()
        self._seed = self.config.seed
        self._opened: Source | None = None
        if saved:
            recipe.before_resume(saved["settings"]["recipe"])

    def build_data(self) -> Data:
        """Build and check the data, on rank 0 first, and resolve `config` again with it."""
        if source := self._source():
            self._run(partial(self._recipe.before_init_from, source.origin))
        if self.config.time_budget and not self._saved:
            self._recipe.before_budget(budget_of(self.config, self._given, self._group))
        seed_generators(self._seed, self._group.device)
        with self._group.main_first():
            outcome = self._attempt(self._recipe.build_data)
        data = _checked("build_data", self._agreed(outcome), Data)
        self.config = self._resolve()  # A recipe's defaults may depend on its data.
        _check(self.config, data, self._group)
        return _with_the_lowest_cap(data, self._group)

    def build_state(self, data: Data, strategy: Strategy) -> TrainState:
        """Build the model with its initial weights, and all that trains it."""
        recipe = self._recipe
        if data.rounds:
            _check_rounds(self.config, strategy)
        source = self._source()
        seed_generators(self._seed, self._group.device)
        model = _checked("build_model", self._run(partial(build_model, recipe)), nn.Module)
        names_a_model = any(isinstance(getattr(recipe, field.name), str | Path) for field in recipe_fields(recipe))
        checksums = self._run(partial(fill_in, model, recipe, strategy, sums_all=bool(source) or names_a_model))
        starting = self._run(partial(starting_checksum, model, checksums)) if names_a_model else None
        initial = self._run(partial(source.weights_for, recipe, model, checksums)) if source else {}
        state = TrainState(recipe, data, strategy, model, checksums, initial, starting)
        state.reference = make_reference(state, partial(rebuilt, recipe, self.config))
        return state

    def _resolve(self) -> TrainConfig:
        defaults = self._recipe.defaults
        return resolve(self._given, defaults, kept_settings(self._saved, defaults))

    def _source(self) -> Source | None:
        """Return what `init_from` names, for a run's first job. Opening it may download a checkpoint."""
        if self._opened is None and self.config.init_from and not self._saved:
            self._opened = self._run(partial(Source, self.config.init_from, trusted=bool(self.config.trust_checkpoint)))
        return self._opened

    def _run(self, work: Callable[[], T]) -> T:
        return self._agreed(self._attempt(work))

    def _attempt(self, work: Callable[[], T]) -> list[T] | None:
        """Return the result of `work` in a list, or None if it was cut short on this rank."""
        return self._group.interrupts.attempt(lambda: [work()], seconds=self._deadline - monotonic(), grace=0.0)

    def _agreed(self, outcome: list[T] | None) -> T:
        """Return the result of an `_attempt`, or raise `Abandoned` if it was cut short on any rank."""
        if not all(self._group.all_gather(outcome is not None)) or outcome is None:
            raise Abandoned
        return outcome[0]


def _checked(builder: str, built: Any, kind: type[T]) -> T:
    if not isinstance(built, kind):
        raise UsageError(f"{builder} returned a {type(built).__name__}. It must return a {kind.__name__}.")
    return built


def _check(config: TrainConfig, data: Data, group: ProcessGroup) -> None:
    if config.best_metric not in (None, "none") and not eval_sets(data):
        raise UsageError("best_metric needs evaluation data. Return Data(train, eval=...), or set best_metric to none.")
    sizes = group.all_gather([size_of(dataset) for dataset in (data.train, *eval_sets(data).values())])
    if any(other != sizes[0] for other in sizes):
        raise UsageError(
            f"build_data returned datasets of different sizes on different processes: {sizes}. "
            "Return the whole data on each; the trainer shares it out."
        )


def _check_rounds(config: TrainConfig, strategy: Strategy) -> None:
    if strategy.lockstep:
        raise UsageError(
            "This recipe samples from its model, which each process needs whole for that, so it cannot be sharded. "
            "Launch it without FSDP. To save memory, train LoRA adapters."
        )
    if not strategy.steps_here or config.max_skipped_examples:
        raise UsageError("A recipe that samples in rounds goes neither with Hogwild nor with max_skipped_examples.")


def _with_the_lowest_cap(data: Data, group: ProcessGroup) -> Data:
    """Return the data with the lowest `max_tokens` of any rank.

    A cap may follow the rank's own device, but all ranks have to cut a batch in the same places.
    """
    lowest = min(filter(None, group.all_gather(data.max_tokens)), default=None)
    return data if lowest == data.max_tokens else replace(data, max_tokens=lowest)
