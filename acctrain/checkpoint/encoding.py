"""Nested state as JSON, with its tensors set aside. Decoding builds only the types that are named here.

A value that JSON lacks is an object whose key "$" names its kind, as in {"$": "tuple", "value": [1, 2]}.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

KIND = "$"

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered dict": OrderedDict, "counter": Counter}
_TEXTS: dict[str, Any] = {"float": float, "complex": complex, "path": PosixPath}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_NAMES = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS | _TEXTS).items()}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def encode(value: Any, store: Callable[[Tensor], Any], pickle: Callable[[Any], Any]) -> Any:
    """`store` takes each dense tensor, and `pickle` each object of another kind. Both return a reference to it."""

    def tagged(kind: str, inner: Any, **more: Any) -> dict[str, Any]:
        return {KIND: kind, "value": inner, **more}

    def pairs(mapping: Any) -> list[Any]:
        return [[walk(key), walk(item)] for key, item in mapping.items()]

    def walk(value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return [walk(item) for item in value]
        if kind is dict and KIND not in value and all(type(key) is str for key in value):
            return {key: walk(item) for key, item in value.items()}
        if (name := _NAMES.get(kind, "")) in _SEQUENCES:
            return tagged(name, [walk(item) for item in value])
        if name in _MAPPINGS:  # a module's `state_dict` has its versions as an attribute
            return tagged(name, pairs(value), attributes=walk(dict(getattr(value, "__dict__", {}))))
        if name in _TEXTS:
            return tagged(name, str(value))
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return tagged("default dict", pairs(value), factory=value.default_factory.__name__)
        if kind is deque:
            return tagged("deque", walk(list(value)), most=value.maxlen)
        if kind is bytes:
            return tagged("bytes", base64.b64encode(value).decode())
        if kind is torch.dtype:
            return tagged("dtype", str(value))
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcUSMm":
            raw = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
            shape = list(value.shape) if kind is np.ndarray else None
            return tagged("array", store(raw), dtype=value.dtype.str, shape=shape)
        return (kind is Tensor and of_tensor(value)) or tagged("pickled", pickle(value))

    def of_tensor(tensor: Tensor) -> dict[str, Any] | None:
        if tensor.is_quantized or tensor.is_nested or tensor.is_meta:
            return None
        if tensor.layout == torch.sparse_coo:
            tensor = tensor.coalesce()
            return tagged("sparse", walk([tensor.indices(), tensor.values(), list(tensor.shape)]))
        if tensor.layout != torch.strided:
            return None
        if tensor.is_complex():
            return tagged("complex tensor", store(torch.view_as_real(tensor.resolve_conj())))
        return tagged("tensor", store(tensor))

    return walk(value)


def decode(encoded: Any, fetch: Callable[[Any], Tensor], unpickle: Callable[[Any], Any]) -> Any:
    def walk(node: Any) -> Any:
        if isinstance(node, list):
            return [walk(item) for item in node]
        if not isinstance(node, dict):
            return node
        if KIND not in node:
            return {key: walk(item) for key, item in node.items()}
        kind, value = node[KIND], node["value"]
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](walk(value))
        if kind in _MAPPINGS:
            mapping = _MAPPINGS[kind](dict(walk(value)))
            getattr(mapping, "__dict__", {}).update(walk(node["attributes"]))
            return mapping
        match kind:
            case "tensor":
                return fetch(value)
            case "complex tensor":
                return torch.view_as_complex(fetch(value).clone())
            case "sparse":
                return torch.sparse_coo_tensor(*walk(value), check_invariants=True).coalesce()
            case "array":
                array = np.frombuffer(bytearray(fetch(value).numpy()), node["dtype"])
                return array[0] if node["shape"] is None else array.reshape(node["shape"])
            case "default dict":
                return defaultdict(_FACTORIES[node["factory"]], walk(value))
            case "deque":
                return deque(walk(value), node["most"])
            case "bytes":
                return base64.b64decode(value)
            case "dtype":
                return _DTYPES[value]
            case "pickled":
                return unpickle(value)
        return _TEXTS[kind](value)

    return walk(encoded)
