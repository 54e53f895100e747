"""Compute digests of examples that stay the same from one job, and one library version, to the next."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch


def digest(value: Any) -> str:
    hasher = hashlib.blake2b(digest_size=12)
    for part in _parts(value):
        hasher.update(len(part).to_bytes(8, "little") + part)
    return hasher.hexdigest()


def _parts(value: Any) -> Iterator[bytes]:
    """Yield the bytes that stand for a value.

    An object of an unknown type yields none: its `repr` may hold an address.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | bytes | int | float):
        yield ascii(value).encode()
    elif isinstance(value, torch.Tensor):
        yield value.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, Mapping):
        yield from _parts(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        if all(type(item) is int for item in value):
            yield repr(list(value)).encode()
        else:
            for item in value:
                yield from _parts(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _parts([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield from _parts(array.tolist() if array.dtype.hasobject else array.tobytes())
