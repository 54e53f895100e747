"""The start of a job: take the folder, build the recipe, find where the run stands, and set everything up."""

import logging
import os
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import yaml

from acctrain.checkpoint.catalog import Catalog
from acctrain.checkpoint.format import Checkpoint
from acctrain.checkpoint.identity import changed_data
from acctrain.config.recipes import changed_fields, run_settings
from acctrain.config.settings import TrainConfig, cancelled, resolve
from acctrain.config.settings import given as chosen
from acctrain.config.units import parse_duration
from acctrain.data.loaders import Loader
from acctrain.deadline.clock import Clock
from acctrain.deadline.interrupts import Request
from acctrain.deadline.kept_work import forget_kept_work, kept_work
from acctrain.errors import CutShort, Refusal, UsageError
from acctrain.folder.atomic import write_text
from acctrain.folder.layout import START_AFRESH, Limits, RunFolder
from acctrain.folder.result import Result, write_result
from acctrain.job.building import build
from acctrain.job.callbacks import Callbacks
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
)
from acctrain.job.splitting import refuse_split_dependence
from acctrain.job.state import read_newest, restore
from acctrain.launching.rounds import warn_of_what_cannot_be_done
from acctrain.monitor.console import say
from acctrain.monitor.trackers import check_trackers
from acctrain.parallel.group import ProcessGroup
from acctrain.recipe import Recipe, Script
from acctrain.update.schedule import Schedule
from acctrain.update.state import TrainState

logger = logging.getLogger(__name__)


class NothingToDo(NamedTuple):
    """A job that ends without training: its run has finished, or a signal came during start-up."""

    result: Result
    state: TrainState | None


def open_job(
    recipe: Recipe,
    given: TrainConfig,
    callbacks: Callbacks,
    group: ProcessGroup,
    folder: RunFolder,
    clock: Clock,
    built: TrainState | None,
    resources: ExitStack,
) -> Job | NothingToDo:
    """Every rank must call it. `built` is a state that the trainer already has. After `CutShort`, call `cut_short`."""
    config, catalog = resolve(given, recipe.defaults), Catalog(folder)
    forget_kept_work()
    if config.init_from:
        refuse_own_folder(config.init_from, folder)
    _take_folder(folder, config, clock, group, resources)
    last = group.on_main(folder.read_result)
    finished = last if last and last.status == "finished" else None
    if finished and isinstance(recipe, Script) and not given.output_dir:  # it may well be another script's
        raise Refusal(
            f"{folder.shown} holds a run that has already finished. To use it, name it as output_dir. {START_AFRESH}"
        )
    if finished and not group.on_main(catalog.names):
        return NothingToDo(reuse_unbuilt(finished, recipe, given, folder, group), None)
    saved = read_newest(catalog, group)
    check_trackers(config.log_with or ())
    warn_of_what_cannot_be_done(config.max_restarts)

    # Build the recipe, and bring it to where the run stands.
    if built and built.progress.step and not saved:  # it has trained, and has no checkpoint to go back to
        built = None
    state = built or build(recipe, given, group, saved, deadline=time.monotonic() + clock.left())
    if state is None:
        raise CutShort
    state.strategy.check(state.workload())
    settings = run_settings(recipe, state.config, folder.path)
    state.best.spill_folder = folder.path
    if saved:
        group.on_main(lambda: check_starting_point(saved, settings, state.starting_checksum, folder))
    with naming_changes(saved, settings, folder):
        if saved:
            restore(saved, state, training=True)
            callbacks.load_state_dict(saved, state)
        else:
            state.start_counting()
        loader = resources.enter_context(closing(state.make_loader()))
        if not _open_loader(loader, saved, clock, group):
            raise CutShort
        data_check, examples = DataCheck(state, saved, callbacks_have_state=callbacks.have_state), loader.examples()
        if not data_check.run(examples, clock.left(), training=True):
            raise CutShort
    state.progress.reach(*loader.position(state.progress.step))
    journal = group.on_main(folder.read_journal) if saved else {}
    scheduler = make_scheduler(state, loader.steps_per_epoch, clock, journal)
    ignored = ignored_defaults(saved, recipe.defaults, given) if saved else {}
    if saved and finished and finished.step == state.progress.step:
        converged = state.best.out_of_patience
        if group.on_main(lambda: scheduler.is_finished(converged=converged) and folder.has_model()):
            changes = group.on_main(partial(changes_to_a_finished_run, saved["settings"], settings, finished))
            has_new_eval_data = data_check.same_eval_data is False
            return NothingToDo(reuse(finished, changes | ignored, state, clock, folder, has_new_eval_data), state)
    if saved:
        mention_changes(saved["settings"], settings, ignored)
    if data_check.same_eval_data is not True:
        state.best.doubt(changed=data_check.same_eval_data is False)
    if saved and group.on_main(lambda: changed_fields(saved["settings"]["recipe"], settings["recipe"])):
        state.best.outdate()
    state.ema.warn_of_initial_weights(scheduler.plan.length)
    schedule = Schedule(state, scheduler.plan.length, saved, chosen(given))
    is_cut_anew = saved and saved["settings"]["micro_batch_size"] != settings["micro_batch_size"]
    if is_cut_anew or all(job["num_processes"] != group.size for job in journal.get("jobs", ())):
        refuse_split_dependence(state, examples, clock.left())

    # From here on, the job writes to its folder.
    group.on_main(lambda: folder.last_metrics(state.progress.step))  # It may take a download, which can be cut short.
    job = Job(state, loader, data_check, scheduler, schedule, callbacks, folder, settings, saved, resources)
    if saved:
        saved.release()
    if group.is_main:
        folder.result.unlink(missing_ok=True)  # should this job be killed, it would tell of the one before
        catalog.discard_after(state.progress.step)
        written = settings | cancelled(state.config, recipe.defaults)
        write_text(folder.config, yaml.safe_dump(written, sort_keys=False, allow_unicode=True))
    return job


def _take_folder(
    folder: RunFolder, config: TrainConfig, clock: Clock, group: ProcessGroup, resources: ExitStack
) -> None:
    def claim() -> str:
        limits = Limits(clock.left, lambda: group.interrupts.signalled, parse_duration(config.hang_timeout))
        resources.enter_context(folder.claimed(limits))
        return folder.lock.read_text()

    clock.follow(group.on_main(folder.read_journal))  # in case the deadline comes before the bucket's journal does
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


def _can_read(path: Path, text: str) -> bool:
    for _ in range(30):  # a network file system may take a moment
        with suppress(OSError):
            if path.name in os.listdir(path.parent) and path.read_text() == text:
                return True
        time.sleep(0.1)
    return False


def _open_loader(loader: Loader, saved: Checkpoint | None, clock: Clock, group: ProcessGroup) -> bool:
    """False if it was cut short. Finding its place in a stream can take as long as reading up to there did."""
    seconds = clock.left()
    outcomes = group.all_gather(
        group.interrupts.attempt(lambda: not group.is_main or loader.open(saved, seconds), seconds=seconds, grace=0.0)
    )
    if outcomes[0] is False:
        raise changed_data(
            "The stream has another batch at its place. Likely causes: a shuffle without a seed, labels numbered in "
            "the order of a set, or files in the order of os.listdir. "
        )
    return all(outcomes)


def cut_short(clock: Clock, folder: RunFolder, group: ProcessGroup) -> NothingToDo:
    """Start-up met a signal or the deadline. Nothing has changed, so there is nothing to save."""
    request = group.broadcast(group.interrupts.request)
    kept = group.broadcast(kept_work())
    if not request or request.stop_reason != "signal":
        if not clock.restarted_at and not kept:
            raise clock.too_short()
        request = Request("time_limit")
    group.on_main(folder.flush)
    step = group.on_main(lambda: max(Catalog(folder).names(), default=0))
    result = Result(
        status="paused", stop_reason=request.stop_reason, step=step, num_processes=group.size, message=request.message
    )
    if group.is_main:
        if not (last := folder.read_result()) or last.status == "failed":
            write_result(folder.result, result)
        why = f"on a signal ({request.message})" if request.stop_reason == "signal" else "for the time limit"
        when = f"during start-up: {kept}" if kept else "during start-up"
        say(f"Paused at step {step} {why}, {when}. Run the same command to resume.")
    return NothingToDo(result, None)
