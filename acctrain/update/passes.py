"""The forward and backward passes that leave one loss's gradient, over this rank's examples, in the parameters."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from torch import Tensor

from acctrain.data.batches import Batch, MicroBatch
from acctrain.data.order import derive
from acctrain.errors import UsageError
from acctrain.metrics import Mean, Scores, Totals
from acctrain.stopwatch import Stopwatch
from acctrain.update.memory import MemoryGuard, layers_to_trim, trimming
from acctrain.update.optimizers import Objective
from acctrain.update.state import TrainState
from acctrain.update.whole_batch import GradientCache


class Passes:
    def __init__(self, state: TrainState) -> None:
        self._state, self._memory = state, MemoryGuard()
        self._trimmed = layers_to_trim(state.weights, state.group.device)
        self.backward = Stopwatch()
        self.restore_buffers: Callable[[], None] = lambda: None

    def begin(self, objective: Objective, scale: float) -> None:
        """Forward passes change buffers, such as BatchNorm's, so keep a copy to go back to."""
        state, self._objective, self._scale = self._state, objective, scale
        self._cache = GradientCache(state.group, lockstep=state.strategy.lockstep)
        self.restore_buffers = state.weights.remember_buffers()
        self.backward.total, self._memory.current = 0.0, None
        state.strategy.zero_gradients()

    @property
    def current(self) -> MicroBatch | None:
        """The one whose first pass began last."""
        return self._memory.current

    def run(self, batch: Batch) -> Totals:
        """The gradient is that of the summed loss, times the scale."""
        try:
            with trimming(self._trimmed) if self._trimmed else nullcontext():
                means = self._memory.run(partial(self._passes, batch), batch.micro_batches, self._start_over)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UsageError(
                "BatchNorm cannot train on a lone example, and this batch leaves one. Choose a batch_size and a "
                "micro_batch_size that leave no remainder of 1, or pass drop_last=True to Data."
            ) from error
        totals = Totals()
        for scores in means:
            totals.add_scores(scores)
        return totals

    def end(self, *, gave_up: bool) -> None:
        """Every rank must call it."""
        self._state.strategy.end_passes()
        self._cache.close(gave_up=gave_up)
        del self._cache
        if self._state.optimizers.takes_turns:
            self._state.strategy.drop_gradients(self._state.optimizers.outside(self._objective.optimizers))

    def _passes(self, batch: Batch, micro_batches: Iterable[MicroBatch]) -> list[dict[str, Mean]]:
        cache = self._cache
        cache.start(batch)
        means = [self._first_pass(batch, micro) for micro in micro_batches]
        if cache.waiting:
            # The second passes start from the buffers that the first ones did, and must not count twice.
            after_first_passes = self._state.weights.remember_buffers()
            self.restore_buffers()
            for number, (micro, rows) in enumerate(cache.waiting, 1):
                last = number == len(cache.waiting)
                self._backward(self._forward(batch, micro, partial(cache.second_pass, rows)), 1.0, last=last)
            after_first_passes()
            if self._state.strategy.weights_stand_still:
                cache.check_second_passes()
        return [*means, cache.means]

    def _first_pass(self, batch: Batch, micro: MicroBatch) -> dict[str, Mean]:
        state, cache = self._state, self._cache
        last, given = cache.is_last(micro), micro
        if state.optimizers.takes_turns or not last:
            with state.loading:
                collated = state.batcher.collate(batch.dataset, micro)
            micro = replace(micro, collated=collated)
            given = micro.copy()
        scores = self._forward(batch, given, partial(cache.first_pass, micro))
        if not cache.holds_the_loss:
            self._backward(scores, self._scale if micro.counts else 0.0, last=last)
        else:
            if last:
                self._backward(scores, self._scale, last=not cache.waiting)
            # No backward pass has freed what the other values were computed from.
            scores = {
                name: mean.detached() for name, mean in scores.items() if isinstance(mean, Mean) and name != "loss"
            }
        # A Gather may hold logits, which would pile up over the passes.
        return {name: mean for name, mean in scores.items() if isinstance(mean, Mean) and micro.counts}

    def _forward(self, batch: Batch, micro: MicroBatch, then: Callable[[Scores], Scores]) -> Scores:
        if number := self._objective.number:  # each turn draws numbers of its own
            micro = replace(micro, seed=derive(micro.seed, "turn", number))
        return self._state.forward(batch.dataset, micro, self._objective.loss, then)

    def _backward(self, scores: Scores, weight: float, *, last: bool) -> None:
        loss = scores["loss"]
        assert isinstance(loss, Mean)
        count, total = loss.count, loss.total
        has_gradient = isinstance(total, Tensor) and total.requires_grad
        may_skip = not self._state.strategy.lockstep  # else the others' backward passes would wait for this one
        if may_skip and (getattr(count, "is_cpu", True) or not has_gradient) and count == 0:
            return
        if not has_gradient:
            raise UsageError(
                "The loss does not depend on the model's parameters. Look for .item(), .detach() or no_grad."
            )
        with self.backward:
            self._state.strategy.backward(total if weight == 1 else total * weight, last=last)  # type: ignore[arg-type]

    def _start_over(self) -> bool:
        """False where other ranks wait for these passes, or have used their rows."""
        if self._cache.has_exchanged or not self._state.strategy.start_over():
            return False
        self.restore_buffers()
        return True
