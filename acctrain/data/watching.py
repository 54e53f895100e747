"""Detect whether code that runs between two updates, such as a callback, has changed the next batch's sources."""

import gc
import logging
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

_MOST_OBJECTS = 3000
# Of a container larger than these, only the items at the batch's own indices are looked at.
_FEW_ITEMS = 256
_FEW_NUMBERS = 8192
_VALUES = {bool, int, float, str, bytes, type(None)}


def snapshot(sources: Iterable[Any], indices: Sequence[int], skipping: Any) -> list[Any] | None:
    """Describe all that can be reached from `sources`, but not through `skipping`. Return None if that is too much.

    It follows attributes, containers, closures, and the globals that the user's functions name.
    """
    found: list[Any] = []
    seen = {id(skipping): skipping}  # Holding each keeps its id from being used again.
    waiting = deque(sources)
    indices = list(indices)
    while waiting and len(seen) <= _MOST_OBJECTS:
        value = waiting.popleft()
        if type(value) in _VALUES:
            found.append(value)
        elif type(value) in (list, tuple) and len(value) <= _FEW_NUMBERS and _VALUES.issuperset(map(type, value)):
            found.append(tuple(value))
        elif id(value) not in seen:
            seen[id(value)] = value
            found.append(id(value))
            if isinstance(value, Subset):  # Its dataset knows the batch by other indices.
                indices += [int(value.indices[index]) for index in _within(indices, value)]
            if (parts := _parts(value, indices)) is None:
                return None
            waiting.extend(parts)
    return None if waiting else found


def _parts(value: Any, indices: Sequence[int]) -> Iterable[Any] | None:
    """Return what to look at in a value, or None if it is large and the batch may come from any part of it."""
    match value:
        case Tensor():
            return [value.is_inference() or value._version, _bytes_of(value, indices)]
        case np.generic():
            return [value.tobytes()]
        case np.ndarray():
            return [(value if value.size <= _FEW_NUMBERS else value[_within(indices, value)]).tobytes()]
        case list() | tuple() if len(value) > _FEW_ITEMS:
            return [len(value), *(value[index] for index in _within(indices, value))]
        case dict() if len(value) > _FEW_ITEMS and any(index in value for index in indices):
            return [len(value), *map(value.get, indices)]
        case dict() | set() | deque() if len(value) > _FEW_ITEMS:
            items = (*value, *value.values()) if isinstance(value, dict) else tuple(value)
            return [items] if len(items) <= _FEW_NUMBERS else None
        case FunctionType():
            return [*(value.__closure__ or ()), *(_globals_named(value) if _is_user_module(value.__module__) else ())]
        case type():
            return [*vars(value).values(), *value.__bases__] if _is_user_module(value.__module__) else []
        case ModuleType() | logging.Logger():
            return []
    return gc.get_referents(value)


def _bytes_of(tensor: Tensor, indices: Sequence[int]) -> bytes:
    """Return the values of a tensor on the host, since an edit through `.data` leaves its version as it was."""
    if not (type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided):
        return b""
    part = tensor.detach() if tensor.numel() <= _FEW_NUMBERS else tensor.detach()[_within(indices, tensor)]
    return part.flatten().clone().view(torch.uint8).numpy().tobytes()


def _within(indices: Sequence[int], values: Any) -> list[int]:
    return [index for index in indices if index < len(values)]


def _globals_named(function: FunctionType) -> Iterator[Any]:
    """Yield the globals that a function names, in its own module and in any module of the user's that it names."""
    names = _names(function.__code__)
    for value in map(function.__globals__.get, names):
        yield value
        if isinstance(value, ModuleType) and _is_user_module(value.__name__):
            yield from map(vars(value).get, names)


@cache
def _names(code: CodeType) -> list[str]:
    inner = [name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part)]
    return [*code.co_names, *inner]


@cache
def _is_user_module(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = file.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))
    return not (is_installed or package == "acctrain" or package in sys.stdlib_module_names)
