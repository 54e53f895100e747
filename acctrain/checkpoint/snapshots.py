"""The state as it was at one step, while it is being written."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acctrain import memory
from acctrain.checkpoint.tensors import as_saved
from acctrain.shards import is_dense, local, map_tensors

_SHARE = 0.1  # of a machine's memory, that copies may take unasked
_NEVER_EDITED = {"best"}  # Better weights replace this entry whole, and it is on the host, so it needs no copy.


class Snapshot(NamedTuple):
    tree: dict[str, Any]
    await_arrival: Callable[[], None] = lambda: None
    """For the thread that reads the tree."""


def copy_is_modest(size: int, device: torch.device, local_processes: int) -> bool:
    """Beside a GPU the host's memory is idle. On a CPU, the copy would nearly double what training needs."""
    size *= local_processes
    if device.type != "cpu":
        return 2 * size <= memory.free_bytes() * 3 // 4  # torch rounds pinned blocks up to powers of two
    return size <= min(memory.total_bytes() * _SHARE, memory.free_bytes() / 2)


def in_place(tree: Mapping[str, Any]) -> Snapshot:
    """For a save that training waits for. The tensors leave their device a file at a time."""
    return Snapshot(map_tensors(_part_of, dict(tree)))


def _part_of(tensor: Tensor) -> Any:
    part = local(tensor)
    return as_saved(tensor, part if _is_plain(part) else part.to("cpu", copy=True))


class Snapshots:
    """Copies on the CPU that training cannot change. Their memory is reused: fresh pages cost more than a copy."""

    def __init__(self, device: torch.device, steady: Collection[str]) -> None:
        """No pass changes the entries named in `steady`, so a GPU copies them during the next step's passes."""
        self._device, self._steady = device, steady
        self._buffers: dict[int, Tensor] = {}
        self._module: Any = torch.get_device_module(device)
        has_streams = device.type != "cpu" and hasattr(self._module, "Stream")
        self._side = self._module.Stream(device) if has_streams else None
        self._copied: Any = None  # the event after the last copy

    def reserve(self, tree: Mapping[str, Any]) -> None:
        numbers = count()

        def fault_in(tensor: Tensor) -> None:
            if _is_plain(part := local(tensor)):
                self._room(next(numbers), part).zero_()

        map_tensors(fault_in, {name: one for name, one in tree.items() if name not in _NEVER_EDITED})

    def take(self, tree: Mapping[str, Any]) -> Snapshot:
        """It makes neither the host nor the device wait. Call `fence` before the steady entries change."""
        numbers, sources, later = count(), list[Tensor](), list[tuple[Tensor, Tensor]]()

        def copy(tensor: Tensor, is_steady: bool) -> Any:
            if not _is_plain(part := local(tensor)):
                return as_saved(tensor, part.to("cpu", copy=True))
            room = self._room(next(numbers), part)
            if self._side and is_steady and not part.is_cpu:
                later.append((room, part))
                sources.append(part)
            else:
                room.copy_(part, non_blocking=self._side is not None)
            return as_saved(tensor, room)

        copies = {
            name: map_tensors(_part_of if name in _NEVER_EDITED else partial(copy, is_steady=name in self._steady), one)
            for name, one in tree.items()
        }
        if not self._side:
            return Snapshot(copies)
        self._side.wait_stream(self._module.current_stream(self._device))
        with self._module.stream(self._side):
            for room, part in later:
                room.copy_(part, non_blocking=True)
        self._copied = copied = self._side.record_event()

        def await_arrival() -> None:
            copied.synchronize()
            sources.clear()  # until now, their memory could not be given to other tensors

        return Snapshot(copies, await_arrival)

    def fence(self) -> None:
        """Whatever is queued on the device from now on runs after the copies. The host does not wait."""
        if self._copied:
            self._module.current_stream(self._device).wait_event(self._copied)
            self._copied = None

    def _room(self, number: int, part: Tensor) -> Tensor:
        room = self._buffers.get(number)
        if room is None or (room.shape, room.dtype) != (part.shape, part.dtype):
            pinned = self._side is not None and not part.is_cpu
            room = self._buffers[number] = torch.empty(part.shape, dtype=part.dtype, pin_memory=pinned)
        return room


def _is_plain(tensor: Tensor) -> bool:
    """Any other may be pickled, with its device and the whole of its storage."""
    return type(tensor) is Tensor and is_dense(tensor)
