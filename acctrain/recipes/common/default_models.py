"""Choose the model of a recipe whose user has named none: by the data's language, and by what a time budget buys."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from acctrain import Data, Origin, hf
from acctrain.files import DataFile, Request

logger = logging.getLogger(__name__)

_SAMPLE = 200  # examples, whose lengths stand for all
_START_UP = 8.0  # seconds
_SECONDS_A_WEIGHT = 6e-8  # to load it, to save it with its moments, and to export it
_BYTES_A_WEIGHT = 28  # with its gradient, its moments, and the copy of those for a checkpoint
_MEMORY_FOR_WEIGHTS = 0.6


class Candidate(NamedTuple):
    """A candidate is a model that a time budget may be spent on. `benchmarks/default_models.py` gives the figures."""

    name: str
    weights: float
    cost: float
    """Training on one token takes as long as so many FLOP do at `Budget.speed`."""
    updates: float = math.inf
    """It needs so many to be as good as the candidate before it, or else as many as a run of the default length has."""


class Means(NamedTuple):
    """These are a run's means: its seconds, its FLOP/s, and the bytes that each process may hold."""

    seconds: float
    speed: float
    memory: int


class Work(NamedTuple):
    """This is the work of a run of the default length, with its evaluations."""

    updates: int
    tokens_an_update: float
    tokens_besides: float
    """The first and the last evaluation take as long as training on so many tokens does."""

    @staticmethod
    def of(data: Data, settings: Mapping[str, Any], extra_evaluated: int) -> "Work":
        assert data.length
        size = len(data.train)
        sample = np.linspace(0, size - 1, min(size, _SAMPLE)).astype(int).tolist()
        length = float(np.mean([data.length(data.train[index]) for index in sample]))
        batch_size = min(settings["batch_size"], size)
        updates = math.ceil(size / batch_size) * settings["epochs"]
        evaluated = len(data.eval or ()) + extra_evaluated
        return Work(updates, batch_size * length, 2 * evaluated * length)


@dataclass(frozen=True)
class DefaultModels:
    """These are the models that `auto` chooses between."""

    usual: str
    multilingual: str | None = None
    candidates: tuple[Candidate, ...] = ()
    """These take the usual model's place under a time budget. They go from the smallest up, and it is one of them."""
    inherited: tuple[str, ...] = ()
    """These are never chosen, but are taken over from a run of another recipe that has chosen them."""

    def for_files(self, files: Sequence[DataFile]) -> str:
        """Return the usual model, or the multilingual one if the files need it."""
        if self.multilingual and files and (reason := hf.TextModel.why_not_english(self.usual, files)):
            logger.info("The model is the multilingual %s, because %s.", self.multilingual, reason)
            return self.multilingual
        return self.usual

    def of_origin(self, origin: Origin) -> str:
        """Return the choice of the run that a new one starts from, whatever today's data and budget are like."""
        earlier = origin.fields or Request.read_facts(origin.export_folder())
        name = earlier.get("model")
        return name if name and name in self else self.usual

    def for_budget(self, means: Means, work: Work) -> str:
        """Return the largest candidate that gets the updates which it needs, or else the smallest."""
        updates = {one.name: _updates_within(means, work, one) for one in self.candidates}
        fitting = [one for one in self.candidates if updates[one.name] >= min(one.updates, work.updates)]
        others = [one for one in self.candidates if one not in fitting]
        for candidate in [*reversed(fitting), *others]:
            if hf.can_fetch_weights(candidate.name):
                sizes = ", ".join(f"{count:,} of {name.rpartition('/')[2]}" for name, count in updates.items())
                logger.info(
                    "The model is %s. On this machine, the time budget is enough for about so many updates: %s. "
                    "To choose for yourself, give --recipe.model.",
                    candidate.name,
                    sizes,
                )
                return candidate.name
            logger.info("%s would suit the time budget, but it cannot be downloaded.", candidate.name)
        return self.usual

    def larger_than(self, name: str) -> dict[str, float]:
        """Return the candidates that come after one, each with its cost as a multiple of that one's."""
        for place, own in enumerate(self.candidates):
            if own.name == name:
                return {one.name: round(one.cost / own.cost, 1) for one in self.candidates[place + 1 :]}
        return {}

    def __contains__(self, name: object) -> bool:
        return name in (self.usual, self.multilingual, *self.inherited, *(one.name for one in self.candidates))


def _updates_within(means: Means, work: Work, candidate: Candidate) -> int:
    """Return about how many updates a candidate would make, to two digits, or 0 if it is too large for the memory."""
    if _BYTES_A_WEIGHT * candidate.weights > _MEMORY_FOR_WEIGHTS * means.memory:
        return 0
    seconds = means.seconds - _START_UP - _SECONDS_A_WEIGHT * candidate.weights
    tokens = seconds * means.speed / candidate.cost - work.tokens_besides
    return int(float(f"{max(tokens, 0) / work.tokens_an_update:.2g}"))


@contextmanager
def saying_each_once() -> Iterator[None]:
    """Drop the log messages that repeat an earlier one, as they do when the files are read for a second model."""
    with ExitStack() as stack:
        for handler in (*logging.getLogger("acctrain").handlers, *logging.getLogger().handlers):
            handler.addFilter(once := _Once())
            stack.callback(handler.removeFilter, once)
        yield


class _Once(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self._said
        self._said.add(record.getMessage())
        return is_new
