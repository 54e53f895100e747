"""A job that is ready to train, and the actions that a decision can call for. Every rank must call each one."""

import logging
import os
from contextlib import ExitStack
from functools import cached_property, partial
from time import monotonic
from typing import Any

from acctrain.checkpoint.catalog import Catalog
from acctrain.checkpoint.format import Checkpoint
from acctrain.checkpoint.snapshots import Snapshots, copy_is_modest
from acctrain.checkpoint.writer import CheckpointWriter
from acctrain.config.units import format_duration, parse_duration
from acctrain.data.loaders import IndexedLoader, Loader
from acctrain.data.unreadable import name_examples
from acctrain.deadline.decision import Decision
from acctrain.deadline.interrupts import Request
from acctrain.deadline.scheduler import Scheduler
from acctrain.errors import PeerLost, UsageError
from acctrain.folder.layout import RunFolder
from acctrain.job.callbacks import Callbacks
from acctrain.job.plan import expected_bytes, snapshot_bytes
from acctrain.job.same_data import DataCheck
from acctrain.job.scoring import Scoring
from acctrain.job.settings import defaults_entry
from acctrain.job.state import collect, identity, steady_entries, tensor_owners, validate
from acctrain.memory import format_bytes
from acctrain.metrics import Evaluation
from acctrain.monitor.monitor import Monitor, Silent
from acctrain.monitor.stragglers import Stragglers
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
        if saved:
            loader.load_state_dict(saved)
        step = TrainStep(state, loader, scheduler.plan, schedule, has_callbacks=bool(callbacks))
        self.scoring = Scoring(state, loader, scheduler.plan)
        self._stragglers = Stragglers(self.group) if self.group.size > 1 else None
        self.monitor = (
            Monitor(state, scheduler, folder, settings, saved, self._findings)
            if self.group.is_main
            else Silent(scheduler)
        )
        resources.callback(self.monitor.close)
        self._own_state = step.scaler, self.monitor
        if saved:
            for owner in self._own_state:
                owner.load_state_dict(saved)

        resources.callback(state.strategy.close)
        state.strategy.start(state.workload(), step, self._wants_pause)
        writers, keep = state.strategy.checkpoint_writers, state.config.keep_checkpoints
        checkpoint_bytes, self._model_bytes = expected_bytes(state)
        if self.group.is_main:
            folder.prepare(keep, checkpoint_bytes, has_deadline=scheduler.plan.has_deadline)
        self.catalog = Catalog(folder)
        patience = parse_duration(state.config.hang_timeout)
        snapshots = Snapshots(self.group.device, steady_entries(state))
        state.soundness.before_change = snapshots.fence
        checked = partial(validate, state)
        self.writer = CheckpointWriter(self.catalog, self.group, writers, keep, checked, patience, snapshots)
        resources.callback(self.writer.close)

    def decide(self) -> Decision:
        """Only rank 0 reads the clock and the STOP file, so no two ranks can disagree."""
        orders: Any = None
        can_rescue = self.scheduler.progressed and self.state.strategy.checkpoint_writers == 1
        if self.group.is_main:
            interrupts, plan = self.group.interrupts, self.scheduler.plan
            if self.folder.is_remote:
                self.folder.check()
                save, export = self.folder.upload_seconds(self._model_bytes)
                save *= 1 + plan.picks_best  # the last weights may turn out the best, and be saved again
                self.scheduler.costs.uploads_take(save, export, min(plan.limit, plan.budget_end) - plan.ready)
            if os.access(self.folder.stop, os.F_OK):
                interrupts.ask(Request("stop_file"))
            request = interrupts.request.stop_reason if interrupts.request else self._stalled
            decision = self.scheduler.next(request, saving=self.writer.busy, converged=self.state.best.out_of_patience)
            orders = decision, self.writer.take_committed(), self.scheduler.seconds_until_giving_up(saves=can_rescue)
        decision, committed, seconds = self.group.broadcast(orders)
        self.group.heartbeat.rescue_by = monotonic() + seconds
        self.group.heartbeat.can_rescue = can_rescue
        if decision.budget_used:  # any rank may have to save it
            self.progress.spend_budget_to(decision.budget_used)
        self._announce(committed)
        return decision

    def train(self, decision: Decision) -> bool:
        """False means that a signal or the deadline cut the update short."""
        progress, strategy = self.progress, self.state.strategy
        if self.scoring and not self.scheduler.progressed and self.scoring.leaves_no_time(decision):
            return False
        if self.scoring.is_due():
            return self._score(decision)
        loading, heartbeat = self.state.loading, self.group.heartbeat
        start, loaded, waited, first = monotonic(), loading.total, heartbeat.seconds_waited, progress.step
        updates = strategy.train(first, decision)
        seconds = monotonic() - start
        waiting = heartbeat.seconds_waited - waited
        self.monitor.trained(seconds, loading.total - loaded, waiting)
        stoppable, unread = 0.0, None
        for update in updates:
            reading = monotonic()
            try:
                if not self.loader.advance(decision.seconds - (reading - start)):
                    self._stalled = decision.stop_reason
                    _warn_of_stall("the stream's next batch", monotonic() - reading)
            except Exception as error:  # this update is whole all the same
                error.add_note(f"This was in reading the stream's batch for step {progress.step + 2}.")
                unread = error
            stoppable += (update.stoppable + monotonic() - reading) / len(updates)
            if not progress.step:
                progress.note_first_loss(update.totals.means().get("loss"))
            progress.count_step()
            progress.reach(*self.loader.position(progress.step))
            self.state.move_to(self.scheduler.plan.fraction_done(progress.step, decision.budget_used))
            self.state.skips.count(progress.step, update.grad_norm, self.scheduler.plan.steps, self._blame_examples)
            self.monitor.updated(update, seconds / len(updates), monotonic() - reading)
            if self._callbacks:
                metrics = {"lr": update.lr, "train/loss": 0.0} | update.totals.means("train/")
                self._notify("on_step", metrics | {"train/grad_norm": update.grad_norm})
        if not updates:
            _warn_of_stall("a batch of training data", loading.total - loaded)
            return False
        self.scheduler.stepped(max(len(updates) / strategy.concurrent_updates, 1), stoppable)
        if strategy.steps_here:
            if strategy.holds_slices:  # An optimizer's step may gather whole tensors.
                self.group.collectives.note_write()
            self.state.soundness.whole()
        if first == self.scheduler.plan.first_step:
            self.state.attributes.state_dict()  # for a rescue, which cannot ask the other ranks
            if self._saves_in_background and self.scheduler.will_save():
                self.writer.warm_up(collect(tensor_owners(self.state)))
        if unread:
            raise unread
        if self._stragglers:
            own = self.loader.batch(first).micro_batches
            self._stragglers.stepped(seconds - waiting, sum(len(micro.indices) for micro in own))
        return True

    def save(self, *, background: bool) -> None:
        background = background and self._saves_in_background
        self.progress.mark_saved()
        with self.monitor.saving:
            with self.state.soundness.suspended(PeerLost):
                self.writer.save(self.progress.step, self._state_dict, background=background)
            committed = [] if background else self.group.broadcast(self.writer.take_committed())
        self._announce(committed)

    def last_whole_state(self) -> dict[str, Any] | None:
        """After a failure, and with no collective. None if this rank does not hold all that its checkpoint needs."""
        state, is_sharded = self.state, self.state.strategy.checkpoint_writers > 1
        if not state.soundness.go_back() or (is_sharded and self._callbacks.have_state):
            return None
        stands_in = not self.group.is_main and not is_sharded
        if stands_in and (state.user_state.exists() or self._callbacks.have_state or self.loader.is_rank_zeros):
            return None
        if (attributes := state.attributes.steady_state_dict()) is None:
            return None
        self.progress.mark_saved()
        return self._entries(attributes, self._callbacks.state_dict(), leads=self.group.is_main or stands_in)

    def save_alone(self, entries: dict[str, Any]) -> bool:
        """After a failure. False if the run has that checkpoint already."""
        if name := self.writer.save_after_failure(self.progress.step, entries):
            self.monitor.saved(name)
        return bool(name)

    def flush(self) -> None:
        """Wait for the uploads, which find their own hangs."""
        with self.monitor.saving, self.group.heartbeat.untimed():
            self.group.on_main(self.folder.flush)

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
                with self.state.soundness.suspended():
                    if scheduled:
                        self._weigh(evaluation)
                    self._notify("on_eval", evaluation.metrics)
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
        logger.info("Dropped the evaluation of step %d, for lack of time.", self.progress.step)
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

    def _score(self, decision: Decision) -> bool:
        scheduler, every = self.scheduler, self.scheduler.plan.save_every
        with self.monitor.evaluating:
            in_time = self.scoring.stretch(decision, scheduler.clock.now(), self._wants_pause)
        scheduler.set_aside()
        # The scheduler asks for no checkpoint while the step stays the same.
        is_due = every.unit == "seconds" and self.progress.elapsed - self.progress.saved.seconds >= every.amount
        if in_time and self.group.broadcast(is_due and not self.progress.step):
            self.save(background=False)
        return in_time

    def _blame_examples(self) -> str:
        """Return a sentence that names the last batch's examples whose own loss is not finite, if only some are."""
        state, loader = self.state, self.loader
        if not isinstance(loader, IndexedLoader) or not state.strategy.steps_here or state.optimizers.takes_turns:
            return ""
        indices = loader.indices(self.progress.step - 1)
        found = [index for index in indices if not state.has_finite_loss(index)]
        if len(found) in (0, len(indices)):
            return ""
        return f"In the last batch, the loss is not finite for the training {name_examples(sorted(found))}. "

    def _wants_pause(self) -> bool:
        return bool(self.group.interrupts.request) or self.folder.stop.exists()

    @cached_property
    def _saves_in_background(self) -> bool:
        """It is first asked after an update, when the optimizer's state has taken its memory."""
        if (asked := self.state.config.background_saves) is not None:
            return asked
        writers = self.state.strategy.checkpoint_writers
        size = snapshot_bytes(self.state) // writers
        fits = self.group.rank >= writers or copy_is_modest(
            size, self.group.device, min(writers, self.group.local_size)
        )
        if not (agreed := all(self.group.all_gather(fits))) and self.scheduler.plan.save_every.unit != "never":
            logger.info(
                "Training waits for each checkpoint, since a copy to write in the background would take %s more "
                "memory. background_saves asks for one.",
                format_bytes(size),
            )
        return agreed

    def _state_dict(self) -> dict[str, Any]:
        self.state.notice_thawing()
        self.state.strategy.check_replicas()
        callbacks = self._callbacks.state_dict()
        return self._entries(self.state.attributes.state_dict(), callbacks, leads=self.group.is_main)

    def _entries(self, attributes: dict[str, Any], callbacks: dict[str, Any], *, leads: bool) -> dict[str, Any]:
        entries = collect(tensor_owners(self.state)) | attributes
        if leads:
            owners = self.state.user_state, self.state.skips, self.progress, self.loader, self._data_check
            entries |= collect([*owners, self.state.modes, self.state.reference, self._schedule, *self._own_state])
            entries |= callbacks
            entries |= {"identity": identity(self.state), "settings": self.settings}
            entries |= defaults_entry(self.state.recipe.defaults)
            entries["run/fraction"] = self.state.position.fraction
        return entries

    def _notify(self, event: str, value: Any) -> None:
        if self._callbacks:
            with self.loader.watching(self.state.model):
                self._callbacks.notify(self.state, event, value)

    def _findings(self) -> dict[str, list[int]]:
        slow = self._stragglers.slow if self._stragglers else []
        return {"slow_ranks": slow, "skipped_examples": sorted(self.loader.skipped)}

    def _announce(self, committed: list[str]) -> None:
        for name in committed:
            self.scheduler.costs.took("save", self.writer.seconds)
            self.monitor.saved(name)
            self._notify("on_save", self.writer.store.get(name))

    def _weigh(self, evaluation: Evaluation) -> None:
        self._check_metric(evaluation)
        if self.state.best.metric:
            with self.state.optimizers.evaluating():
                self.state.best.offer(evaluation)
            if evaluation.step:
                self._schedule.evaluated(evaluation.metrics[self.state.best.metric])
        if not evaluation.step:
            self.state.best.baseline = evaluation.metrics
        self.progress.mark_evaluated()

    def _time(self, evaluation: Evaluation | None) -> None:
        if evaluation or not self.group.interrupts.signalled:
            self.scheduler.costs.took("evaluation", max(self.evaluator.estimate, self.monitor.evaluating.last))

    def _check_metric(self, evaluation: Evaluation) -> None:
        try:
            self.state.best.check(evaluation)
        except UsageError:
            if self.progress.step:  # A typing error must not cost the training so far.
                self.save(background=False)
            raise


def _warn_of_stall(what: str, seconds: float) -> None:
    if seconds > _STALL_SECONDS:
        logger.warning("Gave up waiting for %s after %s, to stop in time.", what, format_duration(seconds))
