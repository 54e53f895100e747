"""This module keeps a sweep's books: its folder, its record and its time. Only rank 0 has a ledger."""

import logging
import math
import os
import shutil
import time

from acctrain.bucket.folder import job_folder, view_folder
from acctrain.checkpoint.catalog import Catalog, NoWholeCheckpoint
from acctrain.config.recipes import changed_fields, same_value
from acctrain.deadline.clock import Clock
from acctrain.deadline.kept_work import kept_work
from acctrain.errors import Refusal
from acctrain.folder.atomic import link_or_copy, write_json
from acctrain.folder.layout import START_AFRESH, Limits, RunFolder, not_a_run
from acctrain.folder.result import STATUS, Result, write_result
from acctrain.folder.sweep import Score, Sweep, Trial, finite, read_sweep, write_sweep
from acctrain.monitor.sweep import label_of
from acctrain.redaction import safe_text
from acctrain.sweep.failures import DIVERGED, NO_CHECKPOINT, OUT_OF_TIME, failure_in, has_lost_a_process
from acctrain.sweep.halving import Leg, reserve
from acctrain.sweep.trainers import LegEnd

logger = logging.getLogger(__name__)

_MOST_DEATHS = 2


class Ledger:
    """A ledger records what happens to a sweep's trials. Its job must hold the folder."""

    def __init__(self, folder: RunFolder, clock: Clock, wanted: Sweep, *, resume: bool) -> None:
        """Open the folder's sweep, or begin the `wanted` one. A folder that holds something else is refused."""
        self._folder = folder
        self._clock = clock
        sweep = read_sweep(folder)
        is_restart = bool(sweep and set(clock.launchers).intersection(sweep.launchers))
        self.has_worked = is_restart  # If the job has to pause without having worked, its time limit is too short.
        if not (resume or is_restart or os.environ.get("SLURM_RESTART_COUNT", "0") != "0"):
            folder.set_aside()
            sweep = None
        if sweep:
            _refuse_another_sweep(sweep, wanted, folder)
            sweep.time_budget = wanted.time_budget or sweep.time_budget
            sweep.recipe = wanted.recipe
        else:
            _refuse_other_contents(folder)
        self.sweep = sweep or wanted
        if self.sweep.winner:
            self._catch_up_with_winner()
        else:
            self._catch_up_with_search(is_restart=is_restart)

    def tick(self) -> None:
        """Bring the sweep's time up to date."""
        self.sweep.elapsed = round(self.sweep.job_began + self._clock.now(), 3)

    def write(self) -> None:
        self.tick()
        write_sweep(self._folder, self.sweep)
        self._folder.flush()

    # Trials

    def begin_search(self, sweep: Sweep) -> None:
        """Take over the record that has been completed from the data."""
        self.sweep = sweep
        self.has_worked |= bool(kept_work())
        self.tick()
        if not sweep.rungs:
            sweep.search_began = sweep.elapsed

    def begin(self, leg: Leg) -> None:
        self.sweep.running = leg.trial
        self._folder.result.unlink(missing_ok=True)  # Should this job be killed, it would tell of the one before.
        self.write()

    def end(self, leg: Leg, result: Result, end: LegEnd | None) -> bool:
        """Record how a leg has ended, and return whether the trial has reached its rung."""
        sweep = self.sweep
        trial = sweep.trial(leg.trial)
        sweep.running = None
        if not end:
            return False
        self.has_worked |= end.has_worked
        trial.step = result.step
        trial.elapsed = result.elapsed
        trial.length = end.length if end.length < math.inf else None
        is_finished = result.status == "finished"
        if not (is_finished or end.is_at_rung) or "evaluation" in result.dropped or not result.step:
            return False
        self.has_worked = True
        if sweep.metric_name not in result.metrics:
            raise Refusal(
                f"The sweep compares {sweep.metric_name}, but the evaluation gives: {', '.join(result.metrics)}. "
                "Name one of its eval/ metrics with --best-metric."
            )
        trial.metrics = finite(result.metrics)
        if sweep.metric_name not in trial.metrics:
            self.fail(trial.number, DIVERGED)
            return True
        trial.overhead = round(end.overhead, 3)
        trial.finish_reason = result.stop_reason if is_finished else None
        trial.deaths = 0
        intervals = {name: bounds for name, bounds in result.intervals.items() if all(map(math.isfinite, bounds))}
        seconds = round(end.trained_seconds, 3)
        trial.scores.append(
            Score(rung=leg.rung, step=result.step, seconds=seconds, metrics=trial.metrics, intervals=intervals)
        )
        return True

    def fail(self, number: int, why: str) -> None:
        """Drop a trial. If it had won, the next best will."""
        sweep = self.sweep
        logger.warning("Dropped %s, which %s.", label_of(sweep.trial(number)), why)
        sweep.trial(number).failure = why
        sweep.running = sweep.winner = None
        self.has_worked = True

    def crown(self, trial: Trial, limits: Limits) -> None:
        """Make a trial the winner, and its run that of the sweep's own folder, or drop it if its run is gone."""
        sweep = self.sweep
        folder = self._folder
        self.write()  # A kill must not find the folder ahead of its record.
        if folder.journal.exists() or Catalog(folder).names():
            folder.set_aside(with_sweep=False)
        folder.result.unlink(missing_ok=True)
        if trial.step:
            source = job_folder(folder.shown / trial.folder, trusted=False)
            try:
                with source.claimed(limits):
                    _copy_run(source, folder)
            except NoWholeCheckpoint:
                self.fail(trial.number, NO_CHECKPOINT)
                return
            folder.flush()
            trial.elapsed = folder.read_journal()["elapsed"]
        for other in sweep.trials if folder.is_remote else ():  # The bucket has these.
            shutil.rmtree(job_folder(folder.shown / other.folder, trusted=False).checkpoints, ignore_errors=True)
        self.tick()
        sweep.withheld = sweep.elapsed - trial.elapsed
        if trial.finish_reason == "time_budget" and sweep.seconds_left < 2 * reserve(sweep):
            sweep.withheld += max(sweep.seconds_left, 0.0)  # A few more steps would only raise its rate again.
        sweep.winner = trial.number
        self.write()

    def stop(self, stop_reason: str, message: str | None, processes: int) -> None:
        """Record the end of a job that has found no winner yet."""
        self.tick()
        sweep = self.sweep
        result = Result(
            status=STATUS[stop_reason],
            stop_reason=stop_reason,
            step=max((trial.step for trial in sweep.trials), default=0),
            num_processes=processes,
            elapsed=sweep.elapsed,
            message=message and safe_text(message),
        )
        write_result(self._folder.result, result)
        self._folder.clear_stop()
        self.write()

    # What the last job left

    def _catch_up_with_search(self, *, is_restart: bool) -> None:
        sweep = self.sweep
        if not sweep.ranking():  # They may all fit this job's machine.
            for trial in sweep.trials:
                trial.failure = None
                trial.deaths = 0
        if not sweep.has_scores and not is_restart:  # This job may have a greater budget.
            sweep.rungs.clear()
            for trial in sweep.trials:
                trial.failure = None if trial.failure == OUT_OF_TIME else trial.failure
        if sweep.running:
            self._look_into(sweep.trial(sweep.running), is_restart=is_restart)
        if not is_restart:  # A restart's clock counts the earlier rounds.
            sweep.job_began = sweep.elapsed
        sweep.launchers = self._clock.launchers

    def _look_into(self, trial: Trial, *, is_restart: bool) -> None:
        """Find out why the last job ended in a trial's leg, and drop the trial if it is to blame."""
        run = view_folder(self._folder.shown / trial.folder)
        journal = run.read_journal()
        result = run.read_result()
        spent = max(journal.get("elapsed", 0.0) - trial.elapsed, 0.0)
        if not self._folder.read_result():  # A job that could record its end has counted its time.
            self.sweep.elapsed += spent
        trial.elapsed += spent
        self.sweep.running = None
        if why := failure_in(result):
            self.fail(trial.number, why)
        # A machine may be taken away at any time, but the system ends a lone process when memory runs out.
        elif has_lost_a_process(result) and (is_restart or not (result or journal.get("step"))):
            trial.deaths += 1
            if trial.deaths >= _MOST_DEATHS:
                self.fail(trial.number, f"was killed {trial.deaths} times, most likely for lack of memory")

    def _catch_up_with_winner(self) -> None:
        sweep = self.sweep
        assert sweep.winner
        result = self._folder.read_result()
        if result and result.metrics and result.elapsed != sweep.trial(sweep.winner).elapsed:
            sweep.follow_winner(result)
            write_sweep(self._folder, sweep)
        if result and failure_in(result) == DIVERGED and len(sweep.ranking()) > 1:
            sweep.follow_winner(result)
            self.fail(sweep.winner, DIVERGED)
            self._catch_up_with_search(is_restart=False)


def _refuse_another_sweep(found: Sweep, wanted: Sweep, folder: RunFolder) -> None:
    if not same_value(found.recipe.get("class"), wanted.recipe["class"]):
        raise Refusal(f"{folder.shown} holds a sweep of another recipe, {found.recipe.get('class')}. {START_AFRESH}")
    if not same_value(found.tried, wanted.tried):
        began = "with other values for --try, which its sweep.json lists" if found.tried else "without --try"
        raise Refusal(f"The sweep in {folder.shown} began {began}. To resume it, give the same command. {START_AFRESH}")
    if found.has_scores and wanted.metric not in ("", found.metric):
        raise Refusal(f"The sweep in {folder.shown} has compared its trials by {found.metric}. {START_AFRESH}")
    if found.has_scores and not found.winner and (changed := changed_fields(found.recipe, wanted.recipe)):
        name, (old, new) = next(iter(changed.items()))
        raise Refusal(
            f"The sweep in {folder.shown} has scored trials with --recipe.{name} {old}, and could not compare them "
            f"with any that have {new}. To resume it, change that back. {START_AFRESH}"
        )


def _refuse_other_contents(folder: RunFolder) -> None:
    if folder.read_journal() or folder.read_result():
        raise Refusal(f"{folder.shown} holds a run that is no sweep. {START_AFRESH}")
    if folder.sweep.exists():
        raise not_a_run(folder.shown, folder.sweep.name)
    if view_folder(folder.shown / folder.trials.name).exists():
        raise not_a_run(folder.shown, folder.trials.name)


def _copy_run(source: RunFolder, target: RunFolder) -> None:
    """Copy all that a paused run needs to go on."""
    name = Catalog(source).newest_whole()
    if not name:
        raise NoWholeCheckpoint
    write_json(target.journal, source.read_journal() | {"updated": time.time()})  # A restart counts from there.
    shutil.copyfile(source.config, target.config)
    shutil.copyfile(source.fetch_metrics(), target.metrics)
    with target.store.put(name, commit=True) as checkpoint:
        for file in source.store.get(name).iterdir():
            link_or_copy(file, checkpoint / file.name)
