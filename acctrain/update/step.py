"""One update: batch, passes, sum, check, clip, step, average. It is the same under every strategy."""

import math
from collections.abc import Callable, Iterable

from torch import Tensor

from acctrain.data.batches import Batch, MicroBatch
from acctrain.data.loaders import Loader
from acctrain.deadline.costs import SIGNAL_GRACE
from acctrain.deadline.decision import Decision, Plan
from acctrain.errors import UsageError
from acctrain.metrics import Mean, Totals, Update
from acctrain.recipe import Recipe
from acctrain.stopwatch import Stopwatch
from acctrain.update.memory import MemoryGuard
from acctrain.update.non_finite import LossScaler
from acctrain.update.schedule import rate_factor
from acctrain.update.state import TrainState


class TrainStep:
    def __init__(self, state: TrainState, loader: Loader, plan: Plan) -> None:
        self._state, self._loader, self._plan = state, loader, plan
        self.scaler = LossScaler(enabled=state.precision == "fp16")
        self._memory = MemoryGuard(can_retry=not state.strategy.lockstep)
        # Half a step would leave collectives unmatched, or a recipe's own state half changed.
        self._interruptible = not state.strategy.lockstep and type(state.recipe).state_dict is Recipe.state_dict
        self._restore_buffers: Callable[[], None] = lambda: None
        self._reading, self._passes, self._backward_passes = Stopwatch(), Stopwatch(), Stopwatch()

    def __call__(self, step: int, decision: Decision) -> Update | None:
        """Make the update, unless a signal or the deadline cuts it short. Every rank must call it."""
        state, strategy, config = self._state, self._state.strategy, self._state.config
        self._loader.prepare()
        self.begin()

        # The batch, and a forward and a backward pass for each of this rank's micro-batches.
        with strategy.reading_weights(), self._passes:
            own = state.group.interrupts.attempt(
                lambda: self.accumulate(self._batch(step)),
                seconds=decision.seconds,
                grace=SIGNAL_GRACE,
                interruptible=self._interruptible,
            )

        # The sum over all ranks: of the gradients, the losses and their counts.
        if (summed := strategy.sum_gradients(own)) is None:
            self._restore_buffers()
            return None
        loss, count = summed.totals.get("loss", (0.0, 0.0))
        divisor = count * (self.scaler.scale * summed.factor)  # from what the parameters hold to the mean gradient
        norm = math.sqrt(summed.squared_norm) / divisor if count else 0.0

        # The check. An overflow in fp16 is tried again at a lower scale; any other non-finite update is skipped.
        if self.scaler.backs_off(step, loss, summed.squared_norm):
            self._restore_buffers()
            return self(step, decision)
        with strategy.writing_weights(summed.totals):
            lr = state.optimizer.set_rate(self._rate_factor(step, decision))
            if not math.isfinite(loss + count + norm):
                self._restore_buffers()
                norm = math.nan
            elif count:
                # Clip, step and average. Clipping only enlarges the divisor, so the gradients are divided once.
                clipping = max((norm + 1e-6) / config.max_grad_norm, 1.0) if config.max_grad_norm else 1.0
                state.optimizer.step(divisor * clipping)
                state.ema.update(step)
        return Update(summed.totals, self._loader.batch(step).examples, lr, norm, self._stoppable())

    def begin(self) -> None:
        """Forward passes change buffers, such as BatchNorm's, so keep a copy to go back to."""
        self._restore_buffers = self._state.weights.remember_buffers()
        self._backward_passes.total = 0.0
        self._state.strategy.zero_gradients()

    def accumulate(self, batch: Batch) -> Totals:
        """Leave the gradient of this rank's summed loss in the parameters."""
        means: list[dict[str, Mean]] = []

        def passes(micro_batches: Iterable[MicroBatch]) -> None:
            for micro in micro_batches:
                scores = self._state.forward(batch.dataset, micro)
                self._backward(scores["loss"], self.scaler.scale if micro.counts else 0.0)  # type: ignore[arg-type]
                if micro.counts:  # a Gather may hold logits, which would pile up over the passes
                    means.append({name: value for name, value in scores.items() if isinstance(value, Mean)})

        def start_over() -> None:
            means.clear()
            self._restore_buffers()
            self._state.strategy.zero_gradients()

        try:
            self._memory.run(passes, batch.micro_batches, start_over)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UsageError(
                "BatchNorm cannot train on a lone example, and this batch leaves one. Choose a batch_size and a "
                "micro_batch_size that leave no remainder of 1, or drop an example."
            ) from error
        totals = Totals()
        for scores in means:
            totals.add_scores(scores)
        return totals

    def _batch(self, step: int) -> Batch:
        state = self._state
        with self._reading, state.loading:
            if self._interruptible or state.data.train is None:
                return self._loader.batch(step)
            # The passes cannot be given up, so all reading, which may stall, comes before them.
            return state.group.all_or_none(lambda: state.batcher.collated(self._loader.batch(step)))

    def _stoppable(self) -> float:
        """A backward pass is one call into compiled code."""
        return self._passes.last - self._backward_passes.total if self._interruptible else self._reading.last

    def _backward(self, loss: Mean, weight: float) -> None:
        count, total = loss.count, loss.total
        has_gradient = isinstance(total, Tensor) and total.requires_grad
        may_skip = not self._state.strategy.lockstep  # else the others' backward passes would wait for this one
        if may_skip and (getattr(count, "is_cpu", True) or not has_gradient) and count == 0:
            return
        if not has_gradient:
            raise UsageError(
                "The loss does not depend on the model's parameters. Look for .item(), .detach() or no_grad."
            )
        with self._backward_passes:
            (total if weight == 1 else total * weight).backward()  # type: ignore[union-attr]

    def _rate_factor(self, step: int, decision: Decision) -> float:
        start = self._plan.fraction_done(step, decision.budget_used)
        end = self._plan.fraction_done(step + 1, decision.budget_used + decision.budget_per_step)
        return rate_factor(self._state.config.schedule, self._state.config.warmup, start, end) if end else 1.0
