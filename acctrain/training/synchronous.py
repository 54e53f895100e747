"""The synchronous engine: all processes make each update together, and it is the one that a lone process would make."""

import math
from typing import NamedTuple

from acctrain.core.metrics import Totals
from acctrain.core.recipe import Recipe
from acctrain.core.state import RunState
from acctrain.core.stopping import Decision, Plan
from acctrain.runtime.team import Team
from acctrain.training.batches import Share
from acctrain.training.feeds import Feed
from acctrain.training.gradients import Gradients, SummedGradients
from acctrain.training.learner import Learner
from acctrain.training.update import Pace, Update, Updater

_SIGNAL_GRACE = 1.5  # seconds that a step may run on after a signal; a launcher may kill us 5 s after it
_LOWEST_LOSS_SCALE = 2.0**-10
_LOSS_SCALE_GROWTH_STEPS = 1000


class _Report(NamedTuple):
    totals: Totals | None  # None if the process gave the step up
    unused: frozenset[int]
    squared_norm: float


class SynchronousEngine:
    def __init__(self, learner: Learner, feed: Feed, plan: Plan, team: Team) -> None:
        self._learner, self._feed, self._team = learner, feed, team
        replicated = team.size > 1 and not learner.sharded
        self._gradients = SummedGradients(learner, team) if replicated else Gradients(learner)
        self._updater = Updater(learner, plan, self._gradients)
        # Half a step would leave FSDP's collectives unmatched, and a recipe's own state half changed.
        self._interruptible = not learner.sharded and type(learner.recipe).state_dict is Recipe.state_dict
        self._share: Share | None = None

    def advance(self, state: RunState, decision: Decision, pace: Pace) -> list[Update]:
        """Make one update, or none if a signal or the deadline cuts it short. Every process must call it."""
        learner, team, fp16 = self._learner, self._team, self._learner.precision == "fp16"
        self._feed.prepare()
        self._share = None
        scale = state.loss_scale if fp16 else 1.0
        while True:
            reports = self._gradient(state.step, scale, decision.seconds)
            totals = Totals()
            for report in reports:
                if report.totals is None:
                    self._updater.undo()
                    return []
                totals.add(report.totals)
            squared_norm = sum(report.squared_norm for report in reports)
            overflowed = fp16 and not math.isfinite(squared_norm) and math.isfinite(totals["loss"][0])
            if not overflowed or scale <= _LOWEST_LOSS_SCALE:
                break
            self._updater.undo()
            scale /= 2  # and make the same update again, rather than lose it

        if fp16 and math.isfinite(squared_norm):
            state.loss_scale = scale * (2 if (state.step + 1) % _LOSS_SCALE_GROWTH_STEPS == 0 else 1)
        if learner.sharded:
            scale /= team.size  # FSDP averages
        self._gradients.drop(frozenset.intersection(*(report.unused for report in reports)))
        assert self._share is not None
        if team.size > 1:  # before the moving average takes them in
            team.broadcast(learner.buffers().values())
        return [self._updater.apply(state.step, pace, totals, self._share.examples, squared_norm, scale)]

    def close(self) -> None:
        self._gradients.close()

    def _gradient(self, step: int, scale: float, seconds: float) -> list[_Report]:
        def work() -> Totals:
            if self._share is None:
                with self._learner.loading:
                    self._share = self._feed.share(step)
            return self._updater.accumulate(self._share, scale)

        self._updater.begin()
        interrupts = self._team.interrupts
        totals = interrupts.attempt(work, seconds=seconds, grace=_SIGNAL_GRACE, interruptible=self._interruptible)
        return self._team.gather(_Report(totals, self._gradients.unused(), self._gradients.reduce()))
