"""Running torch code on fake tensors: large ones have a size but no memory.

Unlike with torch's `FakeTensorMode`, small ones are real, and any tensor can be read. So code that branches on values
runs too.
"""

import mmap
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from acctrain.shards import is_dense

_LARGE = 1 << 15  # A tensor with this many elements is faked.
_CPU = torch.device("cpu")


class FakeTensors(TorchDispatchMode):
    """Skips each operation on a large tensor, which then gives zeros. `held` counts the bytes they would take."""

    def __init__(self, before_zeros: Callable[[], None] = lambda: None) -> None:
        """Start counting from 0. `before_zeros` is called once, before the first result that is not real."""
        super().__init__()
        self._before_zeros = cache(before_zeros)
        self.held = self.peak = 0
        self._counted: set[int] = set()  # These are the ids of the storages in `held`.
        self._casts: dict[int, int] = {}  # These are the bytes of those that hold a weight in another type.
        self._zeros = mmap.mmap(-1, 1)
        self._known: dict[str, Any] = {}  # Results on the meta device are slow to work out.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if op is torch.ops.aten.empty_like.default and tensors[0].is_meta and kwargs.get("device") == _CPU:
            return self._like(op(*args, **kwargs | {"device": tensors[0].device}))
        is_view = op.is_view or torch.Tag.inplace_view in op.tags or op is torch.ops.aten._unsafe_view.default
        if is_view or (kwargs.get("device") or _CPU).type != "cpu" or not all(map(_is_plain, tensors)):
            return op(*args, **kwargs)
        is_large = any(map(self._is_large, tensors))
        if written := list(_written(op, args, kwargs)):
            if not (is_large or any(id(tensor.untyped_storage()) in self._counted for tensor in written)):
                return op(*args, **kwargs)
            self._before_zeros()
            for storage in (tensor.untyped_storage() for tensor in written if self._is_large(tensor)):
                # It has no pages yet, as NumPy's, or is a mapped file that would be copied.
                if not storage.resizable():
                    self._count(storage)
            if all(result.alias_info for result in op._schema.returns):
                return (written[0] if len(written) == 1 else tuple(written)) if op._schema.returns else None
        # Small tensors can give a large one, as a weight's gradient. That is looked into once the job has any.
        if is_large or self._counted or _asks_for_much(args, kwargs):
            shapes = self._shapes(op, args, kwargs)
            results = [leaf for leaf in tree_leaves(shapes) if isinstance(leaf, Tensor)]
            if results and (is_large or any(map(self._is_large, results))):
                made = tree_map_only(Tensor, self._like, shapes)
                if op is torch.ops.aten._to_copy.default and isinstance(args[0], torch.nn.Parameter):
                    self._casts[id(made.untyped_storage())] = made.nbytes
                return made
        return op(*args, **kwargs)

    @property
    def casts(self) -> int:
        """The part of `held` that is casts of weights, as autocast makes them."""
        return sum(self._casts.values())

    def _is_large(self, tensor: Tensor) -> bool:
        """Return whether a tensor is to be faked. Indices and masks keep their values."""
        if tensor.numel() < _LARGE:
            return False
        return (
            tensor.is_floating_point() or tensor.dtype == torch.uint8 or id(tensor.untyped_storage()) in self._counted
        )

    def _shapes(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return an operation's results on the meta device, or None if they depend on the values."""
        key = repr((op, tree_map_only(Tensor, lambda one: (one.shape, one.stride(), one.dtype), (args, kwargs))))
        if key not in self._known:
            args, kwargs = tree_map(_on_meta, (args, kwargs))
            if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
                kwargs["device"] = torch.device("meta")
            try:
                self._known[key] = op(*args, **kwargs)
            except (NotImplementedError, RuntimeError):  # The result depends on the values.
                self._known[key] = None
        return self._known[key]

    def _like(self, shape: Tensor) -> Tensor:
        """Return zeros of this shape and layout, which take no memory if they are many."""
        self._before_zeros()
        size = shape.untyped_storage().nbytes()
        if shape.numel() < _LARGE:
            return torch.empty_strided(shape.shape, shape.stride(), dtype=shape.dtype).zero_()
        if size > len(self._zeros):  # Pages that are only read are all one and the same.
            self._zeros = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        storage = torch.frombuffer(self._zeros, dtype=torch.uint8, count=size).untyped_storage()
        self._count(storage)
        return torch.empty(0, dtype=shape.dtype).set_(storage, 0, shape.shape, shape.stride())

    def _count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._counted:
            self._counted.add(id(storage))
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._release, id(storage), storage.nbytes())

    def _release(self, storage: int, size: int) -> None:
        self._counted.discard(storage)
        self._casts.pop(storage, None)
        self.held -= size


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and is_dense(tensor)


def _asks_for_much(args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the arguments are those of a call such as `zeros(shape)`, for a large tensor."""
    if "device" not in kwargs:
        return False
    sizes = next((one for one in args if isinstance(one, list) and all(isinstance(size, int) for size in one)), [])
    dtype = kwargs.get("dtype") or (args[0].dtype if args and isinstance(args[0], Tensor) else torch.float32)
    return torch.Size(sizes).numel() >= _LARGE and (dtype.is_floating_point or dtype == torch.uint8)


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for place, argument in enumerate(op._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            given = args[place] if place < len(args) else kwargs.get(argument.name)
            yield from (leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor))


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return None if isinstance(value, torch.Generator) else value
