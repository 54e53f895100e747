"""Attention over a stream of examples laid end to end, in which each example sees only itself."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from acctrain.recipes.text.dropout import dropout as cheap_dropout

IMPLEMENTATION = "acctrain_stream"

# From this mean length on, a CPU is faster with one call an example than with masked rows.
_LONG = 48
# A bf16 softmax is three times as fast on whole vector registers.
_WIDTH_STEP = 32
# Plain matrix products beat torch's fused CPU kernel in bf16, but they keep width x width weights for backward.
_WIDEST_BY_HAND = 1024


class Rows(NamedTuple):
    """The stream, rearranged for attention alone into rows that several examples share."""

    tokens: Tensor
    """For each slot of the rows, the stream position that fills it."""
    slots: Tensor
    """For each stream position, its slot."""
    allowed: Tensor
    """Whether two slots of a row hold the same example: (rows, 1, width, width)."""


def plan_attention(lengths: list[int]) -> Rows | list[int]:
    """What the model takes as `stream=`: shared rows, or just the lengths when each example gets its own call."""
    if sum(lengths) >= _LONG * len(lengths) and not torch.accelerator.is_available():
        return lengths
    width = -(-max(lengths) // _WIDTH_STEP) * _WIDTH_STEP
    used: list[int] = []
    firsts = [0] * len(lengths)
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        row = next((row for row, taken in enumerate(used) if taken + lengths[index] <= width), len(used))
        if row == len(used):
            used.append(0)
        firsts[index] = row * width + used[row]
        used[row] += lengths[index]
    slots = np.concatenate([np.arange(first, first + length) for first, length in zip(firsts, lengths, strict=True)])
    tokens, owners = np.zeros(len(used) * width, np.int64), np.full(len(used) * width, -1)
    tokens[slots], owners[slots] = np.arange(len(slots)), np.repeat(np.arange(len(lengths)), lengths)
    allowed = owners.reshape(-1, 1, width, 1) == owners.reshape(-1, 1, 1, width)
    return Rows(*map(torch.from_numpy, (tokens, slots, allowed)))


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    stream: Rows | list[int] | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, size) and returns (1, tokens, heads, size), as transformers expects."""
    if stream is None:  # An ordinary call, such as `generate` in a callback.
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)
    causal, rate, scale = bool(module.is_causal), kwargs["dropout"], kwargs["scaling"]
    # Rotary embeddings leave queries and keys in fp32. Casting here is once for all examples.
    inputs = [tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value)]
    if isinstance(stream, Rows):
        shape = (len(stream.allowed), stream.allowed.shape[-1])
        query, key, value = (tensor.index_select(0, stream.tokens).unflatten(0, shape) for tensor in inputs)
        rows = _attend(query, key, value, stream.allowed, causal, rate, scale)
        return rows.flatten(0, 1).index_select(0, stream.slots)[None], None
    examples = zip(*(tensor[None].split(stream, dim=1) for tensor in inputs), strict=True)
    return torch.cat([_attend(q, k, v, None, causal, rate, scale) for q, k, v in examples], dim=1), None


def _attend(
    query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None, causal: bool, rate: float, scale: float
) -> Tensor:
    """Attention on (rows, width, heads, size)."""
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    width = query.shape[2]
    # The fused CPU kernel has no dropout, and torch's stand-in for it draws the slow masks.
    by_hand = query.is_cpu and (rate > 0 or (query.dtype == torch.bfloat16 and width <= _WIDEST_BY_HAND))
    shared_by = query.shape[1] // key.shape[1]
    if shared_by > 1 and (by_hand or allowed is not None):
        key, value = key.repeat_interleave(shared_by, 1), value.repeat_interleave(shared_by, 1)
    if causal and (by_hand or allowed is not None):
        earlier = torch.ones(width, width, dtype=torch.bool, device=query.device).tril()
        allowed, causal = earlier if allowed is None else allowed & earlier, False
    if not by_hand:
        return F.scaled_dot_product_attention(
            query, key, value, allowed, rate, causal, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
        ).transpose(1, 2)
    scores = (query * scale) @ key.mT
    if allowed is not None:
        scores += scores.new_full(allowed.shape, -torch.inf).masked_fill_(allowed, 0)
    return (cheap_dropout(scores.softmax(-1), rate) @ value).transpose(1, 2)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
