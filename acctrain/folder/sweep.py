"""This module defines `sweep.json`: a sweep's trials, how far each has come, and which leads."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from acctrain.errors import Refusal
from acctrain.folder.atomic import read_json, write_json
from acctrain.folder.layout import START_AFRESH, SWEEP_FORMAT, RunFolder
from acctrain.folder.result import Result

_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Score:
    """A score says where a trial stood at the end of a rung."""

    rung: int
    step: int
    seconds: float
    """The trial's updates had taken this long."""
    metrics: dict[str, float]
    intervals: dict[str, list[float]]


@dataclass(kw_only=True)
class Trial:
    """A trial is one candidate's run."""

    number: int
    settings: dict[str, Any]
    """These tell it from the other trials. A recipe's field is `recipe.NAME`."""
    scores: list[Score] = field(default_factory=list)
    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    """These are those of its last score, or for the winner those of the exported model."""
    elapsed: float = 0.0
    length: float | None = None
    """Its run ends after this many steps, unless the time runs out first."""
    overhead: float = 0.0
    """Loading, saving and scoring it took this many seconds in its last leg."""
    finish_reason: str | None = None
    failure: str | None = None
    deaths: int = 0
    """A process has died under it this often since it was last scored."""

    @property
    def folder(self) -> str:
        return f"trials/{self.number}"

    @property
    def rung(self) -> int:
        """Return the last rung that it has completed, or 0."""
        return self.scores[-1].rung if self.scores else 0

    def score_at(self, rung: int) -> Score | None:
        return next((score for score in self.scores if score.rung == rung), None)


@dataclass(frozen=True, kw_only=True)
class Rung:
    """A rung is a point in the run at which its entrants are compared: the first of `seconds` and `share` to come."""

    entrants: list[int]
    seconds: float | None = None
    """This is the time that a trial's updates may take in all."""
    share: float | None = None
    """This is a share of the run's steps. Without one, the entrants train to their end."""


class Lead(NamedTuple):
    """A lead is the leader's margin in the metric. Its noise is unknown if the metric has no interval."""

    over: Trial
    rung: int
    margin: float
    noise: float | None

    @property
    def is_within_noise(self) -> bool:
        return self.noise is not None and self.margin <= self.noise


@dataclass(kw_only=True)
class Sweep:
    """A sweep holds all that its next job has to know. Trials and rungs are numbered from 1."""

    recipe: dict[str, Any]
    """These are the first candidate's class and fields, as the command gave them."""
    tried: list[dict[str, Any]]
    """These are the candidates that the command gave. There are none if the sweep chose its own."""
    metric: str = ""
    """Trials are compared by this, as in max:eval/accuracy. It is known once the data has been read."""
    time_budget: float | None = None
    elapsed: float = 0.0
    search_began: float = 0.0
    """So much had elapsed when the first trial could start."""
    trials: list[Trial] = field(default_factory=list)
    rungs: list[Rung] = field(default_factory=list)
    larger_models: dict[str, float] = field(default_factory=dict)
    """The recipe offers these, each with the time of its step as a multiple of the default model's."""
    running: int | None = None
    winner: int | None = None
    """This trial's run has moved into the sweep's own folder."""
    withheld: float = 0.0
    """The winner's budget is this much less than the sweep's."""
    launchers: list[str] = field(default_factory=list)
    job_began: float = 0.0
    """So much had elapsed when those `launchers` started."""

    @property
    def metric_name(self) -> str:
        return self.metric.partition(":")[2]

    @property
    def seconds_left(self) -> float:
        return (self.time_budget or math.inf) - self.elapsed

    @property
    def has_scores(self) -> bool:
        return any(trial.scores for trial in self.trials)

    def trial(self, number: int) -> Trial:
        return self.trials[number - 1]

    def ranking(self) -> list[Trial]:
        """Return the trials that have not failed: the furthest first, then by the metric, and in a tie by the loss."""

        def rank(trial: Trial) -> tuple[float, ...]:
            metrics = trial.scores[-1].metrics if trial.scores else {}
            return trial.rung, self.signed(metrics.get(self.metric_name, 0.0)), -metrics.get("eval/loss", 0.0)

        return sorted((trial for trial in self.trials if not trial.failure), key=rank, reverse=True)

    def signed(self, score: float) -> float:
        """Return a value of the metric with the sign by which greater is better."""
        return score if self.metric.startswith("max:") else -score

    def lead(self) -> Lead | None:
        """Return the leader's lead over the next best, at the last rung that both have reached."""
        scored = [trial for trial in self.ranking() if trial.scores]
        if len(scored) < 2 or not (own := scored[0].score_at(scored[1].rung)):
            return None
        return Lead(scored[1], own.rung, *self._compare(own, scored[1].scores[-1]))

    def _compare(self, own: Score, theirs: Score) -> tuple[float, float | None]:
        name = self.metric_name
        ahead = self.signed(own.metrics[name])
        behind = self.signed(theirs.metrics[name])
        if name not in own.intervals or name not in theirs.intervals:
            return ahead - behind, None
        # Of each interval, the arm that points at the other score is the one that matters.
        down = ahead - min(map(self.signed, own.intervals[name]))
        up = max(map(self.signed, theirs.intervals[name])) - behind
        return ahead - behind, math.hypot(down, up)

    def status_of(self, trial: Trial) -> str:
        if trial.failure:
            return "failed"
        if trial.number == self.winner:
            return "won"
        if not self.winner and (not self.rungs or trial.number in self.rungs[-1].entrants):
            return "competing"
        return "dropped" if trial.scores else "untried"

    def follow_winner(self, result: Result) -> None:
        """Take in how the winner's latest job has ended."""
        assert self.winner
        trial = self.trial(self.winner)
        self.elapsed = round(self.elapsed + result.elapsed - trial.elapsed, 3)
        trial.elapsed = result.elapsed
        trial.step = result.step
        trial.metrics = finite(result.metrics)


def finite(metrics: dict[str, float]) -> dict[str, float]:
    """Return the metrics that JSON can hold."""
    return {name: float(value) for name, value in metrics.items() if math.isfinite(value)}


def write_sweep(folder: RunFolder, sweep: Sweep) -> None:
    """Write the file. Its `best` is the leader so far."""
    trials = [asdict(trial) | {"status": sweep.status_of(trial), "folder": trial.folder} for trial in sweep.trials]
    leaders = [trial.number for trial in sweep.ranking() if trial.scores]
    best = sweep.winner or next(iter(leaders), None)
    values = {SWEEP_FORMAT: _VERSION, "best": best and trials[best - 1], **asdict(sweep), "trials": trials}
    write_json(folder.sweep, values)


def read_sweep(folder: RunFolder) -> Sweep | None:
    """Return the folder's sweep, or None if it holds none."""
    if not folder.holds_a_sweep():
        return None
    from pydantic import TypeAdapter, ValidationError

    values = read_json(folder.sweep)
    file = folder.shown / folder.sweep.name
    if values[SWEEP_FORMAT] != _VERSION:
        raise Refusal(f"{file} was written by a later release of acctrain. Upgrade to open it.")
    with suppress(ValidationError):
        sweep = TypeAdapter(Sweep).validate_python(values)
        if _is_consistent(sweep):
            return sweep
    raise Refusal(f"{file} is damaged. Each folder under trials/ is still a run of its own. {START_AFRESH}")


def _is_consistent(sweep: Sweep) -> bool:
    numbers = [trial.number for trial in sweep.trials]
    named = {sweep.running, sweep.winner, *(number for rung in sweep.rungs for number in rung.entrants)} - {None}
    scores = [score for trial in sweep.trials for score in trial.scores]
    return (
        numbers == list(range(1, len(numbers) + 1))
        and named <= set(numbers)
        and (not sweep.tried or len(numbers) in (0, len(sweep.tried)))
        and all(score.step > 0 and sweep.metric_name in score.metrics for score in scores)
    )
