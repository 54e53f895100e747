"""All-reduce between CPU processes on one machine, through shared memory rather than gloo's sockets."""

import mmap
import os
from contextlib import suppress

import torch

from acctrain.parallel.group import ProcessGroup

_CHUNK = 1 << 16  # elements; a chunk stays in the cache between its sum and its copies


class SharedSum:
    """This is an all-reduce in which each rank sums one slice of all ranks' buffers, and writes it back to them all."""

    def __init__(self, group: ProcessGroup, buffers: list[torch.Tensor]) -> None:
        self._group = group
        self.own = buffers[group.rank]
        slices = [buffer.tensor_split(group.size)[group.rank].split(_CHUNK) for buffer in buffers]
        self._chunks = list(zip(*slices, strict=True))

    @staticmethod
    def create(group: ProcessGroup, size: int, dtype: torch.dtype) -> "SharedSum | None":
        """Return a shared sum, or None unless every rank can map every other's memory. Every rank must call it."""
        length = size * dtype.itemsize
        if (
            group.device.type != "cpu"
            or group.local_size != group.size
            or not length
            or not hasattr(os, "memfd_create")
        ):
            return None
        # Memory without a name is not bound by the size of /dev/shm, and cannot outlive the job.
        name = group.broadcast(f"acctrain-{os.urandom(8).hex()}")
        with open(os.memfd_create(name), "r+b") as own:
            own.truncate(length)
            buffers = []
            with suppress(OSError):
                for path in group.all_gather(f"/proc/{os.getpid()}/fd/{own.fileno()}"):
                    if name in os.readlink(path):  # in another container, the same number is another process
                        with open(path, "r+b") as file:
                            buffers.append(torch.frombuffer(mmap.mmap(file.fileno(), length), dtype=dtype))
            return SharedSum(group, buffers) if all(group.all_gather(len(buffers) == group.size)) else None

    def sum(self) -> None:
        """Sum the ranks' buffers in place. Every rank must call it."""
        self._group.all_gather(None)
        for first, *others in self._chunks:
            for other in others:
                first.add_(other)
            for other in others:
                other.copy_(first)
        self._group.all_gather(None)
