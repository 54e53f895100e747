"""What to do next: a pure function of the plan, the state and the time. Only the main process calls it.

Times are seconds since this job's launcher started.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from acctrain.core.state import Mark, RunState
from acctrain.settings.units import Interval

_EPSILON = 1e-9


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The settings, in the units that decisions need. What does not apply is infinite."""

    steps: float = math.inf
    epochs: float = math.inf  # for streams; other data's epochs are counted in `steps`
    steps_per_epoch: float = math.inf
    limit: float = math.inf
    budget_end: float = math.inf
    patience: float = math.inf
    log_every: Interval
    eval_every: Interval
    save_every: Interval
    picks_best: bool = False
    first_step: int = 0  # where this job took over
    ready: float = 0.0  # when its start-up was over

    @property
    def has_deadline(self) -> bool:
        return min(self.limit, self.budget_end) < math.inf

    @property
    def length(self) -> float:
        """The steps that the schedule spans."""
        return min(self.steps, self.epochs * self.steps_per_epoch)

    def progress(self, step: int, budget_used: float) -> float:
        return max(step / self.length, budget_used)


@dataclass
class Costs:
    """Seconds to set aside for each piece of work."""

    step: float = 0.0
    save: float = 0.0
    export: float = 0.0
    exit: float = 0.0
    evaluation: float | None = None  # None until it has been timed

    @property
    def closing(self) -> float:
        return self.save + self.export + self.exit


class Decision(NamedTuple):
    action: Literal["train", "save", "evaluate", "drop evaluation", "time evaluation", "stop"]
    stop_reason: str = ""
    seconds: float = math.inf  # how long the action may take
    # For an engine that makes several updates at a time: the step to stop at, and how long it may go on starting them.
    until_step: float = math.inf
    spare_seconds: float = math.inf


def decide(plan: Plan, state: RunState, costs: Costs, now: float, request: str | None) -> Decision:
    """The next action. `request` is the reason of a pause that somebody has asked for."""
    if reason := finish_reason(plan, state, costs, now):
        return Decision("stop", reason)
    if request:
        return Decision("stop", request)

    progressed = state.step > plan.first_step
    pause_at, anneal_by = pause_time(plan, costs), training_end(plan, costs)
    if progressed and now + costs.step > pause_at:
        return Decision("stop", "time_limit")
    if is_due(plan.save_every, state.saved, state):
        return Decision("save")
    if is_due(plan.eval_every, state.evaluated, state):
        return _evaluation(plan, costs, now, progressed)
    if progressed and costs.evaluation is None and plan.has_deadline:
        return Decision("time evaluation", seconds=(min(pause_at, anneal_by) - now) / 3)

    # A job's first step may use the time meant for the export and the evaluation: each job must make progress.
    seconds = plan.limit - now - (costs.closing if progressed else costs.save + costs.exit)
    if seconds <= 0:
        return Decision("stop", "time_limit")
    events = (_next_due(plan, plan.eval_every, state.step), _next_due(plan, plan.save_every, state.step))
    return Decision(
        "train",
        seconds=seconds,
        until_step=min(plan.steps, *events),
        spare_seconds=min(pause_at, anneal_by) - now - costs.step,
    )


def finish_reason(plan: Plan, state: RunState, costs: Costs, now: float) -> str | None:
    if state.evaluations_since_best >= plan.patience:
        return "early_stopping"
    if state.step >= plan.steps or state.epochs >= plan.epochs or state.exhausted:
        return "completed"
    if state.budget_used >= 1 or now + costs.step > training_end(plan, costs):
        return "time_budget"
    return None


def pause_time(plan: Plan, costs: Costs) -> float:
    """When training has to end for the job to be gone in time. No evaluation may take half a job from training."""
    evaluation = costs.evaluation or 0.0
    return plan.limit - costs.closing - (evaluation if evaluation <= (plan.limit - plan.ready) / 2 else 0.0)


def training_end(plan: Plan, costs: Costs) -> float:
    """When training has to end for the run to be finished within its time budget."""
    end = plan.budget_end
    if end == math.inf:
        return end
    closing = costs.closing + min(costs.evaluation or 0.0, 0.8 * max(end - plan.ready, 0.0))
    if end - plan.limit < 1.5 * (plan.ready + closing + costs.step):  # what would be left is too little for another job
        end = min(end, plan.limit)
    return end - closing


def budget_used_after(used: float, seconds: float, seconds_left: float) -> float:
    """Spread what is left of the schedule over the time that is left. It never runs backwards as estimates change."""
    return used + (1 - used) * seconds / (seconds + max(seconds_left, _EPSILON))


def is_due(interval: Interval, last: Mark, state: RunState) -> bool:
    if interval.unit == "never" or state.step == last.steps:
        return False
    if interval.unit == "seconds":
        return state.elapsed - last.seconds >= interval.amount
    now, then = (state.step, last.steps) if interval.unit == "steps" else (state.epochs, last.epochs)
    return (now + _EPSILON) // interval.amount > (then + _EPSILON) // interval.amount


def _evaluation(plan: Plan, costs: Costs, now: float, progressed: bool) -> Decision:
    seconds = plan.limit - costs.closing - now - (0.0 if progressed else costs.step)
    if costs.evaluation is None:
        return Decision("evaluate", seconds=seconds if progressed else seconds / 2)
    if now + costs.evaluation > training_end(plan, costs):  # the final one is about to follow
        return Decision("drop evaluation")
    if costs.evaluation <= seconds:
        return Decision("evaluate", seconds=seconds)
    # The choice of the best weights must not depend on pauses, so leave this evaluation to the next job if it fits one.
    if plan.picks_best and progressed and costs.evaluation + costs.step < plan.limit - costs.closing - plan.ready:
        return Decision("stop", "time_limit")
    return Decision("drop evaluation")


def _next_due(plan: Plan, interval: Interval, step: int) -> float:
    every = interval.amount * {"steps": 1, "epochs": plan.steps_per_epoch}.get(interval.unit, math.inf)
    return every if every == math.inf else math.ceil(((step + _EPSILON) // every + 1) * every - _EPSILON)
