"""A job that is ready to train, and the actions that a decision can call for."""

import logging
import os
from contextlib import ExitStack
from dataclasses import InitVar, dataclass
from functools import cached_property, partial
from time import monotonic
from typing import Any

from acctrain.checkpoint.catalog import Catalog
from acctrain.checkpoint.snapshots import Snapshots, copy_is_modest
from acctrain.checkpoint.writer import CheckpointWriter
from acctrain.config.units import format_duration, parse_duration
from acctrain.data.loaders import Loader
from acctrain.deadline.decision import Decision
from acctrain.deadline.interrupts import Request
from acctrain.deadline.scheduler import Scheduler
from acctrain.errors import PeerLost, UsageError
from acctrain.folder.layout import RunFolder
from acctrain.job.blame import blame_examples
from acctrain.job.callbacks import Callbacks
from acctrain.job.plan import expected_bytes, snapshot_bytes
from acctrain.job.state import Owners, steady_entries, validate
from acctrain.memory import format_bytes
from acctrain.metrics import Evaluation, Update
from acctrain.monitor.monitor import Monitor
from acctrain.monitor.stragglers import Stragglers
from acctrain.reference.scoring import Scoring
from acctrain.update.evaluation import Evaluator
from acctrain.update.schedule import Schedule
from acctrain.update.state import TrainState
from acctrain.update.step import TrainStep

logger = logging.getLogger(__name__)

_STALL_SECONDS = 1.0


@dataclass(kw_only=True, eq=False, repr=False)
class Job:
    """Decides what comes next, and trains, saves and evaluates. Every rank must call each of those actions."""

    state: TrainState
    owners: Owners
    settings: dict[str, Any]
    """The contents of `config.yaml`."""
    folder: RunFolder
    loader: Loader
    scheduler: Scheduler
    """It chooses the next action. The learning rate is the business of `schedule`."""
    schedule: Schedule
    callbacks: Callbacks
    monitor: Monitor
    stragglers: Stragglers | None
    scoring: Scoring | None
    updater: InitVar[TrainStep]
    resources: InitVar[ExitStack]

    def __post_init__(self, updater: TrainStep, resources: ExitStack) -> None:
        state = self.state
        self.group = state.group
        self.progress = state.progress
        self.evaluator = Evaluator(state)
        self.latest: Evaluation | None = None
        self._stalled: str | None = None  # On rank 0, it says why the wait for a stream's next batch was given up.

        resources.callback(state.strategy.close)
        state.strategy.start(state.workload(), updater.train_step, self._wants_pause)
        checkpoint_bytes, self._model_bytes = expected_bytes(state)
        self.writer = self._make_writer(checkpoint_bytes)
        resources.callback(self.writer.close)

    # Deciding

    def decide(self) -> Decision:
        """Return the next action. Only rank 0 reads the clock and the STOP file, so no two ranks can disagree."""
        orders: Any = None
        can_rescue = self.scheduler.progressed and self.state.strategy.checkpoint_writers == 1
        if self.group.is_main:
            decision = self._choose()
            orders = decision, self.writer.take_committed(), self.scheduler.seconds_until_giving_up(saves=can_rescue)
        decision, committed, seconds = self.group.broadcast(orders)
        self.group.heartbeat.rescue_by = monotonic() + seconds
        self.group.heartbeat.can_rescue = can_rescue
        if decision.budget_used:  # Any rank may have to save it.
            self.progress.spend_budget_to(decision.budget_used)
        self._announce(committed)
        return decision

    def _choose(self) -> Decision:
        interrupts = self.group.interrupts
        if self.folder.is_remote:
            self._plan_for_uploads()
        if os.access(self.folder.stop, os.F_OK):
            interrupts.ask(Request("stop_file"))
        request = interrupts.request.stop_reason if interrupts.request else self._stalled
        return self.scheduler.next(request, saving=self.writer.busy, converged=self.state.stops_early)

    def _plan_for_uploads(self) -> None:
        """Check on the bucket, and tell the scheduler how long the last uploads will take."""
        plan = self.scheduler.plan
        self.folder.check()
        save, export = self.folder.upload_seconds(self._model_bytes)
        if plan.picks_best:  # The last weights may turn out the best, and be saved again.
            save *= 2
        self.scheduler.costs.uploads_take(save, export, min(plan.limit, plan.budget_end) - plan.ready)

    def interruption(self, deadline: str = "time_limit") -> str:
        """Return why work was cut short: a signal, or else the `deadline` that it had."""
        return self.group.broadcast("signal" if self.group.interrupts.signalled else deadline)

    def _wants_pause(self) -> bool:
        return bool(self.group.interrupts.request) or self.folder.stop.exists()

    # Training

    def train(self, decision: Decision) -> bool:
        """Make the next update, or under Hogwild several. Return False if a signal or the deadline cut that short."""
        if self.scoring:
            if not self.scheduler.progressed and self.scoring.leaves_no_time(decision):
                return False
            if self.scoring.is_due():
                return self._make_reference_scores(self.scoring, decision)

        state = self.state
        first = self.progress.step
        loaded = state.loading.total
        waited = self.group.heartbeat.seconds_waited
        start = monotonic()
        updates = state.strategy.train(first, decision)  # It calls `train_step`.
        seconds = monotonic() - start
        loading = state.loading.total - loaded
        waiting = self.group.heartbeat.seconds_waited - waited
        self.monitor.trained(seconds, loading, waiting)
        if not updates:
            _warn_of_stall("a batch of training data", loading)
            return False

        stoppable = 0.0
        read_error = None
        for update in updates:
            reading = monotonic()
            read_error = self._advance_loader(decision, decision.seconds - (reading - start)) or read_error
            stoppable += (update.stoppable + monotonic() - reading) / len(updates)
            self._count(update, decision)
            self.monitor.updated(update, seconds / len(updates), monotonic() - reading)
            if self.callbacks:
                metrics = {"lr": update.lr, "train/loss": 0.0} | update.totals.means("train/")
                self._notify("on_step", metrics | {"train/grad_norm": update.grad_norm})
        self.scheduler.stepped(max(len(updates) / state.strategy.concurrent_updates, 1), stoppable)

        if state.strategy.steps_here:
            if state.strategy.holds_slices:  # An optimizer's step may gather whole tensors.
                self.group.collectives.note_write()
            state.rollback.mark_whole()
        if first == self.scheduler.plan.first_step:
            self._prepare_to_save()
        if read_error:
            raise read_error
        if self.stragglers:
            own = self.loader.batch(first).micro_batches
            self.stragglers.stepped(seconds - waiting, sum(len(micro.indices) for micro in own))
        return True

    def _advance_loader(self, decision: Decision, seconds: float) -> Exception | None:
        """Move past a trained batch. An error is returned to be raised later, as the update is whole all the same."""
        start = monotonic()
        try:
            if not self.loader.advance(seconds):
                self._stalled = decision.stop_reason
                _warn_of_stall("the stream's next batch", monotonic() - start)
        except Exception as error:
            error.add_note(f"This was in reading the stream's batch for step {self.progress.step + 2}.")
            return error
        return None

    def _count(self, update: Update, decision: Decision) -> None:
        """Add an update to the run's progress, and fail the run if too many have been skipped."""
        state = self.state
        progress = self.progress
        plan = self.scheduler.plan
        if not progress.step:
            progress.note_first_loss(update.totals.means().get("loss"))
        progress.count_step()
        progress.reach(*self.loader.position(progress.step))
        state.move_to(plan.fraction_done(progress.step, decision.budget_used))
        state.skips.count(progress.step, update.grad_norm, plan.steps, partial(blame_examples, state, self.loader))

    def _make_reference_scores(self, scoring: Scoring, decision: Decision) -> bool:
        """Score the examples of the next updates, and return False if a signal or the deadline cut that short."""
        with self.monitor.evaluating:
            in_time = scoring.stretch(decision, self.scheduler.clock.now(), self._wants_pause)
        self.scheduler.set_aside()
        # The scheduler asks for no checkpoint while the step stays the same.
        every = self.scheduler.plan.save_every
        is_due = every.unit == "seconds" and self.progress.elapsed - self.progress.saved.seconds >= every.amount
        if in_time and self.group.broadcast(is_due and not self.progress.step):
            self.save(background=False)
        return in_time

    @property
    def has_worked(self) -> bool:
        """Whether this job has done anything that brings its run nearer to the end."""
        return bool(self.scheduler.progressed or (self.scoring and self.scoring.has_scored))

    def _notify(self, event: str, value: Any) -> None:
        if self.callbacks:
            with self.loader.watching(self.state.model):
                self.callbacks.notify(self.state, event, value)

    # Saving

    def save(self, *, background: bool) -> None:
        """Write a checkpoint. With `background`, training goes on meanwhile if a copy of the state fits in memory."""
        background = background and self._saves_in_background
        self.progress.mark_saved()
        with self.monitor.saving:
            with self.state.rollback.suspended(PeerLost):
                self.writer.save(self.progress.step, self._entries, background=background)
            committed = [] if background else self.group.broadcast(self.writer.take_committed())
        self._announce(committed)

    def _entries(self) -> dict[str, Any]:
        self.state.notice_unfreezing()
        self.state.strategy.check_replicas()
        return self.owners.collect(leads=self.group.is_main)

    def last_whole_entries(self) -> dict[str, Any] | None:
        """Return the entries of the last whole update, or None if this rank lacks some.

        It is called after a failure, so it uses no collective.
        """
        state = self.state
        is_sharded = state.strategy.checkpoint_writers > 1
        if not state.rollback.roll_back() or (is_sharded and self.callbacks.have_state):
            return None
        stands_in = not self.group.is_main and not is_sharded
        if stands_in and (state.user_state.exists() or self.callbacks.have_state or self.loader.is_rank_zeros):
            return None
        attributes = state.attributes.steady_state_dict()
        if attributes is None:
            return None
        self.progress.mark_saved()
        return self.owners.collect(leads=self.group.is_main or stands_in, without=state.attributes) | attributes

    def save_alone(self, entries: dict[str, Any]) -> bool:
        """Write a checkpoint after a failure, with no collective. Return False if the run has that one already."""
        name = self.writer.save_after_failure(self.progress.step, entries)
        if name:
            self.monitor.saved(name)
        return bool(name)

    def flush(self) -> None:
        """Wait for the uploads, which find their own hangs."""
        with self.monitor.saving, self.group.heartbeat.untimed():
            self.group.on_main(self.folder.flush)

    def _make_writer(self, checkpoint_bytes: int) -> CheckpointWriter:
        state = self.state
        keep = state.config.keep_checkpoints
        if self.group.is_main:
            self.folder.prepare(keep, checkpoint_bytes, has_deadline=self.scheduler.plan.has_deadline)
        snapshots = Snapshots(self.group.device, steady_entries(state))
        state.rollback.before_change = snapshots.fence
        writers = state.strategy.checkpoint_writers
        hang_timeout = parse_duration(state.config.hang_timeout)
        catalog = Catalog(self.folder)
        return CheckpointWriter(catalog, self.group, writers, keep, partial(validate, state), hang_timeout, snapshots)

    def _prepare_to_save(self) -> None:
        """Get ready for saves and rescues, once the job's first update has made the optimizer's state."""
        self.state.attributes.state_dict()  # A rescue cannot ask the other ranks for theirs.
        if self._saves_in_background and self.scheduler.will_save():
            self.writer.warm_up(self.owners.collect_large())

    @cached_property
    def _saves_in_background(self) -> bool:
        """Whether a copy of the state fits in memory. It is first asked once the optimizer's state has taken its."""
        group = self.group
        asked = self.state.config.background_saves
        if asked is not None:
            return asked
        writers = self.state.strategy.checkpoint_writers
        size = snapshot_bytes(self.state) // writers
        fits = group.rank >= writers or copy_is_modest(size, group.device, min(writers, group.local_size))
        agreed = all(group.all_gather(fits))
        if not agreed and self.scheduler.plan.save_every.unit != "never":
            logger.info(
                "Training waits for each checkpoint, since a copy to write in the background would take %s more "
                "memory. background_saves asks for one.",
                format_bytes(size),
            )
        return agreed

    def _announce(self, committed: list[str]) -> None:
        """Tell the scheduler, the monitor and the callbacks of the checkpoints that have been committed."""
        for name in committed:
            self.scheduler.costs.took("save", self.writer.seconds)
            self.monitor.saved(name)
            self._notify("on_save", self.writer.store.get(name))

    # Evaluating

    def evaluate(self, seconds: float, *, scheduled: bool) -> Evaluation | None:
        """Evaluate the current weights, or return None if a signal or `seconds` cuts that short.

        Only a `scheduled` evaluation can choose the best weights, so that a pause leaves no trace.
        """
        start = monotonic()
        if scheduled and not self.rescore_best(seconds if self.state.best.is_stale else seconds / 2):
            return None
        seconds -= monotonic() - start
        with self.monitor.evaluating:
            evaluation = self.latest = self.evaluator.run(self.progress.step, seconds=seconds)
            if evaluation:
                self.monitor.evaluated(evaluation.metrics)
                with self.state.rollback.suspended():
                    if scheduled:
                        self._act_on(evaluation)
                    self._notify("on_eval", evaluation.metrics)
        self._record_evaluation_time(evaluation)
        return evaluation

    def rescore_best(self, seconds: float) -> bool:
        """Score the best weights again if their score may be of other data. Return False if it still is."""
        best = self.state.best
        fits = (self.scheduler.costs.evaluation or 0.0) < seconds
        if best.evaluation and best.in_doubt and (best.is_stale or self.group.broadcast(fits)):
            with self.monitor.evaluating:
                if evaluation := self.evaluator.run(best.evaluation.step, seconds=seconds, weights=best.weights):
                    self._check_metric(evaluation)
                    best.rescore(evaluation)
            self._record_evaluation_time(evaluation)
        return not best.is_stale

    def drop_evaluation(self) -> None:
        """Pass over an evaluation that is due, and that there is no time for."""
        logger.info("Dropped the evaluation of step %d, for lack of time.", self.progress.step)
        self.progress.mark_evaluated()

    def time_evaluation(self, seconds: float) -> None:
        """Run a sample of the evaluation, to know how much time to set aside for it."""
        with self.monitor.evaluating:
            self.evaluator.time(seconds)
        if not self.group.interrupts.signalled:
            self.scheduler.costs.took("evaluation", self.evaluator.estimate)

    def _act_on(self, evaluation: Evaluation) -> None:
        """Let a scheduled evaluation choose the best weights, steer the learning rate, and set the baseline."""
        best = self.state.best
        self._check_metric(evaluation)
        if best.metric:
            with self.state.optimizers.evaluating():
                best.offer(evaluation)
            if evaluation.step:
                self.schedule.evaluated(evaluation.metrics[best.metric])
        if not evaluation.step:
            best.set_baseline(evaluation)
        self.progress.mark_evaluated()

    def _record_evaluation_time(self, evaluation: Evaluation | None) -> None:
        if evaluation or not self.group.interrupts.signalled:
            recurring = self.monitor.evaluating.last - self.evaluator.spent_once
            self.scheduler.costs.took("evaluation", max(self.evaluator.estimate, recurring))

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
