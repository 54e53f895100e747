"""A step's gradients: summed over micro-batches and processes, and divided once, by the optimizer's step."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from acctrain.core.weights import laid_out_like, local, sparse_tables
from acctrain.runtime.team import Team
from acctrain.training.learner import Learner
from acctrain.training.shared_sum import SharedSum

_ALIGNMENT = 16
_FEW = 1 << 14  # values; below this, the number of calls matters more than their speed


class Gradients:
    """Those of one process, or of a sharded model, where FSDP does the reducing."""

    def __init__(self, learner: Learner) -> None:
        self._parameters = list(learner.parameters.values())

    def reset(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def reduce(self) -> float:
        """Sum over the processes, and return this process's part of the squared norm. Every process must call it."""
        return squared_norm([p for p in self._parameters if p.grad is not None])

    def unused(self) -> frozenset[int]:
        """The parameters that this process's backward passes did not reach."""
        return frozenset()

    def drop(self, unused: frozenset[int]) -> None:
        """Take the gradient from parameters that no process used, so that the optimizer passes them over."""
        for number in unused:
            self._parameters[number].grad = None

    def close(self) -> None:
        Gradients.reset(self)


class SummedGradients(Gradients):
    """Those of replicas. They are views of one buffer, which one collective sums.

    Unlike under DDP, no collective hides in a forward or backward pass. A process may thus run any number of passes,
    leave parameters unused, or start again after running out of memory, and nobody waits for it in vain.
    """

    def __init__(self, learner: Learner, team: Team) -> None:
        super().__init__(learner)
        self._team = team
        self._sparse = [table.weight for table in sparse_tables(learner.model)]
        self._trainable: list[bool] = []
        self._views: dict[int, Tensor] = {}
        self._buffers: list[tuple[Tensor, SharedSum | None]] = []
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._used: set[int] = set()
        self.reset()

    def reset(self) -> None:
        if (trainable := [parameter.requires_grad for parameter in self._parameters]) != self._trainable:
            self._trainable = trainable  # a callback may freeze or thaw layers
            self._allocate()
        self._used.clear()
        for buffer, _ in self._buffers:
            buffer.zero_()
        for number, parameter in enumerate(self._parameters):
            if parameter.grad is not (view := self._views.get(number)):
                parameter.grad = view

    def reduce(self) -> float:
        with self._team.waiting():
            for buffer, shared in self._buffers:
                if shared:
                    shared.sum()
                else:
                    dist.all_reduce(buffer, group=self._team.tensors)
            for weight in self._sparse:
                self._sum_sparse(weight)
            # All hold the same sum now, so each measures a slice of it.
            slices = [buffer.tensor_split(self._team.size)[self._team.rank] for buffer, _ in self._buffers]
            total = _sum_of_squares(slices)
        if self._team.is_main:
            total += squared_norm([weight for weight in self._sparse if weight.grad is not None])
        return total

    def unused(self) -> frozenset[int]:
        return frozenset(self._views.keys() - self._used)

    def close(self) -> None:
        super().close()
        for hook in self._hooks:
            hook.remove()
        self._views, self._buffers, self._hooks = {}, [], []

    def _allocate(self) -> None:
        self.close()
        sparse = set(self._sparse)
        dense = {number: p for number, p in enumerate(self._parameters) if p.requires_grad and p not in sparse}
        for dtype in dict.fromkeys(parameter.dtype for parameter in dense.values()):
            members = {number: parameter for number, parameter in dense.items() if parameter.dtype == dtype}
            sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in members.values()]
            shared = SharedSum.create(self._team, sum(sizes), dtype)
            buffer = shared.own if shared else torch.empty(sum(sizes), dtype=dtype, device=self._team.device)
            self._buffers.append((buffer, shared))
            for (number, parameter), room in zip(members.items(), buffer.split(sizes), strict=True):
                self._views[number] = laid_out_like(room, parameter)
                self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._mark_used, number)))

    def _mark_used(self, number: int, _parameter: Tensor) -> None:
        self._used.add(number)

    def _sum_sparse(self, weight: Tensor) -> None:
        own = None if weight.grad is None else weight.grad.to_sparse(1).coalesce().cpu()
        parts = self._team.gather(None if own is None else (own.indices().numpy(), own.values().float().numpy()))
        if found := [part for part in parts if part is not None]:
            rows = torch.cat([torch.from_numpy(rows) for rows, _ in found], dim=1)
            values = torch.cat([torch.from_numpy(values) for _, values in found])
            weight.grad = (
                torch.sparse_coo_tensor(rows, values, weight.shape, check_invariants=False).to(weight).coalesce()
            )


def squared_norm(parameters: Sequence[Tensor]) -> float:
    """Of the parameters' gradients. Reading it is the step's wait for the device."""
    values = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            values.append(parameter.grad.values())
        elif gradient is not None:
            values.append(gradient if type(gradient) is Tensor else local(gradient))
    return _sum_of_squares(values)


def _sum_of_squares(tensors: list[Tensor]) -> float:
    if not tensors:
        return 0.0
    if not tensors[0].is_cpu or sum(map(Tensor.numel, tensors)) < _FEW:
        norms = torch._foreach_norm([tensor if tensor.itemsize >= 4 else tensor.float() for tensor in tensors])
        return sum(norm * norm for norm in torch.stack(norms).tolist())
    total = 0.0
    for tensor in tensors:  # on a CPU, `dot` is several times faster than `norm`
        flat = tensor.reshape(-1) if tensor.itemsize >= 4 else tensor.reshape(-1).float()
        total += abs(torch.vdot(flat, flat).item())
    return total
