"""The start of a job: take the folder, build the recipe, restore its state, check it, and get ready to train."""

import os
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from acctrain.checkpoint.catalog import Catalog
from acctrain.checkpoint.format import Checkpoint
from acctrain.config.recipes import changed_fields, run_settings
from acctrain.config.settings import TrainConfig, cancelled, resolve
from acctrain.config.settings import given as chosen
from acctrain.config.units import parse_duration
from acctrain.data.loaders import Loader
from acctrain.deadline.clock import Clock
from acctrain.deadline.interrupts import Request
from acctrain.deadline.kept_work import forget_kept_work, kept_work
from acctrain.deadline.scheduler import Scheduler
from acctrain.errors import CutShort, Refusal, UsageError
from acctrain.folder.atomic import write_text
from acctrain.folder.layout import START_AFRESH, Limits, RunFolder
from acctrain.folder.result import Result, write_result
from acctrain.folder.sweep import read_sweep
from acctrain.job.building import build
from acctrain.job.callbacks import Callbacks, CallbackStates
from acctrain.job.finished import reuse, reuse_unbuilt
from acctrain.job.initial import refuse_own_folder
from acctrain.job.job import Job
from acctrain.job.plan import make_scheduler
from acctrain.job.same_data import DataCheck
from acctrain.job.settings import (
    changes_to_a_finished_run,
    check_starting_point,
    ignored_defaults,
    mention_changes,
    naming_changes,
    settings_entries,
)
from acctrain.job.splitting import refuse_split_dependence
from acctrain.job.state import LoaderPlace, Owners, Recorded, Stage, read_newest
from acctrain.launching.rounds import warn_of_what_cannot_be_done
from acctrain.monitor.console import say
from acctrain.monitor.monitor import MainMonitor, Monitor
from acctrain.monitor.stragglers import Stragglers
from acctrain.monitor.trackers import check_trackers
from acctrain.parallel.group import ProcessGroup
from acctrain.recipe import Recipe, Script
from acctrain.reference.scoring import Scoring
from acctrain.update.non_finite import LossScaler
from acctrain.update.schedule import Schedule
from acctrain.update.state import TrainState
from acctrain.update.step import TrainStep


class NothingToDo(NamedTuple):
    """A job that ends without training: its run has finished, or a signal came during start-up."""

    result: Result
    state: TrainState | None


class _Run(NamedTuple):
    """A built recipe, with the checkpoint that it resumes from, if any, and this job's settings."""

    state: TrainState
    owners: Owners
    saved: Checkpoint | None
    settings: dict[str, Any]


class _Data(NamedTuple):
    """The training data at the run's place, and what comparing the data with the checkpoint has found."""

    loader: Loader
    examples: Any
    """Training examples that can be looked at by index."""
    same_eval_data: bool | None
    """None means that it cannot be told."""


@dataclass(kw_only=True)
class Opening:
    """The steps that open a job. Every rank must take them."""

    recipe: Recipe
    given: TrainConfig
    callbacks: Callbacks
    group: ProcessGroup
    folder: RunFolder
    clock: Clock
    resources: ExitStack
    """It closes what is opened here, when the job ends."""

    def open_job(self, built: TrainState | None) -> Job | NothingToDo:
        """Return a job that is ready to train, or the result of one that will not. `built` is reused if it can be."""
        try:
            return self._open(built)
        except CutShort:
            return self._pause_during_start_up()

    def _open(self, built: TrainState | None) -> Job | NothingToDo:
        """Take the steps in order. Each of the four that are marked restores one stage of the table of state."""
        group = self.group
        catalog = Catalog(self.folder)
        config = resolve(self.given, self.recipe.defaults)
        forget_kept_work()
        self._take_folder(config)
        finished = self._finished_result()
        if finished and not group.on_main(catalog.names):
            return NothingToDo(reuse_unbuilt(finished, self.recipe, self.given, self.folder, group), None)
        saved = read_newest(catalog, group)
        check_trackers(config.log_with or ())
        warn_of_what_cannot_be_done(config.max_restarts)

        run = self._build(built, saved)
        with naming_changes(saved, run.settings, self.folder):
            self._restore_recipe(run)  # Stage.RECIPE
            data = self._open_data(run)  # Stage.DATA

        journal = group.on_main(self.folder.read_journal) if saved else {}
        scheduler = make_scheduler(run.state, data.loader.steps_per_epoch, self.clock, journal)
        if finished and (result := self._reuse_if_still_finished(finished, run, data, scheduler)):
            return NothingToDo(result, run.state)
        self._note_changes(run, data)
        schedule, scaler = self._make_schedule(run, scheduler)  # Stage.PLAN
        self._check_splitting(run, data, journal)

        job = self._start(run, data.loader, scheduler, schedule, scaler)  # Stage.FOLDER
        if saved:
            saved.release()
        if group.is_main:
            self._write_folder(run, catalog)
        return job

    def _take_folder(self, config: TrainConfig) -> None:
        """Lock the run folder, check that every rank sees it, and set its run aside if `resume` is off."""
        group = self.group
        folder = self.folder
        clock = self.clock
        if config.init_from:
            refuse_own_folder(config.init_from, folder)

        def claim() -> str:
            limits = Limits(clock.left, lambda: group.interrupts.signalled, parse_duration(config.hang_timeout))
            self.resources.enter_context(folder.claimed(limits))
            return folder.lock.read_text()

        clock.follow(group.on_main(folder.read_journal))  # The deadline may come before a bucket's journal does.
        holder = group.on_main(claim)
        group.barrier()
        sees = group.all_gather(folder.is_remote or _can_read(folder.lock, holder))
        if strangers := [rank for rank in range(group.size) if not sees[rank]]:
            raise UsageError(
                f"The run folder {folder.shown} is not shared: the ranks {strangers} cannot see what rank 0 wrote "
                "there. Put output_dir on a file system that all the machines share, or in a bucket."
            )
        # A job that its launcher or Slurm has restarted is meant to carry on.
        restarted = any(os.environ.get(f"{name}_RESTART_COUNT", "0") != "0" for name in ("TORCHELASTIC", "SLURM"))
        clock.follow(group.on_main(folder.read_journal))
        if group.broadcast(not config.resume and not restarted and not clock.restarted_at):
            group.on_main(folder.set_aside)
        group.on_main(partial(_refuse_undecided_sweep, folder))

    def _finished_result(self) -> Result | None:
        """Return the result of the folder's run, if that has finished."""
        last = self.group.on_main(self.folder.read_result)
        if not last or last.status != "finished":
            return None
        if isinstance(self.recipe, Script) and not self.given.output_dir:  # It may well be another script's.
            raise Refusal(
                f"{self.folder.shown} holds a run that has already finished. To use it, name it as output_dir. "
                f"{START_AFRESH}"
            )
        return last

    def _build(self, built: TrainState | None, saved: Checkpoint | None) -> _Run:
        """Build the recipe, and refuse a job that names other weights to start from than its run did."""
        if built and built.progress.step and not saved:  # It has trained, and has no checkpoint to go back to.
            built = None
        deadline = time.monotonic() + self.clock.left()
        state = built or build(self.recipe, self.given, self.group, saved, deadline)
        if state is None:
            raise CutShort
        state.strategy.check(state.workload())
        settings = run_settings(self.recipe, state.config, self.folder.path)
        state.best.spill_folder = self.folder.path
        if saved:
            self.group.on_main(lambda: check_starting_point(saved, settings, state.starting_checksum, self.folder))
        return _Run(state, Owners(state, training=True), saved, settings)

    def _restore_recipe(self, run: _Run) -> None:
        """Bring the weights, the optimizers, the counters and the callbacks to where the run stands."""
        run.owners.callbacks = CallbackStates(self.callbacks, run.state)
        run.owners.settings = Recorded(lambda: settings_entries(run.settings, self.recipe.defaults))
        run.owners.restore(Stage.RECIPE, run.saved)
        if not run.saved:
            run.state.start_new_run()

    def _open_data(self, run: _Run) -> _Data:
        """Bring the loader to its place, and check that the data is the same on every rank and as it was."""
        state = run.state
        loader = self.resources.enter_context(closing(state.make_loader()))
        run.owners.loader = place = LoaderPlace(loader, self.group)
        run.owners.data_check = data_check = DataCheck(state, callbacks_have_state=self.callbacks.have_state)
        run.owners.restore(Stage.DATA, run.saved)
        if not place.open(self.clock.left()):
            raise CutShort
        examples = loader.examples()
        if not data_check.run(examples, self.clock.left(), training=True):
            raise CutShort
        state.progress.reach(*loader.position(state.progress.step))
        return _Data(loader, examples, data_check.same_eval_data)

    def _reuse_if_still_finished(self, finished: Result, run: _Run, data: _Data, scheduler: Scheduler) -> Result | None:
        """Return a finished run's result, unless this job makes the run longer or has to export it again."""
        state = run.state
        if not run.saved or finished.step != state.progress.step:
            return None
        converged = state.stops_early
        if not self.group.on_main(lambda: scheduler.is_finished(converged=converged) and self.folder.has_model()):
            return None
        changes = self.group.on_main(partial(changes_to_a_finished_run, run.saved["settings"], run.settings, finished))
        changes |= ignored_defaults(run.saved, self.recipe.defaults, self.given)
        return reuse(finished, changes, state, self.clock, self.folder, has_new_eval_data=data.same_eval_data is False)

    def _note_changes(self, run: _Run, data: _Data) -> None:
        """Mention the settings that this job changes, and have the best weights scored again if need be."""
        saved = run.saved
        if not saved:
            return
        mention_changes(saved["settings"], run.settings, ignored_defaults(saved, self.recipe.defaults, self.given))
        if data.same_eval_data is not True or self.recipe.named_code():  # That code may have been edited.
            run.state.best.doubt(changed=data.same_eval_data is False)
        if self.group.on_main(lambda: changed_fields(saved["settings"]["recipe"], run.settings["recipe"])):
            run.state.best.outdate()

    def _make_schedule(self, run: _Run, scheduler: Scheduler) -> tuple[Schedule, LossScaler]:
        """Return the learning rate's schedule and the loss scale, each where the run has left it."""
        state = run.state
        state.ema.warn_of_initial_weights(scheduler.plan.length)
        run.owners.schedule = schedule = Schedule(state, scheduler.plan.length, chosen(self.given))
        run.owners.scaler = scaler = LossScaler(state.precision)
        run.owners.restore(Stage.PLAN, run.saved)
        schedule.build()
        return schedule, scaler

    def _check_splitting(self, run: _Run, data: _Data, journal: dict[str, Any]) -> None:
        """Refuse a loss that depends on how a batch is split, unless an earlier job has split it in the same way."""
        has_new_size = run.saved and run.saved["settings"]["micro_batch_size"] != run.settings["micro_batch_size"]
        if has_new_size or all(job["num_processes"] != self.group.size for job in journal.get("jobs", ())):
            refuse_split_dependence(run.state, data.examples, self.clock.left())

    def _start(self, run: _Run, loader: Loader, scheduler: Scheduler, schedule: Schedule, scaler: LossScaler) -> Job:
        """Make the job. From here on, it writes to its folder."""
        state = run.state
        group = self.group
        # This may take a download, which can be cut short.
        group.on_main(lambda: self.folder.last_metrics(state.progress.step))
        step = TrainStep(state, loader, scheduler.plan, schedule, scaler, has_callbacks=bool(self.callbacks))
        scoring = Scoring(state.reference, loader, scheduler.plan) if state.reference else None
        # A rank that happens to get long samples is not a slow one.
        stragglers = Stragglers(group) if group.size > 1 and not state.rounds else None

        def findings() -> dict[str, list[int]]:
            return {"slow_ranks": stragglers.slow if stragglers else [], "skipped_examples": sorted(loader.skipped)}

        if group.is_main:
            monitor: Monitor = MainMonitor(state, scheduler, self.folder, run.settings, run.saved, findings)
        else:
            monitor = Monitor(state, scheduler, findings)
        self.resources.callback(monitor.close)
        run.owners.monitor = monitor
        run.owners.restore(Stage.FOLDER, run.saved)
        return Job(
            state=state,
            owners=run.owners,
            settings=run.settings,
            folder=self.folder,
            loader=loader,
            scheduler=scheduler,
            schedule=schedule,
            callbacks=self.callbacks,
            monitor=monitor,
            stragglers=stragglers,
            scoring=scoring,
            updater=step,
            resources=self.resources,
        )

    def _write_folder(self, run: _Run, catalog: Catalog) -> None:
        """Write `config.yaml`, and remove what no longer holds. Only rank 0 calls it."""
        self.folder.result.unlink(missing_ok=True)  # Should this job be killed, it would tell of the one before.
        catalog.discard_after(run.state.progress.step)
        written = run.settings | cancelled(run.state.config, self.recipe.defaults)
        write_text(self.folder.config, yaml.safe_dump(written, sort_keys=False, allow_unicode=True))

    def _pause_during_start_up(self) -> NothingToDo:
        """End a job whose start-up met a signal or the deadline. Nothing has changed, so there is nothing to save."""
        group = self.group
        folder = self.folder
        request = group.broadcast(group.interrupts.request)
        kept = group.broadcast(kept_work())
        if not request or request.stop_reason != "signal":
            if not self.clock.began_late and not kept:
                raise self.clock.too_short()
            request = Request("time_limit")
        group.on_main(folder.flush)
        step = group.on_main(lambda: max(Catalog(folder).names(), default=0))
        result = Result(
            status="paused",
            stop_reason=request.stop_reason,
            step=step,
            num_processes=group.size,
            message=request.message,
        )
        if group.is_main:
            last = folder.read_result()
            if not last or last.status == "failed":
                write_result(folder.result, result)
            why = f"on a signal ({request.message})" if request.stop_reason == "signal" else "for the time limit"
            when = f"during start-up: {kept}" if kept else "during start-up"
            say(f"Paused at step {step} {why}, {when}. Run the same command to resume.")
        return NothingToDo(result, None)


def _refuse_undecided_sweep(folder: RunFolder) -> None:
    if (sweep := read_sweep(folder)) and not sweep.winner:
        raise Refusal(f"{folder.shown} holds a sweep. To resume it, give its `acctrain sweep` command. {START_AFRESH}")


def _can_read(path: Path, text: str) -> bool:
    """Return whether this rank finds `text` in the file. A network file system may take a moment."""
    for _ in range(30):
        with suppress(OSError):
            if path.name in os.listdir(path.parent) and path.read_text() == text:
                return True
        time.sleep(0.1)
    return False
