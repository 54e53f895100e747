"""A job on a run that has already finished. It hands back the run's result, or refuses to pass it off as its own."""

import logging
from dataclasses import replace
from typing import Any

from acctrain.config.recipes import run_settings
from acctrain.config.settings import TrainConfig, resolve
from acctrain.config.settings import given as chosen
from acctrain.data.datasets import count_evaluated
from acctrain.deadline.clock import Clock
from acctrain.folder.layout import START_AFRESH, RunFolder
from acctrain.folder.result import Result
from acctrain.job.settings import Changes, already_finished, changes_to_a_finished_run
from acctrain.monitor.console import format_metrics, say
from acctrain.parallel.group import ProcessGroup
from acctrain.recipe import Recipe
from acctrain.update.evaluation import Evaluator
from acctrain.update.state import TrainState

logger = logging.getLogger(__name__)


def reuse(
    result: Result, changes: Changes, state: TrainState, clock: Clock, folder: RunFolder, *, has_new_eval_data: bool
) -> Result:
    """Return the run's result, unless this job has `changes` to its settings. Every rank must call it."""
    # One field may be what names the new evaluation data, on which the model is then scored.
    is_explained = has_new_eval_data and len(changes) == 1 and min(changes).startswith("recipe.")
    if changes and not is_explained:
        raise already_finished(changes, folder)
    if has_new_eval_data:
        result = _scored_again(result, state, clock, folder)
        result = replace(result, ignored_settings={name: new for name, (_, new) in changes.items()})
    return _reused(result, folder, state.group)


def reuse_unbuilt(result: Result, recipe: Recipe, given: TrainConfig, folder: RunFolder, group: ProcessGroup) -> Result:
    """Return the result of a run whose checkpoints are gone, by its settings alone. Every rank must call it."""
    if then := group.on_main(folder.read_config):
        recipe.before_resume(then["recipe"])
        if changes := changes_to_a_finished_run(then, _given_settings(recipe, given, folder), result):
            raise already_finished(changes, folder)
    return _reused(result, folder, group)


def _scored_again(result: Result, state: TrainState, clock: Clock, folder: RunFolder) -> Result:
    logger.warning(
        "The evaluation data has changed since the run finished. The result has the model's scores on the new data; "
        "%s keeps the old ones, by which any best weights were chosen.",
        folder.shown / folder.result.name,
    )
    result = replace(
        result, baseline={}, baseline_intervals={}, intervals={}, eval_examples=count_evaluated(state.data)
    )
    metrics = {name: value for name, value in result.metrics.items() if not name.startswith("eval/")}
    if not state.eval_sets:
        return replace(result, metrics=metrics)
    if evaluation := Evaluator(state).run(result.step, seconds=clock.left(), weights=state.best.chosen_weights):
        if state.group.is_main:
            say(format_metrics(evaluation.metrics))
        return replace(result, metrics=metrics | evaluation.metrics, intervals=evaluation.intervals)
    return replace(result, metrics=metrics, dropped=["evaluation"])


def _given_settings(recipe: Recipe, given: TrainConfig, folder: RunFolder) -> dict[str, Any]:
    """Return the settings without the recipe's defaults, which may depend on data that has not been built."""
    names = ("recipe", *chosen(given))
    return {
        name: value
        for name, value in run_settings(recipe, resolve(given, recipe.defaults), folder.path).items()
        if name in names
    }


def _reused(result: Result, folder: RunFolder, group: ProcessGroup) -> Result:
    if group.is_main:
        say(
            f"This run has already finished, at step {result.step}, and nothing was changed. The model is in "
            f"{folder.shown / 'model'}. To train on, make the run longer. {START_AFRESH}"
        )
    return replace(result, reused=True)
