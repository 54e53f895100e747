"""The way from a user's files to training and evaluation sets, and the facts about them."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedModel

from acctrain import Data, Recipe, UsageError, __version__
from acctrain.files import Table, names_in, open_table
from acctrain.recipe import Origin
from acctrain.recipes.common.base_files import LEGAL, read_base_files, write_base_files
from acctrain.recipes.common.cache import Notes, Record, Records, cached_records, digest_of
from acctrain.recipes.common.heads import Head
from acctrain.recipes.common.predict import TASK_FILE, Request
from acctrain.recipes.common.saving import in_the_model_s_layout
from acctrain.recipes.common.splits import Split, hold_out
from acctrain.recipes.common.stored import fill, stored_weights, to_meta
from acctrain.recipes.suited import kind_of, naming_the_recipe
from acctrain.recipes.text.columns import Columns

log = logging.getLogger(__name__)

_FEWEST_TO_SPLIT = 20
_TRAINED_PER_EVALUATED = 9  # examples, so that evaluations are a tenth of all the examples that a run sees
_MOST_EVALUATIONS = 10  # in a run of the default length
_BUDGET_STRETCH = 2  # how many times its default length a run may last under a time budget


class Fingerprint(str):
    """A digest that remembers its parts, for comparing it with one that was taken in another way."""

    parts: list[Any]


@dataclass(kw_only=True)
class FileRecipe(Recipe):
    """The base of the built-in recipes that read a user's files."""

    _splits_exactly = True

    train: str
    """The training data: a file, a glob, a folder or the name of a Hugging Face dataset."""
    eval: str | None = None
    """The evaluation data. Without it, part of the training data is held out."""
    eval_fraction: float | None = None
    """The share to hold out when there is no evaluation data; 0 for none. Unset, a tenth, or less of a large file."""
    model: str
    """A Hugging Face model's name, or a folder."""
    encoding: str | None = None
    """The files' text encoding, such as cp1252, when it is not UTF-8."""
    header: bool = True
    """Whether the first row names the columns."""

    _TASK: ClassVar[str]
    _KNOWN_COLUMNS: ClassVar[tuple[str, ...]]
    _USUAL_HELD_OUT: ClassVar[int]
    _USUAL_SETTINGS: ClassVar[Mapping[str, Any]]  # the defaults that do not depend on the data
    _KEPT_FIELDS: ClassVar[tuple[str, ...]] = ()  # those that, left at their default, take the resumed run's value
    _CARRIED_FILES: ClassVar[tuple[str, ...]] = LEGAL  # patterns for the base model's files that an export keeps
    _is_resumed = False
    _tells_of_base = True  # whether to say what is kept of the base model, as a run that starts from it does once
    _other_eval = cast("Any", None)  # the recipe that reads the file of `evaluate`; annotated, it would be a field

    def __post_init__(self) -> None:
        if self.eval_fraction is not None and not 0 <= self.eval_fraction < 1:
            raise UsageError(f"--recipe.eval_fraction is {self.eval_fraction}. Give a share from 0 to under 1.")
        if self.eval_fraction and self.eval is not None:
            raise UsageError("Give either --recipe.eval or --recipe.eval_fraction, not both.")

    @property
    def defaults(self) -> Mapping[str, Any]:  # type: ignore[override]
        defaults = {"precision": "auto", "schedule": "linear", "best_metric": "min:eval/loss", **self._USUAL_SETTINGS}
        if not hasattr(self, "_evaluated_examples"):
            return defaults
        defaults |= self._fitted_settings()
        defaults["lr"] = float(f"{defaults['lr']:.2g}")
        defaults["max_epochs"] = _BUDGET_STRETCH * defaults["epochs"]
        if not self._evaluated_examples:
            return defaults | {"best_metric": None}
        cheap_enough = _TRAINED_PER_EVALUATED * self._evaluated_examples / len(self._train)
        epochs = max(cheap_enough, defaults["epochs"] / _MOST_EVALUATIONS)
        return defaults | {"eval_at_start": True, "eval_every": f"{round(epochs, 2):g}epoch"}

    def build_data(self) -> Data:
        reader = self._other_eval or self
        sources = [*filter(None, [reader.eval] if self._other_eval else [self.train, self.eval])]
        with naming_the_recipe(self._TASK, sources, encoding=reader.encoding, header=reader.header):
            return self._read_files()

    def _read_files(self) -> Data:
        sources = [(self, self.train, "train")]
        reader = self._other_eval or self
        if (eval_source := reader._eval_source()) is not None:
            sources.append((reader, eval_source, "eval"))
        tables = [reader._open(source, split) for reader, source, split in sources]
        columns = [reader._find_columns(table) for (reader, *_), table in zip(sources, tables, strict=True)]
        self._columns = {role: field.name for role, field in columns[0].items()}
        reader._check_columns(columns)
        self._warn_of_unused([*zip(tables, columns, strict=True)][bool(self._other_eval) :])
        self._survey(tables, columns)
        options, code = self._load_preprocessor()
        self._base_files = read_base_files(self.model, self._CARRIED_FILES)
        places = [{role: field.key for role, field in found.items()} for found in columns]
        self._files: list[Records] = []
        for table, found, place in zip(tables, columns, places, strict=True):
            # The name is in the key because the stored warnings quote it.
            key = [table.fingerprint, table.name, place, options, code, __version__]
            self._files.append(cached_records(key, partial(self._encode, table, found)))
            if not len(self._files[-1]):
                raise UsageError(f"{table.name} has no usable row. Check its columns, and any warning above.")

        labels = self._number_labels(tables, columns)
        whole, *given = (Split(file, np.arange(len(file)), ids) for file, ids in zip(self._files, labels, strict=True))
        self._train, held_out = self._split(whole) if self._eval_source() is None else (whole, None)
        self._eval = given[0] if given else held_out
        self._meaning = self._prepare()
        self._doubt_the_recipe(tables[0])
        self._overlap = 0 if self._eval is None else int(np.isin(self._eval.digests, self._train.digests).sum())
        if self._overlap:
            log.warning("%d of the evaluation examples are also in the training data.", self._overlap)
        sizes = [len(self._train), int(self._train.labels.max())]
        train = self._dataset(self._train)
        evaluation = None if self._eval is None else self._dataset(self._eval)
        self._evaluated_examples = 0 if evaluation is None else self._evaluation_size(evaluation)
        return Data(
            train,
            eval=evaluation,
            fingerprint=self._fingerprint([tables[0].fingerprint, places[0], options], sizes),
            **self._batching(),
        )

    def build_model(self) -> nn.Module:
        fill(model := self._stored_model())
        return model

    def build_weights(self, model: Any) -> Iterable[tuple[str, Tensor]]:
        return stored_weights(model)

    def _carry_on(self, began_with: Mapping[str, Any]) -> None:
        self._is_resumed, self._tells_of_base = True, False
        for field in fields(self):
            if field.name in self._KEPT_FIELDS and getattr(self, field.name) == field.default:
                setattr(self, field.name, began_with.get(field.name, field.default))

    def _start_from(self, origin: Origin) -> None:
        self._tells_of_base = False

    def _fit_initial(self, model: nn.Module, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
        if not isinstance(model, PreTrainedModel):
            return tensors
        if not origin.fields:
            tensors = in_the_model_s_layout(model, tensors, origin.export())
        return head.fit_initial(model, tensors, origin) if (head := self._output_head()) else tensors

    def _output_head(self) -> Head | None:
        """Return a classifier's output layer, whose rows are matched by name with those of what it starts from."""
        return None

    def _start_head(self, model: nn.Module, config: Any) -> None:
        """Give a classifier's new output layer the rows that the base model has for its classes."""
        if head := self._output_head():
            head.start_from_base(model, self.model, config, tell=self._tells_of_base)
        self._tells_of_base = False

    def _build_lazily(self) -> nn.Module:
        if getattr(self.build_model, "__func__", None) is FileRecipe.build_model:
            return to_meta(self._stored_model())
        return self.build_model()  # a user's own, which may read the weights

    def _stored_model(self) -> nn.Module:
        """The model, with the weights that come from its files still in them."""
        raise NotImplementedError

    def describe(self) -> Mapping[str, Any]:
        facts = {
            "rows": sum(file.notes["rows"] for file in self._files),
            "columns": self._columns,
            **self._sizes(),
            "duplicates": len(self._train) - len(np.unique(self._train.digests)),
            "overlap": self._overlap,
        }
        for fate in ("truncated", "dropped"):
            notes = [note for file in self._files for note in file.notes[fate].values()]
            facts[fate] = sum(note["count"] for note in notes)
            if notes:
                facts[f"{fate}_rows"] = [place for note in notes for place in note["where"]]
        return facts | {"example": self._shown_example()}

    @staticmethod
    def _predict(request: Request) -> None:
        """Carry out `acctrain predict` with a model that this recipe exported."""
        raise NotImplementedError

    def _evaluate_on(self, source: str, reading: Mapping[str, Any]) -> None:
        """Score another file, read with other fields. The training data and its split stay as they were."""
        if foreign := reading.keys() - vars(self).keys():
            raise UsageError(f"{self._TASK} has no use for --recipe.{min(foreign)}. Leave it out.")
        self._other_eval = replace(self, eval=source, eval_fraction=None, **reading)

    def _export_task(self, path: Path, facts: Mapping[str, Any]) -> None:
        """Finish an export: add the base model's other files, and what `_predict` needs to know."""
        write_base_files(self._base_files, path)
        task = {"task": self._TASK, "columns": self._columns, **facts}
        (path / TASK_FILE).write_text(json.dumps(task, indent=2) + "\n")

    def _doubt_the_recipe(self, table: Table) -> None:
        """A file for another recipe may have columns that this one can use. Whoever names a column means it."""
        if not self._other_eval and not self._named_columns():
            kind = kind_of(table, self.encoding)
            if kind and self._TASK not in kind.recipes:
                used = " and ".join(map(repr, self._columns.values()))
                log.warning("%s %s reads only its %s.", kind.advice(table.name), self._TASK, used)

    def _named_columns(self) -> list[str]:
        return [str(value) for field, value in vars(self).items() if field.endswith("_column") and value is not None]

    def _eval_source(self) -> str | None:
        return self.eval

    def _open(self, source: str, split: str, **options: Any) -> Table:
        known = [*self._KNOWN_COLUMNS, *names_in(self._named_columns())]
        opener = options.pop("opener", open_table)
        return opener(source, encoding=self.encoding, header=self.header, split=split, known=known, **options)

    def _split(self, whole: Split) -> tuple[Split, Split | None]:
        if self.eval_fraction is not None:
            size = int(np.ceil(self.eval_fraction * len(whole) - 1e-9))
        elif len(whole) < _FEWEST_TO_SPLIT:
            size = 0
        else:
            size = min(len(whole) // 10, max(self._USUAL_HELD_OUT, len(whole) // 100))
        held = hold_out(whole, self._strata(whole), size)
        if held.any():
            return whole.where(~held), whole.where(held)
        if self.eval_fraction != 0 and not self._other_eval:
            log.warning(
                "%s has too few examples to hold any out, so all %d are trained on and nothing is evaluated. "
                "For scores, give --recipe.eval.",
                self.train,
                len(whole),
            )
        return whole, None

    def _fitted_settings(self) -> dict[str, Any]:
        """The defaults that depend on the data and the model, with `lr` and `epochs` among them."""
        raise NotImplementedError

    def _find_columns(self, table: Table) -> Columns:
        raise NotImplementedError

    def _check_columns(self, columns: list[Columns]) -> None:
        """Refuse training and evaluation files that do not go together."""

    def _encode(self, table: Table, columns: Columns, notes: Notes) -> Iterable[list[Record]]:
        raise NotImplementedError

    def _warn_of_unused(self, files: list[tuple[Table, Columns]]) -> None:
        """Name the columns that look like input, and that the model will not see."""

    def _survey(self, tables: list[Table], columns: list[Columns]) -> None:
        """Look the files over before the cache is asked for them. The first is the training data."""

    def _load_preprocessor(self) -> tuple[list[Any], list[Any]]:
        """Returns what the records depend on: the options, which a run must keep, and the code, which may change."""
        raise NotImplementedError

    def _number_labels(self, tables: list[Table], columns: list[Columns]) -> list[np.ndarray]:
        """Each row's code, for each file."""
        return [np.zeros(len(file), np.int64) for file in self._files]

    def _strata(self, examples: Split) -> np.ndarray:
        return examples.labels

    def _prepare(self) -> list[Any]:
        """Once the data is split. Returns what, beside the tokens, decides what the model learns."""
        return []

    def _evaluation_size(self, dataset: Any) -> int:
        """Return how many examples go through the model in one evaluation."""
        return len(dataset)

    def _dataset(self, split: Split) -> Any:
        """For a recipe whose examples are more than ids, marks and a label."""
        return split

    def _fingerprint(self, reading: list[Any], sizes: list[int]) -> str:
        fingerprint = Fingerprint(f"{digest_of(*reading, sizes, self._meaning):016x}")
        fingerprint.parts = [*reading, sizes]
        return fingerprint

    def _batching(self) -> dict[str, Any]:
        """The arguments of `Data` that say how examples become batches."""
        raise NotImplementedError

    def _sizes(self) -> dict[str, Any]:
        """Facts about how large the examples are."""
        raise NotImplementedError
