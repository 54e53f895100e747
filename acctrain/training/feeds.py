"""Where each update's batch comes from: a dataset with an index, a stream, or a recipe's rollouts."""

import math
from collections.abc import Generator, Iterator, Sized
from itertools import count
from time import monotonic
from typing import Any

from acctrain.core.data import is_stream
from acctrain.core.digest import digest
from acctrain.core.order import derive, seed_generators, shuffled
from acctrain.core.state import RunState
from acctrain.errors import UsageError
from acctrain.runtime.team import Team
from acctrain.training.batches import Batcher, MicroBatch, Share, read
from acctrain.training.learner import Learner
from acctrain.training.prefetch import shares
from acctrain.training.stream import Stream

_SAMPLE_SECONDS = 0.3


class Feed:
    steps_per_epoch: float = math.inf

    def __init__(self, learner: Learner, batcher: Batcher) -> None:
        self._learner, self._config, self._batcher, self._dataset = learner, learner.config, batcher, learner.data.train

    def open(self, saved: dict[str, Any] | None) -> bool:
        """On the main process: start, or carry on from `state_dict`. False means that the data has changed."""
        return True

    def state_dict(self) -> dict[str, Any]:
        return {}

    def prepare(self) -> None:
        """Get ready for `share`. Every process must call it."""

    def share(self, step: int) -> Share:
        raise NotImplementedError

    def advance(self, state: RunState) -> None:
        """Move past the batch of the step that `state` has just counted."""
        state.epochs = state.step / self.steps_per_epoch

    def close(self) -> None:
        pass


class IndexedFeed(Feed):
    """A step's batch is a function of its number, so there is no position to save."""

    def __init__(self, learner: Learner, batcher: Batcher) -> None:
        super().__init__(learner, batcher)
        self._size = len(self._dataset)
        self.steps_per_epoch = self._steps = math.ceil(self._size / self._config.batch_size)
        self._sample: dict[str, Any] = {}
        self._ahead: Generator[Share, None, None] | None = None

    def open(self, saved: dict[str, Any] | None) -> bool:
        """Without a fingerprint, the data is known by a digest of as many examples as can be read in a moment."""
        if self._learner.data.fingerprint is not None:
            return True
        if saved is not None:
            self._sample = saved
            return not saved or self._digest(saved["examples"]) == saved["digest"]
        examples, start = 8, monotonic()
        sample = self._digest(examples)
        if sample != self._digest(examples):  # the dataset draws random numbers of its own
            return True
        while examples < self._size and monotonic() - start < _SAMPLE_SECONDS / 4:
            examples *= 4
            sample = self._digest(examples)
        self._sample = {"examples": examples, "digest": sample}
        return True

    def state_dict(self) -> dict[str, Any]:
        return self._sample

    def share(self, step: int) -> Share:
        if not self._config.loader_workers:
            return self._make(step)
        if self._ahead is None:
            self._ahead = shares(self._batcher, self._dataset, self._make, count(step), self._config.loader_workers)
        return next(self._ahead)

    def close(self) -> None:
        if self._ahead is not None:
            self._ahead.close()

    def _make(self, step: int) -> Share:
        seed, batch_size = self._config.seed, self._config.batch_size
        epoch, number = divmod(step, self._steps)
        indices = shuffled(seed, epoch, self._size, number * batch_size, min((number + 1) * batch_size, self._size))
        return self._batcher.share(self._dataset, indices, derive(seed, "step", step))

    def _digest(self, examples: int) -> str:
        seed_generators(0)
        indices = shuffled(0, 0, self._size, 0, min(examples, self._size))
        return digest(
            [digest(read(self._dataset, indices[start : start + 32])) for start in range(0, len(indices), 32)]
        )


class StreamFeed(Feed):
    """The main process reads the stream and hands each batch round, so no process can run dry before another."""

    def __init__(self, learner: Learner, batcher: Batcher, team: Team) -> None:
        super().__init__(learner, batcher)
        self._team = team
        self._stream = Stream(self._dataset, self._config.batch_size, self._config.seed)
        self._batch: list[Any] = []
        if isinstance(self._dataset, Sized) and len(self._dataset):
            self.steps_per_epoch = math.ceil(len(self._dataset) / self._config.batch_size)

    def open(self, saved: dict[str, Any] | None) -> bool:
        if not saved:
            self._stream.start()
            return saved is None
        return self._stream.seek(saved) or self._learner.data.fingerprint is not None

    def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict()

    def prepare(self) -> None:
        self._batch = self._team.share(self._stream.batch)

    def share(self, step: int) -> Share:
        return self._batcher.share(self._batch, range(len(self._batch)), derive(self._config.seed, "step", step))

    def advance(self, state: RunState) -> None:
        if self._team.is_main:
            self._stream.advance()
            state.epochs, state.exhausted = self._stream.epoch, not self._stream.batch


class RolloutFeed(Feed):
    """Each process makes its own batches with the current weights."""

    def __init__(self, learner: Learner, batcher: Batcher) -> None:
        super().__init__(learner, batcher)
        self._rollouts: Iterator[Any] | None = None

    def share(self, step: int) -> Share:
        # Hogwild workers share a rank, but never a step.
        seed = derive(self._config.seed, "rollouts", self._batcher.rank, step)
        seed_generators(seed, self._learner.device)
        if self._rollouts is None:
            self._rollouts = iter(self._learner.recipe.rollouts(self._learner.model, seed))
        if (batch := next(self._rollouts, None)) is None:
            raise UsageError("rollouts() ended before the run did. Make it yield for as long as it is asked.")
        return Share([MicroBatch([0], seed + 1, batch=batch)], examples=self._batcher.processes)


def make_feed(learner: Learner, team: Team) -> Feed:
    if learner.data.train is None:
        return RolloutFeed(learner, learner.batcher)
    if is_stream(learner.data.train):
        return StreamFeed(learner, learner.batcher, team)
    return IndexedFeed(learner, learner.batcher)
