"""This module casts the weights of fused experts, since autocast does not cover their grouped matrix product."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from acctrain.weights import with_parameters

_ALIGNMENT = 8  # The grouped product needs rows of a multiple of 16 bytes.


def is_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def product_type(shape: torch.Size, device: torch.device) -> torch.dtype:
    """Return the type in which a stack of matrices is to be multiplied."""
    is_aligned = len(shape) == 3 and not any(size % _ALIGNMENT for size in shape[1:])
    is_narrow = is_aligned and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_narrow else torch.float32


def autocast_experts(model: nn.Module) -> None:
    for module in filter(is_experts, model.modules()):
        vars(module)["forward"] = partial(_with_casts, module, module.forward)


def _with_casts(experts: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    casts = {
        key: weight.to(product_type(weight.shape, weight.device))
        for key, weight in experts.named_parameters(recurse=False)
        if weight.dtype == torch.float32
    }
    with with_parameters(experts, casts):
        return forward(*args, **kwargs)
