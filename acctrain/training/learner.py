"""A recipe, built: its model on the device, with the optimizer and the averaged and best weights."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from acctrain.core.data import Data, eval_sets
from acctrain.core.ema import Ema
from acctrain.core.metrics import Gather, Mean, read_scores
from acctrain.core.order import seed_generators
from acctrain.core.recipe import Recipe
from acctrain.core.stopwatch import Stopwatch
from acctrain.core.weights import checksum, named_buffers, plain_name, swapped, unwrap
from acctrain.errors import UsageError
from acctrain.runtime.connect import wants_sharding
from acctrain.runtime.precision import DTYPES, choose_precision
from acctrain.runtime.team import Team
from acctrain.settings.config import TrainConfig
from acctrain.training.batches import Batcher, MicroBatch
from acctrain.training.sharding import ShardedLoss


class Learner:
    def __init__(self, recipe: Recipe, config: TrainConfig, data: Data, model: nn.Module, team: Team) -> None:
        """Every process must call it, with its own copy of the model. All then hold the main process's weights."""
        self.recipe, self.config, self.data, self.device = recipe, config, data, team.device
        self.model, self.eval_sets = unwrap(model), eval_sets(data)
        self.precision = choose_precision(config.precision, team.accelerator.mixed_precision, self.device)
        self.sharded = wants_sharding(team.accelerator)
        self.has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
        self.batcher = Batcher(data, config.micro_batch_size, team.rank, team.size, self.sharded, self.has_batch_norm)

        shapes = team.gather([tuple(tensor.shape) for tensor in self.model.parameters()])
        if any(other != shapes[0] for other in shapes):
            raise UsageError(
                "build_model made different models on different processes. It must not depend on the rank."
            )
        team.broadcast([*self.model.parameters(), *self.model.buffers()])
        parameters = {plain_name(name): parameter for name, parameter in self.model.named_parameters()}
        self._kept = [name for name, p in parameters.items() if p.requires_grad or recipe.checkpoints_frozen_weights()]
        self.frozen_checksum = sum(checksum(parameters[name]) for name in parameters.keys() - self._kept)
        self._sharded_loss = ShardedLoss(recipe, self.model, self.device) if self.sharded else None
        self._called = model if self.model is not model and hasattr(model, "_orig_mod") else self.model  # stay compiled
        if not self.sharded:
            self.model.to(self.device)
        self.model.train()

        self.parameters = {plain_name(name): parameter for name, parameter in self.model.named_parameters()}
        self._buffers = {name: _slot(self.model, name) for name in named_buffers(self.model)}
        self.optimizer = self._build_optimizer()
        names = {parameter: name for name, parameter in self.parameters.items()}
        self.initial_groups: list[dict[str, Any]] = [
            {key: repr(value) for key, value in group.items() if key != "params"}
            | {"params": [names[p] for p in group["params"]]}
            for group in self.optimizer.param_groups
        ]
        self.peak_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.ema = Ema(self.model, self.weights(), config.ema_decay) if config.ema_decay else None
        self.best: dict[str, Tensor] | None = None
        self.loading = Stopwatch()

    def buffers(self) -> dict[str, Tensor]:
        """Looked up afresh, since a module may replace a buffer rather than update it."""
        return {name: getattr(module, key) for name, (module, key) in self._buffers.items()}

    def weights(self) -> dict[str, Tensor]:
        """What a checkpoint holds of the model."""
        return {name: self.parameters[name] for name in self._kept} | self.buffers()

    def score(self, dataset: Any, micro: MicroBatch) -> dict[str, Mean | Gather]:
        """One forward pass. Its random numbers depend on the micro-batch alone, not on who runs it or when."""
        with self.loading:
            batch = self.batcher.collate(dataset, micro)
        if self.device.type != "cpu":
            batch = send_to_device(batch, self.device, non_blocking=self.device.type == "cuda")
        seed_generators(micro.seed, self.device)
        with nullcontext() if self.precision == "fp32" else torch.autocast(self.device.type, DTYPES[self.precision]):
            if self._sharded_loss is not None:
                return self._sharded_loss.score(batch, len(micro.indices))
            return read_scores(self.recipe.loss(self._called, batch), len(micro.indices))

    def holding(self, *, best: bool) -> AbstractContextManager[None]:
        """Swap in the best weights if asked and there are any, or else the averaged ones if there are any."""
        others: Mapping[str, Tensor] = self.best if best and self.best else self.ema.averages if self.ema else {}
        return swapped(self.weights(), others)

    def remember_best(self) -> None:
        averages = self.ema.averages if self.ema else {}
        self.best = {
            name: averages.get(name, tensor)
            .detach()
            .to(self.device if self.sharded else "cpu", tensor.dtype, copy=True)
            for name, tensor in self.weights().items()
        }

    def _build_optimizer(self) -> torch.optim.Optimizer:
        if not any(parameter.requires_grad for parameter in self.parameters.values()):
            raise UsageError("The model has no parameter that requires a gradient, so there is nothing to train.")
        optimizer = self.recipe.build_optimizer(self.model, self.config)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError(f"build_optimizer returned a {type(optimizer).__name__}. It must return one optimizer.")
        optimizer = getattr(optimizer, "optimizer", optimizer)  # out of Accelerate's wrapper
        if not set(optimized(optimizer)) <= set(self.parameters.values()):
            raise UsageError("The optimizer holds parameters from outside the model. Make them part of the model.")
        return optimizer


def optimized(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _slot(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key
