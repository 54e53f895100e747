"""Define the base of the built-in recipes, which fine-tune a Hugging Face model on a user's files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
from torch import Tensor, nn

from acctrain import Budget, Data, Origin, Recipe, UsageError, hf
from acctrain.files import DataFile, Request, Table
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.default_models import DefaultModels, Means, Work, saying_each_once
from acctrain.recipes.common.detection import advising_on_errors
from acctrain.recipes.common.examples import Examples
from acctrain.recipes.common.scoring import compare_with_export, score_file
from acctrain.recipes.fields import FileFields

_MOST_EVALUATIONS = 10  # in a run of the default length
_BUDGET_STRETCH = 2  # how many times its default length a run may last under a time budget
_LENGTHS = ("epochs", "steps", "time_budget")
_TARGET_ROLES = ("label", "response", "target", "tags", "spans", "chosen", "rejected")
_OF_ONE_MODEL = {"lr", "batch_size", "epochs", "steps"}  # Whoever sets one of these has the usual model in mind.
_KEPT_FIELDS = ("model", "group_column", "hold_out", "max_lost", "all_parts", "keep_totals")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A reading is all that a recipe has made of its files. Each recipe adds what is its own, such as its labels."""

    examples: Examples
    data: Data
    base_files: hf.BaseFiles
    extra_evaluated: int = 0
    """So many examples go through the model in each evaluation, beside those of `data.eval`."""


class PlainScoring(NamedTuple):
    """These functions make padded batches of a recipe's examples, and score them as its evaluation does."""

    collate: Callable[[list[Any]], Any]
    loss: Callable[[Any, Any], Any]
    length: Callable[[Any], int] | None = None
    """This replaces the data's own, where that takes samples."""


R = TypeVar("R", bound=Reading)


@dataclass(kw_only=True)
class FileRecipe(FileFields, Recipe, Generic[R]):
    """A file recipe reads its files into a `Reading`, and loads a model that fits it.

    A subclass implements the methods that raise `NotImplementedError` here, beside `loss`, `export` and `predict_file`.
    """

    began_with: Mapping[str, Any] | None = field(default=None, init=False, repr=False, compare=False)
    """These are the fields of the run that this job resumes."""
    origin: Origin | None = field(default=None, init=False, repr=False, compare=False)
    """This is what `init_from` names, in a run's first job."""
    eval_reader: "FileRecipe[R] | None" = field(default=None, init=False, repr=False, compare=False)
    """This recipe reads the file of `acctrain evaluate RUN FILE`, which may have other columns."""
    scored: Request | None = field(default=None, init=False, repr=False, compare=False)
    """With this, the recipe only scores its `model` as it is, on its one file, with that model's labels."""
    _reading: R | None = field(default=None, init=False, repr=False, compare=False)
    _means: Means | None = field(default=None, init=False, repr=False, compare=False)

    usual_settings: ClassVar[Mapping[str, Any]] = {}
    """These are the defaults that do not depend on the data."""
    kept_fields: ClassVar[tuple[str, ...]] = ()
    """Each of these fields, if it is left at its default, takes the value of the run that is resumed."""
    reads_all_columns: ClassVar[bool] = False
    """A table's other columns have a use too, so they are no sign that it is meant for another recipe."""
    noted_fields: ClassVar[tuple[str, ...]] = ("max_length", "long_texts", "control_tokens", "bit_depth")
    """An export that is scored without its run takes these fields from its facts, where it has them."""
    default_models: ClassVar[DefaultModels]
    """`auto` chooses among these."""
    trained_per_evaluated: ClassVar[float] = 9
    """So many examples are trained on for each that is evaluated, so that evaluations take little of the time."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Lay a subclass's dict of `defaults` over its parent's, which it would otherwise hide."""
        super().__init_subclass__(**options)
        own = vars(cls).get("defaults")
        if not isinstance(own, Mapping):
            return
        replaced = _LENGTHS if own.keys() & _LENGTHS else ()

        def defaults(recipe: Any) -> Mapping[str, Any]:
            inherited = super(cls, recipe).defaults
            return {name: value for name, value in inherited.items() if name not in replaced} | dict(own)

        cls.defaults = property(defaults)  # type: ignore[assignment, method-assign]

    # What each recipe declares

    def open_file(self, source: str, split: str) -> Table:
        """Open one split of a source, in the forms that this recipe reads."""
        raise NotImplementedError

    def find_columns(self, table: Table) -> Columns:
        """Return the table's column for each of this recipe's roles."""
        raise NotImplementedError

    def read(self) -> R:
        """Read the files. A field that is chosen here, as `model` may be, is set, so that the run keeps it."""
        raise NotImplementedError

    def load_model(self) -> nn.Module:
        """Return the model, with its pretrained weights still in their files."""
        raise NotImplementedError

    def fitted_settings(self) -> dict[str, Any]:
        """Return the defaults that depend on the data and the model, with `lr` and `epochs` among them."""
        raise NotImplementedError

    def load_export(self, path: Path) -> Any:
        """Return the model of an export, in any of the recipe's formats, as its users would load it."""
        raise NotImplementedError

    def check_inputs(self, model: Any, path: Path) -> None:
        """Raise `RunFailed` unless an export's tokenizer or processor, and its labels or stop tokens, are the run's."""
        raise NotImplementedError

    def plain_scoring(self, *, of_export: bool) -> PlainScoring:
        """Return how to score a model that has none of our fast paths. An export's outputs may be in other units."""
        raise NotImplementedError

    # The data

    @property
    def reading(self) -> R:
        """Return what `build_data` has read."""
        if self._reading is None:
            raise UsageError(f"{type(self).__name__} has not read its files yet. Call build_data() first.")
        return self._reading

    def build_data(self) -> Data:
        """Read the files. Their size may show that a time budget suits another model, for which they are read again."""
        unread = dict(vars(self))
        with advising_on_errors(self), saying_each_once() if self._means else nullcontext():
            self._reading = self.read()
            if self._means and self.model == self.default_models.usual:
                model = self.default_models.for_budget(self._means, self._longest_work())
                if model != self.model:
                    vars(self).update(unread, model=model)
                    self._reading = self.read()
        self._means = None
        return self._reading.data

    def before_budget(self, budget: Budget) -> None:
        own = [name for name, value in self.defaults.items() if value != self.usual_settings.get(name)]  # a subclass's
        is_free = self.model == "auto" and not _OF_ONE_MODEL & {*budget.given, *own}
        if is_free and self.default_models.candidates:
            self._means = Means(budget.seconds, budget.speed(), budget.memory)

    def _longest_work(self) -> Work:
        settings = {**self.usual_settings, **self.fitted_settings()}
        epochs = _BUDGET_STRETCH * settings["epochs"]
        return Work.of(self.reading.data, settings["batch_size"], epochs, self.reading.extra_evaluated)

    def choose_model(self, files: Sequence[DataFile] = ()) -> None:
        """Replace `auto` by the usual model, or by the multilingual one if these files need it."""
        if self.model == "auto":
            self.model = self.default_models.for_files(files)

    @property
    def defaults(self) -> Mapping[str, Any]:  # type: ignore[override]
        defaults = {"precision": "auto", "schedule": "linear", "best_metric": "min:eval/loss", **self.usual_settings}
        if self._reading is None:
            return defaults
        defaults |= self.fitted_settings()
        defaults["lr"] = float(f"{defaults['lr']:.2g}")
        defaults["max_epochs"] = _BUDGET_STRETCH * defaults["epochs"]
        if self.reading.data.eval is None:
            return defaults | {"best_metric": None}
        evaluated = len(self.reading.data.eval) + self.reading.extra_evaluated
        cheap_enough = self.trained_per_evaluated * evaluated / len(self.reading.data.train)
        epochs = max(cheap_enough, defaults["epochs"] / _MOST_EVALUATIONS)
        return defaults | {"eval_at_start": True, "eval_every": f"{round(epochs, 2):g}epoch"}

    def describe(self) -> Mapping[str, Any]:
        examples = self.reading.examples
        facts = {
            "rows": sum(file.notes["rows"] for file in examples.records),
            "columns": examples.columns,
            "duplicates": len(examples.train) - len(np.unique(examples.train.digests)),
            "overlap": examples.overlap,
        }
        for fate in ("truncated", "dropped"):
            notes = [note for file in examples.records for note in file.notes[fate].values()]
            facts[fate] = sum(note["count"] for note in notes)
            if notes:
                facts[f"{fate}_rows"] = [place for note in notes for place in note["where"]]
        return facts | {"example": self.reading.data.example}

    def with_eval_file(self, file: str, **reading: Any) -> Self:
        """Return a recipe that scores another file. Its training data and that data's split stay as they were."""
        if foreign := reading.keys() - {declared.name for declared in fields(self) if declared.init}:
            raise UsageError(f"{self.command_name} has no use for --recipe.{min(foreign)}. Leave it out.")
        other = copy(self)
        other.eval_reader = replace(self, eval=file, eval_fraction=None, **reading)
        return other

    # Sweeps

    def larger_models(self) -> Mapping[str, float]:
        return {} if self.origin else self.default_models.larger_than(self.model)

    def score_basis(self, metric: str) -> Mapping[str, Any]:
        held_out = self.eval or [self.train, self.eval_fraction, self.hold_out, self.group_column]
        targets = {role: column for role, column in self.reading.examples.columns.items() if role in _TARGET_ROLES}
        return {"evaluation data": held_out, "column of right answers": targets}

    # Earlier runs

    def before_resume(self, began_with: Mapping[str, Any]) -> None:
        self.began_with = began_with
        kept = {*_KEPT_FIELDS, *self.kept_fields}
        for declared in fields(self):
            if declared.name in kept and getattr(self, declared.name) == declared.default:
                setattr(self, declared.name, began_with.get(declared.name, declared.default))

    def before_init_from(self, origin: Origin) -> None:
        self.origin = origin
        if self.model == "auto":
            self.model = self.default_models.of_origin(origin)

    def fit_initial_weights(self, model: Any, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
        return hf.StoredWeights(model).convert(tensors, origin)

    @property
    def starts_from_base(self) -> bool:
        """Return whether this job's weights are the pretrained model's, and not a checkpoint's or `init_from`'s."""
        return self.began_with is None and self.origin is None

    # The model

    def build_model(self) -> nn.Module:
        return hf.StoredWeights(self.load_model()).load()

    def build_empty_model(self) -> nn.Module:
        if getattr(self.build_model, "__func__", None) is not FileRecipe.build_model:
            return self.build_model()  # A subclass's own may read the weights.
        return hf.StoredWeights(self.load_model()).to_meta()

    def build_weights(self, model: Any) -> Iterable[tuple[str, Tensor]]:
        return hf.StoredWeights(model).read()

    def evaluation_context(self, model: Any) -> AbstractContextManager[None]:
        return hf.as_exported(model)

    def finish_export(self, path: Path, **facts: Any) -> None:
        """Add the base model's other files to an export, and the `facts` that `predict_file` will need."""
        self.reading.base_files.write(path)
        # An export that names a built-in recipe can be used without its run folder, and without trust.
        predictor = next(kind for kind in type(self).__mro__ if "predict_file" in vars(kind))
        task = vars(predictor).get("command_name")
        if self.model in self.default_models:  # Any other name may be a private one.
            facts["model"] = self.model
        Request.write_facts(path, {"task": task, "columns": self.reading.examples.columns, **facts})

    # Scoring a model that was loaded from its files

    @classmethod
    def evaluate_file(cls, request: Request) -> Mapping[str, Any]:
        return score_file(cls, request)

    def check_export(self, model: Any, path: Path, format: str, quantize: str | None) -> dict[str, tuple[float, float]]:
        self.check_inputs(model, path)
        return compare_with_export(self, model, path, format, lossy=self.is_lossy(format, quantize))

    def is_lossy(self, format: str, quantize: str | None) -> bool:
        """Return whether an export in this format has other weights than the run was scored with, by rounding."""
        return quantize is not None
