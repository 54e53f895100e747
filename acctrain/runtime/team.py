"""The processes of a job, and what they say to each other. Every process must call each collective here."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from time import monotonic
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor

from acctrain.errors import RunFailed, UsageError
from acctrain.runtime.connect import FOREVER
from acctrain.runtime.exchange import Exchange, make_exchange
from acctrain.runtime.interrupts import Interrupts

T = TypeVar("T")


class Team:
    """Talks over groups of its own, so that a collective which user code calls alone cannot pair up with ours."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.rank: int = accelerator.process_index
        self.size: int = accelerator.num_processes
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self.is_main = self.rank == 0
        # Accelerate's "cpu:0" compares unequal to "cpu", and some libraries refuse it.
        self.device = torch.device("cpu") if accelerator.device.type == "cpu" else accelerator.device
        self.interrupts = Interrupts()
        if self.size > 1:
            self.control, self.tensors, self._exchange = _channels(dist.group.WORLD, self.device.type)

        # What the watchdog reads.
        self.pulse = 0
        self.is_waiting = False
        self.is_patient = False
        self.seconds_waited = 0.0

    def share(self, value: T) -> T:
        """The main process's `value`."""
        self.pulse += 1
        if self.size == 1:
            return value
        box = [value]
        with self.waiting():
            dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on the main process alone. All get its result, or its refusal."""
        outcome: Any = None
        try:
            outcome = work() if self.is_main else None
        except UsageError as error:
            outcome = error
        outcome = self.share(outcome)
        if isinstance(outcome, UsageError):
            raise outcome
        return outcome

    def gather(self, value: T) -> list[T]:
        """Every process's `value`. Requests to pause travel along, so they reach the main process within a step."""
        self.pulse += 1
        if self.size == 1:
            return [value]
        with self.waiting():
            messages = self._exchange(pickle.dumps((value, self.interrupts.request)))
        values, requests = zip(*map(pickle.loads, messages), strict=True)
        for request in filter(None, requests):
            self.interrupts.ask(request)
        return list(values)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with the main process's."""
        if self.size == 1:
            return
        with self.waiting():
            for bucket in _buckets(tensors):
                flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
                dist.broadcast(flat.view(torch.uint8), src=0, group=self.control if flat.is_cpu else self.tensors)
                if not self.is_main:
                    for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                        tensor.copy_(values.view_as(tensor))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a wait for the others: however long it lasts, this process is not the one that hangs."""
        outermost, self.is_waiting, start = not self.is_waiting, True, monotonic()
        try:
            yield
        except (RuntimeError, EOFError, ConnectionError) as error:
            if isinstance(error, RuntimeError) and "gloo" not in str(error) and not isinstance(error, dist.DistError):
                raise
            raise RunFailed(
                "Another process of this job is gone: it may have been killed, as for lack of memory. "
                "The same command resumes from the last checkpoint."
            ) from error
        finally:
            self.pulse += 1
            if outermost:
                self.is_waiting = False
                self.seconds_waited += monotonic() - start

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Mark work that may rightly take any time, such as preparing data."""
        before, self.is_patient = self.is_patient, True
        try:
            yield
        finally:
            self.pulse += 1
            self.is_patient = before

    def new_store(self) -> dist.Store:
        """A key-value store that all processes see, and that a thread can use while another waits in a collective."""
        if self.size == 1:
            return dist.HashStore()
        return dist.PrefixStore(self.share(os.urandom(8).hex()), self.control.get_group_store().clone())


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
