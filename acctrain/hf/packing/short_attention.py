"""This module computes attention within the short examples of a stream, in the way that is fastest on a CPU.

The examples are sorted into rows that are no wider than they need, and each width takes a few batched products. The
backward pass is written out, since autograd would copy each operand again.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from acctrain.hf.packing.dropout import dropout
from acctrain.hf.packing.stream import Stream, fill_rows


class _Order(NamedTuple):
    """An order maps a stream's vectors (by token and head) to those of the rows (by row, head and slot), and back."""

    to_rows: Tensor
    to_stream: Tensor


class _RowPlan(NamedTuple):
    """A row plan holds the orders and the masks that all layers of a pass share."""

    queries: _Order
    keys: _Order
    masks: list[Tensor]
    """Each width has a mask of (rows, 1, width, width), which is added to the scores."""


def short_attention(query: Tensor, key: Tensor, value: Tensor, stream: Stream, scale: float, rate: float) -> Tensor:
    """Attend within each example, with dropout at `rate`. The tensors are (tokens, heads, size)."""
    plan = _plan_rows(tuple(stream.lengths), query.shape[1], key.shape[1], stream.causal, stream.reach, query.dtype)
    return _Attention.apply(query, key, value, plan, scale, rate)


class _Attention(torch.autograd.Function):
    """This function computes attention on the examples as they are sorted into rows.

    An empty slot holds a copy of some token, and sees only other empty slots. Its output is thrown away.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: _RowPlan, scale: float, rate: float
    ) -> Tensor:
        inputs = _to_rows(query, plan.queries), _to_rows(key, plan.keys), _to_rows(value, plan.keys)
        output = value.new_empty(len(inputs[0]), value.shape[2])
        kept = []
        for mask, queries, keys, values, outputs in _by_width(plan, key.shape[1], *inputs, output):
            scores = torch.bmm(queries, keys.mT)
            by_head = scores.view(len(mask), -1, *mask.shape[2:])
            torch.add(mask, by_head, alpha=scale, out=by_head)
            weights = scores.softmax(-1)
            dropped = dropout(weights, rate)
            torch.bmm(dropped, values, out=outputs)
            kept += [weights, dropped]
        ctx.save_for_backward(*inputs, *kept)
        ctx.plan = plan
        ctx.scale = scale
        ctx.heads = (query.shape[1], key.shape[1])
        return _to_stream(output, plan.queries, query.shape[1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        scale = ctx.scale
        heads, key_heads = ctx.heads
        saved = ctx.saved_tensors
        inputs = saved[:3]
        kept = iter(saved[3:])
        gradients = [torch.empty_like(tensor) for tensor in inputs]
        parts = _by_width(plan, key_heads, *inputs, _to_rows(upstream, plan.queries), *gradients)
        for _, queries, keys, values, output_grad, query_grad, key_grad, value_grad in parts:
            weights = next(kept)
            dropped = next(kept)
            torch.bmm(dropped.mT, output_grad, out=value_grad)
            score_grad = torch.bmm(output_grad, values.mT).mul_(dropped)
            score_grad.addcmul_(weights, score_grad.sum(-1, keepdim=True), value=-1)
            query_grad.baddbmm_(score_grad, keys, beta=0, alpha=scale)
            key_grad.baddbmm_(score_grad.mT, queries, beta=0, alpha=scale)
        orders = plan.queries, plan.keys, plan.keys
        return *map(_to_stream, gradients, orders, (heads, key_heads, key_heads)), None, None, None


def _to_rows(tensor: Tensor, order: _Order) -> Tensor:
    return tensor.flatten(0, 1).index_select(0, order.to_rows)


def _to_stream(vectors: Tensor, order: _Order, heads: int) -> Tensor:
    return vectors.index_select(0, order.to_stream).view(-1, heads, vectors.shape[1])


def _by_width(plan: _RowPlan, key_heads: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield each width's mask, with that width's part of each tensor as a matrix for each row and key head.

    Query heads that share a key head lie one below the other.
    """
    slots = [mask.shape[0] * mask.shape[2] for mask in plan.masks]
    pieces = (tensor.split([count * (len(tensor) // sum(slots)) for count in slots]) for tensor in tensors)
    for mask, *parts in zip(plan.masks, *pieces, strict=True):
        yield mask, *(part.view(len(mask) * key_heads, -1, part.shape[1]) for part in parts)


@lru_cache(maxsize=2)  # All layers of a pass share one, or two where only some have a window.
def _plan_rows(
    lengths: tuple[int, ...], heads: int, key_heads: int, causal: bool, reach: int | None, dtype: torch.dtype
) -> _RowPlan:
    rows = fill_rows(lengths, narrow=True)
    masks = []
    for _, owners in rows:
        ahead = np.arange(owners.shape[1]) - np.arange(owners.shape[1])[:, None]
        allowed = owners[:, None, :, None] == owners[:, None, None, :]
        if causal:
            allowed &= ahead <= 0
        if reach is not None:
            allowed &= abs(ahead) <= reach
        masks.append(torch.where(torch.from_numpy(allowed), 0.0, -torch.inf).to(dtype))

    def order(count: int) -> _Order:
        to_rows = np.concatenate([tokens[:, None] * count + np.arange(count)[:, None] for tokens, _ in rows], None)
        is_real = np.concatenate([(owners >= 0).repeat(count, 0) for _, owners in rows], None)
        to_stream = np.empty(sum(lengths) * count, np.int64)
        to_stream[to_rows[is_real]] = np.flatnonzero(is_real)
        return _Order(torch.from_numpy(to_rows), torch.from_numpy(to_stream))

    return _RowPlan(order(heads), order(key_heads), masks)
