"""What to do next: a pure function of the plan, the progress, the costs and the time.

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
    """The settings, in the units that decisions need. What does not apply is infinite."""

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
    first_step: int = 0  # where this job took over
    ready: float = 0.0  # when its start-up was over
    restarted_at: float = 0.0  # when that began, after an earlier round of workers

    @property
    def startup(self) -> float:
        return self.ready - self.restarted_at

    @property
    def has_deadline(self) -> bool:
        return min(self.limit, self.budget_end) < math.inf

    @property
    def length(self) -> float:
        """The steps that the schedule spans."""
        return min(self.steps, self.epochs * self.steps_per_epoch)

    def fraction_done(self, step: int, budget_used: float) -> float:
        return max(step / self.length, budget_used)


class Decision(NamedTuple):
    action: Literal["train", "save", "evaluate", "drop evaluation", "time evaluation", "stop"]
    stop_reason: str = ""  # of a stop, or of training that runs out of `seconds`
    seconds: float = math.inf  # how long the action may take
    # For a strategy that makes several updates at a time: the step to stop at, and how long it may go on starting them.
    until_step: float = math.inf
    spare_seconds: float = math.inf
    # The time budget's schedule: how much of it lies behind, and how much more each update takes.
    budget_used: float = 0.0
    budget_per_step: float = 0.0


def decide(plan: Plan, progress: Progress, costs: Costs, now: float, request: str | None, converged: bool) -> Decision:
    """The next action. `request` is the reason of a pause that somebody has asked for."""
    if reason := finish_reason(plan, progress, costs, now, converged):
        return Decision("stop", reason)
    if request:
        return Decision("stop", request)

    if plan.evaluates_at_start and not progress.step and not progress.has_baseline:
        return _baseline(plan, costs, now)

    progressed = progress.step > plan.first_step
    pause_at, anneal_by = pause_time(plan, costs), training_end(plan, costs)
    # After a slow step, a usual one may still fit. It is tried if it could be given up in time.
    long_shot = progressed and now + costs.step > pause_at
    if long_shot and now + costs.pace + costs.unstoppable > pause_at:
        return Decision("stop", "time_limit")
    if progress.is_due(plan.save_every, progress.saved):
        return Decision("save")
    if progress.is_due(plan.eval_every, progress.evaluated):
        return _evaluation(plan, costs, now, progressed)
    if progressed and costs.evaluation is None and plan.has_deadline:
        return Decision("time evaluation", seconds=(min(pause_at, anneal_by) - now) / 3)

    # A job's first step may use the time meant for the export and the evaluation: each job must make progress.
    cutoff = plan.limit - (costs.closing if progressed else costs.save + costs.save_upload + costs.exit)
    cutoff = pause_at - costs.unstoppable if long_shot else cutoff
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
    if converged:
        return "early_stopping"
    if progress.step >= plan.steps or progress.epochs >= plan.epochs or progress.exhausted:
        return "completed"
    if progress.budget_used >= 1 or now + costs.pace > training_end(plan, costs):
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
    if end - plan.limit < 1.5 * (plan.startup + closing + costs.pace):  # too little would be left for another job
        end = min(end, plan.limit)
    return end - closing


def _baseline(plan: Plan, costs: Costs, now: float) -> Decision:
    """The evaluation of step 0 may take half of a job, and a tenth of a time budget."""
    if not plan.has_deadline:
        return Decision("evaluate")
    job, budget = (end - costs.closing - now for end in (plan.limit, plan.budget_end))
    seconds = min(job / 2, budget / 3, max(budget / 10, _SHORT_EVALUATION))
    if costs.evaluation is None:
        return Decision("time evaluation", seconds=min(seconds, job / 3))
    if costs.evaluation > seconds:
        return Decision("drop evaluation")
    return Decision("evaluate", seconds=0.75 * min(job, budget))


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
    return every if every == math.inf else math.ceil(((step + EPSILON) // every + 1) * every - EPSILON)
