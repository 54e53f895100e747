"""Define the interface of a parallel strategy. To add one, subclass `Strategy`, and name it in `choice.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from acctrain.config.settings import TrainConfig
from acctrain.config.units import counted
from acctrain.deadline.decision import Decision
from acctrain.errors import UsageError
from acctrain.metrics import Scores, Totals, Update
from acctrain.parallel.attributes import Attributes
from acctrain.parallel.buffers import SharedBuffers
from acctrain.parallel.compiling import compile_as_configured
from acctrain.parallel.group import ProcessGroup
from acctrain.parallel.norm import squared_norm
from acctrain.parallel.renorm import Renorms
from acctrain.shards import raw_bytes, replace_data
from acctrain.weights import Weights, is_compiled, unwrap

_CHECKED_UPDATES = 4
_CHECK_EVERY = 32

Step = Callable[[int, Decision], Update | None]


class Workload(NamedTuple):
    """A workload describes what is to be trained, as far as a strategy needs to know."""

    optimizers: list[torch.optim.Optimizer]
    averages: Callable[[], Iterable[Tensor]]
    precision: str
    streams: bool
    recipe_state: Callable[[], Mapping[str, Any]]
    attributes: Attributes
    takes_turns: bool
    has_lr_scheduler: bool = False


class Sum(NamedTuple):
    """A sum holds the totals and the gradient's squared norm for the whole batch."""

    totals: Totals
    squared_norm: float
    factor: float = 1.0  # the parameters hold the summed gradient times this
    is_spoiled: bool = False  # whether a rank started over too late, so that all must repeat their passes


class Strategy(ABC):
    """A strategy places the model, runs its passes and sums the ranks' gradients.

    The defaults suit a rank that holds the whole model. Every rank must call each method.
    """

    lockstep = False
    """This is true if passes hold collectives.

    All ranks must then make equally many, and none can be retried or given up.
    """
    weights_stand_still = True
    """This is true if all the passes of an update see the same weights."""
    steps_here = True
    """This is true if the updates are made in this process, so that it knows when one is complete."""
    concurrent_updates = 1
    checkpoint_writers = 1
    """This many ranks, counting from 0, hold state of their own."""
    holds_slices = False
    """This is true if a rank holds only part of the model."""

    maps_frozen_weights = False
    """This is true if frozen weights may stay in their files. A job copies them, since a file may change or go away."""

    def __init__(self, config: TrainConfig, group: ProcessGroup) -> None:
        self.config = config
        self.group = group
        self._updates = 0  # the number that this process has begun

    def take(self, tensor: Tensor, values: Tensor) -> None:
        """Give its values to a tensor that was built on the meta device.

        It comes before `place`, with no collective.
        """
        is_mapped = not (values.untyped_storage().resizable() or tensor.requires_grad) and values.dtype == tensor.dtype
        if not (self.maps_frozen_weights and is_mapped and self.group.device.type == "cpu"):
            values = torch.empty_like(tensor, device=self.group.device).copy_(values)
        replace_data(tensor, values)

    def place(self, model: nn.Module, precision: str, *, keep_frozen: bool, known: Mapping[Tensor, int]) -> Weights:
        """Give every rank the weights of rank 0, on its device. `known` is as for `Weights`."""
        plain = unwrap(model)
        if any(map(nn.parameter.is_lazy, chain(plain.parameters(), plain.buffers()))):
            raise UsageError(
                "The model has lazy layers that have no shape yet. Call it on one batch at the end of build_model."
            )
        shapes = self.group.all_gather([tuple(tensor.shape) for tensor in plain.parameters()])
        if any(other != shapes[0] for other in shapes):
            raise UsageError(
                "build_model made different models on different processes. It must not depend on the rank."
            )
        self.group.broadcast_tensors(self._differing([*plain.parameters(), *plain.buffers()]))
        self._weights = Weights(plain, keep_frozen=keep_frozen, known=known)
        self._called = model if model is not plain and hasattr(model, "_orig_mod") else plain  # stay compiled
        if self._called is plain:
            compile_as_configured(plain, self.config.compile, self.group.accelerator, whole=not self.lockstep)
        self._move(plain, precision)
        self._shared_buffers = SharedBuffers(self._weights, self.group, strict=self.config.check_splitting is not False)
        self._renorms = Renorms(self._weights)
        return self._weights

    def _differing(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return the tensors that differ between ranks.

        Few do, and comparing digests is far cheaper than sending all.
        """
        if self.group.size == 1:
            return []
        tensors = [tensor for tensor in tensors if not tensor.is_meta]
        ranks = self.group.all_gather([xxhash.xxh3_64_intdigest(raw_bytes(tensor)) for tensor in tensors])
        return [tensor for tensor, *digests in zip(tensors, *ranks, strict=True) if len(set(digests)) > 1]

    def _move(self, model: nn.Module, precision: str) -> None:
        model.to(self.group.device)

    @property
    def takes_sparse_gradients(self) -> bool:
        """Return whether an embedding's gradient may be made sparse at no cost, up to the optimizer's step."""
        return self.steps_here and not (self.holds_slices or any(map(is_compiled, self._called.modules())))

    def forward(self, loss: Callable[[nn.Module], Scores]) -> Scores:
        return loss(self._called)

    def backward(self, loss: Tensor, *, last: bool) -> None:
        """Run a backward pass. After the `last` one of an update, this rank adds nothing to its gradients."""
        loss.backward()

    def start_over(self) -> bool:
        """Throw away this update's gradients, to repeat its passes. Return False if that cannot be done."""
        if self.lockstep:
            return False
        self.zero_gradients()
        return True

    def end_passes(self) -> None:  # noqa: B027
        """Note that this rank's passes are over, however many it made and however they ended."""

    def zero_gradients(self) -> None:
        self._weights.free_gradients()

    def drop_gradients(self, names: Iterable[str]) -> None:
        """Drop these parameters' gradients, as if no pass had reached them.

        Call it before `sum_gradients`, with the same names on all ranks.
        """
        for name in names:
            self._weights.parameters[name].grad = None

    @abstractmethod
    def sum_gradients(self, totals: Totals | None) -> Sum | None:
        """Sum the ranks' gradients and `totals`. None, given and returned, means that a rank gave the step up."""

    def _local_squared_norm(self) -> float:
        return squared_norm(self._weights.parameters.values())

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0."""
        self._shared_buffers.broadcast(self.group.all_gather(self._shared_buffers.changed_layout()))

    @property
    def _is_checking(self) -> bool:
        """Return whether to look for edits to the weights in this update: in the first few, and then periodically."""
        return self._updates <= _CHECKED_UPDATES or self._updates % _CHECK_EVERY == 0

    def reading_weights(self) -> AbstractContextManager[None]:
        """Return the context in which an update's passes run."""
        return nullcontext()

    def writing_weights(self, totals: Totals) -> AbstractContextManager[None]:
        """Return the context in which the optimizer steps. It may add metrics to `totals`."""
        return nullcontext()

    def check(self, workload: Workload) -> None:  # noqa: B027
        """Refuse what this strategy cannot train."""

    def start(self, workload: Workload, step: Step, wants_pause: Callable[[], Any]) -> None:
        """Get ready to train. The caller must call `close` afterwards."""
        self._train_step = step

    def train(self, first: int, decision: Decision) -> list[Update]:
        """Make the next update, or several. There is none if a signal or the deadline cut it short."""
        self._updates += 1
        update = self._train_step(first, decision)
        return [update] if update else []

    def close(self) -> None:
        self._weights.free_gradients()

    def check_replicas(self) -> None:  # noqa: B027
        """Fail if weights that are saved from one rank differ on another."""

    def whole_model(self, build: Callable[[], nn.Module], folder: Path) -> AbstractContextManager[nn.Module]:
        """Return a context that gives the model with all its weights. Rank 0 may enter it with no further collective.

        It is part of an uninterruptible attempt, and may keep those weights in `folder`.
        """
        return nullcontext(self._weights.model)

    def describe(self) -> str:
        return f"{self.group.size}, {threads_each()}"


def threads_each() -> str:
    return f"{counted(torch.get_num_threads(), 'thread')} each"
