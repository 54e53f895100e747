"""Move weights into memory that forked workers share, and read them consistently."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from acctrain.shards import laid_out_like
from acctrain.weights import Weights, optimized, renormed_tables, sparse_tables


def share_memory(weights: list[Tensor], optimizers: list[torch.optim.Optimizer]) -> list[Tensor]:
    """Share the weights and the optimizers' state, step counts included. Return those tensors."""
    tensors = list(weights)
    for optimizer in optimizers:
        _create_state(optimizer)
        tensors += [
            value for state in optimizer.state.values() for value in state.values() if isinstance(value, Tensor)
        ]
    for tensor in tensors:
        if tensor.numel():
            # An anonymous mapping has no name, so nothing is left behind however the processes end.
            memory = torch.frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=tensor.dtype)
            tensor.data = laid_out_like(memory, tensor).copy_(tensor.detach())
    return tensors


def unshare(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.data = tensor.detach().clone()


class SharedTensors:
    """This keeps tensors in shared memory when a forward pass replaces a buffer, or a parameter's `data`."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._buffers = weights.buffers()
        self._tensors = [(tensor, tensor.data, tensor.data_ptr()) for tensor in weights.saved().values()]
        self._memory = {name: buffer.data for name, buffer in self._buffers.items()}

    def publish_parameters(self) -> None:
        """Copy each tensor whose `data` has been replaced into its shared memory, and point it there again."""
        for tensor, memory, address in self._tensors:
            if tensor.data_ptr() != address and _fits(tensor, memory):
                tensor.data = memory.copy_(tensor.data)

    def publish_buffers(self) -> None:
        if not self._buffers:
            return
        for name, buffer in self._weights.buffers().items():
            shared = self._buffers.get(name, buffer)
            if buffer is not shared and _fits(buffer, shared):
                shared.data.copy_(buffer.data)
                self._weights.set_buffer(name, shared)

    def unshared_buffers(self) -> dict[str, Tensor]:
        """Return the buffers that are new, or no longer fit their shared memory."""
        return {
            name: buffer.detach()
            for name, buffer in self._weights.buffers().items()
            if name not in self._memory or not _fits(buffer, self._memory[name])
        }


def _fits(tensor: Tensor, memory: Tensor) -> bool:
    return tensor.shape == memory.shape and tensor.dtype == memory.dtype


class GuardedWeights:
    """This is a worker's private copy of the weights, which it reads under the lock.

    The parameters themselves stay the same objects, and only point at the copy or at the shared memory in turn. Each
    update thus steps on the gradient that this worker has just computed: there is no hand-over that could go stale.
    """

    def __init__(self, weights: Weights, lock: Any) -> None:
        self._lock = lock
        tables = sparse_tables(weights.model)
        for table in tables:  # too large to copy for each update, so the lock guards each look-up instead
            table.forward = self._guarded(table.forward)  # type: ignore[method-assign]
        in_place = {table.weight for table in tables}
        self._parameters = [p for p in weights.parameters.values() if p.requires_grad and p not in in_place]
        self._shared = [parameter.data for parameter in self._parameters]
        self._private = [shared.clone() for shared in self._shared]
        renormed = {table.weight for table in renormed_tables(weights.model).values()}
        self._edited = {number for number, parameter in enumerate(self._parameters) if parameter in renormed}

    @contextmanager
    def private_copy(self, *, check: bool) -> Iterator[None]:
        """Run passes on a fresh copy of the weights.

        Their edits reach the shared weights once a `check` has seen them.
        """
        with self._lock:
            for private, shared in zip(self._private, self._shared, strict=True):
                private.copy_(shared)
        self._point_at(self._private)
        watched = range(len(self._private)) if check else self._edited
        before = {number: self._private[number].clone() for number in watched}
        yield
        for number, old in before.items():
            new = self._parameters[number].data
            if not torch.equal(new, old):
                self._edited.add(number)
                with self._lock:
                    shared = self._shared[number]
                    shared.copy_(torch.where(shared == old, new, shared + (new - old)))
        self._point_at(self._shared)

    def _point_at(self, values: list[Tensor]) -> None:
        for parameter, value in zip(self._parameters, values, strict=True):
            parameter.data = value

    def _guarded(self, forward: Any) -> Any:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                return forward(*args, **kwargs)

        return guarded


def _create_state(optimizer: torch.optim.Optimizer) -> None:
    """Make an optimizer create its state by an empty step. Otherwise each worker's first step would make its own."""
    fresh = [p for p in optimized(optimizer) if p.requires_grad and not optimizer.state.get(p)]
    for parameter in optimized(optimizer):
        parameter.grad = None
    for parameter in fresh:
        parameter.grad = torch.zeros_like(parameter)
    rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    optimizer.step()
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    for parameter in fresh:
        parameter.grad = None
        for value in optimizer.state[parameter].values():
            if isinstance(value, Tensor):
                value.zero_()
