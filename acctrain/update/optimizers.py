"""All that `build_optimizer` returned: who steps on which loss, and when."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from acctrain.errors import UsageError
from acctrain.recipe import Turn
from acctrain.update.optimizer import Optimizer
from acctrain.weights import Weights


class Objective(NamedTuple):
    """A loss with the optimizers that step on it. A recipe without turns has one, named ""."""

    name: str
    loss: Callable[[Any, Any], Any]
    optimizers: list[Optimizer]
    every: int = 1
    number: int = 0


class Optimizers:
    """Holds the recipe's optimizers in `all`, and the losses that they step on in `objectives`."""

    def __init__(self, built: Any, loss: Callable[[Any, Any], Any], weights: Weights, device: torch.device) -> None:
        self._weights = weights
        self.takes_turns = isinstance(built, Mapping)
        turns = _checked(built) if self.takes_turns else {"": Turn(built, loss)}
        wrapped: dict[int, Optimizer] = {}  # One optimizer may serve several turns.
        self.objectives: list[Objective] = []
        for number, (name, turn) in enumerate(turns.items()):
            members = turn.optimizer if isinstance(turn.optimizer, list | tuple) else [turn.optimizer]
            for member in members:
                if isinstance(member, Turn):
                    raise UsageError('Turns need names. Return a dict, as in {"critic": Turn(...), ...}.')
                if id(member) not in wrapped:
                    wrapped[id(member)] = Optimizer(member, weights, device)
            optimizers = [wrapped[id(member)] for member in members]
            _check_disjoint(optimizers)
            self.objectives.append(Objective(str(name), turn.loss, optimizers, turn.every, number))
        self.all = list(wrapped.values())
        self.has_modes = any(optimizer.has_modes for optimizer in self.all)

    @property
    def kind(self) -> str:
        """The names of the optimizers' classes, which a resume must match."""
        return " and ".join(type(optimizer.inner).__name__ for optimizer in self.all)

    def due(self, step: int) -> list[Objective]:
        """Return the objectives that are updated in a step."""
        return [objective for objective in self.objectives if (step + 1) % objective.every == 0]

    def outside(self, optimizers: list[Optimizer]) -> set[str]:
        """Return the names of the parameters that none of these optimizers holds."""
        return self._weights.parameters.keys() - {name for optimizer in optimizers for name in optimizer.names}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Hold the weights that schedule-free optimizers mean to be used. Their own way back would round."""
        modal = [optimizer for optimizer in self.all if optimizer.has_modes]
        with self._weights.swapped({name: self._weights.parameters[name] for one in modal for name in one.names}):
            for optimizer in modal:
                optimizer.inner.eval()
            try:
                yield
            finally:
                for optimizer in modal:
                    optimizer.inner.train()

    def state_dict(self) -> dict[str, Any]:
        first, *others = (optimizer.state_dict() for optimizer in self.all)
        return first | {"more optimizers": dict(enumerate(others))}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for optimizer, entries in zip(self.all, each_optimizer(saved), strict=True):
            optimizer.load_state_dict(entries)


def each_optimizer(saved: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return each optimizer's entries of a checkpoint."""
    return [saved, *saved["more optimizers"].values()]


def _checked(turns: Mapping[str, Any]) -> Mapping[str, Turn]:
    for name, turn in turns.items():
        if not isinstance(turn, Turn) or not callable(turn.loss):
            raise UsageError(
                f"build_optimizer returned a dict, and its {name!r} is not a Turn(optimizer, loss). Give each its "
                "loss, or for several optimizers on one loss, return a list."
            )
        if type(turn.every) is not int or turn.every < 1:
            raise UsageError(f"The turn {name!r} has every={turn.every!r}. It must be a whole number, 1 or more.")
    if not any(turn.every == 1 for turn in turns.values()):
        raise UsageError("One of the turns must have every=1, or some batches would be passed over.")
    return turns


def _check_disjoint(optimizers: list[Optimizer]) -> None:
    if not optimizers:
        raise UsageError("build_optimizer returned an empty list. It must return at least one optimizer.")
    holders = Counter(name for optimizer in optimizers for name in set(optimizer.names))
    if shared := [name for name, count in holders.items() if count > 1]:
        raise UsageError(
            f"The parameter {min(shared)} is in two optimizers that step on one loss, so it would be moved twice. "
            "Give each parameter to one of them."
        )
