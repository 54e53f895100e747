"""From a run's settings and sizes to the scheduler's plan and first estimates."""

import logging
import math
from dataclasses import replace
from time import monotonic
from typing import Any

import psutil

from acctrain.config.settings import TrainConfig
from acctrain.config.units import Interval, parse_duration
from acctrain.data.datasets import is_seekable, is_stream
from acctrain.deadline.clock import Clock
from acctrain.deadline.costs import Costs, untimed_write
from acctrain.deadline.decision import Plan
from acctrain.deadline.scheduler import Scheduler
from acctrain.errors import UsageError
from acctrain.launching.launcher import is_dedicated, started_at
from acctrain.launching.rounds import launcher_id
from acctrain.parallel.group import ProcessGroup
from acctrain.update.state import TrainState

logger = logging.getLogger(__name__)


def make_clock(start: float | None, config: TrainConfig, group: ProcessGroup, closing: float) -> Clock:
    """Return a clock that counts from the start of the oldest launcher, whose time limit comes first.

    Every rank must call it.
    """
    now = monotonic()
    ages, launchers = zip(*group.all_gather((now - start, launcher_id()) if start else (0.0, None)), strict=True)
    startup = 2 * (now - started_at(psutil.Process())) + 3  # A launcher starts about as slowly as its workers.
    clock = Clock(
        now - max(ages),
        config.time_limit,
        asks_slurm=group.is_main,
        exits=is_dedicated(),
        closing=closing,
        startup=startup,
    )
    clock.launchers = sorted(set(filter(None, launchers)))
    return clock


def expected_bytes(state: TrainState) -> tuple[int, int]:
    """Return the size of a checkpoint, and that of the export."""
    best = sum(tensor.nbytes for tensor in state.weights.saved().values()) if state.best.metric else 0
    return snapshot_bytes(state) + best, sum(parameter.nbytes for parameter in state.weights.parameters.values())


def snapshot_bytes(state: TrainState) -> int:
    """Return the size of what a background save copies: the weights, their other versions, and Adam's moments."""
    tensors = state.weights.saved().values()
    weights = sum(tensor.nbytes for tensor in tensors)
    average = weights if state.ema.averages else 0
    moments = 2 * sum(tensor.nbytes for tensor in tensors if tensor.requires_grad)
    starting = moments // 2 if state.data.rounds and state.data.rounds.with_reference else 0
    return weights + average + moments + starting


def make_scheduler(state: TrainState, steps_per_epoch: float, clock: Clock, earlier: dict[str, Any]) -> Scheduler:
    """Return the scheduler, with the plan and first estimates. `earlier` is the journal of the earlier jobs."""
    progress = state.progress
    if earlier and clock.restarted_at:  # The clock itself counts the earlier rounds.
        progress.count_time(max(earlier["elapsed"] - clock.restarted_at, 0.0))
    else:
        progress.count_time(max(progress.elapsed, earlier.get("elapsed", 0.0)))
    progress.set_budget(parse_duration(state.config.time_budget) if state.config.time_budget else None)
    plan = _plan(state, steps_per_epoch, progress.step, clock, (progress.budget or math.inf) - progress.elapsed)

    checkpoint, model = expected_bytes(state)
    own_part = checkpoint // state.strategy.checkpoint_writers
    exported = 2 * model if state.strategy.holds_slices else model  # A sharded model is first gathered on disk.
    costs = Costs(save=untimed_write(own_part), export=untimed_write(exported), exit=clock.exit)
    if earlier.get("jobs") and earlier["jobs"][-1]["num_processes"] == state.group.size:
        for name, seconds in earlier.get("costs", {}).items():
            costs.took(name, seconds)
    return Scheduler(plan, progress, costs if state.eval_sets else replace(costs, evaluation=0.0), clock)


def _length(state: TrainState, steps_per_epoch: float) -> tuple[float, float]:
    """Return the run's steps and epochs, each infinite if it sets no bound. Epochs become steps where they can."""
    config = state.config
    train = state.data.train
    steps = config.steps or math.inf
    epochs = config.epochs or math.inf
    if config.max_epochs and not (config.steps or config.epochs) and steps_per_epoch < math.inf:
        steps = math.ceil(config.max_epochs * steps_per_epoch - 1e-9)
    starts_over = config.exact_resume is False and not is_seekable(train)
    if train is None:
        if not (config.steps or config.time_budget):
            raise UsageError("A recipe without training data has no epochs. Give it steps or a time_budget.")
        epochs = math.inf
    elif config.epochs and (not is_stream(train) or config.epochs % 1 or starts_over):
        if steps_per_epoch == math.inf and starts_over:
            raise UsageError(
                "With exact_resume off, a stream of unknown length starts over in each job, so its epochs cannot be "
                "counted. Give steps or a time_budget in place of epochs."
            )
        if steps_per_epoch == math.inf:
            raise UsageError(
                f"epochs cannot be {config.epochs} for a stream of unknown length. Give whole epochs, or steps."
            )
        return min(steps, math.ceil(epochs * steps_per_epoch - 1e-9)), math.inf
    return steps, epochs


def _plan(state: TrainState, steps_per_epoch: float, step: int, clock: Clock, budget_end: float) -> Plan:
    config = state.config
    steps, epochs = _length(state, steps_per_epoch)
    is_endless = min(steps, epochs * steps_per_epoch, budget_end) == math.inf
    if is_endless and (config.schedule != "constant" or config.warmup):
        logger.warning(
            "The stream's length is unknown, so the learning rate stays constant. Give steps or a time_budget."
        )
    return Plan(
        steps=steps,
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        limit=clock.limit,
        budget_end=budget_end,
        log_every=Interval.parse(config.log_every),
        eval_every=Interval.parse(config.eval_every if state.eval_sets else None),
        save_every=Interval.parse(config.save_every),
        picks_best=bool(state.best.metric),
        evaluates_at_start=bool(config.eval_at_start and state.eval_sets),
        times_a_sample=not state.rounds,  # Rounds evaluate in a few large batches.
        first_step=step,
        ready=clock.now(),
        restarted_at=clock.restarted_at,
    )
