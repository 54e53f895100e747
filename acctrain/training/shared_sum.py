"""An all-reduce for CPU processes on one machine, through shared memory rather than gloo's sockets."""

import mmap
import os
from contextlib import suppress

import torch

from acctrain.runtime.team import Team

_CHUNK = 1 << 16  # elements; a chunk stays in the cache between its sum and its copies


class SharedSum:
    """Each process sums one slice of everybody's buffers, and writes the result back to all of them."""

    def __init__(self, team: Team, buffers: list[torch.Tensor]) -> None:
        self._team = team
        self.own = buffers[team.rank]
        slices = [buffer.tensor_split(team.size)[team.rank].split(_CHUNK) for buffer in buffers]
        self._chunks = list(zip(*slices, strict=True))

    @staticmethod
    def create(team: Team, size: int, dtype: torch.dtype) -> "SharedSum | None":
        """None unless every process can map every other's memory. Every process must call it."""
        length = size * dtype.itemsize
        if team.device.type != "cpu" or team.local_size != team.size or not length or not hasattr(os, "memfd_create"):
            return None
        # Memory without a name is not bound by the size of /dev/shm, and cannot outlive the job.
        name = team.share(f"acctrain-{os.urandom(8).hex()}")
        with open(os.memfd_create(name), "r+b") as own:
            own.truncate(length)
            buffers = []
            with suppress(OSError):
                for path in team.gather(f"/proc/{os.getpid()}/fd/{own.fileno()}"):
                    if name in os.readlink(path):  # in another container, the same number is another process
                        with open(path, "r+b") as file:
                            buffers.append(torch.frombuffer(mmap.mmap(file.fileno(), length), dtype=dtype))
            return SharedSum(team, buffers) if all(team.gather(len(buffers) == team.size)) else None

    def sum(self) -> None:
        """Every process must call it."""
        self._team.gather(None)
        for first, *others in self._chunks:
            for other in others:
                first.add_(other)
            for other in others:
                other.copy_(first)
        self._team.gather(None)
