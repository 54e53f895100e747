"""Define the base of the built-in recipes, which fine-tune a Hugging Face model on a user's files."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
from torch import Tensor, nn

from acctrain import Data, Origin, Recipe, UsageError, hf
from acctrain.files import Request, Table
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.detection import advising_on_errors
from acctrain.recipes.common.examples import Examples
from acctrain.recipes.fields import FileFields

logger = logging.getLogger(__name__)

_RUNTIMES = {"onnx": "ONNX Runtime", "adapter": "peft"}
_CHECKED_WITHOUT_EVAL = 64  # training examples
_TRAINED_PER_EVALUATED = 9  # examples, so that evaluations are a tenth of all the examples that a run sees
_MOST_EVALUATIONS = 10  # in a run of the default length
_BUDGET_STRETCH = 2  # how many times its default length a run may last under a time budget
_LENGTHS = ("epochs", "steps", "time_budget")
_NOTED_FIELDS = ("max_length", "long_texts", "control_tokens", "bit_depth")  # An export says how it was read.
_KEPT_FIELDS = ("group_column", "hold_out", "max_lost", "all_parts", "keep_totals")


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

    usual_settings: ClassVar[Mapping[str, Any]] = {}
    """These are the defaults that do not depend on the data."""
    kept_fields: ClassVar[tuple[str, ...]] = ()
    """Each of these fields, if it is left at its default, takes the value of the run that is resumed."""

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
        with advising_on_errors(self):
            self._reading = self.read()
        return self._reading.data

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
        cheap_enough = _TRAINED_PER_EVALUATED * evaluated / len(self.reading.examples.train)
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

    # Earlier runs

    def before_resume(self, began_with: Mapping[str, Any]) -> None:
        self.began_with = began_with
        kept = {*_KEPT_FIELDS, *self.kept_fields}
        for declared in fields(self):
            if declared.name in kept and getattr(self, declared.name) == declared.default:
                setattr(self, declared.name, began_with.get(declared.name, declared.default))

    def before_init_from(self, origin: Origin) -> None:
        self.origin = origin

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
        Request.write_facts(path, {"task": task, "columns": self.reading.examples.columns, **facts})

    # Scoring a model that was loaded from its files

    @classmethod
    def evaluate_file(cls, request: Request) -> Mapping[str, Any]:
        declared = {one.name for one in fields(cls) if one.init}
        if foreign := {role for role in request.given if f"{role}_column" not in declared}:
            raise UsageError(f"{cls.command_name} has no use for --recipe.{min(foreign)}_column. Leave it out.")
        noted = {name: value for name, value in request.facts.items() if name in _NOTED_FIELDS and name in declared}
        reading: dict[str, Any] = {"encoding": request.encoding, "header": request.header, "max_lost": request.max_lost}
        recipe = cls(train=request.source, model=str(request.model_dir), **noted, **reading)
        columns = dict.fromkeys(request.facts.get("left_out", ()), "none") | request.given
        recipe = recipe._with_columns(columns)
        with Table.quietly():
            table = recipe.open_file(request.source, "test")
        roles = [role for role in request.trained_columns if f"{role}_column" in declared]
        as_trained = replace(request, given={}).as_trained(table, roles)
        recipe = recipe._with_columns(as_trained | columns)
        recipe.scored = request
        examples = recipe.build_data().eval
        scores = recipe._plain_scores(recipe.load_export(request.model_dir), examples, of_export=True)
        return {name: value for name, value in scores.items() if isinstance(value, float)} | {
            **recipe.summarize(scores)
        }

    def check_export(self, model: Any, path: Path, format: str, quantize: str | None) -> dict[str, tuple[float, float]]:
        data = self.reading.data
        examples = data.eval or [data.train[place] for place in range(min(len(data.train), _CHECKED_WITHOUT_EVAL))]

        self.check_inputs(model, path)
        with self.evaluation_context(model):
            own = self._plain_scores(model, examples, of_export=False)
        theirs = self._plain_scores(self.load_export(path), examples, of_export=True)
        count = getattr(examples, "example_count", len(examples))
        hf.compare_scores(own, theirs, count, lossy=self.is_lossy(format, quantize))
        if data.eval:  # A subclass's `summarize` may need values that only its own loss returns.
            scorer: Any = next(kind for kind in type(self).__mro__ if "plain_scoring" in vars(kind))
            own, theirs = (scores | {**scorer.summarize(self, scores)} for scores in (own, theirs))
        runtime = _RUNTIMES.get(format, format)
        logger.info(
            "The export was run in %s, on %d %s examples.", runtime, count, "held-out" if data.eval else "training"
        )
        return {name: (value, theirs[name]) for name, value in own.items() if isinstance(value, float)}

    def is_lossy(self, format: str, quantize: str | None) -> bool:
        """Return whether an export in this format has other weights than the run was scored with, by rounding."""
        return quantize is not None

    def _with_columns(self, columns: Mapping[str, str]) -> Self:
        changes: dict[str, Any] = {f"{role}_column": name for role, name in columns.items()}
        return replace(self, **changes)

    def _plain_scores(self, model: Any, examples: Any, *, of_export: bool) -> dict[str, Any]:
        length = self.reading.data.length
        assert length is not None
        return hf.score_examples(model, examples, *self.plain_scoring(of_export=of_export), length)
