"""This module gives a CPU's fp32 linear layers to oneDNN, where that is faster than torch's choice of MKL.

MKL is slow with the few rows that generation has. On AMD's cores it also uses only half of AVX-512's width.
"""

from functools import cache, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEWEST_WEIGHTS = 2**16  # With fewer, the call costs more than it saves.


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what `F.linear` does, up to rounding."""
    # For a weight's gradient oneDNN needs a transposed copy, which pays only where MKL is held back.
    if not _suits_onednn(inputs, weight) or (torch.is_grad_enabled() and not _mkl_is_held_back()):
        return F.linear(inputs, weight, bias)
    if not torch.is_grad_enabled():  # The result may be a view, which an autograd function must not return.
        return _product(inputs, weight, bias).detach()
    return _Product.apply(inputs.reshape(-1, inputs.shape[-1]), weight, bias).view(*inputs.shape[:-1], len(weight))


class Linear(nn.Linear):
    """A linear layer acts as `nn.Linear` does, with the faster product."""

    @wraps(nn.Linear.forward)  # Sharding knows by this that the layer only multiplies by its weight.
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def use_faster_products(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


class _Product(torch.autograd.Function):
    """This function makes oneDNN's product of two matrices differentiable, to any order."""

    generate_vmap_rule = True

    @staticmethod
    def forward(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _product(inputs, weight, bias)

    @staticmethod
    def setup_context(ctx: Any, given: tuple[Any, ...], output: Tensor) -> None:
        inputs, weight, _ = given
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            linear(output_grad, weight.T) if for_inputs else None,
            linear(output_grad.T, inputs.T) if for_weight else None,
            output_grad.sum(0) if for_bias else None,
        )


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Return whether the two are large fp32 tensors in memory. Compilers and exporters have to see torch's own call."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    is_plain = all(
        type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
        for tensor in (inputs, weight)
    )
    is_dense = is_plain and (weight.is_contiguous() or weight.T.is_contiguous())
    return is_dense and inputs.numel() > 0 and weight.numel() >= _FEWEST_WEIGHTS and _is_available()


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.contiguous()  # oneDNN ignores its strides.
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


@cache
def _is_available() -> bool:
    """Return whether this build of torch has the private operator, and whether it computes what it used to."""
    values = torch.arange(9.0, device="cpu", dtype=torch.float32).view(3, 3)
    try:
        agrees = all(torch.equal(_product(one, one, None), one @ one.T) for one in (values, values.T))
    except (AttributeError, RuntimeError):
        return False
    return agrees and bool(torch.backends.mkldnn.enabled)


@cache
def _mkl_is_held_back() -> bool:
    """Return whether the cores have AVX-512 and are AMD's, which alone have SSE4a."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_f") and capabilities.get("sse4a"))
