"""Moving weights into memory that forked workers share, and reading them consistently."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from acctrain.weights import Weights, laid_out_like, optimized, sparse_tables


def share_memory(weights: list[Tensor], optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Share the weights and the optimizer's state, step counts included. Return those tensors."""
    _create_state(optimizer)
    state = [value for values in optimizer.state.values() for value in values.values() if isinstance(value, Tensor)]
    tensors = weights + state
    for tensor in tensors:
        if tensor.numel():
            # An anonymous mapping has no name, so nothing is left behind however the processes end.
            memory = torch.frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=tensor.dtype)
            tensor.data = laid_out_like(memory, tensor).copy_(tensor.detach())
    return tensors


def unshare(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.data = tensor.detach().clone()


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

    @contextmanager
    def private_copy(self) -> Iterator[None]:
        with self._lock:
            for private, shared in zip(self._private, self._shared, strict=True):
                private.copy_(shared)
        self._point_at(self._private)
        yield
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
    for group in optimizer.param_groups:
        group["lr"] = 0.0  # the schedule sets it for each update
    optimizer.step()
    for parameter in fresh:
        parameter.grad = None
        for value in optimizer.state[parameter].values():
            if isinstance(value, Tensor):
                value.zero_()
