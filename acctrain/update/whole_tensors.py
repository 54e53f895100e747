"""An optimizer step on a sharded model, for rules that need all of a matrix at once, as Muon's does."""

from typing import Any

import torch
from torch import Tensor

from acctrain.shards import fill, is_distributed, whole

# Each steps every parameter on its own, and counts its steps for each.
_BY_MATRIX = ("torch.optim.Muon", "torch.optim.Adafactor", "transformers.optimization.Adafactor")


def needs_whole_tensors(optimizer: Any) -> bool:
    """Return whether the optimizer is one of those whose rule needs all of a matrix at once."""
    return any(f"{kind.__module__}.{kind.__name__}" in _BY_MATRIX for kind in type(optimizer).__mro__)


def step_on_whole_tensors(optimizer: Any) -> None:
    """Gather one parameter at a time, step it, and keep this rank's rows. Every rank must call it."""
    members = [(group, group["params"]) for group in optimizer.param_groups]
    try:
        for group, _ in members:
            group["params"] = []
        for group, parameters in members:
            for parameter in parameters:
                if parameter.grad is not None:
                    _step_one(optimizer, group, parameter)
    finally:
        for group, parameters in members:
            group["params"] = parameters


def _step_one(optimizer: Any, group: dict[str, Any], parameter: Any) -> None:
    gathered = whole(parameter)
    state = optimizer.state[parameter]
    gathered.grad = whole(parameter.grad)
    group["params"] = [gathered]
    optimizer.state[gathered] = {key: whole(value) if is_distributed(value) else value for key, value in state.items()}
    optimizer.step()
    group["params"] = []
    fill(parameter, gathered)
    for key, value in optimizer.state.pop(gathered).items():
        is_like_it = isinstance(value, Tensor) and value.shape == parameter.shape
        state[key] = fill(torch.empty_like(parameter.detach(), dtype=value.dtype), value) if is_like_it else value
