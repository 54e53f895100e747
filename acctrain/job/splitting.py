"""Whether a loss gives another gradient when its batch is split, as a sum or a mean over tokens does."""

import copy
import logging
import random
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from acctrain.data.batches import MicroBatch, read
from acctrain.data.digest import digest
from acctrain.data.order import seed_generators, shuffled
from acctrain.launching.fork import ForkFailed, in_a_fork
from acctrain.metrics import Totals
from acctrain.update.state import TrainState

logger = logging.getLogger(__name__)

_EXAMPLES, _TOLERANCE = 8, 2e-3
_QUICK_SECONDS, _QUICK_PARAMETERS = 1.0, 10**7


def check_splitting(state: TrainState, dataset: Any) -> None:
    """For a trial: it leaves the model in evaluation mode."""
    _warn(_split_error(state, dataset))


def check_splitting_quickly(state: TrainState, dataset: Any) -> None:
    """For a job that does split its batches, if a fork can tell within a moment."""
    config, group = state.config, state.group
    splits = group.size > 1 or state.data.length or (config.micro_batch_size or config.batch_size) < config.batch_size
    can_fork = group.device.type == "cpu" and not state.strategy.lockstep
    if group.is_main and dataset is not None and splits and can_fork and state.weights.count() <= _QUICK_PARAMETERS:
        with suppress(ForkFailed):
            _warn(in_a_fork(lambda: _split_error(state, dataset), _QUICK_SECONDS))


def _warn(error: float) -> None:
    if error:
        logger.warning(
            "The gradient depends on how a batch is split (by %.1f%% here), so the result changes with the number of "
            "processes and micro_batch_size. A bare scalar must be a mean over examples. For a mean over tokens or by "
            "class weights, or a sum, return Mean(total, count). A loss that compares a batch's examples has this "
            "trait too.",
            100 * error,
        )


def _split_error(state: TrainState, dataset: Any) -> float:
    """How far the gradient of a few examples in one pass is from that of the same examples in pairs, or else 0."""
    size = min(len(dataset), _EXAMPLES)
    examples, piece = read(dataset, shuffled(0, 0, len(dataset), 0, size)), 2 if size > 2 else 1
    state.precision = "fp32"  # rounding would differ between the two, and so would dropout
    for module in state.model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
            module.dropout = 0.0
        else:
            module.training = False
    if (whole := _gradient(state, examples, size)) is None:  # a loss that has no gradient in evaluation mode
        state.model.training = True
        whole = _gradient(state, examples, size)
    drew = _generators() != _generators(seed=0)
    again, split = _gradient(state, examples, size), _gradient(state, examples, piece)
    if not (whole and again and split):
        return 0.0

    def distance(other: Tensor) -> float:
        return float((whole[1] - other).norm() / whole[1].norm().clamp_min(1e-30))

    tolerance = _TOLERANCE if all(p.itemsize >= 4 for p in state.weights.parameters.values()) else 0.1
    if drew or distance(again[1]) > tolerance / 10:  # in a loss that samples or remembers, only a sum stands out
        is_sum = size == _EXAMPLES and split[0] and 0.75 < whole[0] / split[0] / (size / piece) < 1.25
        return distance(split[1]) if is_sum else 0.0
    return error if (error := distance(split[1])) > tolerance else 0.0


def _gradient(state: TrainState, examples: list[Any], piece: int) -> tuple[float, Tensor] | None:
    """The mean loss and its gradient, from passes over `piece` examples each."""
    parameters = [parameter for parameter in state.weights.parameters.values() if parameter.requires_grad]
    for parameter in parameters:
        parameter.grad = None
    totals, examples = Totals(), copy.deepcopy(examples)  # collate may edit them
    for start in range(0, len(examples), piece):
        scores: Any = state.forward(examples, MicroBatch(range(start, min(start + piece, len(examples))), seed=0))
        totals.add_scores(scores)
        if scores["loss"].count and getattr(scores["loss"].total, "requires_grad", False):
            scores["loss"].total.backward()
    total, count = totals["loss"]
    if not count or all(parameter.grad is None for parameter in parameters):
        return None
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
    return total / count, torch.cat([gradient.flatten().float().cpu() for gradient in gradients]) / count


def _generators(seed: int | None = None) -> str:
    if seed is not None:
        seed_generators(seed)
    return digest([random.getstate(), np.random.get_state(), torch.get_rng_state()])
