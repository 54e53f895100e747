"""A trial of a recipe, in memory: the facts behind `acctrain check`."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from time import monotonic
from typing import Any

import torch
from torch import nn

from acctrain.core.data import is_stream, size_of
from acctrain.core.recipe import Recipe
from acctrain.core.state import RunState
from acctrain.core.stopping import Decision
from acctrain.errors import UsageError
from acctrain.monitoring.trackers import check_trackers
from acctrain.runtime.connect import connect
from acctrain.runtime.cpu import reusing_memory
from acctrain.runtime.team import Team
from acctrain.settings.config import TrainConfig, best_metric, unknown_best_metric
from acctrain.settings.units import parse_duration
from acctrain.training.batches import MicroBatch, Share
from acctrain.training.building import build
from acctrain.training.evaluation import Evaluator
from acctrain.training.feeds import Feed, make_feed
from acctrain.training.gradients import Gradients
from acctrain.training.hogwild import check_hogwild
from acctrain.training.learner import Learner
from acctrain.training.pacer import JobClock, Pacer
from acctrain.training.synchronous import SynchronousEngine
from acctrain.training.update import Pace, Updater

logger = logging.getLogger(__name__)

_TRIAL_STEPS, _TRIAL_SECONDS = 20, 5.0
_SPLIT_EXAMPLES, _SPLIT_TOLERANCE = 8, 2e-3


def try_out(recipe: Recipe, config: TrainConfig) -> dict[str, Any]:
    team = Team(connect(None))
    with _collecting_warnings() as warnings, reusing_memory():
        learner = build(recipe, config, team)
        assert learner is not None
        sizes = [size_of(dataset) for dataset in learner.eval_sets.values()]
        facts = {
            "train_examples": size_of(learner.data.train),
            "eval_examples": None if None in sizes else sum(filter(None, sizes)),
            **recipe.describe(),
            "trained_parameters": sum(p.numel() for p in learner.parameters.values() if p.requires_grad),
        }
        check_trackers(learner.config.log_with or ())
        if learner.config.hogwild.workers:
            check_hogwild(learner, team)
        facts["evaluation_seconds"] = _trial_evaluation(learner, team) if sizes else None
        with closing(make_feed(learner, team)) as feed:
            feed.open(None)
            facts |= _trial_steps(learner, feed, team)
    return facts | {"warnings": warnings}


def _trial_evaluation(learner: Learner, team: Team) -> float:
    """A sample of the evaluation, for its errors and its time."""
    evaluator, criterion = Evaluator(learner, team), best_metric(learner.config)
    evaluation = evaluator.run(0, sample=True)
    if evaluation and criterion and criterion[0] not in evaluation.metrics:
        raise unknown_best_metric(criterion[0], evaluation.metrics)
    return evaluator.estimate


def _trial_steps(learner: Learner, feed: Feed, team: Team) -> dict[str, Any]:
    config, state = learner.config, RunState()
    plan = Pacer(learner, feed.steps_per_epoch, state, JobClock(None, config, is_main=False), {}).plan
    engine = SynchronousEngine(learner, feed, plan, team)
    seconds: list[float] = []
    updates = []
    while not state.exhausted and state.step < _TRIAL_STEPS and (state.step < 2 or sum(seconds) < _TRIAL_SECONDS):
        start = monotonic()
        updates += engine.advance(state, Decision("train"), Pace())
        seconds.append(monotonic() - start)
        state.step += 1
        feed.advance(state)
    if any(math.isnan(update.grad_norm) for update in updates):
        logger.warning("A trial step had a non-finite loss or gradient. Check the data and the loss, or lower lr.")
    if learner.data.train is not None and not state.exhausted:
        feed.prepare()
        _check_splitting(learner, feed.share(0), Updater(learner, plan, Gradients(learner)))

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


def _check_splitting(learner: Learner, share: Share, updater: Updater) -> None:
    """Compare the gradient of a few examples in one pass with that of the same examples one by one."""
    indices = [index for micro in share.micro_batches for index in micro.indices]
    indices = indices[:: max(len(indices) // _SPLIT_EXAMPLES, 1)][:_SPLIT_EXAMPLES]
    dataset = share.dataset if is_stream(learner.data.train) else {index: share.dataset[index] for index in indices}
    if learner.has_batch_norm:
        logger.info(
            "The model has BatchNorm, so its updates depend on the number of processes and the micro-batch size."
        )

    def gradient(pieces: list[list[int]]) -> torch.Tensor:
        updater.begin()
        micro_batches = [MicroBatch(piece, seed=0) for piece in pieces]
        count = updater.accumulate(dataclasses.replace(share, micro_batches=micro_batches, dataset=dataset))["loss"][1]
        parameters = [parameter for parameter in learner.parameters.values() if parameter.requires_grad]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        return torch.cat([gradient.flatten().float().cpu() for gradient in gradients]) / (count or 1)

    # Dropout and rounding would differ between the two as well.
    learner.precision = "fp32"
    for module in learner.model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
            module.dropout = 0.0
        else:
            module.training = False
    try:
        whole = gradient([indices])
    except UsageError:  # a loss that has no gradient in evaluation mode
        learner.model.training = True
        whole = gradient([indices])
    split = gradient([[index] for index in indices])
    tolerance = _SPLIT_TOLERANCE if all(p.itemsize >= 4 for p in learner.parameters.values()) else 0.1
    if (error := float((whole - split).norm() / whole.norm().clamp_min(1e-30))) > tolerance:
        logger.warning(
            "The gradient depends on how a batch is split (by %.1f%% here), so the result changes with the number of "
            "processes and micro_batch_size. A bare scalar must be a mean over examples. For a mean over tokens, or a "
            "sum, return Mean(total, count). A loss that compares a batch's examples has this trait too.",
            100 * error,
        )


@contextmanager
def _collecting_warnings() -> Iterator[list[str]]:
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    package, handler = logging.getLogger("acctrain"), Collector(logging.WARNING)
    package.addHandler(handler)
    try:
        yield messages
    finally:
        package.removeHandler(handler)
