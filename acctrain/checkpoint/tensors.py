"""Nested tensors on their way to a checkpoint's files and back."""

from itertools import count
from typing import Any

import torch
from torch import Tensor

from acctrain.checkpoint import tensor_files
from acctrain.shards import Blocks, is_distributed, local, map_tensors

_SHARD = "__shard__"  # the key under which a rank's rows of a distributed tensor stand


class Snapshots:
    """Copies on the CPU that training cannot change. Their memory is reused: fresh pages cost more than a copy."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}

    def take(self, tree: Any, copied: bool) -> Any:
        numbers = count()

        def snapshot(tensor: Tensor) -> Any:
            part = local(tensor)
            if part.is_sparse:
                part = part.to("cpu", copy=True)
            elif copied or not part.is_cpu or part.untyped_storage().nbytes() > part.nbytes:
                buffer = self._buffers.get(number := next(numbers))
                if buffer is None or (buffer.shape, buffer.dtype) != (part.shape, part.dtype):
                    buffer = self._buffers[number] = torch.empty(part.shape, dtype=part.dtype)
                part = buffer.copy_(part)
            return {_SHARD: _in_blocks(part)} if is_distributed(tensor) else part

        return map_tensors(snapshot, tree)


def _in_blocks(part: Tensor) -> list[Tensor]:
    """Of rows, each small enough for a file, so that no reader has to join what it does not need."""
    return list(part.split(max(tensor_files.MOST_BYTES * len(part) // max(part.nbytes, 1), 1)))


def _listed(shard: Tensor | list[Tensor]) -> list[Tensor]:
    return shard if isinstance(shard, list) else [shard]  # format 1 has one block for each rank


def join_ranks(trees: list[Any]) -> Any:
    """One tree from those of all ranks, with `Blocks` wherever each held some rows."""
    first = trees[0]
    if type(first) is not dict:
        return first
    if _SHARD in first:
        return Blocks(block for tree in trees for block in _listed(tree[_SHARD]))
    return {key: join_ranks([tree[key] for tree in trees if key in tree]) for key in first}
