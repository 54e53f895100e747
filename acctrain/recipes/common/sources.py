"""Turn a recipe's files into its examples: open them, find their columns, encode them and split them."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from acctrain import Data, __version__
from acctrain.files import DataFile, Encoder, Field, Record, Records, Split, Table, open_table, same_source
from acctrain.recipes.base import FileRecipe
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.detection import warn_of_other_recipe
from acctrain.recipes.common.examples import Examples

logger = logging.getLogger(__name__)


class Fingerprint(str):
    """A fingerprint is a digest that remembers its parts, so that an earlier release's can be compared with it."""

    parts: list[Any]

    @staticmethod
    def of(parts: list[Any], meaning: list[Any]) -> "Fingerprint":
        fingerprint = Fingerprint(f"{Record.digest_of(*parts, meaning):016x}")
        fingerprint.parts = parts
        return fingerprint


def open_source(
    recipe: FileRecipe[Any],
    source: str,
    split: str,
    known: Iterable[str],
    opener: Callable[..., Table] = open_table,
    **forms: Any,
) -> Table:
    """Open a source as the recipe's fields say. `known` lists the usual names of its columns."""
    return opener(
        str(source),
        split=split,
        known=[*known, *_named_columns(recipe)],
        encoding=recipe.encoding,
        header=recipe.header,
        all_parts=recipe.all_parts,
        keep_totals=recipe.keep_totals,
        **forms,
    )


def given_columns(recipe: FileRecipe[Any], roles: Iterable[str]) -> dict[str, str | int | None]:
    """Return the value of the field `ROLE_column` for each role."""
    return {role: getattr(recipe, f"{role}_column") for role in roles}


@dataclass(frozen=True)
class Sources:
    """Sources are a recipe's opened files: the training data, and then the evaluation data if there is any."""

    recipe: FileRecipe[Any]
    files: list[DataFile]
    holds_out: bool
    """The run has no evaluation data of its own, so it holds part of the training data out."""

    @staticmethod
    def open(recipe: FileRecipe[Any], has_validation: Callable[[Table], bool] | None = None) -> "Sources":
        """Open the recipe's files. `has_validation` overrules a table on whether its source has a validation split."""
        if recipe.scored:
            table = recipe.open_file(recipe.train, "test")
            return Sources(recipe, [DataFile(table, recipe.find_columns(table))], holds_out=False)
        train = recipe.open_file(recipe.train, "train")
        own_eval = recipe.eval
        if own_eval is None and recipe.eval_fraction is None and recipe.group_column is None:
            validates = has_validation(train) if has_validation else train.has_validation and recipe.hold_out == "auto"
            own_eval = recipe.train if validates else None
        tables = [(recipe, train)]
        if reader := recipe.eval_reader:
            tables.append((reader, reader.open_file(str(reader.eval), "test")))
        elif own_eval is not None:
            tables.append((recipe, recipe.open_file(own_eval, "eval")))
        files = [DataFile(table, reader.find_columns(table)) for reader, table in tables]
        return Sources(recipe, files, holds_out=own_eval is None)

    @property
    def train(self) -> DataFile:
        return self.files[0]

    @property
    def last(self) -> DataFile:
        """Return the evaluation's file, or else the training data."""
        return self.files[-1]

    @property
    def eval_reader(self) -> FileRecipe[Any]:
        """Return the recipe whose fields say how the evaluation's file is read."""
        return self.recipe.eval_reader or self.recipe

    @property
    def column_names(self) -> dict[str, str]:
        return {role: field.name for role, field in self.train.columns.items()}

    @property
    def unchecked(self) -> list[DataFile]:
        """Return the files that no earlier job of the run has accepted."""
        recipe = self.recipe
        if recipe.eval_reader:
            return self.files[1:]
        if recipe.began_with is None:
            return self.files
        has_new_eval = recipe.eval is not None and not same_source(recipe.began_with.get("eval"), str(recipe.eval))
        return self.files[1:] if has_new_eval else []

    def encode(
        self,
        make_encoder: Callable[[Table, Columns], Encoder],
        preprocessing: list[Any],
        has_classes: Callable[[Records], bool] = lambda records: True,
    ) -> list[Records]:
        """Return each file's records, from the cache if it has them, and refuse a file that loses too many rows.

        `preprocessing` is all that the records depend on, beside the file and its columns. `has_classes` says whether
        each distinct label of the training data is a class, which may not lose all its rows.
        """
        recipe = self.recipe
        group = None
        if recipe.group_column is not None:
            group = Field.find(self.train.table, "group", given=recipe.group_column)
        key = [recipe.all_parts, recipe.keep_totals, preprocessing, __version__]
        records = [file.encode(make_encoder, key, group if file is self.train else None) for file in self.files]
        unchecked = self.unchecked
        for file, own in zip(self.files, records, strict=True):
            if any(file is other for other in unchecked):
                lost_labels = file is self.train and own.notes["lost_labels"]
                keeps_classes = bool(lost_labels) and not recipe.scored and has_classes(own)
                file.refuse_lost_rows(own, self.eval_reader.max_lost, keeps_classes=keeps_classes)
        return records

    def split(
        self,
        records: list[Records],
        choose_held_out: Callable[[Split, np.ndarray], np.ndarray],
        labels: list[np.ndarray] | None = None,
        *,
        group: Callable[[Records], np.ndarray] = Records.groups,
        select: Callable[[Split], Split] = lambda split: split,
    ) -> Examples:
        """Return the training and the evaluation examples.

        `choose_held_out` maps the training file's examples and groups to a mask. `labels` has a code for each record
        of each file, and `select` picks the records that are examples.
        """
        labels = labels or [np.zeros(len(file), np.int64) for file in records]
        splits = [Split(file, np.arange(len(file)), codes) for file, codes in zip(records, labels, strict=True)]
        groups = group(records[0]) if self.recipe.hold_out == "auto" else splits[0].rows
        train, *given = map(select, splits)
        evaluation = given[0] if given else None
        if self.recipe.scored:  # Nothing is trained, and the one file is scored whole.
            evaluation = replace(train)
        if self.holds_out and (held := choose_held_out(train, groups)).any():
            evaluation = evaluation if given else train.where(held)
            train = train.where(~held)
        return Examples(self.column_names, records, groups, train, evaluation)

    def meaning(self, examples: Examples, *parts: Any) -> list[Any]:
        """Return what decides the model's task beside the tokens: the recipe's `parts`, and the choice of rows."""
        if self.recipe.hold_out == "rows":
            return [*parts]
        # Another grouping may hold out other rows, and just as many.
        return [*parts, xxhash.xxh3_64_hexdigest(examples.train.rows.astype("<i8").tobytes())]

    def fingerprint(self, examples: Examples, preprocessing: list[Any], *meaning: Any) -> Fingerprint:
        """Return a digest of the training data, which a resumed run has to find unchanged."""
        places = {role: field.key for role, field in self.train.columns.items()}
        sizes = [len(examples.train), int(examples.train.labels.max())]
        parts = [self.train.table.fingerprint, places, *preprocessing, sizes]
        return Fingerprint.of(parts, self.meaning(examples, *meaning))

    def as_data(self, examples: Examples, dataset: Callable[[Split], Any] = lambda split: split, **rest: Any) -> Data:
        """Return the examples as `Data`, after the warnings that only a file which is accepted should get."""
        # A file for another recipe may have columns that this one can use. Whoever names a column means it.
        if not self.recipe.eval_reader and not _named_columns(self.recipe):
            warn_of_other_recipe(self.recipe, self.train.table, examples.columns.values())
        if not self.recipe.scored and examples.overlap:
            logger.warning("%d of the evaluation examples are also in the training data.", examples.overlap)
        train = dataset(examples.train)
        return Data(train, eval=None if examples.eval is None else dataset(examples.eval), **rest)


def _named_columns(recipe: FileRecipe[Any]) -> list[str]:
    return [str(value) for name, value in vars(recipe).items() if name.endswith("_column") and value is not None]
