"""All-reduce gradients in buckets, each of which is sent as soon as an update's last backward pass has filled it.

In each update, every rank sends every bucket once, and all in the same order. Only the moment is a rank's own: what
its passes have not sent, for whatever reason, goes when they are over. So no rank waits for another in vain.
"""

import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from acctrain.parallel.group import ProcessGroup

_BUCKETS = 32  # No computation overlaps the last bucket, and each bucket adds a latency.
_LEAST_BYTES = 1 << 20


class Slot(NamedTuple):
    """A slot says where in a buffer a parameter's gradient is."""

    name: str
    parameter: Tensor
    view: Tensor
    size: int  # with padding


class Bucket(NamedTuple):
    """A bucket is a stretch of a gradient buffer, with the slots that lie in it."""

    values: Tensor
    slots: Sequence[Slot]


class Report(NamedTuple):
    """A report tells the other ranks how one rank's passes went."""

    filled: list[int] | None  # the buckets, in the order in which its last backward pass filled them
    late: list[str]  # the parameters that got more gradient after that pass had seemed done with them
    spoiled: bool  # whether it has sent buckets from passes that it then threw away


class OverlappedSum:
    """This all-reduces gradient buckets while the last backward pass is still running.

    A bucket's contents decide how its sum is rounded, so they follow from the model alone, and are the same after a
    resume. The order of the buckets changes no bit, and follows the previous update.
    """

    def __init__(self, group: ProcessGroup, buffers: Sequence[Bucket]) -> None:
        """Cut the buffers into buckets, and hook their parameters. Every rank must call it."""
        self._group = group
        self._channel = group.tensors
        most = max(sum(buffer.values.nbytes for buffer in buffers) // _BUCKETS, _LEAST_BYTES)
        self._buckets = [bucket for buffer in buffers for bucket in _cut(buffer, most)]
        self._order = list(range(len(self._buckets)))
        self._slots = {slot.name: slot for bucket in self._buckets for slot in bucket.slots}
        self._lock = threading.Lock()  # a GPU's hooks run in another thread, which can outlast a pass that failed
        # A node's hooks run after all of its parameter's, which may edit the gradient. It lasts only while it is held.
        self._nodes = {name: get_gradient_edge(slot.parameter).node for name, slot in self._slots.items()}
        self._hooks = [
            self._nodes[slot.name].register_hook(partial(self._accumulated, number, slot))
            for number, bucket in enumerate(self._buckets)
            for slot in bucket.slots
        ]
        self.begin()
        if group.device.type != "cpu":  # NCCL connects on first use, and blocks the host until all ranks have come
            with group.heartbeat.waiting():
                for bucket in self._buckets:
                    dist.all_reduce(bucket.values, group=self._channel)

    def begin(self) -> None:
        self._sent: list[Any] = []
        self._spoiled = False
        self.start_over()

    def start_over(self) -> None:
        """Prepare to repeat the passes. A bucket is summed in place, so one that has been sent spoils the update."""
        with self._lock:
            self._listening = False
            self._spoiled |= bool(self._sent)
            self._filled: list[int] | None = None
            self._open = [{slot.name for slot in bucket.slots} for bucket in self._buckets]

    def last_backward(self, loss: Tensor) -> None:
        self._listening = not self._spoiled
        self._filled = []
        loss.backward()
        self.send_the_rest()

    def send_the_rest(self) -> None:
        """Send the remaining buckets without waiting. Every rank must call it before it waits for another."""
        with self._lock:
            self._listening = False
            for number, bucket in enumerate(self._buckets):
                if self._open[number]:
                    for slot in bucket.slots:
                        self._seal(number, slot)
            self._send()

    def wait(self, dropped: Collection[str]) -> Report:
        """Wait for the buckets, and return this rank's report. With NCCL the device waits, and not the host.

        Call it after `send_the_rest`, and call `settle` next.
        """
        for work in self._sent:
            work.wait()
        self._late: dict[str, Tensor] = {}
        for name, slot in self._slots.items():
            if slot.parameter.grad is not None and name not in dropped:
                self._late[name] = slot.parameter.grad
            slot.parameter.grad = slot.view
        return Report(self._filled, list(self._late), self._spoiled)

    def settle(self, reports: Sequence[Report]) -> None:
        """Add the late gradients to the sum. Every rank must call it, with every rank's report."""
        for name in sorted({name for report in reports for name in report.late}):
            view = self._slots[name].view
            late = self._late.pop(name).to_dense().contiguous() if name in self._late else view.new_zeros(view.shape)
            with self._group.heartbeat.waiting():
                dist.all_reduce(late, group=self._channel)
            view.add_(late)
        orders = [report.filled for report in reports if report.filled is not None]
        places = [{number: place for place, number in enumerate(order)} for order in orders]
        self._order.sort(key=lambda number: max((own.get(number, len(self._buckets)) for own in places), default=0))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _accumulated(self, number: int, slot: Slot, *_: object) -> None:
        with self._lock:
            if self._listening and slot.name in self._open[number]:
                self._seal(number, slot)
                if not self._open[number] and self._filled is not None:
                    self._filled.append(number)
                    self._send()

    def _seal(self, number: int, slot: Slot) -> None:
        """Take the view from the parameter, so that whatever comes later lands in a tensor of its own.

        That happens to a weight which several reentrant checkpoints share: each makes a backward pass of its own.
        """
        if slot.name not in self._open[number]:
            return
        if (gradient := slot.parameter.grad) is None:  # the loss has called `zero_grad`
            slot.view.zero_()
        elif gradient is not slot.view:
            slot.view.copy_(gradient.detach().to_dense())
        slot.parameter.grad = None
        self._open[number].remove(slot.name)

    def _send(self) -> None:
        # A step that is given up must know what it has sent. Only the main thread can be interrupted.
        is_main = threading.current_thread() is threading.main_thread()
        with self._group.interrupts.shielded() if is_main else nullcontext():
            for number in self._order[len(self._sent) :]:
                if self._open[number]:
                    break
                self._sent.append(dist.all_reduce(self._buckets[number].values, group=self._channel, async_op=True))


def _cut(buffer: Bucket, most_bytes: int) -> Iterator[Bucket]:
    """Cut a buffer into buckets from its end, where a backward pass usually begins."""
    start = stop = len(buffer.values)
    slots: list[Slot] = []
    for slot in reversed(buffer.slots):
        if slots and (stop - start + slot.size) * buffer.values.itemsize > most_bytes:
            yield Bucket(buffer.values[start:stop], slots)
            stop = start
            slots = []
        start -= slot.size
        slots.append(slot)
    yield Bucket(buffer.values[start:stop], slots)
