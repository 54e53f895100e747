"""The ranks of a job, and their collectives."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor

from acctrain.deadline.interrupts import Interrupts
from acctrain.errors import Abandoned, UsageError
from acctrain.launching.heartbeat import Heartbeat
from acctrain.parallel.connect import FOREVER
from acctrain.parallel.exchange import Exchange, make_exchange

T = TypeVar("T")


class ProcessGroup:
    """Talks over torch groups of its own, so that a collective which user code calls alone cannot pair up with ours."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.rank: int = accelerator.process_index
        self.size: int = accelerator.num_processes
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self.is_main = self.rank == 0
        # Accelerate's "cpu:0" compares unequal to "cpu", and some libraries refuse it.
        self.device = torch.device("cpu") if accelerator.device.type == "cpu" else accelerator.device
        self.interrupts = Interrupts()
        self.heartbeat = Heartbeat(self.rank, self.size)
        if self.size > 1:
            self.control, self.tensors, self._exchange = _channels(dist.group.WORLD, self.device.type)

    def broadcast(self, value: T) -> T:
        """Rank 0's `value`. Every rank must call it."""
        self.heartbeat.beat()
        if self.size == 1:
            return value
        box = [value]
        with self.heartbeat.waiting():
            dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone. Every rank must call it, and gets its result or its refusal."""
        outcome: Any = None
        try:
            outcome = work() if self.is_main else None
        except UsageError as error:
            outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, UsageError):
            raise outcome
        return outcome

    def all_gather(self, value: T) -> list[T]:
        """Each rank's `value`. Every rank must call it. Requests to pause travel along with it."""
        self.heartbeat.beat()
        if self.size == 1:
            return [value]
        with self.heartbeat.waiting():
            messages = self._exchange(pickle.dumps((value, self.interrupts.request)))
        values, requests = zip(*map(pickle.loads, messages), strict=True)
        for request in filter(None, requests):
            self.interrupts.ask(request)
        return list(values)

    def all_or_none(self, work: Callable[[], T]) -> T:
        """A part of an uninterruptible attempt that can be given up, by all ranks alike. Every rank must call it."""
        outcome = []
        with suppress(Abandoned):
            outcome = [self.interrupts.allow(work)]
        if not all(self.all_gather(bool(outcome))):
            raise Abandoned
        return outcome[0]

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with rank 0's. Every rank must call it."""
        if self.size == 1:
            return
        with self.heartbeat.waiting():
            for bucket in _buckets(tensors):
                flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
                dist.broadcast(flat.view(torch.uint8), src=0, group=self.control if flat.is_cpu else self.tensors)
                if not self.is_main:
                    for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                        tensor.copy_(values.view_as(tensor))

    def new_store(self) -> dist.Store:
        """A key-value store that a thread can use while another waits in a collective. Every rank must call it."""
        if self.size == 1:
            return dist.HashStore()
        return dist.PrefixStore(self.broadcast(os.urandom(8).hex()), self.control.get_group_store().clone())


@cache
def _channels(_world: object, device_type: str) -> tuple[Any, Any, Exchange]:
    """A group for objects and one for tensors. Objects go over gloo, which never makes the host wait for a GPU."""
    control = dist.new_group(backend="gloo", timeout=FOREVER)
    return control, control if device_type == "cpu" else dist.new_group(timeout=FOREVER), make_exchange(control)


def _buckets(tensors: Iterable[Tensor], most_bytes: int = 64 << 20) -> Iterator[list[Tensor]]:
    """Groups of like tensors, each small enough to copy."""
    open_buckets: dict[object, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        if tensor.numel():
            bucket, size = open_buckets.pop(kind := (tensor.dtype, tensor.device), ([], 0))
            bucket.append(tensor.detach())
            if size + tensor.nbytes >= most_bytes:
                yield bucket
            else:
                open_buckets[kind] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in open_buckets.values())
