"""Examples laid end to end, and what attention must know to keep them apart."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# A bf16 softmax is three times as fast on whole vector registers.
_WIDTH_STEP = 32


class Copies(NamedTuple):
    """Where examples begin alike, the model gets those tokens once. Only attention sees each example whole."""

    kept: Tensor
    """The positions in the stream that the model gets."""
    spread: Tensor
    """For each position in the stream, the place among those of its token."""


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`. The gradients of a row that is taken several times add up in the same order in every run."""
    if tensor.is_cpu:
        return tensor.index_select(0, rows)
    return torch.nn.functional.embedding(rows, tensor.flatten(1)).unflatten(1, tensor.shape[1:])


class Stream(NamedTuple):
    """Goes through a model as its `attention_mask`, in place of the (1, 1, tokens, tokens) tensor that it stands for.

    transformers finds nothing in it to inspect, which would wait for the device. A model that works on its mask
    itself fails on it, where it would otherwise let one example see another.
    """

    lengths: list[int]
    bounds: Tensor
    """Where each example starts, then where the last one ends."""
    owners: Tensor
    """The stream rearranged into rows that several examples share: for each slot, its example or -1."""
    tokens: Tensor
    """For each slot of those rows, the position in the stream that fills it."""
    slots: Tensor
    """For each position in the stream, its slot."""
    causal: bool = True
    reach: int | None = None
    """How many tokens away a token can see, under a sliding window."""
    copies: Copies | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        size = len(self.slots if self.copies is None else self.copies.kept)
        return 1, 1, size, size

    @property
    def ndim(self) -> int:
        return len(self.shape)


def stream_of(lengths: list[int]) -> Stream:
    [(tokens, owners)] = fill_rows(lengths, narrow=False)
    slots = np.empty(sum(lengths), np.int64)
    slots[tokens[owners >= 0]] = np.flatnonzero(owners >= 0)
    bounds = np.cumsum([0, *lengths], dtype=np.int32)
    arrays = {"bounds": bounds, "owners": owners, "tokens": tokens.ravel(), "slots": slots}
    tensors: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return Stream(lengths, **tensors)


def fill_rows(lengths: Sequence[int], *, narrow: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """Put the examples, longest first, into rows. A `narrow` row just fits its first, and any other fits the longest.

    For each width, two arrays of (rows, width): each slot's position in the stream, and its example or -1.
    """
    widths: list[int] = []
    rooms: list[int] = []
    ends = np.zeros(len(lengths), np.int64)  # counted along all rows
    row_ends = [0]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        row = next((row for row, room in enumerate(rooms) if room >= lengths[index]), len(rooms))
        if row == len(rooms):
            widths.append(widths[0] if row and not narrow else -(-lengths[index] // _WIDTH_STEP) * _WIDTH_STEP)
            rooms.append(widths[row])
            row_ends.append(row_ends[row] + widths[row])
        rooms[row] -= lengths[index]
        ends[index] = row_ends[row + 1] - rooms[row]
    positions, examples = np.arange(sum(lengths)), np.repeat(np.arange(len(lengths)), lengths)
    slots = positions + (ends - np.cumsum(lengths))[examples]
    tokens, owners = np.zeros(sum(widths), np.int64), np.full(sum(widths), -1)
    tokens[slots], owners[slots] = positions, examples
    counts = Counter(widths)
    cuts = np.cumsum([width * count for width, count in counts.items()])[:-1]
    parts = zip(counts, np.split(tokens, cuts), np.split(owners, cuts), strict=True)
    return [(own_tokens.reshape(-1, width), own_owners.reshape(-1, width)) for width, own_tokens, own_owners in parts]
