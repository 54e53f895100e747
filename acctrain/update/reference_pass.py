"""Scoring batches with the weights that a run started from. Once it has trained, they are swapped back in for that."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Any

from acctrain.data.batches import Batch, MicroBatch
from acctrain.data.order import derive
from acctrain.errors import UsageError
from acctrain.metrics import Gather, Mean
from acctrain.parallel.strategy import Strategy
from acctrain.shards import checksum, fill, joint_checksum, same_weights, whole
from acctrain.update.gathered import Piece, piece_of
from acctrain.update.memory import MemoryGuard
from acctrain.update.reference import Scored
from acctrain.update.state import TrainState
from acctrain.weights import evaluating

Work = Iterable[tuple[Scored, Batch]]


class ReferencePass:
    """Every rank must call `run`, with the same batches."""

    def __init__(self, state: TrainState) -> None:
        self._state, self._memory = state, MemoryGuard()
        self.batches = 0  # that it has scored
        self.batch_seconds = self.swap_seconds = 0.0  # of the last; the ranks agree on those of a batch

    def evaluation_batches(self) -> Work:
        state, size = self._state, self._state.evaluation_batch_size
        for scored in state.reference.evaluation:
            for start in range(0, len(scored.dataset), size):
                if scored.lacks(indices := range(start, min(start + size, len(scored.dataset)))):
                    yield scored, state.batcher.cut(scored.dataset, indices, derive(state.config.seed, start))

    def run(
        self, work: Work, *, seconds: float = math.inf, grace: float = 0.0, enough: Callable[[], Any] = lambda: False
    ) -> bool:
        """False if a signal or `seconds` cut it short. It also ends after a batch, once it is `enough` for any rank."""
        state, group, start = self._state, self._state.group, monotonic()
        with self._starting_weights(), evaluating(state.model):
            self.swap_seconds = monotonic() - start
            end = start + seconds - self.swap_seconds  # the way back needs time too
            for scored, batch in work:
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
                        scored.add(*piece)
                self.batches, self.batch_seconds = self.batches + 1, max(times)
                if any(late) or any(content):
                    return not any(late)
        return True

    def _score(self, batch: Batch) -> list[Piece]:
        state = self._state

        def loss(model: Any, inputs: Any) -> dict[str, Any]:
            scores = state.recipe.reference_scores(model, inputs, training=batch.dataset is state.data.train)
            return {"loss": Mean(0.0, 0), "scores": Gather(scores)}

        def passes(micro_batches: Iterable[MicroBatch]) -> list[tuple[MicroBatch, Any]]:
            return [(micro, state.forward(batch.dataset, micro, loss, referring=False)) for micro in micro_batches]

        done = self._memory.run(passes, batch.micro_batches, lambda: not state.strategy.lockstep)
        return [piece_of("scores", own["scores"].tensor, list(micro.indices)) for micro, own in done if micro.counts]

    @contextmanager
    def _starting_weights(self) -> Iterator[None]:
        state, reference, weights = self._state, self._state.reference, self._state.weights
        if not state.progress.step:
            if not state.recipe.checkpoints_frozen_weights():
                reference.copies.extend()
            elif reference.checksum is None:
                reference.checksum = self._checksum()
            yield
            return
        Strategy.zero_gradients(state.strategy)  # they are spent, and make room for the trained weights' copy
        with state.swapped(reference.copies.tensors or weights.saved()):
            if not reference.copies.tensors:
                self._read_starting_weights()
            yield

    def _read_starting_weights(self) -> None:
        state, tensors, began_with = self._state, self._state.weights.saved(), self._state.reference.source
        source = began_with and str(state.config.init_from or began_with)  # it may have moved
        need = "The weights that this run started from are its reference, and are needed to score more examples"
        try:
            with state.group.heartbeat.untimed():
                for name, values in state.rebuild(source):
                    if name in tensors:
                        fill(tensors[name], values)
        except UsageError as error:
            raise UsageError(f"{need}. {error}") from None
        if not same_weights(state.reference.checksum or [], self._checksum()):
            where = f"init_from, {source}, now has" if source else "the recipe's model now has"
            raise UsageError(f"{need}, but {where} other weights. Put the first ones back; nothing was lost.")

    def _checksum(self) -> list[int]:
        return joint_checksum({name: checksum(whole(tensor)) for name, tensor in self._state.weights.saved().items()})
