"""A run that is ready to train, and the actions that a decision can call for. Every process must call each one."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from acctrain.core.state import Evaluation, RunState
from acctrain.core.stopping import Decision
from acctrain.errors import RunFailed
from acctrain.folder.run import RunFolder
from acctrain.monitoring.monitor import Silent
from acctrain.runtime.interrupts import Request
from acctrain.runtime.team import Team
from acctrain.saving.checkpoint import Checkpointer
from acctrain.settings.config import best_metric, unknown_best_metric
from acctrain.training.evaluation import Evaluator
from acctrain.training.feeds import Feed
from acctrain.training.hogwild import HogwildEngine
from acctrain.training.learner import Learner
from acctrain.training.pacer import Pacer
from acctrain.training.synchronous import SynchronousEngine
from acctrain.training.update import Pace, Update

logger = logging.getLogger(__name__)

_MOST_SKIPS_IN_A_ROW = 10


@dataclass
class Run:
    team: Team
    folder: RunFolder
    settings: dict[str, Any]
    learner: Learner
    state: RunState
    feed: Feed
    pacer: Pacer
    engine: SynchronousEngine | HogwildEngine
    evaluator: Evaluator
    checkpointer: Checkpointer
    monitor: Silent
    notify: Callable[[str, Any], None] | None = None  # calls the callbacks' method of that name
    latest: Evaluation | None = None

    @property
    def progressed(self) -> bool:
        return self.state.step > self.pacer.plan.first_step

    def decide(self) -> tuple[Decision, Pace]:
        """Only the main process reads the clock and the STOP file, so no two processes can disagree."""
        orders: Any = None
        if self.team.is_main:
            interrupts = self.team.interrupts
            if os.access(self.folder.stop, os.F_OK):
                interrupts.ask(Request("stop_file"))
            request = interrupts.request.stop_reason if interrupts.request else None
            orders = *self.pacer.next(request, saving=self.checkpointer.busy), self.checkpointer.take_committed()
        decision, pace, committed = self.team.share(orders)
        self._announce(committed)
        return decision, pace

    def train(self, decision: Decision, pace: Pace) -> bool:
        """False means that a signal or the deadline cut the update short."""
        state, loading, start = self.state, self.learner.loading, monotonic()
        loaded, waited = loading.total, self.team.seconds_waited
        updates = self.engine.advance(state, decision, pace)
        seconds = monotonic() - start
        self.monitor.trained(seconds, loading.total - loaded, self.team.seconds_waited - waited)
        for update in updates:
            state.step += 1
            self.feed.advance(state)
            self._count_skips(update)
            self.monitor.updated(update, seconds / len(updates))
            if self.notify:
                metrics = {"lr": update.lr, "train/loss": 0.0} | update.totals.means("train/")
                self.notify("on_step", metrics | {"train/grad_norm": update.grad_norm})
        self.pacer.stepped(max(len(updates) / max(self.learner.config.hogwild.workers, 1), 1))
        if state.step == self.pacer.plan.first_step + len(updates) and self.pacer.will_save():
            self.checkpointer.warm_up()
        return bool(updates)

    def save(self, *, background: bool) -> None:
        self.state.saved = self.state.mark
        with self.monitor.saving, self.team.patient():
            self.checkpointer.save(self.state, background=background)
            committed = [] if background else self.team.share(self.checkpointer.take_committed())
        self._announce(committed)

    def evaluate(self, seconds: float, *, scheduled: bool) -> Evaluation | None:
        """Only a `scheduled` evaluation can choose the best weights, so that a pause leaves no trace."""
        with self.monitor.evaluating:
            evaluation = self.latest = self.evaluator.run(self.state.step, seconds=seconds)
            if evaluation:
                self.monitor.evaluated(evaluation.metrics)
                if scheduled:
                    self._keep_if_best(evaluation)
                    self.state.evaluated = self.state.mark
                if self.notify:
                    self.notify("on_eval", evaluation.metrics)
        if evaluation or not self.team.interrupts.signalled:
            self.pacer.took("evaluation", max(self.evaluator.estimate, self.monitor.evaluating.last))
        return evaluation

    def drop_evaluation(self) -> None:
        logger.warning("Dropped the evaluation of step %d, for lack of time.", self.state.step)
        self.state.evaluated = self.state.mark

    def time_evaluation(self, seconds: float) -> None:
        """Run a sample of the evaluation, to know how much time to set aside for it."""
        with self.monitor.evaluating:
            self.evaluator.run(self.state.step, seconds=seconds, sample=True)
        if not self.team.interrupts.signalled:
            self.pacer.took("evaluation", self.evaluator.estimate)

    def interruption(self) -> str:
        """Why work was cut short."""
        return self.team.share("signal" if self.team.interrupts.signalled else "time_limit")

    def _announce(self, committed: list[int]) -> None:
        for step in committed:
            self.pacer.took("save", self.checkpointer.seconds)
            self.monitor.saved(self.folder.checkpoint(step).name)
            if self.notify:
                self.notify("on_save", self.folder.checkpoint(step))

    def _count_skips(self, update: Update) -> None:
        state = self.state
        if not math.isnan(update.grad_norm):
            state.skipped_in_a_row = 0
            return
        state.skipped, state.skipped_in_a_row = state.skipped + 1, state.skipped_in_a_row + 1
        logger.warning("Skipped the update of step %d: its loss or gradient is non-finite.", state.step)
        if state.skipped_in_a_row >= min(_MOST_SKIPS_IN_A_ROW, self.pacer.plan.steps):
            raise RunFailed(
                f"The loss or its gradient has been non-finite for {state.skipped_in_a_row} updates in a row. None of "
                "them was applied. Check the data and the loss, or lower lr, then run the command again.",
                "non_finite",
            )

    def _keep_if_best(self, evaluation: Evaluation) -> None:
        if not (criterion := best_metric(self.learner.config)):
            return
        (name, sign), state = criterion, self.state
        if name not in evaluation.metrics:
            self.save(background=False)  # a typing error must not cost the training so far
            raise unknown_best_metric(name, evaluation.metrics)
        state.evaluations_since_best += 1
        if sign * evaluation.metrics[name] > (sign * state.best.metrics[name] if state.best else -math.inf):
            state.best, state.evaluations_since_best = evaluation, 0
            self.learner.remember_best()
