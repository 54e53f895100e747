"""Work with tensors, whether a rank holds all of one or only some of its rows."""

import copy
import ctypes
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from acctrain.errors import UsageError

_LOW_BITS = 2**64 - 1
_GRID_WIDTH = 1021  # A prime, so that a weight's rows seldom fall on the same columns.


def is_distributed(tensor: Tensor) -> bool:
    """Return whether a tensor is a DTensor, of which each rank holds some rows."""
    return hasattr(tensor, "to_local")


def is_dense(tensor: Tensor) -> bool:
    """Return whether a tensor is an ordinary array of numbers: not sparse, nested or quantized."""
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor, detached."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Tensor) -> Tensor:
    """Return all ranks' parts of a tensor together, detached. Every rank must call it."""
    tensor = tensor.detach()
    if not is_distributed(tensor):
        return tensor
    distributed: Any = tensor  # an offloaded one is on the CPU, and its collectives are not
    return distributed.to(distributed.device_mesh.device_type).full_tensor().to(tensor.device)


def sharded_like(tensor: Tensor, other: Any) -> Tensor:
    """Return `tensor` on the device of `other`, and sharded as `other` is if that is distributed."""
    if not is_distributed(other):
        return tensor.to(other.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.to(other.device), other.device_mesh, other.placements, src_data_rank=None)


def with_local(like: Any, part: Tensor) -> Tensor:
    """Wrap `part`, without a copy, as this rank's rows of a tensor sharded as `like` is.

    If it is not, return `part`.
    """
    if not is_distributed(like):
        return part
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def first_row(tensor: Tensor) -> int:
    """Return the row at which this rank's part of a tensor starts."""
    mesh = getattr(tensor, "device_mesh", None)  # its last dimension is that of the shards
    return own_rows(len(tensor), mesh.get_coordinate()[-1], mesh.shape[-1]).start if mesh else 0


def own_rows(rows: int, shard: int, shards: int) -> slice:
    """Return the rows that FSDP gives to one shard."""
    size = -(-rows // shards)
    return slice(shard * size, (shard + 1) * size)


class Blocks(list[Tensor]):
    """This list holds one tensor, in the blocks of rows that several ranks held."""

    def rows(self, start: int, stop: int) -> Tensor:
        parts = []
        offset = 0
        for block in self:
            parts.append(block[max(start - offset, 0) : max(stop - offset, 0)])
            offset += len(block)
        return torch.cat(parts)


def fill(target: Tensor, values: Tensor | Blocks) -> Tensor:
    """Copy this rank's part of `values` into `target`, however either is split."""
    part = local(target)
    start = first_row(target)
    if isinstance(values, Tensor) and not is_distributed(target):
        part.copy_(values)
        return target
    blocks = values if isinstance(values, Blocks) else Blocks([values])
    part.copy_(blocks.rows(start, start + len(part)))
    return target


def refilled(target: Tensor | None, values: Tensor | Blocks) -> Tensor:
    """Fill `target` and return it, or return a copy of `values` if a buffer is new or has changed its shape or kind."""
    if isinstance(values, Tensor) and (
        target is None or (target.shape, target.is_floating_point()) != (values.shape, values.is_floating_point())
    ):
        return values.to(target.device if target is not None else "cpu", copy=True)
    assert target is not None
    return fill(target, values)


def laid_out_like(memory: Tensor, tensor: Tensor) -> Tensor:
    """Return a view of flat `memory` with the shape and strides of `tensor`, which fused optimizers need to match."""
    return memory.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())


def raw_bytes(tensor: Tensor) -> memoryview:
    return memoryview(_as_bytes(tensor).cpu().numpy().data)


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = local(tensor).to_dense().resolve_conj().resolve_neg().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a lone element may have any stride


def replace_data(tensor: Tensor, values: Tensor) -> None:
    """Do `tensor.data = values`, but between any devices and kinds of tensor. Tied tensors stay tied."""
    if isinstance(tensor, torch.nn.Parameter):
        values = torch.nn.Parameter(values, tensor.requires_grad)
    vars(values).update(vars(tensor) | vars(values))
    torch.utils.swap_tensors(tensor, values)


def checksum(tensor: Tensor) -> int:
    """Return a cheap, exact digest of a tensor's bits and their order. It is the same on every device."""
    return checksums_of([tensor])[0]


def checksums_of(tensors: Iterable[Tensor]) -> list[int]:
    """Return the checksum of each tensor, with one wait for their device."""
    sums = [_sums_of_words(tensor) for tensor in tensors]
    pairs = torch.stack([one.to(sums[0].device) for one in sums]).tolist() if sums else []
    return [(by_place << 64) | (total & _LOW_BITS) for total, by_place in pairs]


def joint_checksum(checksums: Mapping[str, int]) -> list[int]:
    """Return a digest of named tensors: the sum of all their words, and a hash that depends on their places too."""
    total = sum(ctypes.c_int64(one & _LOW_BITS).value for one in checksums.values())
    return [total, xxhash.xxh3_64_intdigest(repr(sorted(checksums.items())).encode())]


def same_weights(recorded: Sequence[int | None], joint: Sequence[int]) -> bool:
    """Compare two joint checksums, on the parts that the first has."""
    return all(old in (None, new) for old, new in zip(recorded, joint, strict=True))


def _sums_of_words(tensor: Tensor) -> Tensor:
    """Return the sum of a tensor's 64-bit words, and their sum weighted by place, as in Fletcher's checksum."""
    raw = _as_bytes(tensor)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    word_bytes = len(raw) // 8 * 8
    words = raw[:word_bytes].view(torch.int64)
    tail = raw[word_bytes:].long()
    # Weighting the sums of a grid's rows and columns spares an array of weights as large as the tensor.
    gridded = len(words) // _GRID_WIDTH * _GRID_WIDTH
    grid = words[:gridded].view(-1, _GRID_WIDTH)
    rest = torch.cat([words[gridded:], tail])
    rows = grid.sum(1)
    parts = torch.cat([rows, grid.sum(0), rest])
    places = torch.arange(1, len(parts) + 1, device=parts.device)
    return torch.stack([rows.sum() + rest.sum(), (parts * (2 * places * places + 1)).sum()])


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Return a deep copy of `tree`, with `function` applied to each tensor in a dict, list or tuple."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) is dict:
        return {key: map_tensors(function, value) for key, value in tree.items()}
    if type(tree) is OrderedDict:
        ordered = copy.copy(tree)  # with the versions that a module's `state_dict` carries
        ordered.update(map_tensors(function, dict(tree)))
        return ordered
    if type(tree) in (list, tuple):
        return type(tree)(map_tensors(function, value) for value in tree)
    copies: dict[int, Any] = {}
    copied = copy.deepcopy(tree, copies)
    if any(isinstance(inner, Tensor) and is_distributed(inner) for inner in copies.values()):
        raise UsageError(
            f"The state to checkpoint holds a sharded tensor inside a {type(tree).__name__}, where only one process's "
            "part of it would be saved. Let state_dict return it in a dict, a list or a tuple."
        )
    return copied
