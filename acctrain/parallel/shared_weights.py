"""Moving weights into memory that forked workers share, and reading them consistently."""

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
    """A forward pass may replace a buffer, or a parameter's `data`, which would leave the shared memory behind."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._buffers = weights, weights.buffers()
        self._tensors = [(tensor, tensor.data, tensor.data_ptr()) for tensor in weights.saved().values()]
        self._memory = {name: buffer.data for name, buffer in self._buffers.items()}

    def publish_parameters(self) -> None:
        """Write each replacement into the shared memory, and go back to that."""
        for tensor, memory, address in self._tensors:
            if tensor.data_ptr() != address and _fits(tensor, memory):
                tensor.data = memory.copy_(tensor.data)

    def publish_buffers(self) -> None:
        for name, buffer in self._weights.buffers().items() if self._buffers else ():
            if buffer is not (shared := self._buffers.get(name, buffer)) and _fits(buffer, shared):
                shared.data.copy_(buffer.data)
                self._weights.set_buffer(name, shared)

    def unshared_buffers(self) -> dict[str, Tensor]:
        """Those that are new, or no longer fit their memory."""
        return {
            name: buffer.detach()
            for name, buffer in self._weights.buffers().items()
            if name not in self._memory or not _fits(buffer, self._memory[name])
        }


def _fits(tensor: Tensor, memory: Tensor) -> bool:
    return tensor.shape == memory.shape and tensor.dtype == memory.dtype


class GuardedWeights:
    """A worker's private copy of the weights, read under the lock.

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
        """What the passes do to the copy is done to the shared weights too, once a `check` has seen them edit it."""
        with self._lock:
            for private, shared in zip(self._private, self._shared, strict=True):
                private.copy_(shared)
        self._point_at(self._private)
        before = {
            number: self._private[number].clone() for number in (range(len(self._private)) if check else self._edited)
        }
        yield
        for number, old in before.items():
            if not torch.equal(new := self._parameters[number].data, old):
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
    """Optimizers make their state in the first step, which would leave each worker its own. So take an empty step."""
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
