"""The last words of a job: why it stopped, whether the model got better, where it is, and how to go on."""

import math
import shlex
from collections.abc import Mapping
from typing import Any

from acctrain.config.units import format_duration
from acctrain.folder.comparison import caption_of, changes_of, with_interval
from acctrain.folder.layout import RunFolder
from acctrain.folder.result import Result, format_value
from acctrain.metrics import SAMPLES, Evaluation
from acctrain.monitor.console import format_rows, say, say_table
from acctrain.monitor.summary import shortened
from acctrain.update.best import Best
from acctrain.update.state import TrainState

WHY = {
    "completed": "",
    "time_budget": ", within its time budget",
    "early_stopping": ", as the metric stopped improving",
    "time_limit": " for the time limit",
    "signal": " on a signal",
    "stop_file": " for the STOP file",
    "requested": " on request",
}
_DIVERGED = 2.0  # A loss must grow to this many times its first value, since one batch's loss is noisy.
# A loss that has reached this many times its first value must come back below half of that value.
# Such a model may end at chance, and so a little above where it began.
_EXPLODED = 100.0
_RECOVERED = 0.5
_SAMPLE_CHARACTERS = 200


def find_setback(state: TrainState, last: Mapping[str, float]) -> str | None:
    """Return a sentence on how the run has diverged or ended worse, if it has. `last` has its last metrics."""
    best = state.best
    first_loss = state.progress.first_loss
    has_fixed_target = state.data.train is not None and not (state.rounds or state.optimizers.takes_turns)
    # How many times its first value the training loss has become.
    growth = last.get("train/loss", 0.0) / first_loss if has_fixed_target and first_loss and first_loss > 0 else 0.0
    if best.baseline:
        before = best.baseline
        worse = _worse_scores(best, best.baseline, last, has_learnt=growth < 1)
    else:
        before = {"train/loss": first_loss or 0.0}
        worse = ["train/loss"] if growth > _DIVERGED else []
    if not worse:
        highest = state.progress.highest_loss
        if first_loss and growth > _RECOVERED and highest > _EXPLODED * first_loss:
            losses = map(format_value, (first_loss, highest, last["train/loss"]))
            return "The run diverged: train/loss went from {} to {}, and came back only to {}.".format(*losses)
        return None
    changes = (f"{name} went from {format_value(before[name])} to {format_value(last[name])}" for name in worse)
    return f"The run ended worse than it began: {', and '.join(changes)}."


def _worse_scores(best: Best, before: Mapping[str, float], last: Mapping[str, float], *, has_learnt: bool) -> list[str]:
    """Return the scores that have fallen.

    While the metric gains, the loss may rise within its noise, or further as a model that `has_learnt` gets too sure.
    """
    signs = {best.metric: best.sign, "eval/loss": best.sign if best.metric == "eval/loss" else -1}
    known = [name for name in signs if name in before and name in last]
    has_gained = best.metric in known and best.sign * last[best.metric] > best.sign * before[best.metric]
    _, noise_bound = best.baseline_intervals.get("eval/loss", (math.nan, math.nan))
    if has_gained and (has_learnt or last.get("eval/loss", math.nan) <= noise_bound):
        return []
    return [name for name in known if _fell(signs[name], before[name], last[name])]


def _fell(sign: int, before: float, after: float) -> bool:
    """Return whether a score has got worse, as one that has become NaN has."""
    return not math.isnan(before) and not sign * after >= sign * before


def compared_tables(evaluation: Evaluation, best: Best) -> dict[str, list[dict[str, Any]]]:
    """Return an evaluation's tables, with the starting weights' answer beside each sample's own."""
    samples = evaluation.tables.get(SAMPLES)
    if not samples or len(samples) != len(best.baseline_samples):
        return evaluation.tables

    def compared(then: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for column, value in now.items():
            row |= {"before": then.get(column), "after": value} if column == "answer" else {column: value}
        return row

    return evaluation.tables | {SAMPLES: list(map(compared, best.baseline_samples, samples))}


def say_changes(result: Result, samples: list[dict[str, Any]]) -> None:
    """Print a few answers, and then each score beside the one that the run began with."""
    for number, sample in enumerate(samples, 1):
        cells = {name: shortened(" ".join(str(cell).split()), _SAMPLE_CHARACTERS) for name, cell in sample.items()}
        say_table(f"Sample {number}", cells)
    if changes := changes_of(result):
        rows = [
            {
                "": change.metric,
                "before": with_interval(change.before, change.before_interval),
                "after": with_interval(change.after, change.after_interval),
            }
            for change in changes
        ]
        say(f"Scores {caption_of(result)}:\n{format_rows(rows)}")


def say_outcome(result: Result, state: TrainState, folder: RunFolder) -> None:
    """Print how the job has ended, where the model is, and how to go on."""
    is_paused = result.status == "paused"
    says_why = bool(state.rounds and state.rounds.reason_to_stop) and not is_paused  # Its message has advice too.
    why = "" if says_why else WHY[result.stop_reason]
    if result.stop_reason == "time_budget" and result.elapsed > (state.progress.budget or math.inf):
        why = ", past its time budget"
    if result.message and is_paused:
        why += f" ({result.message})"
    parts = [f"{result.status.capitalize()} at step {result.step}{why}, after {format_duration(result.elapsed)}."]
    if result.message and not is_paused:
        parts.append(result.message)
    if result.dropped:
        parts.append(f"Dropped for lack of time: the {' and the '.join(result.dropped)}.")
    if not is_paused and state.config.eval_at_start and state.eval_sets and state.best.baseline is None:
        parts.append("There was no time to score step 0, so the model has not been compared with it.")
    parts.append(_where_the_model_is(result, state, folder))
    if not is_paused:
        parts.append("" if says_why else _how_to_improve(result, state))
    elif state.config.resume:
        parts.append("Run the same command to resume.")
    else:
        parts.append("To resume, run the same command without --resume false.")
    say(" ".join(filter(None, parts)))


def _where_the_model_is(result: Result, state: TrainState, folder: RunFolder) -> str:
    place = folder.shown / "model"
    metric = state.best.metric
    if result.model_step is None:
        return f"For the model, run: acctrain export {shlex.quote(str(folder.shown))}."
    if result.model_step == result.step:
        return f"The model is in {place}."
    if not result.model_step:
        return f"No trained weights had a better {metric}, so the model in {place} is the untrained one, of step 0."
    score = f", with the best {metric}, {format_value(result.metrics[metric])}," if metric in result.metrics else ""
    return f"The model of step {result.model_step}{score} is in {place}."


def _how_to_improve(result: Result, state: TrainState) -> str:
    if result.message or (result.step and result.model_step == 0):
        return "Start a new run with a lower lr, and check the data."
    if result.stop_reason == "early_stopping":
        return "To train on, raise patience."
    if result.model_step not in (None, result.step):  # Training on has not helped.
        return ""
    config = state.config
    if result.stop_reason == "time_budget":
        return "To train on, raise time_budget."
    return f"To train on, raise {'epochs or steps' if config.epochs or config.steps else 'max_epochs'}."
