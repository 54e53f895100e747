"""A trial of a recipe, in memory: the facts behind `acctrain check`."""

import logging
import math
import sys
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from typing import Any

from acctrain.check.forecast import Forecast, Topology
from acctrain.check.steps import first_updates, plan_without_deadline
from acctrain.config.settings import TrainConfig, given
from acctrain.config.units import parse_duration
from acctrain.data.datasets import Data, eval_sets, size_of
from acctrain.data.loaders import Loader
from acctrain.errors import collecting_warnings
from acctrain.job.building import Builder
from acctrain.job.splitting import check_splitting
from acctrain.launching.cpu import reusing_memory
from acctrain.launching.fork import ForkFailed
from acctrain.metrics import Update
from acctrain.monitor.trackers import check_trackers
from acctrain.parallel.choice import choose_strategy
from acctrain.parallel.connect import connect
from acctrain.parallel.group import ProcessGroup
from acctrain.recipe import Recipe, has_trusted_loss
from acctrain.reference.scoring import score_first_batch
from acctrain.update.evaluation import Evaluator
from acctrain.update.state import TrainState, has_batch_norm

logger = logging.getLogger(__name__)

_TRIAL_STEPS = 20
_TRIAL_SECONDS = 5.0
_LEAN_ABOVE = 10**9  # A trial drops its gradients if those and the optimizer's state take more bytes.
_LARGE_MODEL = 2 * 10**8  # With this many parameters, the check for splitting compares losses and not gradients.
_UNTRIED = dict.fromkeys(["evaluation_seconds", "first_loss", "seconds_per_step", "steps", "estimated_seconds"])


def try_out(
    recipe: Recipe, config: TrainConfig, *, processes: int | None, sharded: bool, memory: float | None
) -> dict[str, Any]:
    """Build a recipe, train it for a few steps, and return the facts that this shows.

    The keywords describe the job whose memory is forecast.
    """
    with collecting_warnings("acctrain") as warnings, reusing_memory():
        group = ProcessGroup(connect(None))
        builder = Builder(recipe, config, group, None, math.inf)
        data = builder.build_data()
        check_trackers(builder.config.log_with or ())
        strategy = choose_strategy(builder.config, group)
        size = processes or group.size
        topology = Topology(size, size if sharded else strategy.checkpoint_writers, processes or group.local_size)
        try:
            forecast = Forecast(recipe, builder.config, data, group, topology, memory)
        except ForkFailed as error:  # The trial will raise the recipe's own errors.
            forecast = None
            cause = str(error)
        needs: dict[str, Any] = forecast.facts() if forecast else {"peak_memory": None, "memory_limit": None}

        # Under a launcher with several processes, the trial is the job as it would be.
        is_lean = forecast is not None and group.size == 1 and _is_heavy(forecast)
        if forecast and is_lean and forecast.passes_alone() > forecast.free():
            logger.warning("No trial step is run, since this machine has too little memory free for one.")
            facts = _described(recipe, data) | {"trained_parameters": forecast.parts.trained} | _UNTRIED
        else:
            if is_lean:
                strategy.config = replace(strategy.config, ema_decay=None, ema_warmup=None)
            strategy.maps_frozen_weights = True
            state = builder.build_state(data, strategy)
            facts = _described(recipe, data) | _trial(state, given(config), is_lean=is_lean)
        if forecast is None:
            logger.info("There is no forecast of memory, since the rehearsal for it failed (%s).", cause)
        elif facts["estimated_seconds"] and "would_fit" not in needs:
            needs["peak_memory"] = forecast.peak_within(facts["estimated_seconds"], facts["steps"] or sys.maxsize)
    return facts | needs | {"warnings": warnings}


def _is_heavy(forecast: Forecast) -> bool:
    return forecast.parts.gradients + forecast.parts.optimizer > _LEAN_ABOVE or forecast.whole_job() > forecast.free()


def _described(recipe: Recipe, data: Data) -> dict[str, Any]:
    sizes = [size_of(dataset) for dataset in eval_sets(data).values()]
    held_out = None if None in sizes else sum(filter(None, sizes))
    return {"train_examples": size_of(data.train), "eval_examples": held_out, **recipe.describe()}


def _trial(state: TrainState, chosen: Collection[str], *, is_lean: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {"trained_parameters": state.weights.count_trained()}
    state.strategy.check(state.workload())
    if is_lean:
        logger.info("To save memory the trial drops its gradients, so its times leave out the optimizer's step.")
        for parameter in state.weights.parameters.values():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
    facts["evaluation_seconds"] = _trial_evaluation(state) if state.eval_sets else None
    with closing(state.make_loader()) as loader:
        loader.open(None)
        return facts | _trial_steps(state, loader, chosen, is_lean=is_lean)


def _trial_evaluation(state: TrainState) -> float:
    """Run a sample of the evaluation for its errors, and return the seconds that the whole would take."""
    evaluator = Evaluator(state)
    if evaluation := evaluator.run(0, sample=True):
        state.best.check(evaluation)
    return evaluator.estimate


def _trial_steps(state: TrainState, loader: Loader, chosen: Collection[str], *, is_lean: bool) -> dict[str, Any]:
    """Make a few updates, warn of what is wrong with them, and return the first loss and the times."""
    config = state.config
    progress = state.progress
    plan = plan_without_deadline(state, loader)
    state.ema.warn_of_initial_weights(plan.length)
    # The first loss needs its reference scores. The later ones are only timed.
    scoring_seconds = score_first_batch(state.reference, loader) if state.reference else None
    seconds: list[float] = []
    updates: list[Update] = []
    for update, took in first_updates(state, loader, plan, _TRIAL_STEPS, chosen):
        updates.append(update)
        seconds.append(took)
        if state.group.broadcast(len(updates) > 1 and sum(seconds) >= _TRIAL_SECONDS):
            break
    if any(math.isnan(update.grad_norm) for update in updates):
        logger.warning("A trial step had a non-finite loss or gradient. Check the data and the loss, or lower lr.")
    if state.data.train is not None and not progress.exhausted:
        if has_batch_norm(state.model):
            logger.info(
                "The model has BatchNorm, so its updates depend on the number of processes and the micro-batch size."
            )
        if not has_trusted_loss(state.recipe):
            check_splitting(state, loader.examples(), by_gradient=not is_lean and state.weights.count() < _LARGE_MODEL)

    timed = seconds[1:] or seconds  # The first step warms up.
    step = sum(timed) / len(timed)
    steps = plan.length
    scored = min(steps, loader.steps_per_epoch) * scoring_seconds if scoring_seconds else 0.0
    total = min(steps * step + scored, parse_duration(config.time_budget) if config.time_budget else math.inf)
    return {
        "first_loss": updates[0].totals.means().get("loss"),
        "seconds_per_step": step,
        "steps": math.ceil(steps) if steps < math.inf else None,
        "estimated_seconds": total if total < math.inf else None,
    }
