"""Hold the state as it was at one step, while it is being written."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acctrain import memory
from acctrain.checkpoint.tensors import as_saved
from acctrain.shards import is_dense, local, map_tensors

_MEMORY_SHARE = 0.1  # the share of a machine's memory that copies may take by default
_NEVER_EDITED = {"best"}  # Better weights replace this entry whole, and it is on the host, so it needs no copy.


class Snapshot(NamedTuple):
    """A snapshot is the tree of state that one checkpoint is written from."""

    tree: dict[str, Any]
    await_arrival: Callable[[], None] = lambda: None
    """The thread that reads the tree calls this first, to wait for the copies from the device."""


def copy_is_modest(size: int, device: torch.device, local_processes: int) -> bool:
    """Return whether the host has memory to spare for a copy of `size` bytes in each local process.

    Beside a GPU the host's memory is idle. On a CPU, the copy would nearly double what training needs.
    """
    size *= local_processes
    if device.type != "cpu":
        return 2 * size <= memory.free_bytes() * 3 // 4  # torch rounds pinned blocks up to powers of two
    return size <= min(memory.total_bytes() * _MEMORY_SHARE, memory.free_bytes() / 2)


def in_place(tree: Mapping[str, Any]) -> Snapshot:
    """Return a snapshot without copies, for a save that training waits for. Tensors leave the device file by file."""
    return Snapshot(map_tensors(_part_of, dict(tree)))


def _part_of(tensor: Tensor) -> Any:
    part = local(tensor)
    return as_saved(tensor, part if _is_plain(part) else part.to("cpu", copy=True))


class Snapshots:
    """This copies the state to the CPU, where training cannot change it.

    The memory is reused, since fresh pages cost more than a copy.
    """

    def __init__(self, device: torch.device, steady: Collection[str]) -> None:
        """Name in `steady` the entries that no pass changes: a GPU copies them during the next step's passes."""
        self._device = device
        self._steady = steady
        self._buffers: dict[int, Tensor] = {}
        self._module: Any = torch.get_device_module(device)
        has_streams = device.type != "cpu" and hasattr(self._module, "Stream")
        self._side_stream = self._module.Stream(device) if has_streams else None
        self._copied: Any = None  # the event after the last copy

    def reserve(self, tree: Mapping[str, Any]) -> None:
        numbers = count()

        def fault_in(tensor: Tensor) -> None:
            part = local(tensor)
            if _is_plain(part):
                self._buffer_for(next(numbers), part).zero_()

        map_tensors(fault_in, {name: one for name, one in tree.items() if name not in _NEVER_EDITED})

    def take(self, tree: Mapping[str, Any]) -> Snapshot:
        """Copy the state without making the host or the device wait. Call `fence` before the steady entries change."""
        numbers = count()
        sources: list[Tensor] = []
        later: list[tuple[Tensor, Tensor]] = []

        def copy(tensor: Tensor, is_steady: bool) -> Any:
            part = local(tensor)
            if not _is_plain(part):
                return as_saved(tensor, part.to("cpu", copy=True))
            buffer = self._buffer_for(next(numbers), part)
            if self._side_stream and is_steady and not part.is_cpu:
                later.append((buffer, part))
                sources.append(part)
            else:
                buffer.copy_(part, non_blocking=self._side_stream is not None)
            return as_saved(tensor, buffer)

        copies = {
            name: map_tensors(_part_of if name in _NEVER_EDITED else partial(copy, is_steady=name in self._steady), one)
            for name, one in tree.items()
        }
        if not self._side_stream:
            return Snapshot(copies)
        self._side_stream.wait_stream(self._module.current_stream(self._device))
        with self._module.stream(self._side_stream):
            for buffer, part in later:
                buffer.copy_(part, non_blocking=True)
        self._copied = copied = self._side_stream.record_event()

        def await_arrival() -> None:
            copied.synchronize()
            sources.clear()  # until now, their memory could not be given to other tensors

        return Snapshot(copies, await_arrival)

    def fence(self) -> None:
        """Make whatever is queued on the device from now on run after the copies. The host does not wait."""
        if self._copied:
            self._module.current_stream(self._device).wait_event(self._copied)
            self._copied = None

    def _buffer_for(self, number: int, part: Tensor) -> Tensor:
        buffer = self._buffers.get(number)
        if buffer is None or (buffer.shape, buffer.dtype) != (part.shape, part.dtype):
            pinned = self._side_stream is not None and not part.is_cpu
            buffer = self._buffers[number] = torch.empty(part.shape, dtype=part.dtype, pin_memory=pinned)
        return buffer


def _is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor is an ordinary dense one. Any other may be pickled, with its device and whole storage."""
    return type(tensor) is Tensor and is_dense(tensor)
