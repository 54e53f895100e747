"""This module defines `ParallelBranches`, which chooses between the workers and the plain loop."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import joblib
import torch
from torch import nn

from acctrain.branches.caller import WorkerGroup
from acctrain.branches.state import (
    CannotParallelize,
    attributes,
    consume_seeds,
    is_ordinary,
    peek_seeds,
    run_seeded,
    same_objects,
)
from acctrain.errors import UsageError

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Runtime:
    """This is the part of a `ParallelBranches` that a copy or a pickle starts afresh."""

    group: WorkerGroup | None = None
    sequential: bool = False
    cores: int = field(default_factory=joblib.cpu_count)  # within the CPU quota, which is slow to read
    owner_pid: int = field(default_factory=os.getpid)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runtime, ()


class ParallelBranches(nn.ModuleList):
    """This `ModuleList` can be called: `branches(x)` is `[m(x) for m in modules]`, computed in parallel.

    The forward and backward passes run in persistent worker processes. `workers` defaults to this process's share of
    the cores; 1 runs the plain loop. So does anything that workers could not compute faithfully, such as a GPU model.
    """

    def __init__(self, modules: Iterable[nn.Module] | None = None, *, workers: int | None = None) -> None:
        if workers is not None and (not isinstance(workers, int) or workers < 1):
            raise UsageError(f"workers is {workers!r}. Give a whole number from 1 up, or None for one a core.")
        super().__init__(modules)
        self.workers = workers
        self._runtime = _Runtime()

    def forward(self, *args: Any, **kwargs: Any) -> list[Any]:
        if _is_tracing() or not all(parameter.is_cpu for parameter in self.parameters()):
            return [branch(*args, **kwargs) for branch in self]
        seeds = peek_seeds(len(self))
        outputs, used_rng = self._run(seeds, args, kwargs)
        if used_rng:
            consume_seeds(len(self))
        return outputs

    def close(self) -> None:
        """End the workers now. It is never required, and the next call starts new ones."""
        if self._runtime.group:
            self._runtime.group.pool.close()
        self._runtime.group = None
        self._runtime.sequential = False

    def _run(self, seeds: list[int], args: Any, kwargs: Any) -> tuple[list[Any], bool]:
        reason = None
        if group := self._group():
            try:
                return group.forward(seeds, args, kwargs)
            except CannotParallelize as error:
                reason = str(error)
        # A branch that raised in a worker raises again here, with a traceback that a debugger can enter.
        result = run_seeded(self, seeds, args, kwargs)
        if reason:
            logger.warning("ParallelBranches runs its branches one after another, because %s.", reason)
            self._runtime.group = None
            self._runtime.sequential = True
        return result

    def _group(self) -> WorkerGroup | None:
        """Return workers that match the branches as they are now, or None for the plain loop."""
        runtime = self._runtime
        size = min(len(self), self.workers or self._cores())
        if size < 2 or runtime.sequential or not hasattr(os, "memfd_create"):
            return None
        inherited: list[Any] = [torch.get_default_dtype()]
        for module in (module for branch in self for module in branch.modules()):
            if _must_run_here(module):
                return None
            inherited += [module, *module._parameters.values(), *attributes(module)[1]]
        group = runtime.group
        if not (group and group.pool.alive and len(group.workers) == size and same_objects(group.inherited, inherited)):
            # The old group is not closed: it lives on for any graph that still needs its backward pass.
            runtime.group = WorkerGroup(list(self), size, inherited)
        return runtime.group

    def _cores(self) -> int:
        """Return this process's share of the cores."""
        if self._runtime.owner_pid != os.getpid() or not hasattr(os, "sched_getaffinity"):
            return 1  # A forked copy, such as a Hogwild worker's, has siblings on the other cores.
        return min(self._runtime.cores, len(os.sched_getaffinity(0))) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _is_tracing() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def _must_run_here(module: nn.Module) -> bool:
    """Return whether a module cannot run in a worker.

    Hooks expect to act on the caller's objects. Scripted, lazy and sharded modules have state that we cannot see.
    """
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    if any(hooks) or isinstance(module, torch.jit.ScriptModule):
        return True
    return not all(p is None or (type(p) is nn.Parameter and is_ordinary(p)) for p in module._parameters.values())
