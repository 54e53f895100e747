"""This module holds weights in bitsandbytes' 4-bit NormalFloat. Codes and scales share a tensor, to allow sharding."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from acctrain.errors import require

BLOCK = 64  # This many weights share a scale.
_AT_ONCE = 1 << 20  # A CPU works on this many weights at a time, so that they stay in its cache.
_GPU_FACTOR = 32
_TINY = 1e-38


def packed_bytes(shape: tuple[int, ...]) -> int:
    return math.prod(shape) // BLOCK * (BLOCK // 2 + 4)


def pack(weight: Tensor, device: torch.device) -> Tensor:
    """Return the packed weight on the CPU, having done the work on `device`.

    Each operation here is rounded in one way only, so a run gets the same bits on whatever machine it goes on. They are
    those of bitsandbytes on a CPU. Its kernel for GPUs rounds otherwise.
    """
    levels = functional().get_4bit_type("nf4", device="cpu")
    bounds = ((levels[:-1] + levels[1:]) / 2).to(device)
    packed = torch.empty(packed_bytes(weight.shape), dtype=torch.uint8)
    step = _AT_ONCE if device.type == "cpu" else _AT_ONCE * _GPU_FACTOR
    for values, codes, scales in _pieces(weight, packed, step):
        rows = values.to(device).float().view(-1, BLOCK)
        absmax = rows.abs().amax(1, keepdim=True)
        scaled = rows * (torch.ones_like(absmax) / absmax.clamp(min=_TINY))
        pairs = _level_of(scaled, bounds).view(-1, 2)
        codes.copy_(pairs[:, 0] * 16 + pairs[:, 1])
        scales.copy_(absmax.flatten())
    return packed


def _level_of(values: Tensor, bounds: Tensor) -> Tensor:
    """Count the bounds below each value. On a CPU, `torch.bucketize` takes several times as long."""
    levels = torch.zeros_like(values, dtype=torch.uint8)
    for bound in bounds:
        levels += (values > bound).view(torch.uint8)
    return levels


def unpack(packed: Tensor, weight: Tensor) -> Tensor:
    """Dequantize `packed` into `weight`, and return `weight`."""
    step = _AT_ONCE if packed.is_cpu else weight.numel()
    for values, codes, scales in _pieces(weight, packed.detach(), step):
        rows = values.view(-1, BLOCK)
        state = functional().QuantState(scales, rows.shape, blocksize=BLOCK, quant_type="nf4", dtype=rows.dtype)
        if rows.is_cpu:
            rows.copy_(functional().dequantize_4bit(codes[:, None], state))
        else:
            functional().dequantize_4bit(codes[:, None], state, out=rows)
    return weight


def functional() -> Any:
    return require("bitsandbytes", "nf4").functional


def _pieces(weight: Tensor, packed: Tensor, step: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Return `step` values at a time, with their codes and scales."""
    codes = packed[: weight.numel() // 2]
    scales = packed[weight.numel() // 2 :].view(torch.float32)
    return zip(weight.flatten().split(step), codes.split(step // 2), scales.split(step // BLOCK), strict=True)
