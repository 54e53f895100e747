"""This module decides what a job does next, as a pure function of the plan, the progress, the costs and the time.

Times are seconds since this job's launcher started.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from acctrain.config.units import Interval
from acctrain.deadline.costs import Costs
from acctrain.deadline.progress import EPSILON, Progress

_SHORT_EVALUATION = 2.0  # seconds


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A plan holds the settings, in the units that decisions need. What does not apply is infinite."""

    steps: float = math.inf
    epochs: float = math.inf  # for streams; other data's epochs are counted in `steps`
    steps_per_epoch: float = math.inf
    limit: float = math.inf
    budget_end: float = math.inf
    log_every: Interval
    eval_every: Interval
    save_every: Interval
    picks_best: bool = False
    evaluates_at_start: bool = False
    times_a_sample: bool = True  # whether a sample of the evaluation costs much less than the whole
    first_step: int = 0  # where this job took over
    ready: float = 0.0  # when its start-up was over
    restarted_at: float = 0.0  # when its start-up began, if an earlier round of workers came before

    @property
    def startup(self) -> float:
        return self.ready - self.restarted_at

    @property
    def has_deadline(self) -> bool:
        return min(self.limit, self.budget_end) < math.inf

    @property
    def length(self) -> float:
        """Return the number of steps that the schedule spans."""
        return min(self.steps, self.epochs * self.steps_per_epoch)

    def fraction_done(self, step: int, budget_used: float) -> float:
        """Return the share of the run's steps or of its time budget that has been used, from 0 to 1."""
        return min(max(step / self.length, budget_used), 1.0)


class Decision(NamedTuple):
    """A decision is a job's next action, with the limits on it."""

    action: Literal["train", "save", "evaluate", "drop evaluation", "time evaluation", "stop"]
    stop_reason: str = ""  # the reason for a stop, or for one if training runs out of `seconds`
    seconds: float = math.inf  # how long the action may take
    # For a strategy that makes several updates at a time: the step to stop at, and how long it may go on starting them.
    until_step: float = math.inf
    spare_seconds: float = math.inf
    # The time budget's schedule: how much of it has been used, and how much more each update takes.
    budget_used: float = 0.0
    budget_per_step: float = 0.0


def decide(plan: Plan, progress: Progress, costs: Costs, now: float, request: str | None, converged: bool) -> Decision:
    """Return the next action. `request` is the reason for a pause that somebody has asked for."""
    if reason := finish_reason(plan, progress, costs, now, converged):
        return Decision("stop", reason)
    if request:
        return Decision("stop", request)

    if plan.evaluates_at_start and not progress.step and not progress.has_baseline:
        return _baseline(plan, costs, now)

    progressed = progress.step > plan.first_step
    pause_at = pause_time(plan, costs)
    anneal_by = training_end(plan, costs)
    # After a slow step, a usual one may still fit. It is tried if it could be given up in time.
    may_overrun = progressed and now + costs.step > pause_at
    if may_overrun and now + costs.pace + costs.unstoppable > pause_at:
        return Decision("stop", "time_limit")
    if progress.is_due(plan.save_every, progress.saved):
        return Decision("save")
    if progress.is_due(plan.eval_every, progress.evaluated):
        return _evaluation(plan, costs, now, progressed)
    if progressed and costs.evaluation is None and plan.has_deadline:
        return Decision("time evaluation", seconds=(min(pause_at, anneal_by) - now) / 3)

    # A job's first step may use the time meant for the export and the evaluation: each job must make progress.
    if may_overrun:
        cutoff = pause_at - costs.unstoppable
    elif progressed:
        cutoff = plan.limit - costs.closing
    else:
        cutoff = plan.limit - (costs.save + costs.save_upload + costs.exit)
    if cutoff <= now:
        return Decision("stop", "time_limit")
    out_of_budget = progress.step > 0 and anneal_by <= cutoff
    events = (_next_due(plan, plan.eval_every, progress.step), _next_due(plan, plan.save_every, progress.step))
    return Decision(
        "train",
        "time_budget" if out_of_budget else "time_limit",
        seconds=(anneal_by if out_of_budget else cutoff) - now,
        until_step=min(plan.steps, *events),
        spare_seconds=min(pause_at - min(costs.step, costs.pace + costs.unstoppable), anneal_by - costs.pace) - now,
    )


def finish_reason(plan: Plan, progress: Progress, costs: Costs, now: float, converged: bool) -> str | None:
    """Return why the run is finished, or None if it is not."""
    if converged:
        return "early_stopping"
    if progress.step >= plan.steps or progress.epochs >= plan.epochs or progress.exhausted:
        return "completed"
    if progress.budget_used >= 1 or now + costs.pace > training_end(plan, costs):
        return "time_budget"
    return None


def pause_time(plan: Plan, costs: Costs) -> float:
    """Return when training must end for the job to exit in time. An evaluation gets at most half of the job."""
    evaluation = costs.evaluation or 0.0
    return plan.limit - costs.closing - (evaluation if evaluation <= (plan.limit - plan.ready) / 2 else 0.0)


def training_end(plan: Plan, costs: Costs) -> float:
    """Return when training must end for the run to be finished within its time budget."""
    end = plan.budget_end
    if end == math.inf:
        return end
    closing = costs.closing + min(costs.evaluation or 0.0, 0.8 * max(end - plan.ready, 0.0))
    if plan.picks_best:  # If the last weights win after they were saved, they are saved again.
        closing += costs.save
    if end - plan.limit < 1.5 * (plan.startup + closing + costs.pace):  # too little would be left for another job
        end = min(end, plan.limit)
    return end - closing


def _baseline(plan: Plan, costs: Costs, now: float) -> Decision:
    """Decide on the evaluation of step 0, which may take half of a job, and a tenth of a time budget."""
    if not plan.has_deadline:
        return Decision("evaluate")
    job = plan.limit - costs.closing - now
    budget = plan.budget_end - costs.closing - now
    seconds = min(job / 2, budget / 3, max(budget / 10, _SHORT_EVALUATION))
    if costs.evaluation is None and not plan.times_a_sample:
        return Decision("evaluate", seconds=seconds)
    if costs.evaluation is None:
        return Decision("time evaluation", seconds=min(seconds, job / 3))
    if costs.evaluation > seconds:
        return Decision("drop evaluation")
    return Decision("evaluate", seconds=0.75 * min(job, budget))


def _evaluation(plan: Plan, costs: Costs, now: float, progressed: bool) -> Decision:
    """Decide on a regular evaluation that is due."""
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
    """Return the first step after `step` at which `interval` is due, or infinity if steps do not determine it."""
    every = interval.amount * {"steps": 1, "epochs": plan.steps_per_epoch}.get(interval.unit, math.inf)
    if every == math.inf:
        return every
    intervals_done = (step + EPSILON) // every
    return math.ceil((intervals_done + 1) * every - EPSILON)
