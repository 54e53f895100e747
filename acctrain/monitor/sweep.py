"""This module puts a sweep's standings into words, for the console, `status` and the report."""

import math
from typing import Any

from acctrain.folder.result import format_value
from acctrain.folder.sweep import Score, Sweep, Trial


def label_of(trial: Trial) -> str:
    return f"trial {trial.number} ({_settings_of(trial)})"


def standings(sweep: Sweep) -> list[dict[str, Any]]:
    """Return a row for each trial, the leader first, with its score at each rung that it has reached."""
    failed = [trial for trial in sweep.trials if trial.failure]
    rungs = range(1, len(sweep.rungs) + 1)
    return [
        {
            "trial": trial.number,
            "settings": _settings_of(trial),
            "status": trial.failure or sweep.status_of(trial),
            **{f"rung {rung}": _cell(trial.score_at(rung), sweep.metric_name) for rung in rungs},
        }
        for trial in (*sweep.ranking(), *failed)
    ]


def verdict(sweep: Sweep) -> str:
    """Return a sentence or two on which trial leads, and whether that may be chance."""
    ranking = [trial for trial in sweep.ranking() if trial.scores or trial.number == sweep.winner]
    if not ranking:
        return "No trial has been scored yet."
    leader, *others = ranking
    text = f"The {'winner' if sweep.winner else 'leader so far'} is {label_of(leader)}."
    for other in others:
        if shared := [score for score in other.scores if leader.score_at(score.rung)]:
            return f"{text} {_lead(sweep, leader, other, shared[-1])}"
    return text


def _lead(sweep: Sweep, leader: Trial, other: Trial, theirs: Score) -> str:
    name = sweep.metric_name
    own = leader.score_at(theirs.rung)
    assert own
    lead = sweep.signed(own.metrics[name] - theirs.metrics[name]) + 0.0
    text = f"At rung {own.rung}, its {name} led that of {label_of(other)} by {lead:.2g}"
    if name not in own.intervals or name not in theirs.intervals:
        return f"{text}. The recipe gives no interval for that metric, so the noise is unknown."
    # Each interval's arm that points at the other score is the one that matters.
    own_low, their_high = min(map(sweep.signed, own.intervals[name])), max(map(sweep.signed, theirs.intervals[name]))
    noise = math.hypot(sweep.signed(own.metrics[name]) - own_low, their_high - sweep.signed(theirs.metrics[name]))
    if lead > noise:
        return f"{text}, which is more than the noise of {noise:.2g}."
    return f"{text}, which is within the noise of {noise:.2g}: either may be the better one."


def _settings_of(trial: Trial) -> str:
    return ", ".join(
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}" for name, value in trial.settings.items()
    )


def _cell(score: Score | None, metric: str) -> str:
    return f"{format_value(score.metrics[metric])} at step {score.step}" if score else ""
