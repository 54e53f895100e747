"""This module computes attention within each example of a stream, from operations that every device and type has."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from acctrain.hf.packing.dropout import dropout as cheap_dropout
from acctrain.hf.packing.stream import Stream

# Once masked rows hold this many scores an example, a CPU is faster with one call for each example.
_SCORES_WORTH_A_CALL = 48 * 64
# Plain matrix products beat torch's fused CPU kernel in bf16, but they keep width x width weights for backward.
_WIDEST_BY_HAND = 1024


class Weighting(NamedTuple):
    """A weighting says how the products of queries and keys become attention weights."""

    scale: float
    dropout: float = 0.0
    cap: float | None = None
    """The scores are soft-capped at this value, as in Gemma 2."""
    sinks: Tensor | None = None
    """Each head has a sink, a score that takes its share of the weight and has no value, as in gpt-oss."""
    bias: Tensor | None = None
    """This is added to the scores, as T5 does with its relative positions."""

    @property
    def is_plain_softmax(self) -> bool:
        return self.cap is None and self.sinks is None and self.bias is None


def plain_attention(query: Tensor, key: Tensor, value: Tensor, stream: Stream, weighting: Weighting) -> Tensor:
    """Attend within each example of a stream. The tensors are (tokens, heads, size)."""
    inputs = (query, key, value)
    causal = stream.causal
    reach = stream.reach
    scores = len(query) * stream.owners.shape[1]
    if query.is_cpu and scores >= _SCORES_WORTH_A_CALL * len(stream.lengths):
        examples = zip(*(tensor[None].split(stream.lengths, dim=1) for tensor in inputs), strict=True)
        return torch.cat([attend(q, k, v, None, causal, reach, weighting) for q, k, v in examples], dim=1).squeeze(0)
    query, key, value = (tensor.index_select(0, stream.tokens).unflatten(0, stream.owners.shape) for tensor in inputs)
    same_example = stream.owners[:, None, :, None] == stream.owners[:, None, None, :]
    return attend(query, key, value, same_example, causal, reach, weighting).flatten(0, 1).index_select(0, stream.slots)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor | None,
    causal: bool,
    reach: int | None,
    weighting: Weighting,
    widest_by_hand: int = _WIDEST_BY_HAND,
) -> Tensor:
    """Attend within rows. The tensors are (rows, width, heads, size), and `allowed` is (rows, 1, width, width)."""
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    width = query.shape[2]
    rate = weighting.dropout
    # The fused CPU kernel has no dropout, and torch's fallback draws the slow masks.
    is_eager = query.is_cpu and (rate > 0 or (query.dtype == torch.bfloat16 and width <= widest_by_hand))
    is_eager |= not weighting.is_plain_softmax
    if reach is not None and reach >= width - 1:  # The window covers the whole row.
        reach = None
    if reach is not None or (causal and (is_eager or allowed is not None)):
        ahead = 0 if causal else reach or 0
        band = torch.ones(width, key.shape[2], dtype=torch.bool, device=query.device).tril(ahead)
        if reach is not None:
            band = band.triu(-reach)
        allowed = band if allowed is None else allowed & band
        causal = False  # The mask now holds the direction.
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and (is_eager or allowed is not None):
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if not is_eager:
        output = F.scaled_dot_product_attention(
            query, key, value, allowed, rate, causal, scale=weighting.scale, enable_gqa=query.shape[1] != key.shape[1]
        )
    elif (query.is_cpu and width <= widest_by_hand) or not torch.is_grad_enabled():
        output = _eager_attention(query, key, value, allowed, weighting)
    else:  # The weights of all layers together would outgrow the rest of the pass.
        arguments = query, key, value, allowed, weighting
        output = checkpoint(_eager_attention, *arguments, use_reentrant=False, preserve_rng_state=rate > 0)
    return output.transpose(1, 2)


def _eager_attention(query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None, weighting: Weighting) -> Tensor:
    scores = (query * weighting.scale) @ key.mT
    if weighting.cap is not None:
        scores = (scores / weighting.cap).tanh() * weighting.cap
    if weighting.bias is not None:
        scores += weighting.bias.to(scores.dtype)
    if allowed is not None:
        # The mask is finite, since a padding token may see nothing, and leaves room to add a score in fp16.
        scores += scores.new_full(allowed.shape, torch.finfo(scores.dtype).min / 2).masked_fill_(allowed, 0)
    if weighting.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = weighting.sinks[:, None, None].expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return cheap_dropout(weights.to(value.dtype), weighting.dropout) @ value
