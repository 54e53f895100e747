"""The forward passes that score batches with the weights that a run started from."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import monotonic
from typing import Any

import numpy as np
from torch import Tensor

from acctrain.data.batches import Batch, MicroBatch
from acctrain.data.order import seed_generators
from acctrain.data.transfer import to_device
from acctrain.reference.starting_weights import StartingWeights
from acctrain.update.gathered import Piece, piece_of
from acctrain.update.memory import MemoryGuard
from acctrain.update.state import TrainState
from acctrain.weights import evaluating


class DatasetScores:
    """A number for each example of a dataset, and whether it is known yet."""

    def __init__(self, dataset: Any, role: str) -> None:
        self.dataset = dataset
        self.values = np.zeros(len(dataset), np.float32)
        self.known = np.zeros(len(dataset), bool)
        self.key = f"{role} {dataset.fingerprint}"  # It names all that the numbers depend on, but for the weights.

    def lacks(self, indices: Sequence[int]) -> bool:
        """Return whether any of these examples has no score."""
        return not self.known[list(indices)].all()

    def add(self, indices: Sequence[int], values: Tensor) -> None:
        """Take in scores. An example keeps its first, since one from another batch differs by rounding."""
        places = np.array(indices)
        is_new = ~self.known[places]
        self.values[places[is_new]] = values.numpy()[is_new]
        self.known[places] = True


Work = Iterable[tuple[DatasetScores, Batch]]
"""Batches, each with the place for its scores."""


class ReferencePasses:
    """Scores batches, and keeps the times that this takes."""

    def __init__(self, state: TrainState, starting_weights: StartingWeights) -> None:
        self._state = state
        self._starting_weights = starting_weights
        self._memory = MemoryGuard()
        self.batches_scored = 0
        self.batch_seconds = 0.0  # The ranks agree on this time, which is the last batch's.
        self.swap_seconds = 0.0  # This is what it last took to swap the starting weights in.

    def run(
        self, work: Work, *, seconds: float = math.inf, grace: float = 0.0, enough: Callable[[], Any] = lambda: False
    ) -> bool:
        """Score the batches, and return False if a signal or `seconds` cut that short.

        It also ends after a batch, once that is `enough` for any rank. Every rank must call it, with the same batches.
        """
        state = self._state
        group = state.group
        start = monotonic()
        with self._starting_weights.swapped_in(), evaluating(state.model):
            self.swap_seconds = monotonic() - start
            end = start + seconds - self.swap_seconds  # Swapping back needs time too.
            for scores, batch in work:
                began = monotonic()
                own = group.interrupts.attempt(
                    partial(self._score, batch),
                    seconds=end - began,
                    grace=grace,
                    interruptible=not state.strategy.lockstep,
                )
                took = monotonic() - began
                is_late = group.interrupts.overdue or (group.is_main and monotonic() + took > end)
                everyone, times, late, content = zip(*group.all_gather((own, took, is_late, enough())), strict=True)
                if None in everyone:
                    return False
                for pieces in everyone:
                    for piece in pieces:
                        scores.add(*piece)
                self.batches_scored += 1
                self.batch_seconds = max(times)
                if any(late) or any(content):
                    return not any(late)
        return True

    def _score(self, batch: Batch) -> list[Piece]:
        """Return the scores of this rank's part of a batch."""

        def passes(micro_batches: Iterable[MicroBatch]) -> list[tuple[MicroBatch, Tensor]]:
            return [(micro, self._forward(batch.dataset, micro)) for micro in micro_batches]

        done = self._memory.run(passes, batch.micro_batches, lambda: not self._state.strategy.lockstep)
        return [piece_of("scores", values, list(micro.indices)) for micro, values in done if micro.counts]

    def _forward(self, dataset: Any, micro: MicroBatch) -> Tensor:
        state = self._state
        with state.loading:
            inputs = to_device(state.batcher.collate(dataset, micro), state.group.device)
        seed_generators(micro.seed, state.group.device)
        training = dataset is state.data.train
        return state.call(
            lambda model: state.recipe.reference_scores(model, inputs, training=training), as_evaluated=False
        )
