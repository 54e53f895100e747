"""A recipe, built: its model on the device, with the optimizer and the averaged and best weights."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn

from acctrain.config.settings import TrainConfig
from acctrain.data.batches import Batcher, MicroBatch
from acctrain.data.datasets import Data, eval_sets, is_stream
from acctrain.data.loaders import IndexedLoader, Loader, RolloutLoader, StreamLoader
from acctrain.data.order import seed_generators
from acctrain.deadline.progress import Progress
from acctrain.errors import UsageError
from acctrain.metrics import Scores, read_scores
from acctrain.parallel.attributes import Attributes
from acctrain.parallel.choice import choose_strategy
from acctrain.parallel.group import ProcessGroup
from acctrain.parallel.strategy import Workload
from acctrain.recipe import Recipe
from acctrain.stopwatch import Stopwatch
from acctrain.update.best import Best
from acctrain.update.ema import Ema
from acctrain.update.non_finite import Skips
from acctrain.update.optimizer import Optimizer
from acctrain.update.precision import DTYPES, choose_precision
from acctrain.weights import renormed_tables


class TrainState:
    def __init__(self, recipe: Recipe, config: TrainConfig, data: Data, model: nn.Module, group: ProcessGroup) -> None:
        """Every rank must call it, with its own copy of the model."""
        self.recipe, self.config, self.data, self.eval_sets, self.group = recipe, config, data, eval_sets(data), group
        self.precision = choose_precision(config.precision, group.accelerator.mixed_precision, group.device)
        self.strategy = strategy = choose_strategy(config, group)
        self.has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
        self.batcher = Batcher(
            data, config.micro_batch_size, group.rank, group.size, strategy.lockstep, self.has_batch_norm
        )
        self.loading = Stopwatch()

        self.weights = strategy.place(model, keep_frozen=recipe.checkpoints_frozen_weights())
        self.model = self.weights.model
        self.model.train()
        if not any(parameter.requires_grad for parameter in self.weights.parameters.values()):
            raise UsageError("The model has no parameter that requires a gradient, so there is nothing to train.")
        self.optimizer = Optimizer(recipe.build_optimizer(self.model, config), self.weights, group.device)
        self.ema = Ema(self.weights, config.ema_decay, warmup=bool(config.ema_warmup))
        self.best = Best(config, self.weights, self.ema)
        self.start_counting()
        self.user_state, self.attributes = UserState(recipe, self.model), Attributes(self.weights, group)

    def start_counting(self) -> None:
        self.progress, self.skips = Progress(), Skips()

    def forward(self, dataset: Any, micro: MicroBatch) -> Scores:
        """One forward pass. Its random numbers depend on the micro-batch alone, not on who runs it or when."""
        device = self.group.device
        with self.loading:
            batch = self.batcher.collate(dataset, micro)
        if device.type != "cpu":
            batch = send_to_device(batch, device, non_blocking=device.type == "cuda")
        seed_generators(micro.seed, device)
        with nullcontext() if self.precision == "fp32" else torch.autocast(device.type, DTYPES[self.precision]):
            return self.strategy.forward(lambda model: read_scores(self.recipe.loss(model, batch), len(micro.indices)))

    def holding(self, *, best: bool) -> AbstractContextManager[None]:
        """Swap in the best weights if asked and there are any, or else the averaged ones if there are any.

        Tables with a `max_norm` are put back afterwards too, since looking rows up changes them.
        """
        tables = {name: self.weights.parameters[name] for name in renormed_tables(self.model)}
        return self.weights.swapped(tables | ((best and self.best.weights) or self.ema.averages))

    def make_loader(self) -> Loader:
        if self.data.train is None:
            return RolloutLoader(self.batcher, self.config, self.group, partial(self.recipe.rollouts, self.model))
        return (StreamLoader if is_stream(self.data.train) else IndexedLoader)(self.batcher, self.config, self.group)

    def workload(self) -> Workload:
        streams = self.data.train is not None and is_stream(self.data.train)
        return Workload(
            self.optimizer.inner,
            self.ema.averages.values(),
            self.precision,
            streams,
            self.recipe.state_dict,
            self.attributes,
        )


class UserState:
    """What the recipe and the model's modules offer of their own accord."""

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        self._recipe, self._model = recipe, model

    def state_dict(self) -> dict[str, Any]:
        extras = {key: value for key, value in self._model.state_dict().items() if key.endswith("_extra_state")}
        return {"model extras": extras, "recipe": self._recipe.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved["model extras"]:
            self._model.load_state_dict(copy.deepcopy(saved["model extras"]), strict=False)
        self._recipe.load_state_dict(copy.deepcopy(saved["recipe"]))
