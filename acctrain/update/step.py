"""One update: batch, passes, sum, check, clip, step, average. It is the same under every strategy.

The host waits for a GPU once, for the gradient's norm. Until then it only queues work, and makes batches meanwhile.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from acctrain.data.batches import Batch, MicroBatch
from acctrain.data.loaders import Loader
from acctrain.data.order import derive, keeping_generators
from acctrain.deadline.costs import SIGNAL_GRACE
from acctrain.deadline.decision import Decision, Plan
from acctrain.errors import PeerLost, RunFailed, UsageError
from acctrain.metrics import Mean, Scores, Totals, Update
from acctrain.position import Position, move_to
from acctrain.recipe import has_own_state
from acctrain.stopwatch import Stopwatch
from acctrain.update.memory import MemoryGuard, is_out_of_memory, layers_to_trim, trimming
from acctrain.update.non_finite import LossScaler
from acctrain.update.optimizers import Objective
from acctrain.update.schedule import Schedule
from acctrain.update.sparse_embedding import find_sparse_embedding
from acctrain.update.state import TrainState
from acctrain.update.whole_batch import GradientCache, WholeBatches


@dataclass(slots=True)
class _Try:
    """One try at the passes of an update. Most updates need only one."""

    step: int
    objective: Objective
    is_first_turn: bool
    in_fp32: bool
    """Whether the passes do without autocast, because the loss has overflowed in fp16."""
    restore_buffers: Callable[[], None]
    """Puts back the buffers that forward passes change, such as BatchNorm's."""

    def seeded(self, micro: MicroBatch) -> MicroBatch:
        """Return the micro-batch with this turn's seed, since each turn draws random numbers of its own."""
        number = self.objective.number
        return replace(micro, seed=derive(micro.seed, "turn", number)) if number else micro


class TrainStep:
    """Makes a job's updates. A strategy calls `train_step`, in this process or in Hogwild's workers."""

    def __init__(
        self,
        state: TrainState,
        loader: Loader,
        plan: Plan,
        schedule: Schedule,
        scaler: LossScaler,
        *,
        has_callbacks: bool = False,
    ) -> None:
        self._state = state
        self._loader = loader
        self._plan = plan
        self._schedule = schedule
        self._scaler = scaler

        has_state = has_own_state(state.recipe)
        self._data_is_steady = not has_state  # Reading the data may change a recipe's state.
        self._prefetches = state.group.device.type != "cpu"
        # Half a step would leave collectives unmatched, or a recipe's own state half changed. With
        # max_skipped_examples, the ranks have to agree on what they cannot read.
        self._interruptible = not (state.strategy.lockstep or has_state or state.config.max_skipped_examples)

        self._memory = MemoryGuard()
        self._trimmed_layers = layers_to_trim(state.weights, state.group.device)
        # A callback may expect dense gradients.
        self._sparse_embedding = None if has_callbacks else find_sparse_embedding(state)
        self._whole_batches = [WholeBatches(state) for _ in state.optimizers.objectives]
        self._shared_batch: Batch | None = None  # It is kept for the later turns of a step.

        self._preparing = Stopwatch()
        self._reading = Stopwatch()
        self._passing = Stopwatch()
        self._in_backward = Stopwatch()
        self._prefetching = Stopwatch()

    def train_step(self, step: int, decision: Decision) -> Update | None:
        """Make a step's update, or return None if a signal or the deadline cuts it short. Every rank must call it.

        With optimizers that take turns, each turn that is due makes an update on the same batch.
        """
        optimizers = self._state.optimizers
        move_to(Position(step, self._plan.fraction_done(step, decision.budget_used)))
        with self._preparing:  # With rounds, this is where the model samples.
            if not self._loader.prepare(step, decision.seconds):
                return None
        decision = decision._replace(seconds=decision.seconds - self._preparing.last)
        due = optimizers.due(step)
        updates = []
        for objective in due:
            with self._sparse_embedding.sparse() if self._sparse_embedding else nullcontext():
                update = self._update(objective, step, decision, first=objective is due[0], last=objective is due[-1])
            if update is None:
                return None
            updates.append(update)
        self._shared_batch = None
        self._schedule.updated()
        return _merge_turns(due, updates) if optimizers.takes_turns else updates[0]

    def _update(self, objective: Objective, step: int, decision: Decision, *, first: bool, last: bool) -> Update | None:
        """Update the weights on one loss. `first` and `last` give its place among the step's turns."""
        state = self._state
        strategy = state.strategy
        whole_batches = self._whole_batches[objective.number]
        in_fp32 = state.falls_back_to_fp32 and self._scaler.has_left_fp16
        while True:
            # 1 and 2. The batch, and a forward and a backward pass for each of this rank's micro-batches.
            this = self._begin_try(step, objective, first=first, in_fp32=in_fp32)
            with strategy.reading_weights(), self._passing:
                own = state.group.interrupts.attempt(
                    partial(self._run_passes, this),
                    seconds=decision.seconds,
                    grace=SIGNAL_GRACE,
                    interruptible=self._interruptible and first,  # A later turn follows a change to the weights.
                )
            strategy.end_passes()
            whole_batches.end_passes(gave_up=own is None)
            if state.optimizers.takes_turns:
                strategy.drop_gradients(state.optimizers.outside(objective.optimizers))
            if self._prefetches and last and step + 1 < self._plan.steps:
                self._prefetch(step + 1, decision, gave_up=own is None)

            # 3. The sum over all ranks of the gradients, the losses and their counts.
            summed = strategy.sum_gradients(own)
            if summed is None:
                this.restore_buffers()
                return None
            if summed.is_spoiled or whole_batches.came_unexpectedly(summed.totals):
                this.restore_buffers()
                self._loader.close()  # It then reads the batch again, which the loss may have edited.
                decision = decision._replace(seconds=decision.seconds - self._passing.last)
                continue

            # 4. The check. An overflow in fp16 is tried again, in fp32 or at a lower loss scale.
            loss, count = summed.totals.get("loss", (0.0, 0.0))
            divisor = count * (self._scaler.scale * summed.factor)  # It turns the parameters' gradient into a mean.
            norm = math.sqrt(summed.squared_norm) / divisor if count else 0.0
            if state.falls_back_to_fp32 and not in_fp32 and not math.isfinite(loss):
                in_fp32 = True
            elif not self._scaler.backs_off(step, loss, summed.squared_norm):
                break
            this.restore_buffers()
            if state.config.loader_workers and not self._prefetches:  # On a GPU, the loss had a copy of the batch.
                self._loader.close()

        state.rollback.mark_changing()
        with strategy.writing_weights(summed.totals):
            lr = self._schedule.set_rates(
                self._plan.fraction_done(step, decision.budget_used),
                self._plan.fraction_done(step + 1, decision.budget_used + decision.budget_per_step),
            )
            if not math.isfinite(loss + count + norm):  # An update that is still not finite is skipped.
                this.restore_buffers()
                norm = math.nan
            elif count:
                self._scaler.count_update(needed_fp32=in_fp32)

                # 5. Clipping only enlarges the divisor, so the gradients are divided once.
                if max_norm := state.config.max_grad_norm:
                    divisor *= max((norm + 1e-6) / max_norm, 1.0)

                # 6. The optimizers' step.
                if state.weights.left_out:
                    state.notice_unfreezing()
                with self._sparse_embedding.stepping() if self._sparse_embedding else nullcontext():
                    for optimizer in objective.optimizers:
                        optimizer.step(divisor)

                # 7. The moving average.
                if last:
                    state.ema.update(step)
        return Update(summed.totals, self._loader.batch(step).examples, lr, norm, self._stoppable_seconds())

    def _begin_try(self, step: int, objective: Objective, *, first: bool, in_fp32: bool) -> _Try:
        """Clear the gradients, and remember the buffers to go back to."""
        state = self._state
        if state.weights.left_out:  # This comes before any gradient is made in a frozen weight's type.
            state.notice_unfreezing()
        this = _Try(step, objective, first, in_fp32, state.weights.remember_buffers())
        self._in_backward.total = 0.0
        self._prefetching.last = 0.0
        self._memory.current = None
        state.strategy.zero_gradients()
        return this

    def _run_passes(self, this: _Try) -> Totals:
        """Leave the gradient of this rank's summed loss, times the loss scale, in the parameters. Return its totals.

        After running out of memory, the passes start over with smaller micro-batches.
        """
        try:
            batch = self._read_batch(this)
            if this.is_first_turn:
                self._state.rollback.mark_undoable(partial(self._undo_passes, this))
            while True:
                try:
                    with trimming(self._trimmed_layers) if self._trimmed_layers else nullcontext():
                        means = self._forward_and_backward(this, batch)
                    break
                except (MemoryError, RuntimeError) as error:
                    if not is_out_of_memory(error):
                        raise
                    self._memory.shrink(error, partial(self._start_over, this))
                except ValueError as error:
                    _refuse_lone_example(error)
                    raise
            totals = Totals()
            for scores in means:
                totals.add_scores(scores)
            return totals
        except PeerLost:
            raise
        except Exception as error:
            examples = self._loader.blame(this.step, self._memory.current, reads=not isinstance(error, RunFailed))
            where = f", in {examples}" if examples else ""
            error.add_note(f"This was in step {this.step + 1}{where}.")
            raise

    def _read_batch(self, this: _Try) -> Batch:
        """Return this rank's part of the step's batch."""
        if self._shared_batch and not this.is_first_turn:
            return self._shared_batch
        state = self._state
        takes_turns = state.optimizers.takes_turns
        makes_rollouts = state.data.train is None
        if makes_rollouts:  # Making a rollout is a pass too.
            state.rollback.mark_undoable(partial(self._undo_passes, this))
        with self._reading, state.loading:
            if not (self._interruptible or makes_rollouts):
                # The passes cannot be given up, so all reading, which may stall, comes before them.
                batch = self._loader.read(this.step)
            elif takes_turns:
                batch = state.batcher.collated(self._loader.batch(this.step))
            else:
                batch = self._loader.batch(this.step)
        self._shared_batch = batch if takes_turns else None
        return batch

    def _forward_and_backward(self, this: _Try, batch: Batch) -> list[Scores]:
        """Make a forward and a backward pass over each micro-batch, and return the means that each gave."""
        state = self._state
        whole_batches = self._whole_batches[this.objective.number]
        whole_batches.cache = None
        means = []
        examples_left = sum(len(micro.indices) for micro in batch.micro_batches)
        for micro in self._memory.fitting(batch.micro_batches):
            examples_left -= len(micro.indices)
            last = not examples_left
            given = micro
            if state.optimizers.takes_turns or not last:  # Another pass may need this batch, which a loss may edit.
                with state.loading:
                    micro = replace(micro, collated=state.batcher.collate(batch.dataset, micro))
                given = micro.copy()

            resolve = partial(whole_batches.first_pass, batch, micro, last)
            scores = state.forward(batch.dataset, this.seeded(given), this.objective.loss, resolve, fp32=this.in_fp32)
            cache = whole_batches.cache
            if cache and cache.holds_the_loss:
                if last:
                    self._backward(scores, self._scaler.scale, last=not cache.waiting)
                scores = cache.other_means(scores)
            else:
                self._backward(scores, self._scaler.scale if micro.counts else 0.0, last=last)

            # A Gather may hold logits, which would pile up over the passes.
            scores = {name: mean for name, mean in scores.items() if isinstance(mean, Mean) and micro.counts}
            means.append(scores)

        if cache := whole_batches.cache:
            self._second_passes(this, batch, cache)
            means.append(cache.means)
        return means

    def _backward(self, scores: Scores, weight: float, *, last: bool) -> None:
        """Add the gradient of a micro-batch's summed loss, times `weight`, to the parameters'."""
        loss = scores["loss"]
        assert isinstance(loss, Mean)
        total = loss.total
        has_gradient = isinstance(total, Tensor) and total.requires_grad
        may_skip = not self._state.strategy.lockstep  # In lockstep, the other ranks' backward passes wait for this one.
        may_read_count = getattr(loss.count, "is_cpu", True) or not has_gradient  # Reading it would wait for a GPU.
        if may_skip and may_read_count and loss.count == 0:
            return
        if not has_gradient:
            raise UsageError(
                "The loss does not depend on the model's parameters. Look for .item(), .detach() or no_grad."
            )
        with self._in_backward:
            self._state.strategy.backward(total if weight == 1 else total * weight, last=last)  # type: ignore[arg-type]

    # The rest serves a `WholeBatch`, failures, a GPU and the deadline.

    def _second_passes(self, this: _Try, batch: Batch, cache: GradientCache) -> None:
        """Hand the model the gradients that were cached for a `WholeBatch`'s earlier micro-batches."""
        if not cache.waiting:
            return
        state = self._state
        # The second passes start from the buffers that the first ones did, and must not count twice.
        restore_after_first_passes = state.weights.remember_buffers()
        this.restore_buffers()
        for number, (micro, rows) in enumerate(cache.waiting, 1):
            resolve = partial(cache.second_pass, rows)
            scores = state.forward(batch.dataset, this.seeded(micro), this.objective.loss, resolve, fp32=this.in_fp32)
            self._backward(scores, 1.0, last=number == len(cache.waiting))
            del scores  # It must not keep anything alive through the next pass.
        restore_after_first_passes()
        if state.strategy.weights_stand_still:
            cache.check_second_passes()

    def _start_over(self, this: _Try) -> bool:
        """Take back the passes so far, or return False where other ranks wait for them or have used their rows."""
        if self._whole_batches[this.objective.number].has_exchanged or not self._state.strategy.start_over():
            return False
        this.restore_buffers()
        return True

    def _undo_passes(self, this: _Try) -> bool:
        """Take back the passes after a failure, and return whether they can have changed nothing else."""
        this.restore_buffers()
        return not self._state.user_state.exists()

    def _prefetch(self, step: int, decision: Decision, *, gave_up: bool) -> None:
        """Start on the batch of `step` while the device is busy. Every rank must call it.

        However that ends, the update under way goes on.
        """
        fraction = self._plan.fraction_done(step, decision.budget_used + decision.budget_per_step)
        position = Position(step, fraction)

        def read() -> None:
            try:
                if not gave_up:
                    self._loader.prefetch(position, whole=not self._interruptible, steady=self._data_is_steady)
            except RunFailed:  # The watchdog raises these.
                raise
            except Exception:
                pass  # It comes again in its own step, which names the examples.

        seconds = decision.seconds - self._passing.last
        with self._prefetching, self._state.loading, keeping_generators():
            self._state.group.interrupts.attempt(read, seconds=seconds, grace=SIGNAL_GRACE)

    def _stoppable_seconds(self) -> float:
        """Return the seconds of the last update that a signal could have interrupted. Backward passes cannot be."""
        own = self._passing.last - self._in_backward.total if self._interruptible else self._reading.last
        return self._preparing.last + own + self._prefetching.last


def _refuse_lone_example(error: ValueError) -> None:
    """Raise a `UsageError` if `error` is BatchNorm's, about a micro-batch of one example."""
    if "more than 1 value per channel" in str(error):
        raise UsageError(
            "BatchNorm cannot train on a lone example, and this batch leaves one. Choose a batch_size and a "
            "micro_batch_size that leave no remainder of 1, or pass drop_last=True to Data."
        ) from error


def _merge_turns(objectives: list[Objective], updates: list[Update]) -> Update:
    """Return one update for a step's turns, with each turn's values under its name.

    The first turn that is taken in every step gives the loss and the norm.
    """
    main = next(update for objective, update in zip(objectives, updates, strict=True) if objective.every == 1)
    totals = Totals({"loss": main.totals.get("loss", (0.0, 0.0))})
    for objective, update in zip(objectives, updates, strict=True):
        named = update.totals | {"grad_norm": (update.grad_norm, 1)}
        totals.add({f"{objective.name}/{name}": value for name, value in named.items()})
    norm = math.nan if any(math.isnan(update.grad_norm) for update in updates) else main.grad_norm
    return main._replace(totals=totals, grad_norm=norm, stoppable=updates[0].stoppable)
