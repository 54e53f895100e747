"""One update: batch, passes, sum, check, clip, step, average. It is the same under every strategy.

The host waits for a GPU once, for the gradient's norm. Until then it only queues work, and makes batches meanwhile.
"""

import math
from contextlib import nullcontext

from acctrain.data.batches import Batch
from acctrain.data.loaders import Loader
from acctrain.data.order import keeping_generators
from acctrain.deadline.costs import SIGNAL_GRACE
from acctrain.deadline.decision import Decision, Plan
from acctrain.errors import PeerLost, RunFailed
from acctrain.metrics import Totals, Update
from acctrain.patching import replaced
from acctrain.position import Position, move_to
from acctrain.recipe import Recipe
from acctrain.stopwatch import Stopwatch
from acctrain.update.non_finite import LossScaler
from acctrain.update.optimizers import Objective
from acctrain.update.passes import Passes
from acctrain.update.schedule import Schedule
from acctrain.update.state import TrainState
from acctrain.update.word_table import word_table


class TrainStep:
    def __init__(
        self, state: TrainState, loader: Loader, plan: Plan, schedule: Schedule, *, has_callbacks: bool = False
    ) -> None:
        self._state, self._loader, self._plan, self._schedule = state, loader, plan, schedule
        self._passes = Passes(state)
        self.scaler = LossScaler(enabled=state.precision == "fp16")
        has_state = type(state.recipe).state_dict is not Recipe.state_dict
        self._data_is_steady = not has_state  # Reading the data may change a recipe's state.
        self._prefetches = state.group.device.type != "cpu"
        # Half a step would leave collectives unmatched, or a recipe's own state half changed.
        self._interruptible = not (state.strategy.lockstep or has_state)
        self._interruptible &= not state.config.max_skipped_examples  # the ranks agree on what they cannot read
        self._reading, self._passing, self._prefetching = Stopwatch(), Stopwatch(), Stopwatch()
        self._table = None if has_callbacks else word_table(state)  # a callback may expect dense gradients
        self._held: Batch | None = None  # for the later turns of a step

    def __call__(self, step: int, decision: Decision) -> Update | None:
        """Make the update, unless a signal or the deadline cuts it short. Every rank must call it."""
        optimizers = self._state.optimizers
        self._loader.prepare()
        move_to(Position(step, min(self._plan.fraction_done(step, decision.budget_used), 1.0)))
        updates, due = [], optimizers.due(step)
        for objective in due:
            with self._table.sparse() if self._table else nullcontext():
                update = self._update(objective, step, decision, first=objective is due[0], last=objective is due[-1])
            if update is None:
                return None
            updates.append(update)
        self._held = None
        self._schedule.updated()
        return _of_turns(due, updates) if optimizers.takes_turns else updates[0]

    def _update(self, objective: Objective, step: int, decision: Decision, *, first: bool, last: bool) -> Update | None:
        """On one loss. Once a step's first turn has changed the weights, the others cannot be given up."""
        state, strategy, config, passes = self._state, self._state.strategy, self._state.config, self._passes
        if state.weights.left_out:  # before any gradient is made in a frozen weight's type
            state.notice_thawing()
        passes.begin(objective, self.scaler.scale)

        # The batch, and a forward and a backward pass for each of this rank's micro-batches.
        with strategy.reading_weights(), self._passing:
            own = state.group.interrupts.attempt(
                lambda: self._run_passes(step, first=first),
                seconds=decision.seconds,
                grace=SIGNAL_GRACE,
                interruptible=self._interruptible and first,
            )
        passes.end(gave_up=own is None)
        self._prefetching.last = 0.0
        if self._prefetches and last and step + 1 < self._plan.steps:
            self._prefetch(step + 1, decision, gave_up=own is None)

        # The sum over all ranks: of the gradients, the losses and their counts.
        if (summed := strategy.sum_gradients(own)) is None:
            passes.restore_buffers()
            return None
        if summed.is_spoiled:
            passes.restore_buffers()
            self._loader.close()  # so that it reads the batch again, which the loss may have edited
            decision = decision._replace(seconds=decision.seconds - self._passing.last)
            return self._update(objective, step, decision, first=first, last=last)
        loss, count = summed.totals.get("loss", (0.0, 0.0))
        divisor = count * (self.scaler.scale * summed.factor)  # from what the parameters hold to the mean gradient
        norm = math.sqrt(summed.squared_norm) / divisor if count else 0.0

        # The check. An overflow in fp16 is tried again, at a lower scale or in fp32. Any other is skipped.
        needs_fp32 = state.falls_back_to_fp32 and state.precision == "fp16" and not math.isfinite(loss)
        if needs_fp32 or self.scaler.backs_off(step, loss, summed.squared_norm):
            passes.restore_buffers()
            if config.loader_workers and not self._prefetches:  # on a GPU, the loss has had a copy of the batch
                self._loader.close()
            with replaced(state, "precision", "fp32") if needs_fp32 else nullcontext():
                return self._update(objective, step, decision, first=first, last=last)
        state.soundness.changing()
        with strategy.writing_weights(summed.totals):
            lr = self._schedule.set_rates(
                self._plan.fraction_done(step, decision.budget_used),
                self._plan.fraction_done(step + 1, decision.budget_used + decision.budget_per_step),
            )
            if not math.isfinite(loss + count + norm):
                passes.restore_buffers()
                norm = math.nan
            elif count:
                # Clip, step and average. Clipping only enlarges the divisor, so the gradients are divided once.
                clipping = max((norm + 1e-6) / config.max_grad_norm, 1.0) if config.max_grad_norm else 1.0
                if state.weights.left_out:
                    state.notice_thawing()
                with self._table.stepping() if self._table else nullcontext():
                    for optimizer in objective.optimizers:
                        optimizer.step(divisor * clipping)
                if last:
                    state.ema.update(step)
        return Update(summed.totals, self._loader.batch(step).examples, lr, norm, self._stoppable())

    def _run_passes(self, step: int, *, first: bool) -> Totals:
        try:
            batch = self._batch(step) if first or not self._held else self._held
            if first:
                self._state.soundness.undoable(self._undo_passes)
            return self._passes.run(batch)
        except PeerLost:
            raise
        except Exception as error:
            examples = self._loader.blame(step, self._passes.current, reads=not isinstance(error, RunFailed))
            error.add_note(f"This was in step {step + 1}{examples and f', in {examples}'}.")
            raise

    def _prefetch(self, step: int, decision: Decision, *, gave_up: bool) -> None:
        """While the device is busy. However it ends, the update under way goes on. Every rank must call it."""
        fraction = self._plan.fraction_done(step, decision.budget_used + decision.budget_per_step)
        position, whole = Position(step, min(fraction, 1.0)), not self._interruptible

        def read() -> None:
            try:
                if not gave_up:
                    self._loader.prefetch(position, whole=whole, steady=self._data_is_steady)
            except RunFailed:  # as from the watchdog
                raise
            except Exception:
                pass  # it comes again in its own step, which names the examples

        seconds = decision.seconds - self._passing.last
        with self._prefetching, self._state.loading, keeping_generators():
            self._state.group.interrupts.attempt(read, seconds=seconds, grace=SIGNAL_GRACE)

    def _undo_passes(self) -> bool:
        self._passes.restore_buffers()
        return not self._state.user_state.exists()

    def _batch(self, step: int) -> Batch:
        state, takes_turns = self._state, self._state.optimizers.takes_turns
        if state.data.train is None:  # making a rollout is a pass too
            state.soundness.undoable(self._undo_passes)
        with self._reading, state.loading:
            if not (self._interruptible or state.data.train is None):
                # The passes cannot be given up, so all reading, which may stall, comes before them.
                batch = self._loader.read(step)
            else:
                batch = state.batcher.collated(self._loader.batch(step)) if takes_turns else self._loader.batch(step)
        self._held = batch if takes_turns else None
        return batch

    def _stoppable(self) -> float:
        """A backward pass is one call into compiled code."""
        own = self._passing.last - self._passes.backward.total if self._interruptible else self._reading.last
        return own + self._prefetching.last


def _of_turns(objectives: list[Objective], updates: list[Update]) -> Update:
    """Each turn's values go under its name. The first that is taken in every step gives the loss and the norm."""
    main = next(update for objective, update in zip(objectives, updates, strict=True) if objective.every == 1)
    totals = Totals({"loss": main.totals.get("loss", (0.0, 0.0))})
    for objective, update in zip(objectives, updates, strict=True):
        named = update.totals | {"grad_norm": (update.grad_norm, 1)}
        totals.add({f"{objective.name}/{name}": value for name, value in named.items()})
    norm = math.nan if any(math.isnan(update.grad_norm) for update in updates) else main.grad_norm
    return main._replace(totals=totals, grad_norm=norm, stoppable=updates[0].stoppable)
