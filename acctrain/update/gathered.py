"""The values of a `Gather`, from each pass to the dataset's order."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acctrain.errors import UsageError
from acctrain.shards import map_tensors


class Piece(NamedTuple):
    """The values that one pass has gathered, with the place of each in the dataset."""

    places: list[int]
    values: Tensor | list[Any]


def piece_of(name: str, values: Any, places: list[int]) -> Piece:
    """Return a copy of a `Gather`'s values on the CPU.

    Values that are not one for each example stay together, at the first example's place.
    """
    if isinstance(values, list | tuple) or getattr(getattr(values, "dtype", None), "kind", "") in ("U", "O"):
        values = map_tensors(_on_cpu, list(values))
    else:
        try:
            values = _on_cpu(torch.atleast_1d(torch.as_tensor(values)))
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(
                f"Gather {name!r} holds a {type(values).__name__}. It takes a tensor with a row for each example, or a "
                "list with an item for each."
            ) from None
    return Piece(places if len(values) == len(places) else places[:1] * len(values), values)


def in_order(pieces: Sequence[Piece]) -> Tensor | list[Any]:
    """Return the values in the dataset's order: as one tensor if they are numbers of one shape, or else a list."""
    order = torch.tensor([place for piece in pieces for place in piece.places], dtype=torch.int64).argsort(stable=True)
    if not any(isinstance(item, Tensor) and item.ndim for _, own in pieces if isinstance(own, list) for item in own):
        with suppress(TypeError, ValueError, RuntimeError):
            tensors = [torch.as_tensor(piece.values) for piece in pieces]
            if len({tensor.shape[1:] for tensor in tensors}) == 1:
                return torch.cat(tensors)[order]
    items = [item for piece in pieces for item in piece.values]
    return [items[number] for number in order.tolist()]


def _on_cpu(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.dtype in (torch.bfloat16, torch.float16) else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True)
