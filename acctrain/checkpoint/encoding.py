"""Encode nested state as JSON, with its tensors set aside. Decoding builds only the types that are named here.

A value that JSON lacks is an object whose key "$" names its kind, as in {"$": "tuple", "value": [1, 2]}.
"""

import base64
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
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set, Counter)} | {"": None}
_CONTAINERS = {list, deque, defaultdict, *_SEQUENCES.values(), *_MAPPINGS.values()}
_PLAIN_ARRAYS = "biufcUSMm"  # NumPy's kinds that hold no object
_NAMES = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS | _TEXTS).items()}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class _Cycle(Exception):
    """The value that is being encoded contains itself."""


class Encoder:
    """An encoder turns one value into JSON. A repeated object is written once, and then named by its number."""

    def __init__(self, store: Callable[[Tensor], Any], pickle: Callable[[Any], Any]) -> None:
        """Hand each dense tensor to `store`, and each object of another kind to `pickle`. Both return a reference."""
        self._store = store
        self._pickle = pickle
        self._numbers: dict[int, int | None] = {}  # by id; None while the object is being written
        self._written: list[Any] = []  # held, so that no id is used again

    def encode(self, value: Any) -> Any:
        try:
            return self._walk(value)
        except _Cycle:
            return _tagged("pickled", self._pickle(value))

    def _walk(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, str) or (kind in (int, float) and abs(value) < 2**1023):
            return value
        if id(value) in self._numbers:
            if (number := self._numbers[id(value)]) is None:
                raise _Cycle
            return _tagged("same", number)
        self._numbers[id(value)] = None
        node = self._container(value) if kind in _CONTAINERS else self._leaf(value)
        self._numbers[id(value)] = len(self._written)
        self._written.append(value)
        return node

    def _container(self, value: Any) -> Any:
        kind = type(value)
        walk = self._walk
        if kind is list:
            return [walk(item) for item in value]
        if kind is dict and KIND not in value and all(type(key) is str for key in value):
            return {key: walk(item) for key, item in value.items()}
        if kind is deque:
            return _tagged("deque", [walk(item) for item in value], most=value.maxlen)
        if _NAMES.get(kind) in _SEQUENCES:
            return _tagged(_NAMES[kind], [walk(item) for item in value])
        if kind is defaultdict and value.default_factory not in _FACTORIES.values():
            return self._leaf(value)
        pairs = [[walk(key), walk(item)] for key, item in value.items()]
        if kind is defaultdict:
            return _tagged("default dict", pairs, factory=getattr(value.default_factory, "__name__", ""))
        # A module's `state_dict` has its versions as an attribute.
        return _tagged(_NAMES[kind], pairs, attributes=walk(dict(getattr(value, "__dict__", {}))))

    def _leaf(self, value: Any) -> Any:
        kind = type(value)
        if _NAMES.get(kind) in _TEXTS:
            return _tagged(_NAMES[kind], str(value))
        if kind is int:
            return _tagged("int", hex(value))
        if kind is bytes:
            return _tagged("bytes", base64.b64encode(value).decode())
        if kind is torch.dtype:
            return _tagged("dtype", str(value))
        if isinstance(value, np.generic) and value.dtype.kind in _PLAIN_ARRAYS:
            array = np.asarray(value)
            return _tagged("numpy", base64.b64encode(array.tobytes()).decode(), dtype=array.dtype.str)
        if kind is np.ndarray and value.dtype.kind in _PLAIN_ARRAYS and value.itemsize:
            raw = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
            return _tagged("array", self._store(raw), dtype=value.dtype.str, shape=list(value.shape))
        if kind is Tensor and not (value.is_quantized or value.is_nested or value.is_meta):
            tensor = value.detach()
            flags = {"requires_grad": True} if value.requires_grad else {}
            if tensor.layout == torch.sparse_coo:
                tensor = tensor.coalesce()
                parts = [self._walk(part) for part in (tensor.indices(), tensor.values())]
                return _tagged("sparse", parts, shape=list(tensor.shape), **flags)
            if tensor.layout == torch.strided and tensor.is_complex():
                return _tagged("complex tensor", self._store(torch.view_as_real(tensor.resolve_conj())), **flags)
            if tensor.layout == torch.strided:
                return _tagged("tensor", self._store(tensor), **flags)
        return _tagged("pickled", self._pickle(value))


def _tagged(kind: str, value: Any, **more: Any) -> dict[str, Any]:
    return {KIND: kind, "value": value, **more}


class Decoder:
    """A decoder rebuilds one value from the JSON that an `Encoder` made."""

    def __init__(self, fetch: Callable[[Any], Tensor], unpickle: Callable[[Any], Any]) -> None:
        self._fetch = fetch
        self._unpickle = unpickle
        self._built: list[Any] = []  # in the order in which the encoder numbered them

    def decode(self, node: Any) -> Any:
        value: Any
        if isinstance(node, list):
            value = [self.decode(item) for item in node]
        elif not isinstance(node, dict):
            return node
        elif KIND not in node:
            value = {key: self.decode(item) for key, item in node.items()}
        elif node[KIND] == "same":
            return self._built[node["value"]]
        else:
            value = self._tagged(node[KIND], node["value"], node)
            if node.get("requires_grad"):
                value.requires_grad_()
        self._built.append(value)
        return value

    def _tagged(self, kind: str, value: Any, node: dict[str, Any]) -> Any:
        if kind in _SEQUENCES:
            return _SEQUENCES[kind]([self.decode(item) for item in value])
        if kind in _MAPPINGS or kind == "default dict":
            items = {self.decode(key): self.decode(item) for key, item in value}
            if kind == "default dict":
                return defaultdict(_FACTORIES[node["factory"]], items)
            mapping = _MAPPINGS[kind](items)
            getattr(mapping, "__dict__", {}).update(self.decode(node["attributes"]))
            return mapping
        match kind:
            case "tensor":
                return self._fetch(value)
            case "complex tensor":
                return torch.view_as_complex(self._fetch(value).clone())
            case "sparse":
                indices, values = map(self.decode, value)
                return torch.sparse_coo_tensor(indices, values, node["shape"], check_invariants=True).coalesce()
            case "array":
                return np.frombuffer(bytearray(self._fetch(value).numpy()), node["dtype"]).reshape(node["shape"])
            case "numpy":
                return np.frombuffer(base64.b64decode(value), node["dtype"])[0]
            case "deque":
                return deque(map(self.decode, value), node["most"])
            case "int":
                return int(value, 16)
            case "bytes":
                return base64.b64decode(value)
            case "dtype":
                return _DTYPES[value]
            case "pickled":
                return self._unpickle(value)
        return _TEXTS[kind](value)
