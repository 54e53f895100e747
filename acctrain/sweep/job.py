"""One job of a sweep. Rank 0 chooses each leg, and every rank trains it.

Each trial is an ordinary run under `trials/`. The winner's run then moves into the sweep's own folder, and finishes
there, so that every command which takes a run takes a sweep.
"""

import math
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TypeVar

from accelerate.state import is_initialized

from acctrain.bucket.folder import job_folder
from acctrain.config.recipes import recipe_name
from acctrain.config.settings import TrainConfig, resolve
from acctrain.config.units import format_duration, parse_duration
from acctrain.data.datasets import Data
from acctrain.deadline.interrupts import Request, noting_signals
from acctrain.deadline.kept_work import forget_kept_work, kept_work
from acctrain.errors import CutShort, Refusal, RunFailed, UsageError, first_line
from acctrain.folder.layout import Limits
from acctrain.folder.result import Result
from acctrain.folder.sweep import Sweep
from acctrain.job.initial import refuse_own_folder
from acctrain.job.outcome import WHY
from acctrain.job.plan import make_clock
from acctrain.launching.cluster import LAUNCHER, adopt_cluster_ranks, refuse_different_runs
from acctrain.launching.launcher import job_start
from acctrain.monitor.console import format_rows, say, showing_warnings
from acctrain.monitor.sweep import label_of, standings, verdict
from acctrain.parallel.connect import connect
from acctrain.parallel.group import ProcessGroup
from acctrain.recipe import Recipe
from acctrain.sweep.candidates import default_folder
from acctrain.sweep.failures import OUT_OF_TIME, surviving
from acctrain.sweep.halving import Leg, next_leg, reserve
from acctrain.sweep.ledger import Ledger
from acctrain.sweep.lineup import Lineup
from acctrain.sweep.trainers import GuestTrainer, LegEnd, LegTrainer, WinnerTrainer

T = TypeVar("T")

_LEAST_WORK = "a trial's step and its evaluation"


class SweepJob:
    """A sweep's job trains legs until there is a winner, and then the winner. Every rank must call each method.

    Wherever the job has to pause before there is a winner, every rank raises `CutShort`.
    """

    def __init__(self, lineup: Lineup) -> None:
        start = job_start()
        config = resolve(lineup.config, lineup.recipe.defaults)
        place = lineup.config.output_dir or default_folder(recipe_name(lineup.recipe))
        if not is_initialized():
            adopt_cluster_ranks()
        self._lineup = lineup
        self._resumes = config.resume
        self._hang_timeout = parse_duration(config.hang_timeout)
        self._group = ProcessGroup(connect(None))
        self._folder = job_folder(place, trusted=bool(config.trust_checkpoint))
        if LAUNCHER in os.environ:
            refuse_different_runs(self._group.all_gather(str(self._folder.shown)))
        if config.init_from:
            refuse_own_folder(config.init_from, self._folder)
        self._clock = make_clock(start, config, self._group, self._folder.closing_seconds)
        self._ledger: Ledger  # Only rank 0 has one.

    def run(self) -> None:
        """Work until the sweep has finished or has to pause."""
        group = self._group
        forget_kept_work()
        resume = self._resumes
        with showing_warnings(group.rank), noting_signals(lambda request: group.interrupts.ask(request)):
            while True:
                with ExitStack() as held:
                    try:
                        self._on_main(partial(self._open, held, resume=resume))
                    except CutShort:
                        self._pause_at_the_door()
                        return
                    was_decided = bool(self._sweep().winner)
                    if not was_decided and not self._search():
                        return
                if self._finish(was_decided=was_decided):
                    return
                resume = True
                self._clock = self._clock.remainder()  # The record has counted this job's time so far.

    def _limits(self) -> Limits:
        return Limits(self._clock.left, lambda: self._group.interrupts.signalled, self._hang_timeout)

    def _open(self, held: ExitStack, *, resume: bool) -> None:
        held.enter_context(self._folder.claimed(self._limits()))
        self._ledger = Ledger(self._folder, self._clock, self._lineup.new_sweep(self._folder.path), resume=resume)

    def _on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0. Every rank gets its result or its error, since no watchdog runs between legs."""

        def attempt() -> T | RunFailed:
            try:
                return work()
            except RunFailed as error:
                return error
            except OSError as error:
                return RunFailed(f"Could not write to {self._folder.shown}: {error}. Mend that, then try again.")

        outcome = self._group.on_main(attempt)
        if isinstance(outcome, RunFailed):
            raise outcome
        return outcome

    def _sweep(self) -> Sweep:
        """Return the record as rank 0 has it."""
        return self._on_main(lambda: self._ledger.sweep)

    # The search

    def _search(self) -> bool:
        """Find the winner, and return False if the job had to pause first."""
        try:
            self._read_data()
            while not self._sweep().winner:
                if leg := self._unless_stopped(self._next_leg):
                    self._train(leg)
                else:
                    self._unless_stopped(self._crown)
        except CutShort:
            request = self._request() or Request("time_limit")
            self._on_main(lambda: self._pause(request))
            return False
        except Exception as error:
            if self._group.is_main and self._ledger.sweep.trials and not isinstance(error, Refusal):
                with suppress(OSError, RunFailed):  # It must not hide the error itself.
                    self._ledger.stop(getattr(error, "reason", "error"), first_line(error), self._group.size)
            raise
        return True

    def _read_data(self) -> None:
        def read(recipe: Recipe, config: TrainConfig) -> tuple[Data, TrainConfig]:
            config = replace(config, output_dir=self._folder.shown / "trials/0")  # Nothing is written there.
            if reading := GuestTrainer(recipe, config, self._group, self._clock).read():
                return reading
            raise CutShort

        sweep = deepcopy(self._sweep())  # A refusal must leave no trace.
        self._lineup.enter(sweep, read)
        if self._group.is_main:
            self._ledger.begin_search(sweep)
            left = f", with {format_duration(sweep.seconds_left)} left" if sweep.time_budget else ""
            say(f"Comparing {len(sweep.trials)} candidates by {sweep.metric} in {self._folder.shown}{left}.")

    def _next_leg(self) -> Leg | None:
        ledger = self._ledger
        ledger.tick()
        if leg := next_leg(ledger.sweep):
            say(f"Rung {leg.rung}: {label_of(ledger.sweep.trial(leg.trial))}")
            ledger.begin(leg)
        return leg

    def _train(self, leg: Leg) -> None:
        """Train one leg, and record how it has ended."""
        group = self._group
        sweep = self._sweep()
        trial = sweep.trial(leg.trial)
        self._lineup.keep_data_of(map(sweep.trial, sweep.rungs[-1].entrants))
        clock = self._clock.remainder()
        clock.exit += self._folder.closing_seconds  # There are two folders to let go of.
        is_bound_by_budget = group.broadcast(leg.most_seconds + clock.exit < clock.limit)
        if is_bound_by_budget:
            clock.limit = leg.most_seconds + clock.exit
            clock.source = "the sweep's time_budget"
        folder = self._folder.shown / trial.folder
        budget = max(round(leg.budget, 1), 0.1) if leg.budget < math.inf else None

        def fit() -> tuple[Result, LegEnd | None]:
            with self._lineup.lending(trial, output_dir=folder, time_budget=budget, keep_checkpoints=1) as lent:
                trainer = LegTrainer(*lent, group, clock, leg, self._folder.stop)
                return trainer.fit(), trainer.end

        outcome = surviving(fit, sweep, trial, group)
        if isinstance(outcome, str):
            self._on_main(lambda: self._ledger.fail(leg.trial, outcome))
            return
        result, end = outcome
        if self._on_main(lambda: self._ledger.end(leg, result, end)):
            return
        if result.stop_reason in ("stop_file", "requested") and not (end and end.is_at_rung):
            group.interrupts.ask(Request(result.stop_reason, result.message))
        if self._request() or not (is_bound_by_budget or result.stop_reason == "time_budget"):
            raise CutShort
        if not trial.scores:  # Otherwise its earlier score stands, and the search ends for lack of time.
            self._on_main(lambda: self._ledger.fail(leg.trial, OUT_OF_TIME))

    def _crown(self) -> None:
        sweep = self._ledger.sweep
        if not sweep.ranking() or (len(sweep.trials) > 1 and not sweep.has_scores):
            raise self._why_nobody_has_won(sweep)
        self._ledger.crown(sweep.ranking()[0], self._limits())
        if sweep.winner and sweep.has_scores:
            say(f"{sweep.metric_name} at each rung:\n{format_rows(standings(sweep))}")

    def _why_nobody_has_won(self, sweep: Sweep) -> UsageError | RunFailed:
        if any(trial.failure in (None, OUT_OF_TIME) for trial in sweep.trials):
            return self._clock.too_short("time_budget", _LEAST_WORK)
        failures = "; ".join(f"{label_of(trial)} {trial.failure}" for trial in sweep.trials)
        error = RunFailed(f"Every candidate has failed: {failures}. Try lower rates or smaller models.")
        error.lasting = True
        return error

    # Pausing

    def _request(self) -> Request | None:
        """Return the request to pause, if there is one."""
        group = self._group
        group.all_gather(None)  # Any rank's request travels along with it.
        is_asked = group.is_main and self._folder.stop.exists()
        return group.broadcast(group.interrupts.request or (Request("stop_file") if is_asked else None))

    def _unless_stopped(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0, unless the job has to pause."""

        def is_late() -> bool:
            return self._ledger.has_worked and self._clock.left() < reserve(self._ledger.sweep)

        if self._request() or self._on_main(is_late):
            raise CutShort
        return self._on_main(work)

    def _pause(self, request: Request) -> None:
        ledger = self._ledger
        ledger.stop(request.stop_reason, request.message, self._group.size)
        if request.stop_reason == "time_limit" and not (ledger.has_worked or kept_work()):
            raise self._clock.too_short(work=_LEAST_WORK)
        self._say_paused(request, f"after {format_duration(ledger.sweep.elapsed)}. {verdict(ledger.sweep)}")

    def _pause_at_the_door(self) -> None:
        """End a job that was still waiting for its bucket, and so has nothing to record."""
        request = self._request()
        if not request:
            raise self._clock.too_short(work=_LEAST_WORK)
        if self._group.is_main:
            self._say_paused(request, "during start-up.")

    def _say_paused(self, request: Request, when: str) -> None:
        why = WHY[request.stop_reason] + (f" ({request.message})" if request.message else "")
        command = "the same command" if self._resumes else "the same command without --resume false"
        say(f"Paused the sweep{why}, {when} Run {command} to resume.")

    # The winner

    def _finish(self, *, was_decided: bool) -> bool:
        """Train the winner for the rest of the budget. Return False if it diverges, and another can take its place."""
        sweep = self._sweep()
        assert sweep.winner
        trial = sweep.trial(sweep.winner)
        self._lineup.keep_data_of([trial])
        # The winner's clock starts where the time that has been counted ends.
        clock = self._clock
        clock.follow(self._on_main(self._folder.read_journal))
        if not was_decided or clock.restarted_at:
            clock = clock.remainder(since=clock.restarted_at if was_decided else None)
        budget = max(round(sweep.time_budget - sweep.withheld, 1), 0.1) if sweep.time_budget else None

        def fit() -> Result:
            with self._lineup.lending(trial, output_dir=self._folder.shown, time_budget=budget) as lent:
                return WinnerTrainer(*lent, self._group, clock, sweep).fit()

        outcome = surviving(fit, sweep, trial, self._group)
        if isinstance(outcome, str):
            return False
        if self._group.is_main and outcome.status == "finished":
            say(f"The sweep took {format_duration(sweep.elapsed)}. {verdict(sweep)}")
        return True
