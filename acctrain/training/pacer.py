"""The main process's clock: it times the work, keeps the estimates, and asks `decide` what to do."""

import dataclasses
import logging
import math
from time import monotonic
from typing import Any

from acctrain.core.data import is_stream
from acctrain.core.state import RunState
from acctrain.core.stopping import (
    Costs,
    Decision,
    Plan,
    budget_used_after,
    decide,
    finish_reason,
    pause_time,
    training_end,
)
from acctrain.core.weights import local
from acctrain.errors import UsageError
from acctrain.runtime.launcher import is_dedicated
from acctrain.runtime.slurm import slurm_seconds_left
from acctrain.settings.config import TrainConfig, best_metric
from acctrain.settings.units import Interval, format_duration, parse_duration
from acctrain.training.learner import Learner
from acctrain.training.update import Pace

logger = logging.getLogger(__name__)

_UNTIMED_DISK = 150e6  # bytes a second, until a write has been timed
_SLACK = 1.3  # on what has been timed


class JobClock:
    """This job's time: since its launcher started, and until it has to be gone."""

    def __init__(self, start: float | None, config: TrainConfig, *, is_main: bool) -> None:
        self._start = monotonic() if start is None else start
        own = parse_duration(config.time_limit) if config.time_limit else math.inf
        slurm = self.now() + slurm_seconds_left() if is_main else math.inf
        self.limit, self.source = (own, "time_limit") if own <= slurm else (slurm, "the Slurm job")
        # Leaving Python and the launcher is slow where starting them was, as on a network file system.
        self.exit = min(1.5 + 0.2 * self.now(), 10.0) if is_dedicated() else 0.2
        self.exit += min(0.01 * self.limit, 30.0) if self.limit < math.inf else 0.0

    def now(self) -> float:
        return monotonic() - self._start

    def left(self) -> float:
        """Seconds until the trainer has to return."""
        return self.limit - self.exit - self.now()

    def too_short(self, setting: str | None = None, work: str = "a single step") -> UsageError:
        limit = setting or f"time limit ({self.source}, {format_duration(self.limit)})"
        return UsageError(
            f"The {limit} is too short for {work}: {format_duration(self.now())} of it had gone by the time that was "
            "clear, start-up included, and saving and exiting need time too. Give it more; nothing was lost."
        )


class Pacer:
    def __init__(
        self, learner: Learner, steps_per_epoch: float, state: RunState, clock: JobClock, earlier: dict[str, Any]
    ) -> None:
        """`earlier` is the journal of the jobs before this one."""
        config, self.clock, self._state = learner.config, clock, state
        self._before = max(state.elapsed, earlier.get("elapsed", 0.0))
        budget = parse_duration(config.time_budget) if config.time_budget else None
        if budget != state.budget:
            state.budget, state.budget_used = budget, min(state.budget_used, self._before / (budget or math.inf))
        self.plan = _plan(learner, steps_per_epoch, state.step, clock, (budget or math.inf) - self._before)

        size = sum(local(tensor).nbytes for tensor in learner.weights().values())
        copies = 3 + bool(learner.ema) + self.plan.picks_best  # with Adam's two moments
        whole = sum(parameter.nbytes for parameter in learner.parameters.values())
        self.costs = Costs(
            save=0.2 + copies * size / _UNTIMED_DISK, export=0.2 + whole / _UNTIMED_DISK, exit=clock.exit
        )
        self.timed: dict[str, float] = {}
        if earlier.get("jobs") and earlier["jobs"][-1]["num_processes"] == learner.batcher.processes:
            for name, seconds in earlier.get("costs", {}).items():
                self.took(name, seconds)
        if not learner.eval_sets:
            self.costs.evaluation = 0.0
        self._decided_at = clock.now()
        self._timings = 0
        self._first_progress = self.progress
        self.tick()

    @property
    def progress(self) -> float:
        return min(self.plan.progress(self._state.step, self._state.budget_used), 1.0)

    def tick(self) -> float:
        now = self.clock.now()
        self._state.elapsed = self._before + now
        return now

    def next(self, request: str | None, *, saving: bool) -> tuple[Decision, Pace]:
        state, now, pace = self._state, self.tick(), Pace()
        # A checkpoint that is still being written has to land before the last one can start.
        costs = dataclasses.replace(self.costs, save=2 * self.costs.save) if saving else self.costs
        if state.budget:
            left = training_end(self.plan, costs) - now
            state.budget_used = (
                budget_used_after(state.budget_used, now - self._decided_at, left) if state.step else 0.0
            )
            pace = Pace(
                state.budget_used, budget_used_after(state.budget_used, max(costs.step, 1e-3), left) - state.budget_used
            )
        self._decided_at = now
        return decide(self.plan, state, costs, now, request), pace

    def is_finished(self) -> bool:
        return finish_reason(self.plan, self._state, self.costs, self.clock.now()) is not None

    def stepped(self, rounds: float) -> None:
        """Time the training since the last decision. A slow step counts at once, and then fades."""
        seconds = (self.clock.now() - self._decided_at) / rounds
        self._timings += 1
        remembered = 0.9 * self.costs.step + 0.1 * seconds if self._timings > 2 else 0.0  # a first step only warms up
        self.costs.step = max(seconds, remembered)

    def took(self, name: str, seconds: float) -> None:
        """Time a "save", an "export" or an "evaluation"."""
        self.timed[name] = seconds
        setattr(self.costs, name, _SLACK * seconds + 0.1)

    def will_save(self) -> bool:
        """Whether this job is likely to last until a regular checkpoint."""
        every = self.plan.save_every
        return every.unit != "never" and (every.unit != "seconds" or self.seconds_left() > every.amount)

    def seconds_left(self) -> float:
        """Of training in this job, at the pace so far."""
        now, gained = self.clock.now(), self.progress - self._first_progress
        by_length = (now - self.plan.ready) * (1 - self.progress) / gained if gained > 0 else math.inf
        return max(
            min(by_length, pause_time(self.plan, self.costs) - now, training_end(self.plan, self.costs) - now), 0.0
        )


def _plan(learner: Learner, steps_per_epoch: float, step: int, clock: JobClock, budget_end: float) -> Plan:
    config, train = learner.config, learner.data.train
    steps, epochs = config.steps or math.inf, config.epochs or math.inf
    if train is None:
        if not (config.steps or config.time_budget):
            raise UsageError("A recipe without training data has no epochs. Give it steps or a time_budget.")
        epochs = math.inf
    elif config.epochs and (not is_stream(train) or config.epochs % 1):
        if steps_per_epoch == math.inf:
            raise UsageError(
                f"epochs cannot be {config.epochs} for a stream of unknown length. Give whole epochs, or steps."
            )
        steps, epochs = min(steps, math.ceil(epochs * steps_per_epoch - 1e-9)), math.inf
    if min(steps, epochs * steps_per_epoch, budget_end) == math.inf and (
        config.schedule != "constant" or config.warmup
    ):
        logger.warning(
            "The stream's length is unknown, so the learning rate stays constant. Give steps or a time_budget."
        )
    return Plan(
        steps=steps,
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        limit=clock.limit,
        budget_end=budget_end,
        patience=config.patience or math.inf,
        log_every=Interval.parse(config.log_every),
        eval_every=Interval.parse(config.eval_every if learner.eval_sets else None),
        save_every=Interval.parse(config.save_every),
        picks_best=best_metric(config) is not None,
        first_step=step,
        ready=clock.now(),
    )
