"""This module defines `Recipe`, the base class of every recipe, and the types that its methods take and return."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from acctrain.config.settings import TrainConfig
from acctrain.data.datasets import Data
from acctrain.errors import UsageError
from acctrain.weights import save_weights


@dataclass(frozen=True)
class Turn:
    """A turn is an optimizer, or a list of them, with a loss of its own.

    `build_optimizer` may return a dict of turns by name. In each step the turns see the same batch, in the dict's
    order, and each sees the weights that the one before left.
    """

    optimizer: Any
    loss: Callable[[Any, Any], Any]
    """The loss is called as `Recipe.loss` is. Only the parameters of this turn's optimizer learn from it."""
    _: KW_ONLY
    every: int = 1
    """With 5, the turn is taken in every fifth step."""


@dataclass(frozen=True)
class Origin:
    """An origin is the run or the export that `init_from` names."""

    shown: str
    """Messages call the origin by this name."""
    fields: Mapping[str, Any]
    """A run has the fields of its recipe here. An export has none."""
    export: Callable[[], Path]
    """Return the export's folder or file, which is downloaded if need be. A run that was killed may have none."""

    def export_folder(self) -> Path:
        """Return the folder that holds the export's config, also where `init_from` names one file in it."""
        export = self.export()
        return export.parent if export.is_file() else export


@dataclass(frozen=True)
class Budget:
    """A budget is what a new run with a `time_budget` has to spend."""

    seconds: float
    memory: int
    """Each process may hold so many bytes, on its device and on its machine."""
    given: frozenset[str]
    """The user has chosen these settings."""
    speed: Callable[[], float]
    """Measure the FLOP/s of all processes together, which takes half a second. All must call it, or none."""


class Recipe:
    """A recipe defines a model, its data and its loss.

    Subclass it as a dataclass: each field becomes a `--recipe.NAME` flag.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """These values replace the defaults of `TrainConfig`. Make this a property to let them depend on the fields."""

    trusted_loss: ClassVar[bool] = False
    """True vouches that `loss` edits no weight and does not depend on how a batch is split, which spares two checks,
    and that an extra evaluation leaves no mark on the recipe. It is not inherited."""
    command_name: ClassVar[str] = ""
    """Commands know a built-in recipe by this name. Run folders record a subclass by its path."""
    export_formats: ClassVar[tuple[str, ...]] = ()
    """`export_as` writes these formats, for `acctrain export --format`."""

    def build_data(self) -> Data:
        """Read the data. It runs first and on every process, the main one ahead, so that one can fill a cache."""
        raise UsageError(f"{type(self).__name__} needs a build_data(self) method that returns acctrain.Data.")

    def build_model(self) -> nn.Module:
        """Build the model on the CPU. Every process then takes the main process's weights."""
        raise UsageError(f"{type(self).__name__} needs a build_model(self) method that returns a torch module.")

    def build_weights(self, model: Any) -> Iterable[tuple[str, torch.Tensor]]:
        """Yield each tensor of a model that was built on the meta device, whole and with its name.

        It must yield the same on every process. In a sharded run each keeps only its slice, so none holds the model.
        """
        raise UsageError(
            "build_model returned a model on the meta device, which has no weights. Give the recipe a "
            "build_weights(self, model) method that yields (name, tensor) for each."
        )

    def loss(self, model: Any, batch: Any) -> Any:
        """Score a batch, for training and for evaluation; `model.training` tells which.

        Return a scalar (a mean over the batch's examples), a `Mean`, a `WholeBatch`, a transformers output that has a
        loss, or a dict of those and of `Gather`s with the key "loss".
        """
        raise UsageError(f"{type(self).__name__} needs a loss(self, model, batch) method.")

    def build_optimizer(self, model: nn.Module, config: TrainConfig) -> Any:
        """Return an optimizer, a list of them that divide the parameters among them, or a dict of `Turn`s.

        The default is AdamW, with weight decay on matrices but not on biases and norms.
        """
        parameters = list(model.parameters())
        groups: dict[float, list[nn.Parameter]] = {}
        for parameter in parameters:
            groups.setdefault(config.weight_decay if parameter.ndim >= 2 else 0.0, []).append(parameter)
        fused = not any(p.is_complex() for p in parameters)  # Integer (quantized) weights are never stepped.
        options = [{"params": members, "weight_decay": decay} for decay, members in groups.items()]
        return torch.optim.AdamW(options, lr=config.lr, fused=fused)

    def build_schedule(self, optimizer: torch.optim.Optimizer, steps: int | None) -> Any:
        """Return a function from progress (0 to 1) to a factor on the rate, or a torch `LRScheduler`.

        It is called for each optimizer. `steps` is None when only time bounds the run. The default, None, leaves the
        rate to the settings `schedule` and `warmup`.
        """
        return None

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        """Finish the evaluation of one set, given a float for each `Mean` and the rows of each `Gather`.

        Returned numbers join the metrics. A returned list of dicts becomes a table in `acctrain report`.
        """
        return {}

    def sample_answers(self, model: Any) -> list[dict[str, Any]]:
        """Return a few rows that show what the model does, with its output under "answer", in each evaluation.

        They must be of the same examples each time, since they are shown beside those of the starting weights. Only
        the main process calls it, and a sharded run does not.
        """
        return []

    def export(self, model: Any, path: Path) -> None:
        """Write the model into the empty folder `path`. It runs on the main process alone."""
        save_weights(model, path)

    def rollouts(self, model: Any, seed: int) -> Iterator[Any]:
        """Yield a batch for each update, made with the current weights, in place of training data.

        Each process or Hogwild worker runs its own generator, with its own `seed`. A resume restores the random
        generators among its variables. To keep more, return an iterator that has `state_dict` and `load_state_dict`.
        """
        raise UsageError("build_data returned no training data. Return some, or give the recipe a rollouts method.")

    def describe(self) -> Mapping[str, Any]:
        """Return facts about the data for `acctrain check`, as JSON values. It runs after `build_data`."""
        return {}

    def named_code(self) -> list[str]:
        """Return the code that the fields name, as `file.py:function`. Another's run folder then needs trust."""
        return []

    def checkpoints_frozen_weights(self) -> bool:
        """Return False to leave frozen weights out of checkpoints, when `build_model` always loads the same ones."""
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return the recipe's own state for a checkpoint. The main process's copy is saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. It runs on every process."""

    # For recipes that fine-tune a pretrained model

    def before_resume(self, began_with: Mapping[str, Any]) -> None:
        """Receive the recipe fields of the run that this job resumes. It runs before `build_data`."""

    def before_init_from(self, origin: Origin) -> None:
        """Receive the run or the export that a new run starts from. It runs before `build_data`."""

    def before_budget(self, budget: Budget) -> None:
        """Receive a new run's time budget, to choose a model that fits it. It runs before `build_data`."""

    def fit_initial_weights(self, model: Any, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
        """Return the tensors of `init_from`, changed so as to mean the same in `model`.

        A tensor of a sharded run is a list of blocks of its rows.
        """
        return tensors

    def build_empty_model(self) -> nn.Module:
        """Build the model that the trainer fills from `build_weights`, where `build_model` gives a whole one."""
        return self.build_model()

    def evaluation_context(self, model: Any) -> AbstractContextManager[Any]:
        """Return the context in which an evaluation calls `loss`, such as one that turns autocast off."""
        return nullcontext()

    def reference_scores(self, model: Any, batch: Any, *, training: bool) -> torch.Tensor:
        """Return a number for each example. `loss` then finds those of the starting weights in `batch["reference"]`.

        Each dataset needs a `fingerprint`. `training` says whether the examples are training data.
        """
        raise NotImplementedError

    def narrowed_parameters(self, model: Any) -> set[nn.Parameter]:
        """Return the parameters that are held in fewer bits only because they are frozen. Unfreezing upcasts them."""
        return set()

    def sparse_embedding(self, model: Any) -> nn.Embedding | None:
        """Return an embedding that the loss only looks rows up in, so that a CPU need not step its unused rows."""
        return None

    def memory_savers(self) -> list[dict[str, Any]]:
        """Return values of fields that would save memory, the mildest first, for `acctrain check` to try."""
        return []

    # For sweeps

    def larger_models(self) -> Mapping[str, float]:
        """Return better values for the field `model`, each with its step's time as a multiple of this model's.

        A sweep without `--try` trains the largest that fits its time. It runs after `build_data`.
        """
        return {}

    def score_basis(self, metric: str) -> Mapping[str, Any]:
        """Return, by name, what the meaning of a metric depends on. A sweep refuses candidates that differ in it."""
        return {}

    # For commands that take a file

    def with_eval_file(self, file: str, **fields: Any) -> "Recipe":
        """Return the recipe that `acctrain evaluate RUN FILE` scores. `fields` are flags on how to read the file."""
        raise UsageError(
            f"{type(self).__name__} builds its own data, so it cannot read {file}. Leave FILE out, or give the recipe "
            "a with_eval_file(self, file, **fields) method."
        )

    @classmethod
    def predict_file(cls, request: Any) -> None:
        """Carry out `acctrain predict` with an export of this recipe. It gets an `acctrain.files.Request`."""
        raise UsageError(
            f"{cls.__name__} has no way to predict. Load its export in Python, or give the recipe a "
            "predict_file(cls, request) class method."
        )

    @classmethod
    def evaluate_file(cls, request: Any) -> Mapping[str, Any]:
        """Score an export of this recipe on a file, without its run. Return what `summarize` would."""
        raise UsageError(f"{cls.__name__} cannot score a model without its run. Give the run's folder.")

    @classmethod
    def facts_for(cls, model_dir: Path) -> Mapping[str, Any] | None:
        """Return the facts with which this recipe can use a model that it has not exported, or None if it cannot."""
        return None

    def audit(self) -> list[dict[str, Any]]:
        """Return a row for each training example that is likely mislabelled, the likeliest first."""
        raise UsageError(f"{type(self).__name__} has no audit. It is for classifiers that give each row one label.")

    # For exports that run elsewhere

    def before_export(self, tables: Mapping[str, list[dict[str, Any]]]) -> None:
        """Receive the tables of the evaluation that chose the weights to export. Without one, there are none."""

    def export_as(self, model: Any, path: Path, format: str, quantize: str | None) -> None:
        """Write the model into the empty folder `path`, in one of the recipe's `export_formats`."""
        raise NotImplementedError

    def check_export(self, model: Any, path: Path, format: str, quantize: str | None) -> dict[str, tuple[float, float]]:
        """Run an export in its runtime, and return each score of `model` beside the export's, or nothing if it cannot.

        Raise `RunFailed` if they disagree.
        """
        return {}

    @staticmethod
    def from_parts(*, model: nn.Module, data: Data, loss: Callable[[Any, Any], Any]) -> "Recipe":
        """Make a recipe for a script that already holds its model, its data and a `loss(model, batch)` function."""
        return Script(model, data if isinstance(data, Data) else Data(data), loss)


def has_trusted_loss(recipe: Recipe) -> bool:
    """Return whether the recipe's own class vouches for its loss. A subclass may have changed anything."""
    return vars(type(recipe)).get("trusted_loss", False)


def has_own_state(recipe: Recipe) -> bool:
    """Return whether the recipe defines `state_dict`."""
    return type(recipe).state_dict is not Recipe.state_dict


class Script(Recipe):
    """A script recipe wraps the model, the data and the loss function that `Recipe.from_parts` was given."""

    def __init__(self, model: nn.Module, data: Data, loss: Callable[[Any, Any], Any]) -> None:
        self._model = model
        self._data = data
        self._loss = loss

    def build_data(self) -> Data:
        return self._data

    def build_model(self) -> nn.Module:
        return self._model

    def loss(self, model: Any, batch: Any) -> Any:
        return self._loss(model, batch)
