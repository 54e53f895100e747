"""A trial of a recipe, in memory: the facts behind `acctrain check`."""

import dataclasses
import logging
import math
from contextlib import closing
from time import monotonic
from typing import Any

import torch
from torch import nn

from acctrain.config.settings import TrainConfig
from acctrain.config.units import parse_duration
from acctrain.data.batches import Batch, MicroBatch
from acctrain.data.datasets import is_stream, size_of
from acctrain.data.loaders import Loader
from acctrain.deadline.decision import Decision
from acctrain.errors import UsageError, collecting_warnings
from acctrain.job.building import build
from acctrain.job.plan import make_clock, make_scheduler
from acctrain.launching.cpu import reusing_memory
from acctrain.monitor.trackers import check_trackers
from acctrain.parallel.connect import connect
from acctrain.parallel.group import ProcessGroup
from acctrain.recipe import Recipe
from acctrain.update.evaluation import Evaluator
from acctrain.update.state import TrainState
from acctrain.update.step import TrainStep

logger = logging.getLogger(__name__)

_TRIAL_STEPS, _TRIAL_SECONDS = 20, 5.0
_SPLIT_EXAMPLES, _SPLIT_TOLERANCE = 8, 2e-3


def try_out(recipe: Recipe, config: TrainConfig) -> dict[str, Any]:
    with collecting_warnings("acctrain") as warnings, reusing_memory():
        state = build(recipe, config, ProcessGroup(connect(None)))
        assert state is not None
        sizes = [size_of(dataset) for dataset in state.eval_sets.values()]
        facts = {
            "train_examples": size_of(state.data.train),
            "eval_examples": None if None in sizes else sum(filter(None, sizes)),
            **recipe.describe(),
            "trained_parameters": state.weights.count_trained(),
        }
        check_trackers(state.config.log_with or ())
        state.strategy.check(state.workload())
        facts["evaluation_seconds"] = _trial_evaluation(state) if sizes else None
        with closing(state.make_loader()) as loader:
            loader.open(None)
            facts |= _trial_steps(state, loader)
    return facts | {"warnings": warnings}


def _trial_evaluation(state: TrainState) -> float:
    """A sample of the evaluation, for its errors and its time."""
    evaluator = Evaluator(state)
    if evaluation := evaluator.run(0, sample=True):
        state.best.check(evaluation)
    return evaluator.estimate


def _trial_steps(state: TrainState, loader: Loader) -> dict[str, Any]:
    config, progress = state.config, state.progress
    plan = make_scheduler(state, loader.steps_per_epoch, make_clock(None, config, asks_slurm=False), {}).plan
    train_step = TrainStep(state, loader, plan)
    seconds: list[float] = []
    updates: list[Any] = []
    while (
        not progress.exhausted and len(updates) < _TRIAL_STEPS and (len(updates) < 2 or sum(seconds) < _TRIAL_SECONDS)
    ):
        start = monotonic()
        updates.append(train_step(progress.step, Decision("train")))
        seconds.append(monotonic() - start)
        progress.count_step(*loader.advance(progress.step))
    if any(math.isnan(update.grad_norm) for update in updates):
        logger.warning("A trial step had a non-finite loss or gradient. Check the data and the loss, or lower lr.")
    if state.data.train is not None and not progress.exhausted:
        loader.prepare()
        state.precision = "fp32"  # rounding would differ between the two ways of splitting
        _check_splitting(state, loader.batch(0), TrainStep(state, loader, plan))

    timed = seconds[1:] or seconds  # the first step warms up
    step = sum(timed) / len(timed)
    steps = plan.length
    total = min(steps * step, parse_duration(config.time_budget) if config.time_budget else math.inf)
    return {
        "first_loss": updates[0].totals.means().get("loss"),
        "seconds_per_step": step,
        "steps": math.ceil(steps) if steps < math.inf else None,
        "estimated_seconds": total if total < math.inf else None,
    }


def _check_splitting(state: TrainState, batch: Batch, train_step: TrainStep) -> None:
    """Compare the gradient of a few examples in one pass with that of the same examples one by one."""
    indices = [index for micro in batch.micro_batches for index in micro.indices]
    indices = indices[:: max(len(indices) // _SPLIT_EXAMPLES, 1)][:_SPLIT_EXAMPLES]
    dataset = batch.dataset if is_stream(state.data.train) else {index: batch.dataset[index] for index in indices}
    if state.has_batch_norm:
        logger.info(
            "The model has BatchNorm, so its updates depend on the number of processes and the micro-batch size."
        )

    def gradient(pieces: list[list[int]]) -> torch.Tensor:
        train_step.begin()
        micro_batches = [MicroBatch(piece, seed=0) for piece in pieces]
        totals = train_step.accumulate(dataclasses.replace(batch, micro_batches=micro_batches, dataset=dataset))
        _, count = totals["loss"]
        parameters = [parameter for parameter in state.weights.parameters.values() if parameter.requires_grad]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        return torch.cat([gradient.flatten().float().cpu() for gradient in gradients]) / (count or 1)

    # Dropout would differ between the two as well.
    for module in state.model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
            module.dropout = 0.0
        else:
            module.training = False
    try:
        whole = gradient([indices])
    except UsageError:  # a loss that has no gradient in evaluation mode
        state.model.training = True
        whole = gradient([indices])
    split = gradient([[index] for index in indices])
    tolerance = _SPLIT_TOLERANCE if all(p.itemsize >= 4 for p in state.weights.parameters.values()) else 0.1
    if (error := float((whole - split).norm() / whole.norm().clamp_min(1e-30))) > tolerance:
        logger.warning(
            "The gradient depends on how a batch is split (by %.1f%% here), so the result changes with the number of "
            "processes and micro_batch_size. A bare scalar must be a mean over examples. For a mean over tokens, or a "
            "sum, return Mean(total, count). A loss that compares a batch's examples has this trait too.",
            100 * error,
        )
