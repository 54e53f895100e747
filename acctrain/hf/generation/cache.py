"""Keep the keys and values of the sequences that are being generated, with a row for each.

transformers' cache copies itself in each step, and keeps a finished sequence until the last one ends. This one is
written in place, and a finished sequence's row goes to another.
"""

import math
from collections.abc import Callable
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor

from acctrain.hf.packing.plain_attention import Weighting, attend, plain_attention
from acctrain.hf.packing.stream import Stream

Attention = Callable[[Tensor, Tensor, Tensor, Stream, Weighting], Tensor]

_BLOCK_ROWS = 16
_LENGTH_STEP = 32  # A CPU compiles a kernel for each new shape of matrix product.


class KeyValueCache:
    """This cache hands out the attention for each forward pass. A layer is known by its turn within the pass."""

    def __init__(self, rows: int, capacity: int, device: torch.device) -> None:
        self._rows = rows
        self._capacity = _rounded_up(capacity)
        self._device = device
        self._layers: list[list[Tensor]] = []  # Each has its keys and its values, as (rows, heads, capacity, size).

    def prefilling(self, rows: list[int], lengths: list[int]) -> Attention:
        """Return the attention for packed prompts of these lengths, which go into these rows."""
        owners = torch.tensor(rows).repeat_interleave(torch.tensor(lengths))
        places = torch.cat([torch.arange(length) for length in lengths])
        store = self._storing(owners.to(self._device), places.to(self._device))

        def attention(query: Tensor, key: Tensor, value: Tensor, stream: Stream, weighting: Weighting) -> Tensor:
            store(key, value)
            return plain_attention(query, key, value, stream, weighting)

        return attention

    def decoding(self, positions: list[int]) -> Attention:
        """Return the attention for one more token in each of the first rows, at these positions."""
        places = torch.tensor(positions, device=self._device)
        store = self._storing(torch.arange(len(positions), device=self._device), places)
        # A CPU's time goes into reading the keys, so each block of rows reads only as many as its longest has.
        size = _BLOCK_ROWS if self._device.type == "cpu" else len(positions)
        blocks = []
        for start in range(0, len(positions), size):
            rows = slice(start, min(start + size, len(positions)))
            behind = places[rows, None] - torch.arange(_rounded_up(max(positions[rows]) + 1), device=self._device)
            blocks.append((rows, behind[:, None, None], behind[:, None, None] >= 0))

        def attention(query: Tensor, key: Tensor, value: Tensor, stream: Stream, weighting: Weighting) -> Tensor:
            layer = store(key, value)
            outputs = []
            for rows, behind, visible in blocks:
                keys, values = (held[rows, :, : behind.shape[-1]] for held in layer)
                allowed = visible if stream.reach is None else visible & (behind <= stream.reach)
                outputs.append(_attend_once(query[rows], keys, values, allowed, weighting))
            return torch.cat(outputs)

        return attention

    def copy(self, source: int, targets: slice, length: int) -> None:
        """Copy the first `length` tokens of one row into others."""
        for layer in self._layers:
            for held in layer:
                held[targets, :, :length] = held[source, :, :length]

    def _storing(self, rows: Tensor, places: Tensor) -> Callable[[Tensor, Tensor], list[Tensor]]:
        """Return the function that each layer of one pass calls with its new keys and values."""
        turns = count()

        def store(*new: Tensor) -> list[Tensor]:
            turn = next(turns)
            if turn == len(self._layers):
                self._layers.append(self._new_layer(*new))
            for held, one in zip(self._layers[turn], new, strict=True):
                held[rows, :, places] = one[: len(rows)]  # A stream may end in filler.
            return self._layers[turn]

        return store

    def _new_layer(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return a layer's keys and values as zeros, since even a weight of 0 would let a NaN through."""
        _, heads, size = key.shape
        if key.is_cpu:  # The product with a query is twice as fast when the tokens lie side by side.
            keys = key.new_zeros(self._rows, heads, size, self._capacity).mT
        else:
            keys = key.new_zeros(self._rows, heads, self._capacity, size)
        return [keys, value.new_zeros(self._rows, heads, self._capacity, value.shape[2])]


def _rounded_up(length: int) -> int:
    return math.ceil(length / _LENGTH_STEP) * _LENGTH_STEP


def _attend_once(query: Tensor, keys: Tensor, values: Tensor, allowed: Tensor, weighting: Weighting) -> Tensor:
    """Attend with one query for each row. That is (rows, heads, size), and the others have their tokens third."""
    if not weighting.is_plain_softmax:
        return attend(query[:, None], keys.transpose(1, 2), values.transpose(1, 2), allowed, False, None, weighting)[
            :, 0
        ]
    # The heads that share their keys stand in for a sequence of queries, so that nothing is repeated.
    grouped = query.unflatten(1, (keys.shape[1], -1))
    if query.is_cpu:  # The fused kernel is made for many queries.
        scores = ((grouped * weighting.scale) @ keys.mT).masked_fill_(~allowed, -torch.inf)
        return (scores.softmax(-1) @ values).flatten(1, 2)
    return F.scaled_dot_product_attention(grouped, keys, values, allowed, scale=weighting.scale).flatten(1, 2)
