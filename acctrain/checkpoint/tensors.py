"""Mark a rank's shards in a tree of tensors for saving, and join the ranks' trees after loading."""

from typing import Any

from torch import Tensor

from acctrain.checkpoint import tensor_files
from acctrain.shards import Blocks, is_distributed

_SHARD = "__shard__"  # the key under which a rank's rows of a distributed tensor stand


def as_saved(tensor: Tensor, part: Tensor) -> Any:
    """Return what stands for `tensor` in this rank's file, given the values of its local part."""
    return {_SHARD: _in_blocks(part)} if is_distributed(tensor) else part


def _in_blocks(part: Tensor) -> list[Tensor]:
    """Split a shard into blocks of rows that each fit a file, so that no reader has to join what it does not need."""
    rows = tensor_files.MOST_BYTES * len(part) // max(part.nbytes, 1)
    return list(part.split(max(rows, 1)))


def _listed(shard: Tensor | list[Tensor]) -> list[Tensor]:
    return shard if isinstance(shard, list) else [shard]  # format 1 has one block for each rank


def join_ranks(trees: list[Any]) -> Any:
    """Join the trees of all ranks into one, with `Blocks` wherever each held some rows."""
    first = trees[0]
    if type(first) is not dict:
        return first
    if _SHARD in first:
        return Blocks(block for tree in trees for block in _listed(tree[_SHARD]))
    return {key: join_ranks([tree[key] for tree in trees if key in tree]) for key in first}
