"""Whether a loss gives another gradient when its batch is split, as a sum or a mean over tokens does."""

import copy
import logging
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from acctrain.config.settings import ACCEPT_SPLITTING
from acctrain.data.batches import MicroBatch, read
from acctrain.data.digest import digest
from acctrain.data.order import seed_generators, shuffled
from acctrain.errors import CutShort, UsageError
from acctrain.launching.fork import ForkFailed, can_isolate_forks, in_a_fork
from acctrain.metrics import Totals, WholeBatch
from acctrain.parallel.attributes import remember_attributes
from acctrain.recipe import has_trusted_loss
from acctrain.update.state import TrainState
from acctrain.weights import evaluating, renormed_tables

logger = logging.getLogger(__name__)

_EXAMPLES = 8
_TOLERANCE = 2e-3
_LARGE_EXAMPLES = 4
_VALUE_TOLERANCE = 0.02
_MATERIAL = 0.02  # A gradient that differs by less gives much the same model.
_QUICK_PARAMETERS = 10**7
_LAST_PARAMETERS = 4
_SECONDS = 1.0
_LARGE_SECONDS = 5.0
_MOST_SECONDS = 30.0

Loss = Callable[[Any, Any], Any]


def check_splitting(state: TrainState, dataset: Any, *, by_gradient: bool) -> None:
    """Warn of a loss that a job would refuse if it split its batches. It leaves the model in evaluation mode."""
    if error := _worst(_split_error if by_gradient else _value_error, state, dataset):
        logger.warning("%s", _explain(error))


def refuse_split_dependence(state: TrainState, dataset: Any, seconds_left: float) -> None:
    """Refuse a job that splits its batches, if that changes its gradient. Every rank must call it.

    Where it can, a fork does the work, and leaves no mark. Elsewhere the loss is compared, and not its gradient.
    """
    config = state.config
    group = state.group
    splits = group.size > 1 or state.data.length or (config.micro_batch_size or config.batch_size) < config.batch_size
    if dataset is None or not splits or has_trusted_loss(state.recipe) or config.check_splitting is False:
        return
    error = 0.0
    seconds = min(seconds_left / 20, _MOST_SECONDS)
    if group.device.type != "cpu" or state.strategy.lockstep or not can_isolate_forks():
        with undoing_side_effects(state), state.strategy.reading_weights():
            found = _value_error_within(max(_LARGE_SECONDS, seconds), state, dataset)
        if found is None and any(group.all_gather(group.interrupts.signalled)):
            raise CutShort  # No job is recorded, so the next one compares again.
        error = found or 0.0
    elif group.is_main:
        is_small = state.weights.count() <= _QUICK_PARAMETERS
        measure, least = (_split_error, _SECONDS) if is_small else (_last_layers_error, _LARGE_SECONDS)
        with suppress(ForkFailed):
            error = in_a_fork(lambda: _worst(measure, state, dataset), max(least, seconds))
    error = group.broadcast(error)
    if error >= _MATERIAL:
        raise UsageError(f"{_explain(error)} To train with this loss as it is, pass {ACCEPT_SPLITTING}.")
    if error:
        logger.warning("%s", _explain(error))


def _worst(measure: Callable[[TrainState, Any, Loss], float], state: TrainState, dataset: Any) -> float:
    """Return the largest error that `measure` finds among the recipe's losses."""
    return max(measure(state, dataset, objective.loss) for objective in state.optimizers.objectives)


def _value_error_within(seconds: float, state: TrainState, dataset: Any) -> float | None:
    """Return the largest `_value_error`, or None if `seconds` or a signal stop a sharded model's generation."""

    def compare() -> float:
        return state.group.all_or_cut_short(lambda: _worst(_value_error, state, dataset))

    return state.group.interrupts.attempt(compare, seconds=seconds, grace=0.0, interruptible=False)


@contextmanager
def undoing_side_effects(state: TrainState) -> Iterator[None]:
    """Undo what forward passes change, as far as that can be done in the process itself."""
    restorers = [state.weights.remember_buffers(), *map(remember_attributes, (state.recipe, *state.model.modules()))]
    own = copy.deepcopy(state.recipe.state_dict())
    tables = {name: state.weights.parameters[name] for name in renormed_tables(state.model)}
    with state.weights.swapped(tables):
        yield
    for restore in restorers:
        restore()
    if own:
        state.recipe.load_state_dict(own)


def _value_error(state: TrainState, dataset: Any, loss: Loss) -> float:
    """Return how far the loss of a few examples in one pass is from that of the same in two, or 0 if not far."""
    size = min(len(dataset), _LARGE_EXAMPLES, 2 * (state.config.micro_batch_size or _LARGE_EXAMPLES))
    seed_generators(0)
    examples = _some(state, dataset, size)
    if not examples:
        return 0.0

    def tolerant(model: nn.Module, batch: Any) -> Any:
        try:
            return loss(model, batch)
        except Exception:  # It may need training mode or gradients, and training will raise any real error.
            return math.nan

    def value(piece: int) -> float:
        totals = Totals()
        own = copy.deepcopy(examples)
        for start in range(0, size, piece):
            totals.add_scores(state.forward(own, MicroBatch(range(start, min(start + piece, size)), seed=0), tolerant))
        return totals.means().get("loss", math.nan)  # A WholeBatch has none.

    with evaluating(state.model):
        whole = value(size)
        drew = _has_drawn(state.group.device)
        if drew or math.isnan(whole):
            return 0.0
        again = value(size)
        split = value(max(size // 2, 1))
    error, noise = (abs(whole - other) / max(abs(whole), abs(other), 1e-30) for other in (split, again))
    return error if error > _VALUE_TOLERANCE > 10 * noise else 0.0


def _some(state: TrainState, dataset: Any, size: int) -> list[Any]:
    """Return a few examples, or none if one cannot be read. Training will then say which."""
    try:
        indices = shuffled(0, 0, len(dataset), 0, size)
        examples = state.rounds.trial_samples(indices)[:size] if state.rounds else read(dataset, indices)
        state.batcher.collate(examples, MicroBatch(range(size), 0, copy.deepcopy(examples)))
    except Exception:
        return []
    return examples if len(examples) == size else []


def _explain(error: float) -> str:
    return (
        f"The gradient depends on how a batch is split (by {error:.1%} here), so the result changes with the number of "
        "processes and micro_batch_size. A bare scalar must be a mean over examples. Return a transformers model's "
        "whole output, not its loss. For a mean over tokens or by class weights, or a sum, return Mean(total, count). "
        "For a loss that compares examples, return WholeBatch(function, *tensors)."
    )


def _last_layers_error(state: TrainState, dataset: Any, loss: Loss) -> float:
    """Return `_split_error` for a large model's last parameters, whose gradient costs little. It freezes the others."""
    trained = [one for one in state.weights.parameters.values() if one.requires_grad]
    small = [one for one in trained if one.numel() < _QUICK_PARAMETERS]
    for parameter in set(trained) - set(small[-_LAST_PARAMETERS:]):
        parameter.requires_grad_(False)
    return _split_error(state, dataset, loss, _LARGE_EXAMPLES)


def _split_error(state: TrainState, dataset: Any, loss: Loss, most: int = _EXAMPLES) -> float:
    """Return how far the gradient of a few examples in one pass is from that in pairs, or 0 if not far."""
    size = min(len(dataset), most)
    examples = _some(state, dataset, size)
    piece = 2 if size > 2 else 1
    if not examples:
        return 0.0
    state.precision = "fp32"  # Rounding would differ between the two, and so would dropout.
    for module in state.model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode.
            module.dropout = 0.0
        else:
            module.training = False
    whole = _gradient(state, examples, size, loss)
    if whole is None:  # Some losses have no gradient in evaluation mode.
        state.model.training = True
        whole = _gradient(state, examples, size, loss)
    drew = _has_drawn(state.group.device)
    again = _gradient(state, examples, size, loss)
    split = _gradient(state, examples, piece, loss)
    if not (whole and again and split):
        return 0.0

    def distance(other: Tensor) -> float:
        return float((whole.gradient - other).norm() / whole.gradient.norm().clamp_min(1e-30))

    tolerance = _TOLERANCE if all(p.itemsize >= 4 for p in state.weights.parameters.values()) else 0.1
    if drew or distance(again.gradient) > tolerance / 10:  # In a loss that samples or remembers, only a sum stands out.
        is_sum = size == _EXAMPLES and split.loss and 0.75 < whole.loss / split.loss / (size / piece) < 1.25
        return distance(split.gradient) if is_sum else 0.0
    error = distance(split.gradient)
    return error if error > tolerance else 0.0


class _Measured(NamedTuple):
    """A mean loss with its gradient, as one flat tensor."""

    loss: float
    gradient: Tensor


def _gradient(state: TrainState, examples: list[Any], piece: int, loss: Loss) -> _Measured | None:
    """Return the mean loss and its gradient, from passes over `piece` examples each."""
    parameters = [parameter for parameter in state.weights.parameters.values() if parameter.requires_grad]
    for parameter in parameters:
        parameter.grad = None
    totals = Totals()
    examples = copy.deepcopy(examples)  # Collating may edit them.
    for start in range(0, len(examples), piece):
        scores: Any = state.forward(examples, MicroBatch(range(start, min(start + piece, len(examples))), seed=0), loss)
        if isinstance(scores["loss"], WholeBatch):
            return None
        totals.add_scores(scores)
        if scores["loss"].count and getattr(scores["loss"].total, "requires_grad", False):
            scores["loss"].total.backward()
    total, count = totals["loss"]
    if not count or all(parameter.grad is None for parameter in parameters):
        return None
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
    return _Measured(total / count, torch.cat([gradient.flatten().float().cpu() for gradient in gradients]) / count)


def _has_drawn(device: torch.device) -> bool:
    """Return whether a pass with the seed 0 has drawn random numbers, on the host or on its device."""

    def states() -> str:
        on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        return digest([random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device])

    after = states()
    seed_generators(0, device)
    return states() != after
