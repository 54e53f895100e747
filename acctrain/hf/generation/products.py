"""Multiply by a model's weights through oneDNN, while it generates on a CPU.

torch gives fp32 products to MKL. That is slow with few rows, and on AMD's cores it uses half of the vector width.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor, nn


@contextmanager
def faster_products(model: nn.Module) -> Iterator[None]:
    """Give each plain linear layer the faster product for a while. It has no gradient."""
    is_plain = _is_available() and not torch.is_autocast_enabled("cpu")
    layers = [one for one in model.modules() if is_plain and type(one) is nn.Linear and "forward" not in vars(one)]
    for layer in layers:
        vars(layer)["forward"] = partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    weight = layer.weight
    if not (weight.is_cpu and weight.dtype == inputs.dtype == torch.float32 and weight.is_contiguous()):
        return nn.Linear.forward(layer, inputs)
    return _product(inputs, weight, layer.bias)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


@cache
def _is_available() -> bool:
    """Return whether this build of torch has the private operator, and whether it computes what it used to."""
    values = torch.arange(6.0, device="cpu", dtype=torch.float32).view(2, 3)
    try:
        return bool(torch.backends.mkldnn.enabled) and torch.equal(_product(values, values, None), values @ values.T)
    except (AttributeError, RuntimeError):
        return False
