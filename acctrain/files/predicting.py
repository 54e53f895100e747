"""Add a trained model's answers to the rows of a file. Each recipe says how it answers."""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from acctrain import UsageError
from acctrain.checkpoint.upgrade import upgrade_export
from acctrain.errors import first_few
from acctrain.files.fields import Field, find_field, is_compound
from acctrain.files.opening import open_table
from acctrain.files.prepared.encoding import Encoder
from acctrain.files.rows import Row
from acctrain.files.table import Table
from acctrain.files.writing import write_matrix, write_table
from acctrain.folder.provenance import may_replace_file
from acctrain.launching.cpu import reusing_memory

log = logging.getLogger(__name__)

_FACTS_FILE = "acctrain.json"
"""This file lies beside an exported model, and names the recipe and the columns that it was trained with."""
_TOKENS_AT_ONCE = 2048
_ROWS_AT_ONCE = 16

Answerer = Callable[[list[Row]], list[list[Any]]]
"""This maps some rows to the values to add to each."""


@dataclass(frozen=True)
class Request:
    """A request is what `acctrain predict` or `acctrain evaluate` was asked to do with a model and a file."""

    model_dir: Path
    facts: dict[str, Any]
    """These are what the recipe has noted beside its export."""
    source: str
    output: Path | None
    given: dict[str, str]
    """These are the columns that flags name, by role."""
    encoding: str | None = None
    header: bool = True
    max_new_tokens: int | None = None
    """Unset, the recipe chooses."""
    overwrite: bool = False
    max_lost: float | None = None
    top_k: int = 0
    """A classifier also lists this many of its likeliest labels."""
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    @property
    def trained_columns(self) -> dict[str, str]:
        """Return the training file's column for each role, where the export has noted those."""
        return self.facts.get("columns", {})

    def open(self, known: Iterable[str], opener: Callable[..., Table] = open_table, **forms: Any) -> Table:
        """Open the input, and refuse an output that may not be written. `forms` go to the `opener`."""
        known = [*known, *self.trained_columns.values(), *self.given.values()]
        options = {"encoding": self.encoding, "header": self.header, "split": "test", "flag_prefix": "--"}
        table = opener(self.source, known=known, **options, **forms)
        if self.output is not None and self.output.exists() and any(map(self.output.samefile, table.files)):
            raise UsageError(f"{self.output} is the input. Give --output another name.")
        if self.output is not None and not (self.overwrite or may_replace_file(self.output)):
            raise UsageError(
                f"{self.output} exists, and acctrain did not write it or it has been edited since. Give --output "
                "another name, or add --overwrite."
            )
        return table

    def as_trained(self, table: Table, roles: Collection[str]) -> dict[str, str]:
        """Return the columns of training, of these roles, that the table has too. Refuse a flag for another role."""
        if extra := self.given.keys() - roles:
            raise UsageError(f"This model has no use for {table.column_flag(min(extra))}. Leave it out.")
        return {role: name for role, name in self.trained_columns.items() if role in roles and _has(table, name)}

    def refuse_other_input(self, table: Table, columns: Mapping[str, Field]) -> None:
        """Refuse to give the model one column, unasked, where it was trained on a template of several."""
        for role, name in self.trained_columns.items():
            used = re.findall(r"\{([^{}]+)\}", name)
            if used and name != f"{{{used[0]}}}" and role in columns.keys() - self.given and columns[role].name != name:
                missing = [column for column in used if not _has(table, column)]
                raise UsageError(
                    f"The model was trained on the {role} {name!r}, and {table.name} has no column "
                    f"{first_few(map(repr, missing), 3)}. Add it, or say what the model is to see, as in "
                    f"{table.column_flag(role)} {columns[role].name!r}."
                )

    def answer(self, roles: Sequence[str], added: Sequence[str], answer: Callable[[list[Any]], Iterable[Any]]) -> None:
        """Write the file with the `added` columns. This is all that a simple `predict_file` has to call.

        `answer` gets a few rows at a time, each as its texts for the `roles`, and returns each row's new values. A
        role's column has that name, unless the flag --ROLE-column gives another.
        """
        table = self.open(roles)
        self.as_trained(table, roles)
        fields = [Field.find(table, role, given=self.given.get(role, role)) for role in roles]

        def answer_rows(rows: list[Row]) -> list[list[Any]]:
            texts = [tuple(field.text(row) for field in fields) for row in rows]
            with torch.inference_mode():
                chunks = [answer(texts[start : start + _ROWS_AT_ONCE]) for start in range(0, len(rows), _ROWS_AT_ONCE)]
            return [list(values) for chunk in chunks for values in chunk]

        self.write(table, added, lambda: answer_rows)

    def write(self, table: Table, added: Sequence[str], answerer: Callable[[], Answerer]) -> None:
        """Write the table with the `added` columns.

        `answerer` loads the model, which it is asked to do only once the output is known to be writable.
        """
        names = list(table.columns)
        for name in added:
            while name in names:
                name += "_"
            names.append(name)
        write_table(self.output, names, (row.values + values for row, values in _answered(table, answerer)))

    def write_vectors(self, table: Table, answerer: Callable[[], Answerer]) -> None:
        """Write each row's one answer, which is a vector or None, as the column `embedding` or into a .npy file."""
        if self.output is None or self.output.suffix.lower() != ".npy":
            self.write(table, ["embedding"], answerer)
        else:
            write_matrix(self.output, (vector for _, (vector,) in _answered(table, answerer)))

    @staticmethod
    def batch_by_length(lengths: Mapping[int, int]) -> Iterator[list[int]]:
        """Yield the keys, in batches of like lengths and of a bounded number of tokens."""
        waiting = sorted(lengths, key=lambda index: -lengths[index])
        while waiting:
            size = max(_TOKENS_AT_ONCE // lengths[waiting[0]], 1)
            yield waiting[:size]
            del waiting[:size]

    @staticmethod
    def warn_of_rows(rows: list[Row], problem: str) -> None:
        """Warn once of a problem that these rows have, if there are any."""
        if rows:
            log.warning("%s: %s.", first_few((row.where for row in rows), 1), problem)

    @staticmethod
    def read_facts(model_dir: Path) -> dict[str, Any]:
        """Return what a built-in recipe has noted beside its export, or nothing for any other folder."""
        file = model_dir / _FACTS_FILE
        return upgrade_export(json.loads(file.read_text())) if file.is_file() else {}

    @staticmethod
    def with_usual_facts(facts: Mapping[str, Any]) -> dict[str, Any]:
        """Return some facts about a model, with the usual value of each that an export would also have."""
        return upgrade_export(facts)

    @staticmethod
    def write_facts(model_dir: Path, facts: Mapping[str, Any]) -> None:
        """Note beside an export what `predict_file` will get as `facts`."""
        (model_dir / _FACTS_FILE).write_text(json.dumps(facts, indent=2) + "\n")


def _answered(table: Table, answerer: Callable[[], Answerer]) -> Iterator[tuple[Row, list[Any]]]:
    """Yield each row, blank ones too, with the values to add to it. The model is loaded when the first is asked for."""
    answer = answerer()
    for chunk in Encoder.in_chunks(table.rows(blank=True), lambda row: sum(len(str(value)) for value in row.values)):
        with reusing_memory():
            answers = answer(chunk)
        yield from zip(chunk, answers, strict=True)


def _has(table: Table, name: str) -> bool:
    """Return whether the table has the column, path or template of that name."""
    with suppress(UsageError):
        return name in table.columns or (is_compound(name) and bool(find_field(table, "", (), name, "")))
    return False
