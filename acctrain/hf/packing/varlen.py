"""This module runs torch's variable-length flash attention, wherever a trial shows it to agree with the plain path."""

import inspect
import logging
from typing import Any, NamedTuple, cast

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.nn.attention import varlen

from acctrain.errors import first_line
from acctrain.hf.packing.plain_attention import Weighting, plain_attention
from acctrain.hf.packing.stream import Stream, stream_of

log = logging.getLogger(__name__)

_DEVICES = {"cuda"}
_LARGEST_HEAD = 256
_HEAD_STEP = 8
# Some examples span several of the kernel's blocks. The window is so short that one token more or less shows.
_TRIAL_LENGTHS = [5, 150, 1, 37]
_TRIAL_REACH = 3
_TOLERANCE = 0.03  # This bounds the relative error by norm. Rounding to bf16 causes about a fifth of it.


class _LayerSignature(NamedTuple):
    """A layer signature holds the properties of an attention layer that decide which kernel runs."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    size: int
    causal: bool
    windowed: bool


_FAULTS: dict[_LayerSignature, str | None] = {}


def can_use_varlen(query: Tensor, key: Tensor, value: Tensor, stream: Stream, weighting: Weighting) -> bool:
    """Return whether the variable-length kernel can serve these inputs.

    The first call for each kind of layer tries the kernel, and so waits for the device.
    """
    heads, size = query.shape[1:]
    if query.device.type not in _DEVICES or query.dtype not in (torch.bfloat16, torch.float16):
        return False
    if weighting.dropout or not weighting.is_plain_softmax:
        return False
    if size != value.shape[2] or size > _LARGEST_HEAD or size % _HEAD_STEP:
        return False
    layer = _LayerSignature(
        query.device, query.dtype, heads, key.shape[1], size, stream.causal, stream.reach is not None
    )
    if layer not in _FAULTS:
        fault = _try_out(layer)
        if fault and not any(_FAULTS.values()):
            message = "torch's variable-length attention %s. Training goes on with masked attention, which is slower."
            log.warning(message, fault, extra={"any_rank": True})
        _FAULTS[layer] = fault
    return not _FAULTS[layer]


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, stream: Stream, scale: float) -> Tensor:
    """Attend within each example with the variable-length kernel. The tensors are (tokens, heads, size)."""
    longest = max(stream.lengths)
    before = stream.reach if stream.reach is not None and stream.reach < longest - 1 else -1
    options: dict[str, Any] = {"scale": scale, "window_size": (before, 0 if stream.causal else before)}
    groups = query.shape[1] // key.shape[1]
    if groups > 1:
        if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters:
            options["enable_gqa"] = True
        else:  # torch 2.11 lacks that option.
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    query, key, value = (tensor.contiguous() for tensor in (query, key, value))
    output = varlen.varlen_attn(query, key, value, stream.bounds, stream.bounds, longest, longest, **options)
    return cast(Tensor, output)


def _try_out(layer: _LayerSignature) -> str | None:
    """Try the kernel, and return what is wrong with its output or its gradients, or None."""
    try:
        # The caller may be evaluating, or inside a checkpointed block, which would claim the trial's saved tensors.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(layer.device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        ):
            error = _largest_error(layer)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # The GPU may be too old, or torch may have changed the function's arguments.
        return f"does not run here ({type(failure).__name__}: {first_line(failure)})"
    return None if error <= _TOLERANCE else f"differs from plain attention by {error:.0%}"


def _largest_error(layer: _LayerSignature) -> float:
    stream = send_to_device(stream_of(_TRIAL_LENGTHS), layer.device)
    stream = stream._replace(causal=layer.causal, reach=_TRIAL_REACH if layer.windowed else None)
    generator = torch.Generator().manual_seed(0)  # The run's own random numbers stay as they are.
    upstream, query, key, value = (
        torch.randn(sum(_TRIAL_LENGTHS), heads, layer.size, generator=generator).to(layer.device, layer.dtype)
        for heads in (layer.heads, layer.heads, layer.key_heads, layer.key_heads)
    )
    inputs = query.requires_grad_(), key.requires_grad_(), value.requires_grad_()
    scale = 0.7 * layer.size**-0.5  # not the default
    found = varlen_attention(*inputs, stream, scale)
    expected = plain_attention(query.float(), key.float(), value.float(), stream, Weighting(scale))
    results = (
        (output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype))) for output in (found, expected)
    )
    errors = [(one.float() - other.float()).norm() / other.float().norm() for one, other in zip(*results, strict=True)]
    return torch.stack(errors).max().item()
