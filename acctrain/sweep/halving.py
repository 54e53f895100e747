"""This module chooses which trial trains next, and how far, from the sweep's record alone.

All the candidates train up to a first rung, the better half goes on to the next, and so on. Each rung gets an equal
part of the search's time. No training is repeated: the winner goes on from where it stood.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from acctrain.folder.sweep import Rung, Sweep, Trial

SEARCH_SHARE = 0.45
"""The search gets this share of the budget. The winner has the rest, beside its own part of the search."""
_LEAST_FOR_THE_WINNER = 0.3
_RESERVED_OVERHEADS = 3  # The winner's run has to be moved, loaded and exported, even if it has finished.
_LEAST_OF_A_LARGER_RUN = 0.5  # A built-in recipe's default length is half of what a time budget allows it.
_SLACK = 1.25  # for the evaluations on the way, and a machine that slows down
_SAME_COST = frozenset({"lr", "weight_decay", "max_grad_norm", "schedule", "warmup", "ema_warmup", "seed", "patience"})
"""These settings do not change what a step costs. Trials that differ only in them are compared at equal steps."""


@dataclass(frozen=True, kw_only=True)
class Leg:
    """A leg is one trial's training from one rung to the next. It ends at the first of its bounds."""

    trial: int
    rung: int
    first_step: int
    step: float = math.inf
    seconds: float = math.inf
    share: float = math.inf
    budget: float = math.inf
    """The trial anneals its rate over this time, as if it were to win."""
    most_seconds: float = math.inf
    """The leg is given up after this long, since the winner needs the rest."""

    def is_over(self, step: int, seconds: float, length: float) -> bool:
        """Return whether a trial is at the rung, after `seconds` of updates in a run of `length` steps."""
        return step > self.first_step and (step >= self.step or seconds >= self.seconds or step / length >= self.share)


def next_leg(sweep: Sweep) -> Leg | None:
    """Return the next leg, or None once the leader has won. It adds a rung to the sweep when the last is complete."""
    while True:
        for trial in _waiting(sweep):
            if not trial.finish_reason:
                return _leg(sweep, trial) if _has_time(sweep) else None
            trial.scores.append(replace(trial.scores[-1], rung=len(sweep.rungs)))
        rung = _halving_rung(sweep) or _play_off(sweep)
        if not rung:
            return None
        sweep.rungs.append(rung)


def reserve(sweep: Sweep) -> float:
    """Return the seconds that it takes to make any trial the winner, with no more training."""
    return _RESERVED_OVERHEADS * max(trial.overhead for trial in sweep.trials)


def _has_time(sweep: Sweep) -> bool:
    """Return whether another leg may start. The first rung is planned before a leg's overhead is known."""
    is_halving = sweep.rungs[-1].share is not None and any(trial.scores for trial in sweep.ranking())
    kept = _LEAST_FOR_THE_WINNER * (sweep.time_budget - sweep.search_began) if sweep.time_budget and is_halving else 0
    return sweep.seconds_left > max(kept, 1.5 * reserve(sweep))


def _waiting(sweep: Sweep) -> list[Trial]:
    """Return the entrants of the last rung that have yet to reach it."""
    entrants = map(sweep.trial, sweep.rungs[-1].entrants) if sweep.rungs else ()
    return [trial for trial in entrants if not trial.failure and trial.rung < len(sweep.rungs)]


def _leg(sweep: Sweep, trial: Trial) -> Leg:
    rung = sweep.rungs[-1]
    leg = Leg(
        trial=trial.number,
        rung=len(sweep.rungs),
        first_step=trial.scores[-1].step if trial.scores else 0,
        budget=trial.elapsed + sweep.seconds_left - reserve(sweep),
        most_seconds=sweep.seconds_left - reserve(sweep) / 2,
    )
    if rung.share is None:
        return leg
    leg = replace(leg, budget=min(leg.budget, _winners_time(sweep)))
    for other in map(sweep.trial, rung.entrants):
        has_set_the_pace = other.rung == leg.rung and other.finish_reason in (None, "completed")
        if has_set_the_pace and _cost_of(other) == _cost_of(trial):
            return replace(leg, step=other.scores[-1].step)
    return replace(leg, seconds=rung.seconds or math.inf, share=rung.share)


def _cost_of(trial: Trial) -> dict[str, Any]:
    return {name: value for name, value in trial.settings.items() if name not in _SAME_COST}


def _sizes(entrants: int) -> Iterator[int]:
    """Yield how many trials each rung has, from one with so many `entrants` on."""
    while entrants > 1:
        yield entrants
        entrants = math.ceil(entrants / 2)


def _winners_time(sweep: Sweep) -> float:
    """Return the seconds that the winner can expect: its part of each rung, and all that follows the search."""
    sizes = list(_sizes(len(sweep.rungs[0].entrants)))
    part = sum(1 / size for size in sizes) / len(sizes)
    return ((sweep.time_budget or math.inf) - sweep.search_began) * (1 - SEARCH_SHARE + SEARCH_SHARE * part)


def _halving_rung(sweep: Sweep) -> Rung | None:
    """Return the rung for the better half of the last one's entrants, unless one is left, or too little time."""
    entrants = sweep.ranking()
    if sweep.rungs:
        last = sweep.rungs[-1].entrants
        entrants = [trial for trial in entrants if trial.number in last][: math.ceil(len(last) / 2)]
    if len(entrants) < 2:
        return None
    rungs_left = len(list(_sizes(len(entrants))))
    # A short run would otherwise be trained to its end by every candidate.
    rung = Rung(entrants=[trial.number for trial in entrants], share=0.5**rungs_left)
    if not sweep.time_budget:
        return rung
    search_ends = sweep.search_began + SEARCH_SHARE * (sweep.time_budget - sweep.search_began)
    overhead = sum(trial.overhead for trial in entrants) / len(entrants)
    seconds = (search_ends - sweep.elapsed) / rungs_left / len(entrants) - overhead
    if sweep.rungs and seconds < overhead / 2:
        return None
    so_far = max((trial.scores[-1].seconds for trial in entrants if trial.scores), default=0.0)
    return replace(rung, seconds=so_far + max(seconds, 1e-3))


def _play_off(sweep: Sweep) -> Rung | None:
    """Return a last rung, whose entrants train to their end, if the leader can finish with time to spare for a rival.

    A larger model is behind for most of its run, and so is a higher rate until it has been annealed.
    """
    ranking = sweep.ranking()
    if not (ranking and sweep.time_budget and sweep.rungs and sweep.rungs[-1].share):
        return None
    leader = ranking[0]
    spare = sweep.seconds_left - _seconds_to_finish(leader) - reserve(sweep)
    if spare <= 0:
        return None
    lead = sweep.lead()
    if larger := _larger_model(sweep, leader, spare):
        sweep.trials.append(larger)
        return Rung(entrants=[leader.number, larger.number])
    if lead and lead.is_within_noise and _seconds_to_finish(lead.over) < spare:
        return Rung(entrants=[leader.number, lead.over.number])
    return None


def _larger_model(sweep: Sweep, leader: Trial, seconds: float) -> Trial | None:
    """Return a trial of the largest model that can be trained well enough in `seconds`."""
    assert leader.length
    needed = _LEAST_OF_A_LARGER_RUN * leader.length * _pace(leader) + (1 + _RESERVED_OVERHEADS) * leader.overhead
    fitting = {cost: model for model, cost in sweep.larger_models.items() if cost * needed <= seconds}
    if not fitting:
        return None
    cost = max(fitting)
    return Trial(
        number=len(sweep.trials) + 1, settings={"recipe.model": fitting[cost]}, overhead=cost * leader.overhead
    )


def _seconds_to_finish(trial: Trial) -> float:
    """Return how long the rest of a trial's steps will take, or infinity if only time ends its run."""
    if not (trial.scores and trial.length):
        return math.inf
    steps_left = 0 if trial.finish_reason else trial.length - trial.scores[-1].step
    return _SLACK * steps_left * _pace(trial) + trial.overhead


def _pace(trial: Trial) -> float:
    return trial.scores[-1].seconds / trial.scores[-1].step
