"""Provide the ranks of a job, and their collectives."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor

from acctrain.deadline.interrupts import Interrupts
from acctrain.deadline.lockstep import watching
from acctrain.errors import Abandoned, UsageError
from acctrain.launching.heartbeat import Heartbeat
from acctrain.parallel.collectives import Collectives, blocks_on_failure, tensor_group
from acctrain.parallel.connect import FOREVER
from acctrain.parallel.devices import name_device, refuse_shared_devices
from acctrain.parallel.exchange import Exchange, make_exchange

T = TypeVar("T")
_BUCKET_BYTES = 64 << 20


class ProcessGroup:
    """A process group holds the ranks of a job, and runs collectives between them.

    It has torch groups of its own, so that a collective which user code calls alone cannot pair up with ours.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.rank: int = accelerator.process_index
        self.size: int = accelerator.num_processes
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self.is_main = self.rank == 0
        # Accelerate's "cpu:0" compares unequal to "cpu", and some libraries refuse it.
        self.device = torch.device("cpu") if accelerator.device.type == "cpu" else accelerator.device
        self.blocks_on_failure = self.size > 1 and blocks_on_failure()
        self.reset()
        if self.size > 1:
            self.control, self._exchange = _control(dist.group.WORLD)
        if self.blocks_on_failure:
            _barriers(dist.group.WORLD)
            refuse_shared_devices(self.all_gather(name_device(self.device)))

    def reset(self) -> None:
        """Forget the signals and the failure of the job that has ended."""
        self.interrupts = Interrupts()
        self.heartbeat = Heartbeat(self.rank, self.size)
        self.collectives = Collectives(self.device, self.heartbeat)

    @property
    def tensors(self) -> Any:
        """Return the torch group for gradients and weights. Every rank must ask for it."""
        return tensor_group(dist.group.WORLD)

    def barrier(self) -> None:
        """Wait for all ranks, apart from the other collectives. A rank that calls it alone is named as stuck."""
        if self.size > 1:
            dist.barrier(_barriers(dist.group.WORLD) if self.blocks_on_failure else None)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Let the other ranks enter only once rank 0 has left."""
        if not self.is_main:
            self.barrier()
        yield
        if self.is_main:
            self.barrier()

    def broadcast(self, value: T) -> T:
        """Return rank 0's `value`. Every rank must call it."""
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
        """Return each rank's `value`. Every rank must call it. Requests to pause travel along with it."""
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
        """Run `work` interruptibly, and raise `Abandoned` on all ranks if any gives it up.

        Every rank must call it, within an attempt that is otherwise uninterruptible.
        """
        outcome = []
        with suppress(Abandoned):
            outcome = [self.interrupts.allow(work)]
        if not all(self.all_gather(bool(outcome))):
            raise Abandoned
        return outcome[0]

    def all_or_cut_short(self, passes: Callable[[], T]) -> T:
        """Run passes that hold collectives. Their generation stops once overdue, and all ranks raise `Abandoned`.

        Every rank must call it, within an attempt that is uninterruptible.
        """
        with watching(self.interrupts) as watch:
            result = passes()
        if any(self.all_gather(watch.has_stopped)):
            raise Abandoned
        return result

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with rank 0's. Every rank must call it."""
        if self.size == 1:
            return
        for bucket in _buckets(tensors):
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
            with self.heartbeat.waiting():
                dist.broadcast(flat.view(torch.uint8), src=0, group=self.control if flat.is_cpu else self.tensors)
            if not self.is_main:
                for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                    tensor.copy_(values.view_as(tensor))
                self.collectives.note_write()

    def new_store(self) -> dist.Store:
        """Return a key-value store that a thread can use while another waits in a collective.

        Every rank must call it.
        """
        if self.size == 1:
            return dist.HashStore()
        return dist.PrefixStore(self.broadcast(os.urandom(8).hex()), self.control.get_group_store().clone())


@cache
def _control(_world: object) -> tuple[Any, Exchange]:
    """Return the group and the exchange for Python objects.

    They use gloo, which never makes the host wait for a GPU.
    """
    control = dist.new_group(backend="gloo", timeout=FOREVER)
    return control, make_exchange(control)


@cache
def _barriers(_world: object) -> Any:
    return dist.new_group(backend="gloo", timeout=FOREVER)


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Yield buckets of tensors of one type and device, each small enough to copy."""
    open_buckets: dict[object, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        if tensor.numel():
            kind = tensor.dtype, tensor.device
            bucket, size = open_buckets.pop(kind, ([], 0))
            bucket.append(tensor.detach())
            if size + tensor.nbytes >= _BUCKET_BYTES:
                yield bucket
            else:
                open_buckets[kind] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in open_buckets.values())
