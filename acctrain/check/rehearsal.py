"""The first steps of a job on fake tensors, in a fork, for what each part of it would take."""

import copy
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from acctrain.check.fake_tensors import FakeTensors
from acctrain.check.read_only import forbid_writing
from acctrain.check.steps import first_updates, plan_without_deadline
from acctrain.config.settings import TrainConfig
from acctrain.data.datasets import Data
from acctrain.job.building import Builder
from acctrain.job.plan import snapshot_bytes
from acctrain.launching.fork import in_a_fork
from acctrain.launching.heartbeat import Heartbeat
from acctrain.memory import private_bytes
from acctrain.metrics import Totals
from acctrain.parallel.blocks import repeated_layers
from acctrain.parallel.group import ProcessGroup
from acctrain.parallel.strategy import Strategy, Sum
from acctrain.recipe import Recipe
from acctrain.shards import map_tensors
from acctrain.update.evaluation import Evaluator
from acctrain.update.memory import layers_to_trim
from acctrain.update.precision import DTYPES
from acctrain.update.state import TrainState

_STEPS = 2  # The optimizer's state appears at the end of the first.
_TIMEOUT = 3600.0  # `build_model` may have a model to download


@dataclass(frozen=True)
class Parts:
    """The bytes that each part of a job takes, in a process that holds the whole model."""

    program: int
    """Python, its libraries and the data."""
    weights: int
    built_whole: int
    """The weights that `build_model` makes, and not `build_weights`."""
    gradients: int
    optimizer: int
    """With the moving average."""
    activations: int
    """What a forward pass keeps for the backward pass."""
    casts: int
    """The part of that which is weights in 16 bits. A sharded job gathers them so, and keeps none."""
    peak: int
    """Of all tensors at once. The best weights are not among them: they wait on the host or on its disk."""
    block: int
    """The weights of the largest repeated layer."""
    rest: int
    """The weights outside those layers."""
    gathered_block: int
    gathered_rest: int
    """The same two, in the type that a sharded job's updates gather them in."""
    checkpoint: int
    trained: int
    """How many parameters."""
    is_trimmed: bool


def rehearse(recipe: Recipe, config: TrainConfig, data: Data, group: ProcessGroup, fields: Mapping[str, Any]) -> Parts:
    """Measure a job with `fields` set on the recipe, which has built its `data`. Any error raises `ForkFailed`."""

    def work() -> Parts:
        _hide_devices()
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Other threads' tensors would be real.
        vars(recipe).update(fields)
        alone = _alone(group)
        builder = Builder(recipe, TrainConfig(seed=config.seed), alone, None, math.inf)
        builder.config = replace(config, init_from=None, loader_workers=0)
        with FakeTensors(forbid_writing) as fakes:
            strategy = _Watched(builder.config, alone, fakes)
            return _measure(builder.build_state(data, strategy), strategy, fakes)

    return in_a_fork(work, _TIMEOUT)


def _hide_devices() -> None:
    """Hide the GPUs. A fork cannot use its parent's, and torch's optimizers and checkpointing look for one."""
    vars(torch.cuda).update(is_available=lambda: False, _initialized=False)
    vars(torch.accelerator).update(is_available=lambda: False, current_accelerator=lambda *_, **__: None)


class _Watched(Strategy):
    """A strategy for one process that measures what each forward pass keeps for its backward pass."""

    takes_sparse_gradients = False  # They cannot be faked, and are dense once many rows are used.

    def __init__(self, config: TrainConfig, group: ProcessGroup, fakes: FakeTensors) -> None:
        super().__init__(config, group)
        self._fakes = fakes
        self._before = self.activations = self.casts = self.taken = 0

    def take(self, tensor: Tensor, values: Tensor) -> None:
        self.taken += tensor.nbytes
        super().take(tensor, values)

    def sum_gradients(self, totals: Totals | None) -> Sum | None:
        return None if totals is None else Sum(totals, 0.0)

    def forward(self, loss: Any) -> Any:
        self._before = self._fakes.held
        return super().forward(loss)

    def backward(self, loss: Tensor, **options: Any) -> None:
        kept = self._fakes.held - self._before
        if kept > self.activations:
            self.activations = kept
            self.casts = self._fakes.casts
        super().backward(loss, **options)


def _alone(group: ProcessGroup) -> ProcessGroup:
    """Return a copy of the group in which this process is the only rank, on the CPU."""
    alone = copy.copy(group)
    alone.rank = 0
    alone.size = 1
    alone.local_size = 1
    alone.is_main = True
    alone.device = torch.device("cpu")
    alone.heartbeat = Heartbeat(0, 1)
    return alone


def _measure(state: TrainState, strategy: _Watched, fakes: FakeTensors) -> Parts:
    with closing(state.make_loader()) as loader, torch.compiler.set_stance("force_eager"):
        loader.open(None)
        list(first_updates(state, loader, plan_without_deadline(state, loader), _STEPS))
        if state.eval_sets:
            Evaluator(state, samples_answers=False).run(0, sample=True)
    parameters = state.weights.parameters.values()
    layers = [_bytes(layer.parameters()) for layer in repeated_layers(state.model)]
    widest = DTYPES[state.precision].itemsize
    gathered = [_bytes(layer.parameters(), widest) for layer in repeated_layers(state.model)]
    return Parts(
        program=private_bytes(),
        weights=_bytes(state.weights.all().values()),
        built_whole=_bytes(parameters) - strategy.taken,
        gradients=_bytes(parameter for parameter in parameters if parameter.requires_grad),
        optimizer=_bytes_in(state.optimizers.state_dict() | state.ema.state_dict()),
        activations=strategy.activations,
        casts=strategy.casts,
        peak=fakes.peak,
        block=max(layers, default=0),
        rest=_bytes(parameters) - sum(layers),
        gathered_block=max(gathered, default=0),
        gathered_rest=_bytes(parameters, widest) - sum(gathered),
        checkpoint=snapshot_bytes(state),
        trained=state.weights.count_trained(),
        is_trimmed=bool(layers_to_trim(state.weights, state.group.device)),
    )


def _bytes(tensors: Iterable[Tensor], widest: int = 16) -> int:
    return sum(tensor.numel() * min(tensor.itemsize, widest) for tensor in tensors)


def _bytes_in(tree: Any) -> int:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, tree)
    return _bytes(tensors)
