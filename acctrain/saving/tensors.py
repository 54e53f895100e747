"""Nested tensors on their way to a checkpoint's files and back, sharded or not."""

import copy
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from acctrain.core.weights import local

_SHARD = "__shard__"  # the key under which a process's rows of a sharded tensor stand


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """A deep copy, with each tensor in a dict, list or tuple replaced."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) is dict:
        return {key: map_tensors(function, value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_tensors(function, value) for value in tree)
    return copy.deepcopy(tree)


class Snapshots:
    """Copies on the CPU that training cannot change. Their memory is reused: fresh pages cost more than a copy."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}

    def take(self, tree: Any, *, copied: bool) -> Any:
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
            return {_SHARD: part} if hasattr(tensor, "to_local") else part

        return map_tensors(snapshot, tree)


class Shards(list[Tensor]):
    """A saved tensor, in the blocks of rows that its processes held."""

    def rows(self, start: int, stop: int) -> Tensor:
        blocks, offset = [], 0
        for block in self:
            blocks.append(block[max(start - offset, 0) : max(stop - offset, 0)])
            offset += len(block)
        return torch.cat(blocks)


def read_tree(checkpoint: Path) -> dict[str, Any]:
    """The saved dict, memory-mapped, with `Shards` wherever a tensor was sharded."""
    files = sorted(checkpoint.glob("rank-*.pt"))
    return _join([torch.load(file, map_location="cpu", mmap=True, weights_only=False) for file in files])


def restore(target: Tensor, saved: Tensor | Shards) -> Tensor:
    """Fill `target` with its part of `saved`, however either is sharded."""
    part, start = local(target), 0
    if mesh := getattr(target, "device_mesh", None):
        start = -(-len(target) // mesh.size()) * mesh.get_local_rank()
    elif isinstance(saved, Tensor):
        part.copy_(saved)
        return target
    part.copy_((saved if isinstance(saved, Shards) else Shards([saved])).rows(start, start + len(part)))
    return target


def _join(trees: list[Any]) -> Any:
    first = trees[0]
    if type(first) is not dict:
        return first
    if _SHARD in first:
        return Shards(tree[_SHARD] for tree in trees)
    return {key: _join([tree[key] for tree in trees if key in tree]) for key in first}
