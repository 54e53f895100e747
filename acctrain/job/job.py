"""A job that is ready to train, and the actions that a decision can call for. Every rank must call each one."""

import logging
import os
from contextlib import ExitStack
from functools import partial
from time import monotonic
from typing import Any

from acctrain.checkpoint.catalog import Catalog
from acctrain.checkpoint.format import Checkpoint
from acctrain.checkpoint.writer import CheckpointWriter
from acctrain.config.units import format_duration
from acctrain.data.loaders import Loader
from acctrain.deadline.decision import Decision
from acctrain.deadline.interrupts import Request
from acctrain.deadline.scheduler import Scheduler
from acctrain.errors import UsageError
from acctrain.folder.layout import RunFolder
from acctrain.job.callbacks import Callbacks
from acctrain.job.same_data import DataCheck
from acctrain.job.state import collect, identity, tensor_owners, validate
from acctrain.metrics import Evaluation
from acctrain.monitor.monitor import Monitor, Silent
from acctrain.update.evaluation import Evaluator
from acctrain.update.schedule import Schedule
from acctrain.update.state import TrainState
from acctrain.update.step import TrainStep

logger = logging.getLogger(__name__)

_STALL_SECONDS = 1.0


class Job:
    def __init__(
        self,
        state: TrainState,
        loader: Loader,
        data_check: DataCheck,
        scheduler: Scheduler,
        schedule: Schedule,
        callbacks: Callbacks,
        folder: RunFolder,
        settings: dict[str, Any],
        saved: Checkpoint | None,
        resources: ExitStack,
    ) -> None:
        self.state, self.loader, self.scheduler, self.folder, self.settings = state, loader, scheduler, folder, settings
        self.group, self.progress, self.evaluator = state.group, state.progress, Evaluator(state)
        self._schedule, self._callbacks = schedule, callbacks
        self.latest: Evaluation | None = None
        self._data_check = data_check
        self._stalled: str | None = None  # on rank 0, why the wait for a stream's next batch was given up
        step = TrainStep(state, loader, scheduler.plan, schedule)
        self.monitor = Monitor(state, scheduler, folder, settings, bool(saved)) if self.group.is_main else Silent()
        resources.callback(self.monitor.close)
        self._own_state = step.scaler, self.monitor
        if saved:
            for owner in self._own_state:
                owner.load_state_dict(saved)

        resources.callback(state.strategy.close)
        state.strategy.start(state.workload(), step, lambda: self.group.interrupts.request or folder.stop.exists())
        writers, keep = state.strategy.checkpoint_writers, state.config.keep_checkpoints
        self.catalog = Catalog(folder)
        self.writer = CheckpointWriter(self.catalog, self.group, writers, keep, partial(validate, state))
        resources.callback(self.writer.close)

    def decide(self) -> Decision:
        """Only rank 0 reads the clock and the STOP file, so no two ranks can disagree."""
        orders: Any = None
        if self.group.is_main:
            interrupts = self.group.interrupts
            if os.access(self.folder.stop, os.F_OK):
                interrupts.ask(Request("stop_file"))
            request = interrupts.request.stop_reason if interrupts.request else self._stalled
            decision = self.scheduler.next(request, saving=self.writer.busy, converged=self.state.best.out_of_patience)
            orders = decision, self.writer.take_committed()
        decision, committed = self.group.broadcast(orders)
        self._announce(committed)
        return decision

    def train(self, decision: Decision) -> bool:
        """False means that a signal or the deadline cut the update short."""
        progress, strategy = self.progress, self.state.strategy
        loading, heartbeat = self.state.loading, self.group.heartbeat
        start, loaded, waited, first = monotonic(), loading.total, heartbeat.seconds_waited, progress.step
        updates = strategy.train(first, decision)
        seconds = monotonic() - start
        self.monitor.trained(seconds, loading.total - loaded, heartbeat.seconds_waited - waited)
        stoppable = 0.0
        for update in updates:
            reading = monotonic()
            if not self.loader.advance(decision.seconds - (reading - start)):
                self._stalled = decision.stop_reason
                _warn_of_stall("the stream's next batch", monotonic() - reading)
            stoppable += (update.stoppable + monotonic() - reading) / len(updates)
            progress.count_step()
            progress.reach(*self.loader.position(progress.step))
            self.state.move_to(self.scheduler.plan.fraction_done(progress.step, decision.budget_used))
            self.state.skips.count(progress.step, update.grad_norm, self.scheduler.plan.steps)
            self.monitor.updated(update, seconds / len(updates))
            if self._callbacks:
                metrics = {"lr": update.lr, "train/loss": 0.0} | update.totals.means("train/")
                self._callbacks.notify(self.state, "on_step", metrics | {"train/grad_norm": update.grad_norm})
        if not updates:
            _warn_of_stall("a batch of training data", loading.total - loaded)
            return False
        self.scheduler.stepped(max(len(updates) / strategy.concurrent_updates, 1), stoppable)
        if first == self.scheduler.plan.first_step and self.scheduler.will_save():
            self.writer.warm_up(collect(tensor_owners(self.state)))
        return True

    def save(self, *, background: bool) -> None:
        self.progress.mark_saved()
        with self.monitor.saving, self.group.heartbeat.untimed():
            self.writer.save(self.progress.step, self._state_dict, background=background)
            committed = [] if background else self.group.broadcast(self.writer.take_committed())
        self._announce(committed)

    def evaluate(self, seconds: float, *, scheduled: bool) -> Evaluation | None:
        """Only a `scheduled` evaluation can choose the best weights, so that a pause leaves no trace."""
        start = monotonic()
        if scheduled and not self.rescore_best(seconds if self.state.best.is_stale else seconds / 2):
            return None
        seconds -= monotonic() - start
        with self.monitor.evaluating:
            evaluation = self.latest = self.evaluator.run(self.progress.step, seconds=seconds)
            if evaluation:
                self.monitor.evaluated(evaluation.metrics)
                if scheduled:
                    self._check_metric(evaluation)
                    if self.state.best.metric:
                        with self.state.optimizers.evaluating():
                            self.state.best.offer(evaluation)
                        self._schedule.evaluated(evaluation.metrics[self.state.best.metric])
                    self.progress.mark_evaluated()
                self._callbacks.notify(self.state, "on_eval", evaluation.metrics)
        self._time(evaluation)
        return evaluation

    def rescore_best(self, seconds: float) -> bool:
        """A best score belongs to its evaluation data. False means that it is of other data, for lack of time."""
        best = self.state.best
        fits = (self.scheduler.costs.evaluation or 0.0) < seconds
        if best.evaluation and best.in_doubt and (best.is_stale or self.group.broadcast(fits)):
            with self.monitor.evaluating:
                if evaluation := self.evaluator.run(best.evaluation.step, seconds=seconds, best=True):
                    self._check_metric(evaluation)
                    best.rescore(evaluation)
            self._time(evaluation)
        return not best.is_stale

    def drop_evaluation(self) -> None:
        logger.warning("Dropped the evaluation of step %d, for lack of time.", self.progress.step)
        self.progress.mark_evaluated()

    def time_evaluation(self, seconds: float) -> None:
        """Run a sample of the evaluation, to know how much time to set aside for it."""
        with self.monitor.evaluating:
            self.evaluator.time(seconds)
        if not self.group.interrupts.signalled:
            self.scheduler.costs.took("evaluation", self.evaluator.estimate)

    def interruption(self, deadline: str = "time_limit") -> str:
        """Why work was cut short: a signal, or else the `deadline` that it had."""
        return self.group.broadcast("signal" if self.group.interrupts.signalled else deadline)

    def _state_dict(self) -> dict[str, Any]:
        self.state.notice_thawing()
        self.state.strategy.check_replicas()
        callbacks = self._callbacks.state_dict()
        entries = collect([*tensor_owners(self.state), self.state.attributes])
        if self.group.is_main:
            owners = self.state.user_state, self.state.skips, self.progress, self.loader, self._data_check
            entries |= collect([*owners, self.state.modes, self._schedule, *self._own_state]) | callbacks
            entries |= {"identity": identity(self.state), "settings": self.settings}
            entries["run/fraction"] = self.state.position.fraction
        return entries

    def _announce(self, committed: list[str]) -> None:
        for name in committed:
            self.scheduler.costs.took("save", self.writer.seconds)
            self.monitor.saved(name)
            self._callbacks.notify(self.state, "on_save", self.catalog.store.get(name))

    def _time(self, evaluation: Evaluation | None) -> None:
        if evaluation or not self.group.interrupts.signalled:
            self.scheduler.costs.took("evaluation", max(self.evaluator.estimate, self.monitor.evaluating.last))

    def _check_metric(self, evaluation: Evaluation) -> None:
        try:
            self.state.best.check(evaluation)
        except UsageError:
            self.save(background=False)  # a typing error must not cost the training so far
            raise


def _warn_of_stall(what: str, seconds: float) -> None:
    if seconds > _STALL_SECONDS:
        logger.warning("Gave up waiting for %s after %s, to stop in time.", what, format_duration(seconds))
