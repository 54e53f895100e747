"""A recipe, built: its model on the device, with the optimizers and the averaged and best weights."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from acctrain.data.batches import Batcher, MicroBatch
from acctrain.data.datasets import Data, eval_sets, is_stream, size_of
from acctrain.data.loaders import IndexedLoader, Loader, StreamLoader
from acctrain.data.order import seed_generators
from acctrain.data.rollouts import RolloutLoader
from acctrain.data.sampling import Sampler, make_sampler
from acctrain.data.transfer import to_device
from acctrain.deadline.progress import Progress
from acctrain.errors import UsageError
from acctrain.launching.cpu import release_freed_pages
from acctrain.metrics import Mean, Scores, read_scores
from acctrain.parallel.attributes import Attributes
from acctrain.parallel.group import ProcessGroup
from acctrain.parallel.strategy import Strategy, Workload
from acctrain.position import Position, move_to
from acctrain.recipe import Recipe, has_own_state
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
from acctrain.update.rollback import Rollback
from acctrain.update.rounds import RoundLoader, RoundMaker
from acctrain.weights import renormed_tables

if TYPE_CHECKING:
    from acctrain.reference.component import Reference

T = TypeVar("T")


class TrainState:
    """All that updates, evaluations and exports act on. It outlives a job, and needs no run folder."""

    def __init__(
        self,
        recipe: Recipe,
        data: Data,
        strategy: Strategy,
        model: nn.Module,
        checksums: Mapping[torch.Tensor, int],
        initial: Mapping[str, torch.Tensor | Blocks],
        starting_checksum: list[int] | None,
    ) -> None:
        """Place the model, load the `initial` weights into it, and build the optimizers.

        Every rank must call it, with its own copy of the model.
        """
        # What is trained, and how.
        self.recipe = recipe
        self.strategy = strategy
        self.config = config = strategy.config
        self.group = group = strategy.group
        self.precision = choose_precision(config.precision, group.accelerator.mixed_precision, group.device)
        # Some models, such as T5, overflow in fp16. Unless it was asked for, no result may suffer from that.
        self.falls_back_to_fp32 = config.precision == "auto" and self.precision == "fp16"

        # The data.
        self.data = data
        self.eval_sets = eval_sets(data)
        self.batcher = Batcher(
            data, config.micro_batch_size, group.rank, group.size, strategy.lockstep, has_batch_norm(model)
        )
        self.sampler = _agreed_sampler(data, group)
        self.loading = Stopwatch()

        # The model. A resume compares its checksum and its frozen types, as it was built, with the run's.
        keep_frozen = recipe.checkpoints_frozen_weights()
        self.weights = strategy.place(model, self.precision, keep_frozen=keep_frozen, known=checksums)
        self.model = self.weights.model
        self.starting_checksum = starting_checksum
        self.frozen_types = type_names(self.weights.parameters[name] for name in self.weights.checksums)
        self.widen(initial)
        self.weights.load(initial)
        self._outputs = ModelOutputs(self.model)

        # What changes as the run goes on. The table in `job/state.py` says how each is saved and restored.
        self.modes = Modes(self.weights)
        self.optimizers = self._build_optimizers()
        self.ema = Ema(self.weights, config.ema_decay, warmup=bool(config.ema_warmup))
        self.best = Best(config, self.weights, self.ema)
        self.reference: Reference | None = None  # `Builder` adds it, for a recipe that defines `reference_scores`.
        self.rounds = RoundMaker(self, data.rounds) if data.rounds else None
        self.user_state = UserState(recipe, self.model)
        self.attributes = Attributes(self.weights, group)
        self.start_new_run()

        self.rollback = Rollback()
        self._frozen = {name for name, parameter in self.weights.parameters.items() if not parameter.requires_grad}
        self._frozen |= self.weights.left_out  # `build_optimizer` may have unfrozen some.

    def _build_optimizers(self) -> Optimizers:
        recipe = self.recipe
        parameters = self.weights.parameters
        if not any(parameter.requires_grad for parameter in parameters.values()):
            raise UsageError("The model has no parameter that requires a gradient, so there is nothing to train.")
        built = recipe.build_optimizer(self.model, self.config)
        self.weights.note_trainable()
        self.widen(name for name, parameter in parameters.items() if parameter.requires_grad)
        optimizers = Optimizers(built, recipe.loss, self.weights, self.group.device)
        if optimizers.takes_turns and self.eval_sets and type(recipe).loss is Recipe.loss:
            raise UsageError(
                "Evaluation calls the recipe's loss(self, model, batch), and the turns' only train. Add it."
            )
        return optimizers

    def forward(
        self,
        dataset: Any,
        micro: MicroBatch,
        loss: Callable[[Any, Any], Any],
        resolve: Callable[[Scores], Scores] = lambda scores: scores,
        *,
        fp32: bool = False,
    ) -> Scores:
        """Make one forward pass. Its random numbers depend on the micro-batch alone, not on who runs it or when.

        `resolve` may replace the scores inside the pass, where a sharded model's weights are at hand.
        """
        device = self.group.device
        with self.loading:
            batch = self.batcher.collate(dataset, micro)
            if self.reference:  # This is no part of `collate`, which loader workers run ahead of time.
                batch = self.reference.added_to(batch, dataset, micro.indices)
            batch = to_device(batch, device)
        seed_generators(micro.seed, device)

        def score(model: nn.Module) -> Scores:
            with nullcontext() if model.training else self.recipe.evaluation_context(model):
                return resolve(read_scores(self._outputs.call(loss, model, batch), len(micro.indices)))

        with nullcontext() if fp32 else self.autocast():
            return self.strategy.forward(score)

    def call(self, function: Callable[[nn.Module], T], *, as_evaluated: bool) -> T:
        """Give the model to a function that returns no loss, in the precision of an update or of an evaluation."""
        results = []

        def score(model: nn.Module) -> Scores:
            with self.recipe.evaluation_context(model) if as_evaluated else nullcontext():
                results.append(function(model))
            return {"loss": Mean(0.0, 0)}

        with self.autocast():
            self.strategy.forward(score)
        return results[0]

    @property
    def stops_early(self) -> bool:
        """Whether the run is to finish, as its metric has stopped improving or its samples teach nothing."""
        return self.best.out_of_patience or bool(self.rounds and self.rounds.reason_to_stop)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context in which a forward pass computes in the run's precision."""
        if self.precision == "fp32" or (self.falls_back_to_fp32 and not torch.is_grad_enabled()):
            return nullcontext()
        return torch.autocast(self.group.device.type, DTYPES[self.precision])

    def start_new_run(self) -> None:
        """Count from step 0, with the current weights as the starting ones."""
        self.progress = Progress()
        self.skips = Skips(self.config.max_skipped_updates)
        if self.reference:
            self.reference.start(self.config.init_from)
        if self.rounds:
            self.rounds.start()
        self.move_to(0.0)

    def move_to(self, fraction: float) -> None:
        """Set what `acctrain.progress()` returns between two updates."""
        self.position = Position(self.progress.step, fraction)
        move_to(self.position)

    def widen(self, names: Iterable[str]) -> None:
        """Convert those of the named weights to fp32 that are held in fewer bits only because they were frozen."""
        if names := self.weights.left_out.intersection(names):
            widen(self.recipe, self.model, (self.weights.parameters[name] for name in names))

    def notice_unfreezing(self) -> None:
        """Checkpoint, average and keep as best each parameter that has been unfrozen. Call it before those change."""
        unfrozen = {name for name in self._frozen if self.weights.parameters[name].requires_grad}
        if not unfrozen:
            return
        self._frozen -= unfrozen
        if unfrozen & self.weights.left_out:
            self.widen(unfrozen)
            self.weights.left_out -= unfrozen
            self.ema.extend()
            self.best.extend()
        if self.reference:
            self.reference.starting_weights.extend()
        if idle := unfrozen & self.optimizers.outside(self.optimizers.all):
            raise UsageError(
                f"The parameter {min(idle)} has been unfrozen, but no optimizer holds it, so it would not learn. Give "
                "the optimizer the frozen parameters too, as in AdamW(model.parameters()): it passes them over until "
                "they are unfrozen."
            )

    @contextmanager
    def holding(self, weights: Mapping[str, torch.Tensor] | None) -> Iterator[None]:
        """Swap in these `weights`, or without any the averaged ones, if there are any.

        Embeddings with a `max_norm` are put back afterwards too, since looking rows up changes them.
        """
        move_to(self.position)
        tables = {name: self.weights.parameters[name] for name in renormed_tables(self.model)}
        chosen = dict(weights or self.ema.averages)
        if chosen and self.strategy.steps_here:  # The gradients are spent, and make room for the weights' copy.
            self.weights.free_gradients()
            release_freed_pages()
        with self.swapped(tables | chosen):
            yield

    @contextmanager
    def swapped(self, others: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Hold other weights between two updates. After an error, the last update can still be saved."""
        failure = None
        with self.rollback.suspended(), self.optimizers.evaluating(), self.weights.swapped(others):
            try:
                yield
            except Exception as error:  # The state is whole again only if the swap back goes through.
                failure = error
        if failure:
            raise failure

    def make_loader(self) -> Loader:
        """Return the loader that suits the training data: rollouts, rounds, a stream, or a dataset with an index."""
        if self.config.max_skipped_examples and (self.sampler is None or self.config.hogwild.workers):
            raise UsageError(
                "max_skipped_examples needs training data that has an index, and does not go with Hogwild. A stream "
                "cannot go on after it has raised, so let it catch its own errors."
            )
        if self.data.train is None:
            rollouts = partial(self.recipe.rollouts, self.model)
            return RolloutLoader(self.batcher, self.config, self.group, rollouts, self._without_a_trace)
        if self.rounds:
            return RoundLoader(self, self.rounds)
        if self.sampler is None:
            return StreamLoader(self.batcher, self.config, self.group)
        return IndexedLoader(self.batcher, self.config, self.group, self.sampler)

    @contextmanager
    def _without_a_trace(self) -> Iterator[None]:
        """Afterwards, put back the buffers and the recipe's own state."""
        restore_buffers = self.weights.remember_buffers()
        own = copy.deepcopy(self.user_state.state_dict())
        try:
            yield
        finally:
            restore_buffers()
            self.user_state.load_state_dict(own)

    def workload(self) -> Workload:
        """Describe what is to be trained, for the strategy."""
        return Workload(
            optimizers=[optimizer.inner for optimizer in self.optimizers.all],
            averages=self.ema.averages.values,
            precision=self.precision,
            streams=self.data.train is not None and is_stream(self.data.train),
            recipe_state=self.recipe.state_dict,
            attributes=self.attributes,
            takes_turns=self.optimizers.takes_turns,
        )


class UserState:
    """The state that the recipe offers in `state_dict`, and that modules offer in `get_extra_state`."""

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        self._recipe = recipe
        self._model = model

    def exists(self) -> bool:
        """Return whether there is any such state. Any pass may change it, and each rank has its own."""
        return has_own_state(self._recipe) or bool(self._extras())

    def state_dict(self) -> dict[str, Any]:
        return {"model extras": self._extras(), "recipe": self._recipe.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved["model extras"]:
            self._model.load_state_dict(copy.deepcopy(saved["model extras"]), strict=False)
        self._recipe.load_state_dict(copy.deepcopy(saved["recipe"]))

    def _extras(self) -> dict[str, Any]:
        return {key: value for key, value in self._model.state_dict().items() if key.endswith("_extra_state")}


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def type_names(tensors: Iterable[torch.Tensor]) -> list[str]:
    """Return the sorted names of the tensors' types, such as float32."""
    return sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors})


def _agreed_sampler(data: Data, group: ProcessGroup) -> Sampler | None:
    """Return the sampler of training data that has an index. Every rank must call it, with the same weights."""
    sampler = make_sampler(data.train, data.weights) if size_of(data.train) else None
    if len(set(group.all_gather(sampler and sampler.identity))) > 1:
        raise UsageError("build_data returned different weights on different processes. They must be the same.")
    return sampler
