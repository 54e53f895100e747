"""Load the batches that a recipe's `rollouts` makes, and bring those back to their place on a resume.

Python cannot save a generator. An iterator can have `state_dict` and `load_state_dict`, as a stream can. Of a plain
generator, the random generators among its variables are saved.
"""

import inspect
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from acctrain.config.settings import TrainConfig
from acctrain.data.batches import Batch, Batcher, MicroBatch
from acctrain.data.datasets import is_seekable
from acctrain.data.loaders import Loader
from acctrain.data.order import derive, seed_generators
from acctrain.errors import UsageError
from acctrain.parallel.group import ProcessGroup

# Each kind of random generator has a function that returns its state, and one that sets it.
_RANDOM: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
}


class RolloutLoader(Loader):
    """This loader has each rank make its own batches with the current weights."""

    def __init__(
        self,
        batcher: Batcher,
        config: TrainConfig,
        group: ProcessGroup,
        rollouts: Callable[[int], Iterable[Any]],
        without_a_trace: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`without_a_trace` undoes what a rollout changes in the model and the recipe."""
        super().__init__(batcher, config, group)
        self._start = rollouts
        self._without_a_trace = without_a_trace
        self._rollouts: Iterator[Any] | None = None
        self._first_step = 0  # The iterators were started for this step.
        self._states: list[Any] = []  # These are all ranks', as of the last update. A rescue cannot ask for them.

    def state_dict(self) -> dict[str, Any]:
        return {"feed": {"first step": self._first_step, "states": self._states} if self._states else {}}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take the states back, unless they are of another number of processes, or the workers are Hogwild's."""
        states = saved["feed"].get("states", ())
        if len(states) == self._group.size and not self._config.hogwild.workers:
            self._first_step = saved["feed"]["first step"]
            self._states = list(states)

    def advance(self, seconds: float = math.inf) -> bool:
        if self._rollouts is not None:
            self._states = self._group.all_gather(_state_of(self._rollouts))
        return True

    def _load(self, step: int) -> Batch:
        if self._rollouts is None and self._states:
            self._rollouts = self._resumed(self._states[self._group.rank], step)
        seed = self._seed(step)
        if self._rollouts is None:
            self._first_step = step
            self._rollouts = iter(self._start(seed))
        micro = MicroBatch([0], seed + 1, collated=_next_batch(self._rollouts), places=[self._group.rank])
        return Batch([micro], self._group.size, seed=derive(self._config.seed, "step", step))

    def _seed(self, step: int) -> int:
        """Seed the global generators for a step, and return that seed. Workers of one rank never share a step."""
        seed = derive(self._config.seed, "rollouts", self._group.rank, step)
        seed_generators(seed, self._group.device)
        return seed

    def _resumed(self, state: Mapping[str, Any], step: int) -> Iterator[Any]:
        """Start the iterator as the run first did, and then give it its state back.

        One that had no state to save gets a new seed, or whatever it seeds would repeat its numbers in every job.
        """
        new_seed = self._seed(step)
        first_seed = self._seed(self._first_step)
        rollouts: Any = iter(self._start(first_seed if "own" in state or state["random"] else new_seed))
        if is_seekable(rollouts) and "own" in state:
            rollouts.load_state_dict(deepcopy(state["own"]))
        elif inspect.isgenerator(rollouts):
            with self._without_a_trace():
                _next_batch(rollouts)  # A generator has no variables until it has run.
            for name, generator in _random_generators(rollouts).items():
                if name in state.get("random", ()):
                    _RANDOM[type(generator)][1](generator, deepcopy(state["random"][name]))
        return rollouts


def _next_batch(rollouts: Iterator[Any]) -> Any:
    batch = next(rollouts, None)
    if batch is None:
        raise UsageError("rollouts() ended before the run did. Make it yield for as long as it is asked.")
    return batch


def _state_of(rollouts: Any) -> dict[str, Any]:
    if is_seekable(rollouts):
        return {"own": deepcopy(rollouts.state_dict())}
    return {"random": {name: _RANDOM[type(one)][0](one) for name, one in _random_generators(rollouts).items()}}


def _random_generators(rollouts: Any) -> dict[str, Any]:
    """Return the random generators among a paused generator's variables, by name."""
    variables = inspect.getgeneratorlocals(rollouts) if inspect.isgenerator(rollouts) else {}
    return {name: value for name, value in variables.items() if type(value) in _RANDOM}
