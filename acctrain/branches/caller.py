"""This module is the caller's side of a call: it distributes the branches, and joins the workers' graphs to its own."""

import itertools
import weakref
from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from acctrain.branches.pool import Pool
from acctrain.branches.state import CannotParallelize, attributes, is_ordinary
from acctrain.branches.transport import TensorTable
from acctrain.branches.worker import BackwardRequest, Failure, ForwardReply, ForwardRequest, Worker, differentiable
from acctrain.errors import UsageError


class WorkerGroup:
    """A group holds the workers of one `ParallelBranches`. Of n workers, worker w has the branches w, w + n..."""

    def __init__(self, branches: Sequence[nn.Module], size: int, inherited: list[Any]) -> None:
        self.inherited = inherited
        """These objects reached the workers by the fork alone. Once one is replaced, the group is out of date."""
        self.workers = [Worker(branches[w::size]) for w in range(size)]
        import_module("torch.fx.experimental.symbolic_shapes")  # Else each new worker's first backward pass would.
        self.pool = Pool(self.workers)
        self._calls = itertools.count()
        self._released: list[int] = []

    def forward(self, seeds: list[int], args: Any, kwargs: Any) -> tuple[list[Any], bool]:
        """Return what `run_seeded` would. If it raises `CannotParallelize` instead, it has changed nothing."""
        size = len(self.workers)
        number = next(self._calls)
        released = [self._released.pop() for _ in range(len(self._released))]
        requests = [
            _request(worker, number, seeds[w::size], (args, kwargs), released) for w, worker in enumerate(self.workers)
        ]
        call = Call(self, number, requests)
        weakref.finalize(call, self._released.append, number)
        replies = list(self.pool.exchange(dict(enumerate(requests))).values())
        for reply in replies:
            if isinstance(reply, Failure):
                raise CannotParallelize(reply.summary)
        self._refuse_shared_changes(requests, replies)

        outputs: list[Any] = [None] * len(seeds)
        joined = call.join(requests, replies)
        for w, (request, reply, new_tensors) in enumerate(zip(requests, replies, joined, strict=True)):
            table = TensorTable(request.tensors + new_tensors)
            outputs[w::size] = table.load(reply.outputs)
            for index, value in reply.updated.items():
                table.tensors[index].data.copy_(value)
            for index, state in reply.states.items():
                vars(self.workers[w].modules[index]).update(table.load(state))
        return outputs, any(reply.used_rng for reply in replies)

    def _refuse_shared_changes(self, requests: list[ForwardRequest], replies: list[ForwardReply]) -> None:
        """Raise if a branch changed state that another worker shares. In a loop, later branches would see that."""
        holders: Counter[int] = Counter()
        changed: list[object] = []
        for worker, request, reply in zip(self.workers, requests, replies, strict=True):
            holders.update(map(id, [*worker.modules, *request.tensors]))
            changed += [worker.modules[i] for i in reply.states] + [request.tensors[i] for i in reply.updated]
        if any(holders[id(thing)] > 1 for thing in changed):
            raise CannotParallelize("branches share a buffer or an attribute that they change, as BatchNorm does")


def _request(worker: Worker, call: int, seeds: list[int], arguments: Any, released: list[int]) -> ForwardRequest:
    table = TensorTable(worker.parameters)
    states = [table.dump(attributes(module)[0]) for module in worker.modules]
    first_argument = len(table.tensors)
    if not all(tensor.is_leaf for tensor in table.tensors):
        raise CannotParallelize("a branch holds a tensor that is part of a graph")
    try:
        pickled = table.dump(arguments)
    except Exception as error:
        raise CannotParallelize(f"an argument cannot be pickled ({error})") from None
    if not all(map(is_ordinary, table.tensors)):
        raise CannotParallelize("an argument or a buffer is not an ordinary CPU tensor")
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    grad = torch.is_grad_enabled()
    return ForwardRequest(call, table.tensors, states, first_argument, pickled, seeds, grad, autocast, released)


class Call:
    """A call is one forward pass. The workers keep their graphs for as long as the caller's graph keeps this object."""

    def __init__(self, group: WorkerGroup, number: int, requests: list[ForwardRequest]) -> None:
        self.group = group
        self.number = number
        self.inputs = [len(differentiable(request.tensors)) for request in requests]
        self.outputs: list[int] = []
        self.versions: list[int] = []

    def join(self, requests: list[ForwardRequest], replies: list[ForwardReply]) -> list[list[Tensor]]:
        """Return each worker's new tensors, connected in the caller's graph to the tensors that it was sent."""
        roots = [differentiable(reply.tensors) for reply in replies]
        if not any(roots):
            return [reply.tensors for reply in replies]
        self.outputs = list(map(len, roots))
        self.versions = self._versions()
        inputs = [tensor for request in requests for tensor in differentiable(request.tensors)]
        outputs = [root.detach() for worker_roots in roots for root in worker_roots]
        joined = iter(_Bridge.apply(self, outputs, *inputs))
        return [[next(joined) if t.requires_grad else t for t in reply.tensors] for reply in replies]

    def backward(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Send the outputs' gradients to the workers, and return the inputs' gradients."""
        if torch.is_grad_enabled():
            raise UsageError("Workers cannot take gradients of gradients. Use ParallelBranches(modules, workers=1).")
        if not self.group.pool.alive:
            raise RuntimeError("The workers of this forward pass were closed or interrupted. Run it again.")
        if self._versions() != self.versions:
            raise RuntimeError("A branch's parameter was modified by an inplace operation after the forward pass.")
        retain_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        remaining = iter(gradients)
        requests = {}
        for w, count in enumerate(self.outputs):
            share = list(itertools.islice(remaining, count))
            if any(gradient is not None for gradient in share):
                requests[w] = BackwardRequest(self.number, share, retain_graph)
        replies = self.group.pool.exchange(requests)
        for reply in replies.values():
            if isinstance(reply, Failure):
                raise reply.exception()
        return [gradient for w, count in enumerate(self.inputs) for gradient in replies.get(w, [None] * count)]

    def _versions(self) -> list[int]:
        return [parameter._version for worker in self.group.workers for parameter in worker.parameters]


class _Bridge(torch.autograd.Function):
    """This is one autograd node for all the workers. CPU nodes run in turn, so a node for each would not overlap."""

    @staticmethod
    def forward(ctx: Any, call: Call, outputs: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)  # An unused branch's parameters get None, not zeros.
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.call.backward(gradients)
