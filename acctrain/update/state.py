"""A recipe, built: its model on the device, with the optimizers and the averaged and best weights."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from acctrain.data.batches import Batcher, MicroBatch
from acctrain.data.datasets import Data, eval_sets, is_stream, size_of
from acctrain.data.loaders import IndexedLoader, Loader, RolloutLoader, StreamLoader
from acctrain.data.order import seed_generators
from acctrain.data.sampling import make_sampler
from acctrain.data.transfer import to_device
from acctrain.deadline.progress import Progress
from acctrain.errors import UsageError
from acctrain.launching.cpu import release_freed_pages
from acctrain.metrics import Scores, Totals, read_scores
from acctrain.parallel.attributes import Attributes
from acctrain.parallel.strategy import Strategy, Workload
from acctrain.position import Position, move_to
from acctrain.recipe import Recipe
from acctrain.shards import Blocks
from acctrain.stopwatch import Stopwatch
from acctrain.update.best import Best
from acctrain.update.building import widen
from acctrain.update.ema import Ema
from acctrain.update.model_output import ModelOutputs
from acctrain.update.modes import Modes
from acctrain.update.non_finite import Skips
from acctrain.update.optimizers import Optimizers
from acctrain.update.precision import DTYPES, choose_precision
from acctrain.update.reference import Reference
from acctrain.update.soundness import Soundness
from acctrain.weights import evaluating, renormed_tables


class TrainState:
    def __init__(
        self,
        recipe: Recipe,
        data: Data,
        strategy: Strategy,
        model: nn.Module,
        checksums: Mapping[torch.Tensor, int],
        initial: Mapping[str, torch.Tensor | Blocks],
        rebuild: Callable[[str | None], Iterable[tuple[str, torch.Tensor | Blocks]]],
        starting_checksum: list[int] | None = None,
    ) -> None:
        """Every rank must call it, with its own copy of the model. `initial` weights replace the model's.

        `rebuild` reads the weights that a new run would start from, given its `init_from`.
        """
        config, group = strategy.config, strategy.group
        self.recipe, self.config, self.data, self.eval_sets, self.group = recipe, config, data, eval_sets(data), group
        self.precision = choose_precision(config.precision, group.accelerator.mixed_precision, group.device)
        # Some models, such as T5, overflow in fp16. Unless it was asked for, no result may suffer from that.
        self.falls_back_to_fp32 = config.precision == "auto" and self.precision == "fp16"
        self.strategy, self.rebuild, self.starting_checksum = strategy, rebuild, starting_checksum
        self.evaluation_batch_size = max(
            config.batch_size, group.size * min(config.micro_batch_size or 1, config.batch_size)
        )
        self.has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
        self.batcher = Batcher(
            data, config.micro_batch_size, group.rank, group.size, strategy.lockstep, self.has_batch_norm
        )
        self.sampler = make_sampler(data.train, data.weights) if size_of(data.train) else None
        if len(set(group.all_gather(self.sampler and self.sampler.identity))) > 1:
            raise UsageError("build_data returned different weights on different processes. They must be the same.")
        self.loading, self.soundness = Stopwatch(), Soundness()

        keep_frozen = recipe.checkpoints_frozen_weights()
        self.weights = strategy.place(model, self.precision, keep_frozen=keep_frozen, known=checksums)
        self.model = self.weights.model
        self.frozen_types = sorted(
            {str(self.weights.parameters[name].dtype).removeprefix("torch.") for name in self.weights.checksums}
        )
        self.widen(initial)
        self.weights.load(initial)
        self._outputs = ModelOutputs(self.model)
        self.modes = Modes(self.weights)
        if not any(parameter.requires_grad for parameter in self.weights.parameters.values()):
            raise UsageError("The model has no parameter that requires a gradient, so there is nothing to train.")
        built = recipe.build_optimizer(self.model, config)
        self.weights.note_trainable()
        self.widen(name for name, parameter in self.weights.parameters.items() if parameter.requires_grad)
        self.optimizers = Optimizers(built, recipe.loss, self.weights, group.device)
        if self.optimizers.takes_turns and self.eval_sets and type(recipe).loss is Recipe.loss:
            raise UsageError(
                "Evaluation calls the recipe's loss(self, model, batch), and the turns' only train. Add it."
            )
        self._frozen = {name for name, parameter in self.weights.parameters.items() if not parameter.requires_grad}
        self._frozen |= self.weights.left_out  # `build_optimizer` may have thawed some
        self.ema = Ema(self.weights, config.ema_decay, warmup=bool(config.ema_warmup))
        self.best = Best(config, self.weights, self.ema)
        self.reference = Reference(recipe, data, self.weights, self.precision)
        self.start_counting()
        self.user_state, self.attributes = UserState(recipe, self.model), Attributes(self.weights, group)

    def start_counting(self) -> None:
        self.progress, self.skips = Progress(), Skips(self.config.max_skipped_updates)
        self.reference.start(self.config.init_from)
        self.move_to(0.0)

    def move_to(self, fraction: float) -> None:
        """Say where the run stands between two updates."""
        self.position = Position(self.progress.step, min(fraction, 1.0))
        move_to(self.position)

    def widen(self, names: Iterable[str]) -> None:
        if names := self.weights.left_out.intersection(names):
            widen(self.recipe, self.model, map(self.weights.parameters.__getitem__, names))

    def notice_thawing(self) -> None:
        """Before a parameter that was frozen has changed: from now on it is checkpointed, averaged and kept as best."""
        if not (thawed := {name for name in self._frozen if self.weights.parameters[name].requires_grad}):
            return
        self._frozen -= thawed
        if thawed & self.weights.left_out:
            self.widen(thawed)
            self.weights.left_out -= thawed
            self.ema.extend()
            self.best.extend()
        if self.reference.copies.tensors:
            self.reference.copies.extend()
        if idle := thawed & self.optimizers.outside(self.optimizers.all):
            raise UsageError(
                f"The parameter {min(idle)} has been unfrozen, but no optimizer holds it, so it would not learn. Give "
                "the optimizer the frozen parameters too, as in AdamW(model.parameters()): it passes them over until "
                "they are unfrozen."
            )

    def forward(
        self,
        dataset: Any,
        micro: MicroBatch,
        loss: Callable[[Any, Any], Any],
        then: Callable[[Scores], Scores] = lambda scores: scores,
        *,
        referring: bool = True,
    ) -> Scores:
        """One forward pass. Its random numbers depend on the micro-batch alone, not on who runs it or when."""
        device = self.group.device
        with self.loading:
            batch = self.batcher.collate(dataset, micro)
            if referring and self.reference.is_needed:  # not in `collate`, which loader workers run ahead of time
                batch = batch | {"reference": self.reference.scores(dataset, micro.indices)}
            batch = to_device(batch, device)
        seed_generators(micro.seed, device)
        call = partial(self._outputs.call, loss, batch=batch)

        def score(model: nn.Module) -> Scores:
            evaluates = referring and not model.training
            with self.recipe.evaluation_context(model) if evaluates else nullcontext():
                return then(read_scores(call(model), len(micro.indices)))

        return self.with_model(score)

    def has_finite_loss(self, index: int) -> bool:
        """Return False if the loss of one training example alone is not finite. Every rank must call it."""
        totals = Totals()
        with evaluating(self.model), suppress(Exception):  # A loss may need training mode, or several examples.
            totals.add_scores(self.forward(self.data.train, MicroBatch([index], seed=0), self.recipe.loss))
        return math.isfinite(totals.means().get("loss", 0.0))

    def with_model(self, score: Callable[[nn.Module], Scores]) -> Scores:
        """Under autocast, and with a sharded model's weights at hand."""
        is_wide = self.precision == "fp32" or (self.falls_back_to_fp32 and not torch.is_grad_enabled())
        with nullcontext() if is_wide else torch.autocast(self.group.device.type, DTYPES[self.precision]):
            return self.strategy.forward(score)

    @contextmanager
    def holding(self, *, best: bool) -> Iterator[None]:
        """Swap in the best weights if asked and there are any, or else the averaged ones if there are any.

        Tables with a `max_norm` are put back afterwards too, since looking rows up changes them.
        """
        move_to(self.position)
        tables = {name: self.weights.parameters[name] for name in renormed_tables(self.model)}
        chosen = (best and self.best.chosen and self.best.weights) or self.ema.averages
        if chosen and self.strategy.steps_here:  # the gradients are spent, and make room for the weights' copy
            Strategy.zero_gradients(self.strategy)
            release_freed_pages()
        with self.swapped(tables | chosen):
            yield

    @contextmanager
    def swapped(self, others: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Hold other weights between two updates. After an error, the last update can still be saved."""
        failure = None
        with self.soundness.suspended(), self.optimizers.evaluating(), self.weights.swapped(others):
            try:
                yield
            except Exception as error:  # the state is sound again only if the swap back goes through
                failure = error
        if failure:
            raise failure

    def make_loader(self) -> Loader:
        if self.config.max_skipped_examples and (self.sampler is None or self.config.hogwild.workers):
            raise UsageError(
                "max_skipped_examples needs training data that has an index, and does not go with Hogwild. A stream "
                "cannot go on after it has raised, so let it catch its own errors."
            )
        if self.data.train is None:
            return RolloutLoader(self.batcher, self.config, self.group, partial(self.recipe.rollouts, self.model))
        if self.sampler is None:
            return StreamLoader(self.batcher, self.config, self.group)
        return IndexedLoader(self.batcher, self.config, self.group, self.sampler)

    def workload(self) -> Workload:
        streams = self.data.train is not None and is_stream(self.data.train)
        return Workload(
            [optimizer.inner for optimizer in self.optimizers.all],
            self.ema.averages.values,
            self.precision,
            streams,
            self.recipe.state_dict,
            self.attributes,
            self.optimizers.takes_turns,
        )


class UserState:
    """What the recipe and the model's modules offer of their own accord."""

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        self._recipe, self._model = recipe, model

    def state_dict(self) -> dict[str, Any]:
        return {"model extras": self._extras(), "recipe": self._recipe.state_dict()}

    def exists(self) -> bool:
        """Any pass may change such state, and each rank has its own."""
        return type(self._recipe).state_dict is not Recipe.state_dict or bool(self._extras())

    def _extras(self) -> dict[str, Any]:
        return {key: value for key, value in self._model.state_dict().items() if key.endswith("_extra_state")}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved["model extras"]:
            self._model.load_state_dict(copy.deepcopy(saved["model extras"]), strict=False)
        self._recipe.load_state_dict(copy.deepcopy(saved["recipe"]))
