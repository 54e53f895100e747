"""This module schedules a job's actions: it reads the clock, keeps the estimates, and asks `decide` what comes next.

The learning rate's schedule is in `update/schedule.py`.
"""

import dataclasses
import math

from acctrain.deadline.clock import Clock
from acctrain.deadline.costs import Costs
from acctrain.deadline.decision import Decision, Plan, decide, finish_reason, pause_time, training_end
from acctrain.deadline.progress import Progress


class Scheduler:
    """A scheduler picks a job's next action. Only rank 0's is asked, so no two ranks can disagree."""

    def __init__(self, plan: Plan, progress: Progress, costs: Costs, clock: Clock) -> None:
        self.plan = plan
        self.progress = progress
        self.costs = costs
        self.clock = clock
        self._earlier_jobs_seconds = progress.elapsed
        self._decided_at = self.tick()
        self._first_fraction = self.fraction_done

    @property
    def fraction_done(self) -> float:
        return self.plan.fraction_done(self.progress.step, self.progress.budget_used)

    @property
    def progressed(self) -> bool:
        """Return whether this job has made an update."""
        return self.progress.step > self.plan.first_step

    def tick(self) -> float:
        """Bring the run's elapsed time up to date, and return this job's."""
        now = self.clock.now()
        self.progress.count_time(self._earlier_jobs_seconds + now)
        return now

    def next(self, request: str | None, *, saving: bool, converged: bool) -> Decision:
        """Return the next action. `saving` says that a checkpoint is still being written."""
        progress = self.progress
        now = self.tick()
        seconds = now - self._decided_at
        self._decided_at = now
        # A checkpoint that is still being written has to land before the last one can start.
        costs = dataclasses.replace(self.costs, save=2 * self.costs.save) if saving else self.costs
        if not progress.budget:
            return decide(self.plan, progress, costs, now, request, converged)
        left = training_end(self.plan, costs) - now
        progress.spend_budget(seconds, left)
        per_step = progress.budget_used_after(max(costs.pace, 1e-3), left) - progress.budget_used
        decision = decide(self.plan, progress, costs, now, request, converged)
        return decision._replace(budget_used=progress.budget_used, budget_per_step=per_step)

    def stepped(self, steps_in_turn: float, stoppable: float) -> None:
        """Time the training since the last decision. Of each step, `stoppable` seconds could have been cut short."""
        seconds = (self.clock.now() - self._decided_at) / steps_in_turn
        self.costs.stepped(seconds, max(seconds - stoppable, 0.0))

    def set_aside(self) -> None:
        """Count the time since the last decision as not training, so that it leaves the budget's schedule alone."""
        self._decided_at = self.tick()

    def is_finished(self, *, converged: bool) -> bool:
        return finish_reason(self.plan, self.progress, self.costs, self.clock.now(), converged) is not None

    def will_save(self) -> bool:
        """Return whether this job is likely to last until a regular checkpoint."""
        every = self.plan.save_every
        return every.unit != "never" and (every.unit != "seconds" or self.seconds_left() > every.amount)

    def evaluation_fits_a_job(self) -> bool:
        return self.plan.startup + (self.costs.evaluation or 0.0) + self.costs.closing < self.plan.limit

    def seconds_until_giving_up(self, *, saves: bool) -> float:
        """Return how long a step may block before the job has to end without it, and to save first if it `saves`."""
        costs = self.costs
        reserved = costs.save + costs.save_upload + costs.exit if saves else costs.exit / 2
        return self.plan.limit - reserved - self.clock.now()

    def seconds_left(self) -> float:
        """Return the seconds of training that are left in this job, at the speed so far."""
        now = self.clock.now()
        gained = self.fraction_done - self._first_fraction
        by_length = (now - self.plan.ready) * (1 - self.fraction_done) / gained if gained > 0 else math.inf
        by_time = min(pause_time(self.plan, self.costs), training_end(self.plan, self.costs)) - now
        return max(min(by_length, by_time), 0.0)
