"""This module handles what a branch depends on besides its arguments: its modules' attributes, and random numbers."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_buffers", "_non_persistent_buffers_set"}
_SCALARS = (type(None), bool, int, float, str)


class CannotParallelize(Exception):
    """Workers would not give the plain loop's result. The message completes "because ..."."""


def attributes(module: nn.Module) -> tuple[dict[str, Any], list[Any]]:
    """Return a module's plain data (mode, buffers, numbers, lists), which each call sends, and its other objects."""
    plain = {}
    others = []
    for name, value in vars(module).items():
        if name not in _BOOKKEEPING:
            if _is_plain(value):
                plain[name] = value
            else:
                others.append(value)
    return plain, others


def _is_plain(value: Any, depth: int = 3) -> bool:
    if type(value) in (list, tuple, set, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        return depth > 0 and all(_is_plain(item, depth - 1) for item in items)
    return type(value) in _SCALARS or isinstance(value, Tensor)


def same_objects(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return list(map(id, these)) == list(map(id, those))


def is_ordinary(tensor: Tensor) -> bool:
    """Return whether a tensor is only its bytes, unlike one that is sharded, lazy or on another device."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and not (tensor.is_quantized or tensor.is_nested)


def peek_seeds(branches: int) -> list[int]:
    """Return a seed for each branch, without advancing the default generator.

    A branch's random numbers are then the same wherever and whenever it runs.
    """
    return torch.randint(2**62, (branches,), generator=torch.default_generator.clone_state(), device="cpu").tolist()


def consume_seeds(branches: int) -> None:
    """Advance the default generator past the seeds. Skip it if no branch drew a number, as a plain loop would."""
    torch.randint(2**62, (branches,), device="cpu")


def run_seeded(branches: Iterable[nn.Module], seeds: list[int], args: Any, kwargs: Any) -> tuple[list[Any], bool]:
    """Return each branch's output under its own seed, and whether any drew a random number."""
    generator = torch.default_generator
    original = generator.get_state()
    outputs = []
    used_rng = False
    try:
        for branch, seed in zip(branches, seeds, strict=True):
            fresh = generator.manual_seed(seed).get_state()
            outputs.append(branch(*args, **kwargs))
            used_rng = used_rng or not torch.equal(fresh, generator.get_state())
    finally:
        generator.set_state(original)
    return outputs, used_rng
