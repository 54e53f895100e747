"""One job of a sweep. Rank 0 chooses each leg, and every rank trains it.

Each trial is an ordinary run under `trials/`. The winner's run then moves into the sweep's own folder, and finishes
there, so that every command which takes a run takes a sweep.
"""

import gc
import math
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from accelerate.state import is_initialized

from acctrain.bucket.folder import job_folder
from acctrain.checkpoint.catalog import NoWholeCheckpoint
from acctrain.config.recipes import recipe_name, recipe_reference, recorded_recipe
from acctrain.config.settings import UNSET, TrainConfig, resolve
from acctrain.config.units import format_duration, parse_duration
from acctrain.data.datasets import Data, eval_sets
from acctrain.deadline.interrupts import Request, noting_signals
from acctrain.deadline.kept_work import forget_kept_work, kept_work
from acctrain.errors import CutShort, PeerLost, Refusal, RunFailed, UsageError, first_line
from acctrain.folder.layout import Limits
from acctrain.folder.result import Result
from acctrain.folder.sweep import Sweep, Trial
from acctrain.job.initial import refuse_own_folder
from acctrain.job.outcome import WHY
from acctrain.job.plan import make_clock
from acctrain.job.rescue import all_hold
from acctrain.launching.cluster import LAUNCHER, adopt_cluster_ranks, refuse_different_runs
from acctrain.launching.launcher import job_start
from acctrain.launching.reporting import in_place_of
from acctrain.monitor.console import format_rows, say, showing_warnings
from acctrain.monitor.sweep import label_of, standings, verdict
from acctrain.parallel.connect import connect
from acctrain.parallel.group import ProcessGroup
from acctrain.recipe import Recipe
from acctrain.sweep.candidates import Candidate, config_of, fields_of, rates_around
from acctrain.sweep.halving import Leg, next_leg, reserve
from acctrain.sweep.ledger import DIVERGED, OUT_OF_MEMORY, OUT_OF_TIME, Ledger
from acctrain.sweep.sharing import SharedRecipe
from acctrain.sweep.trainers import GuestTrainer, LegEnd, LegTrainer, WinnerTrainer
from acctrain.update.memory import is_out_of_memory

T = TypeVar("T")


class _Pause(Exception):
    """The job has to end before the search has. Every rank raises it at the same point."""

    def __init__(self, request: Request) -> None:
        self.request = request


class SweepJob:
    """A sweep's job trains legs until there is a winner, and then the winner. Every process makes one."""

    def __init__(
        self,
        make_recipe: Callable[[Mapping[str, Any]], Recipe],
        config: TrainConfig,
        tried: list[Candidate],
        *,
        names_a_model: bool,
    ) -> None:
        """`make_recipe` gets the fields that a candidate sets.

        Without any `tried`, the sweep chooses its own rates, and its own models unless the user `names_a_model`.
        """
        start = job_start()
        self._make_recipe = make_recipe
        self._tried = tried
        self._chooses_models = not (tried or names_a_model)
        self._recipes: dict[str, SharedRecipe] = {}
        recipes = [make_recipe(fields_of(candidate)) for candidate in tried or [{}]]
        self._config = replace(config, output_dir=config.output_dir or f"runs/{recipe_name(recipes[0])}-sweep")
        resolved = resolve(self._config, recipes[0].defaults)
        if not is_initialized():
            adopt_cluster_ranks()
        self._group = group = ProcessGroup(connect(None))
        self._folder = folder = job_folder(str(self._config.output_dir), trusted=bool(config.trust_checkpoint))
        if LAUNCHER in os.environ:
            refuse_different_runs(group.all_gather(str(folder.shown)))
        if config.init_from:
            refuse_own_folder(config.init_from, folder)
        self._clock = make_clock(start, resolved, group, folder.closing_seconds)
        self._limits = Limits(
            self._clock.left, lambda: group.interrupts.signalled, parse_duration(resolved.hang_timeout)
        )
        self._wanted = Sweep(
            recipe=recipe_reference(type(recipes[0]), folder.path),
            tried=[self._recorded(*pair) for pair in zip(tried, recipes, strict=False)],
            metric="" if config.best_metric in (None, "none", UNSET) else str(config.best_metric),
            time_budget=parse_duration(resolved.time_budget) if resolved.time_budget else None,
        )
        self._ledger: Ledger  # Only rank 0 has one.

    def run(self) -> Result:
        """Work until the sweep has finished or has to pause. Return the winner's result, if there is a winner."""
        group = self._group
        forget_kept_work()
        resume = self._config.resume
        with showing_warnings(group.rank), noting_signals(lambda request: group.interrupts.ask(request)):
            while True:
                with ExitStack() as held:
                    group.on_main(partial(self._open, held, resume=resume))
                    is_decided = bool(self._sweep().winner)
                    if not is_decided and (paused := self._search()):
                        return paused
                if result := self._finish(has_whole_job=is_decided):
                    return result
                resume = True
                self._clock = self._clock.remainder()  # The winner's run has counted this job's time so far.
                self._limits = self._limits._replace(seconds_left=self._clock.left)

    def _open(self, held: ExitStack, *, resume: bool) -> None:
        held.enter_context(self._folder.claimed(self._limits))
        self._ledger = Ledger(self._folder, self._clock, self._wanted, resume=resume)

    def _sweep(self) -> Sweep:
        """Return the record as rank 0 has it. Every rank must call it."""
        return self._group.on_main(lambda: self._ledger.sweep)

    # The search

    def _search(self) -> Result | None:
        """Find the winner, or return the result of a job that had to pause first."""
        group = self._group
        try:
            self._read_data()
            while leg := self._unless_stopped(self._next_leg):
                self._train(leg)
            if not self._sweep().ranking():
                raise self._all_failed()
            self._unless_stopped(self._crown)
        except _Pause as pause:
            request = pause.request
            return group.on_main(lambda: self._pause(request))
        except Exception as error:
            if group.is_main and self._ledger.sweep.trials and not isinstance(error, Refusal):
                self._ledger.stop("failed", getattr(error, "reason", "error"), first_line(error), group.size)
            raise
        return None

    def _read_data(self) -> None:
        """Read the data of each candidate that has yet to train, so that a bad one is refused before any has."""
        sweep = deepcopy(self._sweep())  # A refusal must leave no trace.
        if not any(trial.scores for trial in sweep.trials):
            sweep.metric = ""
        if sweep.trials:
            candidates = [self._candidate(trial) for trial in sweep.ranking() if not trial.scores]
            candidates = [candidate for candidate in candidates if self._tried or not fields_of(candidate)]
        else:
            candidates = self._tried or [{}]
        bases = []
        for candidate in {_data_key(candidate): candidate for candidate in candidates}.values():
            shared = self._shared(candidate)
            recipe = shared.lend()
            config = config_of(candidate, self._config, output_dir=self._folder.shown / "trials/0")
            reading = GuestTrainer(recipe, config, self._group, self._clock).read()
            if not reading:
                raise _Pause(self._request() or Request("time_limit"))
            metric = sweep.metric = sweep.metric or _metric_of(*reading)
            bases.append(recipe.score_basis(metric.partition(":")[2]))
            _refuse_unlike_scores(bases[0], bases[-1], metric)
            if not sweep.trials:
                candidates = self._wanted.tried or rates_around(reading[1].lr)
                sweep.trials = [Trial(number=number, settings=one) for number, one in enumerate(candidates, 1)]
                sweep.larger_models = dict(recipe.larger_models()) if self._chooses_models else {}
            shared.take_back()
        if self._group.is_main:
            self._begin_search(sweep)

    def _begin_search(self, sweep: Sweep) -> None:
        self._ledger.sweep = sweep
        self._ledger.tick()
        if not sweep.rungs:
            sweep.search_began = sweep.elapsed
        left = f", with {format_duration(sweep.seconds_left)} left" if sweep.time_budget else ""
        say(f"Comparing {len(sweep.trials)} candidates by {sweep.metric} in {self._folder.shown}{left}.")

    def _request(self) -> Request | None:
        """Return why the job has to pause, if it has. Every rank must call it."""
        group = self._group
        group.all_gather(None)  # Any rank's request travels along with it.
        is_asked = group.is_main and self._folder.stop.exists()
        return group.broadcast(group.interrupts.request or (Request("stop_file") if is_asked else None))

    def _unless_stopped(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0, unless the job has to pause. Every rank must call it."""

        def is_late() -> bool:
            return self._ledger.has_worked and self._clock.left() < reserve(self._ledger.sweep)

        if request := self._request():
            raise _Pause(request)
        if self._group.on_main(is_late):
            raise _Pause(Request("time_limit"))
        try:
            return self._group.on_main(work)
        except CutShort:
            raise _Pause(self._request() or Request("time_limit")) from None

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
        self._forget_data(keeping=[sweep.trial(number) for number in sweep.rungs[-1].entrants])
        clock = self._clock.remainder()
        clock.exit += self._folder.closing_seconds  # There are two folders to let go of.
        is_last_chance = group.broadcast(leg.most_seconds + clock.exit < clock.limit)
        if is_last_chance:
            clock.limit = leg.most_seconds + clock.exit
            clock.source = "the sweep's time_budget"
        budget = round(leg.budget, 1) if leg.budget < math.inf else None
        settings = {"output_dir": self._folder.shown / trial.folder, "keep_checkpoints": 1}

        def fit() -> tuple[Result, LegEnd | None]:
            trainer = LegTrainer(*self._lend(trial, budget, **settings), group, clock, leg, self._folder.stop)
            return trainer.fit(), trainer.end

        outcome = self._surviving(sweep, trial, fit)
        if isinstance(outcome, str):
            group.on_main(lambda: self._ledger.fail(self._ledger.sweep.trial(leg.trial), outcome))
            return
        result, end = outcome
        if group.on_main(lambda: self._ledger.end(leg, result, end)):
            return
        request = self._request()
        if not request and result.stop_reason in ("stop_file", "requested") and not (end and end.is_at_rung):
            request = Request(result.stop_reason, result.message)
        if request or not (is_last_chance or result.stop_reason == "time_budget"):
            raise _Pause(request or Request("time_limit"))
        if not trial.scores:  # Otherwise its earlier score stands, and the search ends for lack of time.
            group.on_main(lambda: self._ledger.fail(self._ledger.sweep.trial(leg.trial), OUT_OF_TIME))

    def _crown(self) -> None:
        sweep = self._ledger.sweep
        self._ledger.crown(sweep.ranking()[0], self._limits)
        say(f"{sweep.metric_name} at each rung:\n{format_rows(standings(sweep))}")

    def _pause(self, request: Request) -> Result:
        ledger = self._ledger
        is_stuck = request.stop_reason == "time_limit" and not (ledger.has_worked or kept_work())
        result = ledger.stop("paused", request.stop_reason, request.message, self._group.size)
        if is_stuck:
            raise self._clock.too_short(work="a trial's step and its evaluation")
        why = WHY[request.stop_reason] + (f" ({request.message})" if request.message else "")
        again = "the same command" if self._config.resume else "the same command without --resume false"
        say(
            f"Paused the sweep{why}, after {format_duration(result.elapsed)}. {verdict(ledger.sweep)} "
            f"Run {again} to resume."
        )
        return result

    def _all_failed(self) -> Exception:
        trials = self._sweep().trials
        if all(trial.failure == OUT_OF_TIME for trial in trials):
            return self._clock.too_short("time_budget", "a trial's step and its evaluation")
        failures = "; ".join(f"{label_of(trial)} {trial.failure}" for trial in trials)
        error = RunFailed(f"Every candidate has failed: {failures}. Try lower rates or smaller models.")
        error.lasting = True
        return error

    # The winner

    def _finish(self, *, has_whole_job: bool) -> Result | None:
        """Train the winner for the rest of the budget. Return None if it diverges, and another can take its place."""
        sweep = self._sweep()
        assert sweep.winner
        trial = sweep.trial(sweep.winner)
        self._forget_data(keeping=[trial])
        clock = self._clock if has_whole_job else self._clock.remainder()
        budget = max(round(sweep.time_budget - sweep.withheld, 1), 0.1) if sweep.time_budget else None

        def fit() -> Result:
            return WinnerTrainer(*self._lend(trial, budget), self._group, clock, sweep).fit()

        outcome = self._surviving(sweep, trial, fit) if len(sweep.ranking()) > 1 else fit()
        if isinstance(outcome, str):
            return None
        if self._group.is_main and outcome.status == "finished":
            say(f"The sweep took {format_duration(sweep.elapsed)}. {verdict(sweep)}")
        return outcome

    # Candidates

    def _surviving(self, sweep: Sweep, trial: Trial, fit: Callable[[], T]) -> T | str:
        """Return what `fit` does, or why the candidate is to be dropped. Every rank must call it."""
        group = self._group
        store = group.new_store()
        try:
            return fit()
        except Exception as error:
            why = self._fault_of(sweep, trial, error)
            if not why or (sweep.winner and why != DIVERGED):  # A winner has fitted the memory of some machine.
                raise
            # Memory runs out in the middle of collectives, so only new processes can go on after that.
            if group.size > 1 and (why == OUT_OF_MEMORY or not all_hold(0, store, group)):
                lost = PeerLost(f"The sweep has to start its processes again, since {label_of(trial)} {why}.")
                lost.add_note("The same command goes on without that trial.")
                raise in_place_of(error, lost) from None
            return why
        finally:
            self._shared(self._candidate(trial)).take_back()
            _release_memory(group.device)

    def _fault_of(self, sweep: Sweep, trial: Trial, error: Exception) -> str | None:
        """Return what an error says against a candidate, or None if it is no reason to drop one."""
        if isinstance(error, RunFailed) and error.reason == "non_finite":
            return DIVERGED
        if is_out_of_memory(error):
            return OUT_OF_MEMORY
        if isinstance(error, NoWholeCheckpoint):
            return "has lost its checkpoint"
        # What has worked for another candidate, and is refused for this one, lies in this one's settings.
        is_own_fault = isinstance(error, UsageError) and not isinstance(error, Refusal) and not trial.scores
        if is_own_fault and any(other.scores for other in sweep.trials):
            return f"could not be trained ({first_line(error)})"
        return None

    def _candidate(self, trial: Trial) -> Candidate:
        """Return a trial's settings. The folder may be anybody's, so it can only name a rate and a model."""
        if self._tried:
            return self._tried[trial.number - 1]
        return {name: value for name, value in trial.settings.items() if name in ("lr", "recipe.model")}

    def _recorded(self, candidate: Candidate, recipe: Recipe) -> Candidate:
        """Return a candidate with its fields as `config.yaml` would hold them: typed, and without secrets."""
        fields = recorded_recipe(recipe, self._folder.path)
        return candidate | {f"recipe.{name}": fields[name] for name in fields_of(candidate)}

    def _shared(self, candidate: Candidate) -> SharedRecipe:
        make = partial(self._make_recipe, fields_of(candidate))
        return self._recipes.setdefault(_data_key(candidate), SharedRecipe(make))

    def _lend(self, trial: Trial, budget: float | None, **settings: Any) -> tuple[Recipe, TrainConfig]:
        candidate = self._candidate(trial)
        config = config_of(candidate, self._config, time_budget=budget, resume=True, **settings)
        return self._shared(candidate).lend(), config

    def _forget_data(self, *, keeping: list[Trial]) -> None:
        keys = {_data_key(self._candidate(trial)) for trial in keeping}
        self._recipes = {key: shared for key, shared in self._recipes.items() if key in keys}


def _data_key(candidate: Candidate) -> str:
    """Return a text that is the same for the candidates whose `build_data` has to give the same."""
    return repr([fields_of(candidate), candidate.get("seed"), candidate.get("init_from")])


def _metric_of(data: Data, config: TrainConfig) -> str:
    """Return the metric that the trials are compared by, or refuse data on which they cannot be."""
    if not (names := list(eval_sets(data))):
        raise UsageError(
            "A sweep compares its candidates on evaluation data, and there is none. Give a built-in recipe "
            "--recipe.eval, or return Data(train, eval=...) from build_data."
        )
    if config.best_metric not in (None, "none"):
        return str(config.best_metric)
    if "" not in names:
        raise UsageError(f"Say what to compare the candidates by, as in --best-metric min:eval/{names[0]}/loss.")
    return "min:eval/loss"


def _refuse_unlike_scores(first: Mapping[str, Any], other: Mapping[str, Any], metric: str) -> None:
    if differing := [name for name in {**first, **other} if first.get(name) != other.get(name)]:
        raise UsageError(
            f"The candidates differ in their {differing[0]}, so their {metric.partition(':')[2]} would not measure "
            "the same thing. Keep that the same, or compare them by a --best-metric that does not depend on it."
        )


def _release_memory(device: torch.device) -> None:
    gc.collect()  # A job's parts refer to each other.
    if device.type == "cuda":
        torch.cuda.empty_cache()
