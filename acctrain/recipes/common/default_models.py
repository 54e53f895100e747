"""Choose the model of a recipe whose user has named none: by the data's language, and by what a time budget buys."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from acctrain import Data, Origin, hf
from acctrain.files import DataFile, Request

logger = logging.getLogger(__name__)

_SAMPLE = 200  # examples, whose lengths stand for all
_START_UP = 8.0  # seconds
_SECONDS_A_WEIGHT = 1.2e-7  # to load it, to make its moments, to save them, and to export it
_FLOP_A_WEIGHT = 500  # what each update takes for it, however few tokens the batch has
_BYTES_A_WEIGHT = 28  # with its gradient, its moments, and the copy of those for a checkpoint
_MEMORY_FOR_WEIGHTS = 0.6


class Means(NamedTuple):
    """These are a run's means: its seconds, its FLOP/s, and the bytes that each process may hold."""

    seconds: float
    speed: float
    memory: int


class Work(NamedTuple):
    """This is the work of the longest run that a time budget may give."""

    updates: float
    tokens_an_update: float
    tokens_besides: float
    """The first and the last evaluation take as long as training on so many tokens does."""

    @staticmethod
    def of(data: Data, batch_size: int, epochs: float, extra_evaluated: int) -> "Work":
        assert data.length
        size = len(data.train)
        sample = np.linspace(0, size - 1, min(size, _SAMPLE)).astype(int).tolist()
        length = float(np.mean([data.length(data.train[index]) for index in sample]))
        updates = math.ceil(size / batch_size) * epochs
        evaluated = len(data.eval or ()) + extra_evaluated
        return Work(updates, min(batch_size, size) * length, 2 * evaluated * length)


class Candidate(NamedTuple):
    """A candidate is a model that a time budget may be spent on. `benchmarks/default_models.py` gives the figures."""

    name: str
    weights: float
    cost: float
    """Training on one token takes as long as so many FLOP do at `Budget.speed`."""
    updates: float = math.inf
    """With so many it is as good as the candidate before it. It needs those, or else all that a run may make."""

    def fits(self, means: Means, work: Work) -> bool:
        """Return whether the memory holds it, and the time is enough for the updates that it needs."""
        an_update = work.tokens_an_update * self.cost + _FLOP_A_WEIGHT * self.weights
        flop = min(self.updates, work.updates) * an_update + work.tokens_besides * self.cost
        seconds = _START_UP + _SECONDS_A_WEIGHT * self.weights + flop / means.speed
        return seconds <= means.seconds and _BYTES_A_WEIGHT * self.weights <= _MEMORY_FOR_WEIGHTS * means.memory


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
        fitting = [one for one in self.candidates if one.fits(means, work)]
        up_to_usual = self.candidates[: len(self.candidates) - len(self.larger_than(self.usual))]
        for candidate in [*reversed(fitting), *(one for one in up_to_usual if one not in fitting)]:
            if hf.can_fetch_weights(candidate.name):
                is_best = candidate in fitting or candidate == self.candidates[0]
                why = "which suits this time budget on this machine" if is_best else "as no smaller one is at hand"
                logger.info("The model is %s, %s. For another, give --recipe.model.", candidate.name, why)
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
