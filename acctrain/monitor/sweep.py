"""This module puts a sweep's standings into words, for the console, `status` and the report."""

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
    text = f"The {'winner' if sweep.winner else 'leader so far'} is {label_of(ranking[0])}."
    if untried := sum(sweep.status_of(trial) == "untried" for trial in sweep.trials):
        text += f" The budget had no time for {untried} of the {len(sweep.trials)} candidates."
    if not (lead := sweep.lead()):
        return text
    text += f" At rung {lead.rung}, its {sweep.metric_name} led that of {label_of(lead.over)} by {lead.margin:.2g}"
    if lead.noise is None:
        return f"{text}. The recipe gives no interval for that metric, so the noise is unknown."
    if lead.is_within_noise:
        return f"{text}, which is within the noise of {lead.noise:.2g}: either may be the better one."
    return f"{text}, which is more than the noise of {lead.noise:.2g}."


def _settings_of(trial: Trial) -> str:
    return ", ".join(
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}" for name, value in trial.settings.items()
    )


def _cell(score: Score | None, metric: str) -> str:
    return f"{format_value(score.metrics[metric])} at step {score.step}" if score else ""
