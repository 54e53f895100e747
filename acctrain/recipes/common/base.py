"""The way from a user's files to training and evaluation sets, and the facts about them."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, cast

import numpy as np
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedModel

from acctrain import Data, Recipe, UsageError, __version__
from acctrain.config.recipes import same_value
from acctrain.files import Field, Table, find_field, names_in, open_table
from acctrain.recipe import Origin
from acctrain.hf.exporting.base_files import LEGAL, read_base_files, write_base_files
from acctrain.files.prepared.cache import cached_records
from acctrain.files.prepared.encoding import Encoder, encode_table
from acctrain.files.prepared.groups import find_groups
from acctrain.hf.heads import Head
from acctrain.files.prepared.lost_rows import refuse_lost_classes, refuse_lost_rows
from acctrain.files.predicting import TASK_FILE, Request
from acctrain.files.prepared.records import Records, digest_of
from acctrain.files.prepared.remote import local_source
from acctrain.hf.exporting.saving import in_the_model_s_layout
from acctrain.files.prepared.splits import Split, hold_out
from acctrain.hf.stored import fill, stored_weights, to_meta
from acctrain.recipes.common.detection import kind_of, naming_the_recipe
from acctrain.files.roles.columns import Columns

log = logging.getLogger(__name__)
T = TypeVar("T")

_FEWEST_TO_SPLIT = 20
_TRAINED_PER_EVALUATED = 9  # examples, so that evaluations are a tenth of all the examples that a run sees
_MOST_EVALUATIONS = 10  # in a run of the default length
_BUDGET_STRETCH = 2  # how many times its default length a run may last under a time budget


class Fingerprint(str):
    """A digest that remembers its parts, for comparing it with one that was taken in another way."""

    parts: list[Any]


def _places(columns: Columns) -> dict[str, Any]:
    return {role: field.key for role, field in columns.items()}


@dataclass(kw_only=True)
class FileRecipe(Recipe):
    """The base of the built-in recipes that read a user's files."""

    train: str
    """The training data: a file, a glob, a folder, an s3:// or gs:// URL, or the name of a Hugging Face dataset."""
    eval: str | None = None
    """The evaluation data. Without it, the training data's validation split is used, or part of it is held out."""
    eval_fraction: float | None = None
    """The share to hold out when there is no evaluation data; 0 for none. Unset, a tenth, or less of a large file."""
    group_column: str | int | None = None
    """A column, such as a patient or a customer, whose rows are all trained on or all held out."""
    hold_out: Literal["auto", "rows"] = "auto"
    """auto takes a validation split, or holds out copies and related rows together. rows takes single training rows."""
    max_lost: float | None = None
    """The share of rows that may be unusable. Unset, a twentieth, and no whole class."""
    model: str
    """A Hugging Face model's name, or a folder."""
    encoding: str | None = None
    """The files' text encoding, such as cp1252, when it is not UTF-8."""
    header: bool = True
    """Whether the first row names the columns."""
    all_parts: bool = True
    """Whether like sheets of a workbook, and like lists of a JSON document, are all read."""
    keep_totals: bool = False
    """Whether a row such as Total, which adds up the rows above it, is an example."""

    _TASK: ClassVar[str]
    _KNOWN_COLUMNS: ClassVar[tuple[str, ...]]
    _USUAL_HELD_OUT: ClassVar[int]
    _USUAL_SETTINGS: ClassVar[Mapping[str, Any]]  # the defaults that do not depend on the data
    # These fields, left at their default, take the value of the run that is resumed.
    _KEPT_FIELDS: ClassVar[tuple[str, ...]] = ("group_column", "hold_out", "max_lost", "all_parts", "keep_totals")
    _CARRIED_FILES: ClassVar[tuple[str, ...]] = LEGAL  # patterns for the base model's files that an export keeps
    _is_resumed = _has_new_eval = False
    _tells_of_base = True  # whether to say what is kept of the base model, as a run that starts from it does once
    _other_eval = cast("Any", None)  # the recipe that reads the file of `evaluate`; annotated, it would be a field

    def __post_init__(self) -> None:
        if self.eval_fraction is not None and not 0 <= self.eval_fraction < 1:
            raise UsageError(f"--recipe.eval_fraction is {self.eval_fraction}. Give a share from 0 to under 1.")
        if self.eval_fraction and self.eval is not None:
            raise UsageError("Give either --recipe.eval or --recipe.eval_fraction, not both.")
        if self.max_lost is not None and not 0 <= self.max_lost <= 1:
            raise UsageError(f"--recipe.max_lost is {self.max_lost}. Give a share from 0 to 1.")
        if self.hold_out not in ("auto", "rows"):
            raise UsageError(f"--recipe.hold_out is {self.hold_out!r}. Give auto or rows.")
        if self.group_column is not None and self.hold_out == "rows":
            raise UsageError("--recipe.hold_out rows ignores groups. Leave it out, or leave out --recipe.group_column.")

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
        reader = self._other_eval or self
        tables = [self._open(self.train, "train")]
        own_eval = self._eval_source(tables[0])
        if self._other_eval:
            tables.append(reader._open(self._other_eval.eval, "test"))
        elif own_eval is not None:
            tables.append(self._open(own_eval, "eval"))
        columns = [self._find_columns(tables[0]), *(reader._find_columns(table) for table in tables[1:])]
        files = list(zip(tables, columns, strict=True))
        self._columns = {role: field.name for role, field in columns[0].items()}
        reader._check_columns(columns)
        self._check_unused(files[bool(self._other_eval) :])
        group = self._find_group(tables[0])
        options, code = self._load_preprocessor(files)
        self._base_files = read_base_files(self.model, self._CARRIED_FILES)

        self._files = [self._records_of(*files[0], group, [options, code])]
        self._files += [self._records_of(*file, None, [options, code]) for file in files[1:]]
        self._refuse_losses(tables)

        labels = self._number_labels(tables, columns)
        whole, *given = (Split(file, np.arange(len(file)), ids) for file, ids in zip(self._files, labels, strict=True))
        self._groups = self._find_groups(whole.records) if self.hold_out == "auto" else whole.rows
        self._train, held_out = self._split(whole) if own_eval is None else (whole, None)
        self._eval = given[0] if given else held_out
        self._meaning = self._prepare()
        if self.hold_out == "auto":  # Another grouping may hold out other rows, and just as many.
            self._meaning.append(xxhash.xxh3_64_hexdigest(self._train.rows.astype("<i8").tobytes()))
        self._doubt_the_recipe(tables[0])
        self._overlap = 0 if self._eval is None else self._eval.count_among(self._train)
        if self._overlap:
            log.warning("%d of the evaluation examples are also in the training data.", self._overlap)
        sizes = [len(self._train), int(self._train.labels.max())]
        train = self._dataset(self._train)
        evaluation = None if self._eval is None else self._dataset(self._eval)
        self._evaluated_examples = 0 if evaluation is None else self._evaluation_size(evaluation)
        return Data(
            train,
            eval=evaluation,
            fingerprint=self._fingerprint([tables[0].fingerprint, _places(columns[0]), options], sizes),
            example=self._shown_example(),
            **self._batching(),
        )

    def build_model(self) -> nn.Module:
        fill(model := self._stored_model())
        return model

    def build_weights(self, model: Any) -> Iterable[tuple[str, Tensor]]:
        return stored_weights(model)

    def before_resume(self, began_with: Mapping[str, Any]) -> None:
        self._is_resumed, self._tells_of_base = True, False
        self._has_new_eval = self.eval is not None and not same_value(began_with.get("eval"), str(self.eval))
        for field in fields(self):
            if field.name in self._KEPT_FIELDS and getattr(self, field.name) == field.default:
                setattr(self, field.name, began_with.get(field.name, field.default))

    def before_init_from(self, origin: Origin) -> None:
        self._tells_of_base = False

    def fit_initial_weights(self, model: nn.Module, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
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

    def build_empty_model(self) -> nn.Module:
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

    def with_eval_file(self, source: str, **reading: Any) -> Recipe:
        """Score another file, read with other fields. The training data and its split stay as they were."""
        if foreign := reading.keys() - vars(self).keys():
            raise UsageError(f"{self._TASK} has no use for --recipe.{min(foreign)}. Leave it out.")
        self._other_eval = replace(self, eval=source, eval_fraction=None, **reading)
        return self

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

    def _eval_source(self, train: Table) -> str | None:
        """Return the run's evaluation data, which may be another split of its training data."""
        is_free = self.eval is None and self.eval_fraction is None and self.group_column is None
        return self.train if is_free and self._has_validation(train) else self.eval

    def _has_validation(self, train: Table) -> bool:
        return train.has_validation and self.hold_out == "auto"

    def _open(self, source: str, split: str, **options: Any) -> Table:
        known = [*self._KNOWN_COLUMNS, *names_in(self._named_columns())]
        opener = options.pop("opener", open_table)
        options |= {name: getattr(self, name) for name in ("encoding", "header", "all_parts", "keep_totals")}
        return opener(local_source(str(source)), split=split, known=known, **options)

    def _new_files(self, files: list[T]) -> list[T]:
        """Return those of the files that no earlier job of the run has accepted."""
        if self._other_eval or self._has_new_eval:
            return files[1:]
        return [] if self._is_resumed else files

    def _records_of(self, table: Table, columns: Columns, group: Field | None, preprocessing: list[Any]) -> Records:
        reading = [_places(columns), group and group.key, self.all_parts, self.keep_totals]
        # The name is in the key because the stored warnings quote it.
        key = [table.fingerprint, table.name, reading, preprocessing, __version__]
        records = cached_records(key, lambda path: encode_table(table, self._encoder(table, columns), group, path))
        if not len(records):
            raise UsageError(f"{table.name} has no usable row. Check its columns, and any warning above.")
        return records

    def _refuse_losses(self, tables: list[Table]) -> None:
        max_lost = (self._other_eval or self).max_lost
        for table, records in self._new_files(list(zip(tables, self._files, strict=True))):
            if max_lost is None and table is tables[0] and records.notes["lost_labels"] and self._has_classes(records):
                refuse_lost_classes(table.name, records)
            refuse_lost_rows(table.name, records, max_lost)

    def _has_classes(self, records: Records) -> bool:
        """Return whether each distinct label of the training data is a class."""
        return True

    def _find_group(self, train: Table) -> Field | None:
        if self.group_column is None:
            return None
        return find_field(train, "group", (), str(self.group_column), "--recipe.group_column")

    def _find_groups(self, records: Records) -> np.ndarray:
        return find_groups(records, records.keys("related"))

    def _split(self, whole: Split) -> tuple[Split, Split | None]:
        if self.eval_fraction is not None:
            size = int(np.ceil(self.eval_fraction * len(whole) - 1e-9))
        elif len(whole) < _FEWEST_TO_SPLIT:
            size = 0
        else:
            size = min(len(whole) // 10, max(self._USUAL_HELD_OUT, len(whole) // 100))
        held = hold_out(whole, self._strata(whole), size, self._groups)
        if held.any():
            return whole.where(~held), whole.where(held)
        if self.eval_fraction != 0 and not self._other_eval:
            log.warning(
                "%s has too few examples, or groups of copies, to hold any out, so all %d are trained on and "
                "nothing is evaluated. For scores, give --recipe.eval.",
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

    def _encoder(self, table: Table, columns: Columns) -> Encoder:
        raise NotImplementedError

    def _check_unused(self, files: list[tuple[Table, Columns]]) -> None:
        """Name the columns that look like input and that the model will not see, or refuse to do without them."""

    def _load_preprocessor(self, files: list[tuple[Table, Columns]]) -> tuple[list[Any], list[Any]]:
        """Fit the tokenizer or the processor to the files, of which the first is the training data.

        Return what the records depend on: the options, which a run must keep, and the code, which may change.
        """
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
