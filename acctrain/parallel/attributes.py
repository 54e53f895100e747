"""Save and restore the state that modules keep outside their `state_dict`, as in `self.calls += 1`."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor, nn

from acctrain.parallel.group import ProcessGroup
from acctrain.shards import checksum, is_dense, map_tensors
from acctrain.weights import Weights

# transformers sets this flag once it has added hooks. They are neither saved nor undone, so neither is the flag.
_HOOKED = "_output_capturing_hooks_installed"
_INTERNAL = frozenset({*vars(nn.Module()), _HOOKED})
_SCALARS = (bool, int, float, str, type(None))
_MOST_BYTES = 1 << 20  # for each module; more is a cache

Changes = dict[str, dict[str, tuple[Any, bool, bool]]]
"""Changes hold, by module and attribute, the value on the CPU, whether it was on the device, and whether it was
changed in place."""


class Attributes:
    """This tracks the module attributes that have changed since the model was built.

    Only numbers, texts and small tensors are kept. A module's attributes are kept all or not at all, since one may
    describe another, as a cache's length does.
    """

    def __init__(self, weights: Weights, group: ProcessGroup) -> None:
        self._modules = weights.modules
        self._group = group
        self._gathered: list[Changes] = []
        self._built = {
            path: {key: _signature(value) for key, value in _attributes(module).items()}
            for path, module in self._modules.items()
        }
        self._objects = {
            path: {key: value for key, value in _attributes(module).items() if _is_plain(value)}
            for path, module in self._modules.items()
        }

    def changes(self) -> Changes:
        found: Changes = {}
        for path, module in self._modules.items():
            built = self._built[path]
            objects = self._objects[path]
            changed = {key: value for key, value in _attributes(module).items() if built.get(key) != _signature(value)}
            if changed and _is_plain(changed):
                found[path] = {key: (*_on_cpu(value), value is objects.get(key)) for key, value in changed.items()}
        return found

    def apply(self, changes: Changes) -> None:
        """Set the changed attributes.

        One that was changed in place is restored in place, since a hook or a callback may hold it too.
        """
        for path in changes.keys() & self._modules.keys():
            for key, (value, on_device, in_place) in changes[path].items():
                value = copy.deepcopy(send_to_device(value, self._group.device) if on_device else value)
                target = self._objects[path].get(key) if in_place else None
                setattr(self._modules[path], key, _refilled(target, value))
                self._built[path].pop(key, None)

    def state_dict(self) -> dict[str, Any]:
        """Gather each rank's own attributes, such as the hidden state of its examples. Every rank must call it."""
        self._gathered = self._group.all_gather(self.changes())
        return {"attributes": self._gathered}

    def steady_state_dict(self) -> dict[str, Any] | None:
        """Return the last `state_dict` without a collective.

        Return None if this rank's attributes have changed since, because that cannot be undone.
        """
        is_steady = self._gathered and _signature(self._gathered[self._group.rank]) == _signature(self.changes())
        return {"attributes": self._gathered} if is_steady else None

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if ranks := saved["attributes"]:
            self.apply(ranks[self._group.rank if len(ranks) == self._group.size else 0])


def remember_attributes(owner: object) -> Callable[[], None]:
    """Return a function that restores an object's attributes and the plain ones' contents, and removes new ones."""
    slots = [getattr(owner, "__dict__", {})]
    if isinstance(owner, nn.Module):
        slots.append(owner._buffers)
    objects = [(slot, dict(slot)) for slot in slots if isinstance(slot, dict)]
    contents = [
        (value, map_tensors(lambda tensor: tensor.detach().clone(), value))
        for _, held in objects
        for key, value in held.items()
        if key not in _INTERNAL and _is_plain(value)
    ]

    def restore() -> None:
        for slot, held in objects:
            hooked: dict[str, Any] = {_HOOKED: True} if slot.get(_HOOKED) else {}
            slot.clear()
            slot.update(held | hooked)
        for target, value in contents:
            if _signature(target) != _signature(value):
                _refilled(target, value)

    return restore


def _attributes(module: nn.Module) -> dict[str, Any]:
    plain = {key: value for key, value in vars(module).items() if key not in _INTERNAL}
    return plain | {key: module._buffers[key] for key in module._non_persistent_buffers_set if key in module._buffers}


def _refilled(target: Any, value: Any) -> Any:
    """Return `target` filled with the contents of `value`, or `value` itself if `target` cannot hold them."""
    if type(target) is not type(value):
        return value
    if isinstance(value, dict):
        inner = {
            key: _refilled(target.get(key), item) if isinstance(item, dict | list) else item
            for key, item in value.items()
        }
        target.clear()
        target.update(inner)
    elif isinstance(value, list):
        target[:] = value
    elif isinstance(value, Tensor | np.ndarray) and target.shape == value.shape:
        memory: Any = target.data if isinstance(target, Tensor) else target
        memory[...] = value
    else:
        return value
    return target


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) is dict:
        value = [*value, *value.values()]
    if type(value) in (list, tuple) and len(value) <= _MOST_BYTES // 64:
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _size(leaf: Any) -> float:
    """Return a leaf's size in bytes, or infinity if it cannot be kept."""
    if type(leaf) in _SCALARS:
        return len(leaf) if isinstance(leaf, str) else 8
    plain_array = isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject
    plain_tensor = type(leaf) is Tensor and is_dense(leaf) and not leaf.is_meta
    return leaf.nbytes if plain_array or plain_tensor else float("inf")


def _is_plain(value: Any) -> bool:
    return sum(map(_size, _leaves(value))) <= _MOST_BYTES


def _signature(value: Any) -> list[Any]:
    def sign(leaf: Any) -> Any:
        if type(leaf) in _SCALARS:
            return leaf
        if _size(leaf) > _MOST_BYTES:
            return id(leaf)
        return (leaf.shape, checksum(leaf)) if isinstance(leaf, Tensor) else leaf.tobytes()

    return [*map(sign, _leaves(value))]


def _on_cpu(value: Any) -> tuple[Any, bool]:
    on_device = any(isinstance(leaf, Tensor) and not leaf.is_cpu for leaf in _leaves(value))
    return recursively_apply(lambda tensor: tensor.detach().to("cpu", copy=True), value), on_device
