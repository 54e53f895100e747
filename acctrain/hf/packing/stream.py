"""This module describes examples that are laid end to end, so that attention can keep them apart."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# A bf16 softmax is three times as fast on whole vector registers.
_WIDTH_STEP = 32


class Copies(NamedTuple):
    """Copies record the prefixes that examples share. The model gets those once, and only attention repeats them."""

    kept: Tensor
    """The model gets the tokens at these positions in the stream."""
    spread: Tensor
    """Each position in the stream maps to the index in `kept` of its token."""


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Return `tensor[rows]`. The gradients of a row that is taken repeatedly add up in the same order in every run."""
    if tensor.is_cpu:
        return tensor.index_select(0, rows)
    return torch.nn.functional.embedding(rows, tensor.flatten(1)).unflatten(1, tensor.shape[1:])


class Stream(NamedTuple):
    """A stream describes packed examples, and goes through a model as its `attention_mask`.

    It stands for a tensor of (1, 1, tokens, tokens). transformers finds nothing in it to inspect, which would wait for
    the device. A model that works on its mask itself fails on it, where it would otherwise let one example see another.
    """

    lengths: list[int]
    bounds: Tensor
    """The examples start at these positions, and the last entry is where the last example ends."""
    owners: Tensor
    """The stream is rearranged into rows that several examples share. Each slot has its example here, or -1."""
    tokens: Tensor
    """Each slot of those rows is filled from this position in the stream."""
    slots: Tensor
    """Each position in the stream goes to this slot."""
    causal: bool = True
    reach: int | None = None
    """Under a sliding window, a token sees those that are at most this far away."""
    copies: Copies | None = None
    attention: Callable[..., Tensor] | None = None
    """Generation attends through its cache, with this in the place of `plain_attention`."""

    @property
    def shape(self) -> tuple[int, ...]:
        size = len(self.slots if self.copies is None else self.copies.kept)
        return 1, 1, size, size

    @property
    def ndim(self) -> int:
        return len(self.shape)


def stream_of(lengths: list[int]) -> Stream:
    tokens, owners = _fill_rows(lengths)
    slots = np.empty(sum(lengths), np.int64)
    slots[tokens[owners >= 0]] = np.flatnonzero(owners >= 0)
    bounds = np.cumsum([0, *lengths], dtype=np.int32)
    arrays = {"bounds": bounds, "owners": owners, "tokens": tokens.ravel(), "slots": slots}
    tensors: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return Stream(lengths, **tensors)


def _fill_rows(lengths: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Put the examples into rows that fit the longest, longest first, and return two arrays of (rows, width).

    The arrays hold each slot's position in the stream, and its example or -1.
    """
    width = math.ceil(max(lengths) / _WIDTH_STEP) * _WIDTH_STEP
    free_slots: list[int] = []
    ends = np.zeros(len(lengths), np.int64)  # Each example's end is counted along all rows.
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        row = next((row for row, free in enumerate(free_slots) if free >= lengths[index]), len(free_slots))
        if row == len(free_slots):
            free_slots.append(width)
        free_slots[row] -= lengths[index]
        ends[index] = (row + 1) * width - free_slots[row]
    positions = np.arange(sum(lengths))
    examples = np.repeat(np.arange(len(lengths)), lengths)
    slots = positions + (ends - np.cumsum(lengths))[examples]
    tokens = np.zeros(len(free_slots) * width, np.int64)
    tokens[slots] = positions
    owners = np.full_like(tokens, -1)
    owners[slots] = examples
    return tokens.reshape(-1, width), owners.reshape(-1, width)
