"""This module is a worker's side of a call: it runs its branches, and keeps their graph for the backward pass."""

import pickle
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from acctrain.branches.state import CannotParallelize, attributes, is_ordinary, run_seeded, same_objects
from acctrain.branches.transport import TensorTable


@dataclass
class ForwardRequest:
    """This request asks a worker for a forward pass of its branches."""

    call: int
    tensors: list[Tensor]
    """These are the parameters, then the other tensors of `states`, then those of `arguments`."""
    states: list[bytes]
    first_argument: int
    arguments: bytes
    seeds: list[int]
    grad: bool
    autocast: torch.dtype | None
    released: list[int]
    """The caller has dropped the graphs of these earlier calls."""


@dataclass
class ForwardReply:
    """This reply holds a forward pass's outputs, and what the pass changed."""

    tensors: list[Tensor]
    """These are the new tensors, which continue the request's numbering."""
    outputs: bytes
    states: dict[int, bytes]
    """These are the attributes of each module that changed them."""
    updated: dict[int, Tensor]
    """These buffers were changed in place."""
    used_rng: bool


@dataclass
class BackwardRequest:
    """This request asks a worker for the backward pass of an earlier call."""

    call: int
    gradients: Sequence[Tensor | None]
    retain_graph: bool


@dataclass
class Failure:
    """This reply holds the error that a request raised in a worker."""

    summary: str
    trace: str
    pickled: bytes

    @staticmethod
    def of(error: BaseException) -> "Failure":
        summary = str(error) if isinstance(error, CannotParallelize) else f"a worker met {error!r}"
        try:
            pickled = pickle.dumps(error)
            pickle.loads(pickled)  # Some errors can be pickled but not unpickled.
        except Exception:
            pickled = pickle.dumps(RuntimeError(repr(error)))
        return Failure(summary, "".join(traceback.format_exception(error)), pickled)

    def exception(self) -> BaseException:
        error: BaseException = pickle.loads(self.pickled)
        error.add_note(f"In a worker of ParallelBranches:\n{self.trace}")
        return error


class Worker:
    """A worker runs some of the branches. The caller builds this object, and calls to it run on a forked copy."""

    def __init__(self, branches: Sequence[nn.Module]) -> None:
        group = nn.ModuleList(branches)
        self.branches = branches
        self.modules = list(group.modules())[1:]
        self.parameters = list(group.parameters())
        self._graphs: dict[int, tuple[list[Tensor], list[Tensor]]] = {}
        self._leaves_checked = False

    def __call__(self, request: ForwardRequest | BackwardRequest) -> Any:
        try:
            return self._forward(request) if isinstance(request, ForwardRequest) else self._backward(request)
        except BaseException as error:
            return Failure.of(error)

    def _forward(self, request: ForwardRequest) -> ForwardReply:
        for call in request.released:
            self._graphs.pop(call, None)
        table = self._adopt(request)
        given = list(table.tensors)
        arguments = table.load(request.arguments)
        args, kwargs = arguments
        buffers = {n: given[n].clone() for n in range(len(self.parameters), request.first_argument)}

        # BatchNorm updates its statistics without a new version, so buffers are compared by value.
        def read_only_state() -> tuple[Any, ...]:
            return table.dump(arguments), [tensor._version for n, tensor in enumerate(given) if n not in buffers]

        before = read_only_state()
        states_before, objects_before = self._states(table)
        autocast = torch.autocast("cpu", request.autocast, enabled=request.autocast is not None)
        with torch.set_grad_enabled(request.grad), autocast:
            outputs, used_rng = run_seeded(self.branches, request.seeds, args, kwargs)
        states, objects = self._states(table)
        if read_only_state() != before:
            raise CannotParallelize("a branch changes an argument or a parameter in place")
        if not same_objects(objects, objects_before):
            raise CannotParallelize("a branch stores an object that is neither a tensor nor plain data")

        pickled = table.dump(outputs)
        new_tensors = table.tensors[len(given) :]
        if not all(map(is_ordinary, new_tensors)):
            raise CannotParallelize("a branch returns a tensor that is not an ordinary CPU tensor")
        if roots := differentiable(new_tensors):
            self._check_leaves(roots, given)
            self._graphs[request.call] = roots, differentiable(given)
        changed = {i: state for i, state in enumerate(states) if state != states_before[i]}
        updated = {n: given[n] for n, old in buffers.items() if not torch.equal(old.to_dense(), given[n].to_dense())}
        return ForwardReply(new_tensors, pickled, changed, updated, used_rng)

    def _adopt(self, request: ForwardRequest) -> TensorTable:
        """Take the caller's current weights and attributes.

        All of them come with every call, since nothing tells reliably that a weight changed: fused optimizers and
        writes to `.data` leave no trace. The parameter objects stay, as a branch may hold them in a closure.
        """
        for parameter, value in zip(self.parameters, request.tensors, strict=False):
            parameter.requires_grad_(False)
            parameter.data = value.detach()
            parameter.requires_grad_(value.requires_grad)
            if parameter._backward_hooks:
                parameter._backward_hooks.clear()  # They run in the caller, on the whole gradient.
        table = TensorTable([*self.parameters, *request.tensors[len(self.parameters) :]])
        for module, state in zip(self.modules, request.states, strict=True):
            vars(module).update(table.load(state))
        return table

    def _states(self, table: TensorTable) -> tuple[list[bytes], list[Any]]:
        """Return each module's pickled plain data, and all the modules' other objects."""
        found = [attributes(module) for module in self.modules]
        return [table.dump(plain) for plain, _ in found], [other for _, others in found for other in others]

    def _check_leaves(self, roots: list[Tensor], given: list[Tensor]) -> None:
        """Look for a gradient that could not be handed back. Walking a graph is slow, so only the first is walked."""
        if self._leaves_checked:
            return
        torch.ones((), requires_grad=True).backward()  # This raises in a fork of a process that has GPU threads.
        known = set(map(id, given))
        pending = [torch.autograd.graph.get_gradient_edge(root).node for root in roots]
        seen = set(pending)
        while pending:
            node = pending.pop()
            if hasattr(node, "variable") and id(node.variable) not in known:
                raise CannotParallelize(
                    "a branch uses a tensor that needs a gradient but is not its parameter or an argument"
                )
            fresh = {parent for parent, _ in node.next_functions if parent is not None} - seen
            seen |= fresh
            pending += fresh
        self._leaves_checked = True

    def _backward(self, request: BackwardRequest) -> Sequence[Tensor | None]:
        roots, leaves = self._graphs[request.call]
        used = [pair for pair in zip(roots, request.gradients, strict=True) if pair[1] is not None]
        outputs, gradients = zip(*used, strict=True)
        return torch.autograd.grad(outputs, leaves, gradients, retain_graph=request.retain_graph, allow_unused=True)


def differentiable(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]
