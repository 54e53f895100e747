"""Define what every format is read into: parts, which yield rows."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from acctrain.errors import UsageError, first_few
from acctrain.files.literals import parse_literal

MAX_ROW_CHARACTERS = 10_000_000
UNLABELLED = {"unsup", "unlabeled", "unlabelled"}


@dataclass(frozen=True)
class Options:
    """Options say how the caller wants a source read. `known` holds folded names."""

    encoding: str | None
    header: bool
    split: str
    known: frozenset[str]
    flag_prefix: str
    labelled: bool = False  # whether to look for labels in fastText's prefixes
    all_parts: bool = True  # whether to join like sheets of a workbook, and like lists of a JSON document
    keep_totals: bool = False

    def column_flag(self, role: str) -> str:
        """Return the flag that names a role's column, as training or as `acctrain predict` spells it."""
        return f"--{role}-column" if self.flag_prefix == "--" else f"{self.flag_prefix}{role}_column"

    def count_known(self, names: Iterable[str]) -> int:
        return len(self.known.intersection(map(normalize_name, names)))


class Blank(list[Any]):
    """This list holds the values of a row that is no example, such as an empty one or a total. A bare line has none."""


class Cell(str):
    """A cell is a workbook's number or date, spelt as the sheet shows it. It is written back as what it was."""

    value: Any
    number_format: str


@dataclass(frozen=True)
class Part:
    """A part is one file, sheet or dataset split.

    Each call of `records` starts a pass that yields (position, values).
    """

    name: str
    unit: str
    columns: list[str]
    records: Callable[[], Iterator[tuple[int, list[Any]]]]
    plain_text: bool = False
    has_header_row: bool = False
    documents: bool = False  # whether each row is a file
    has_validation: bool = False  # whether its source has a validation split
    is_padded: bool = False  # whether each object has the keys of all the others, as nulls


@dataclass(slots=True)
class Row:
    """A row holds one value for each of the table's columns, and the place they came from."""

    values: list[Any]
    _part: Part = field(repr=False)
    _position: int

    @property
    def where(self) -> str:
        return f"{self._part.name}, {self._part.unit} {self.values[0] if self._part.documents else self._position}"

    @property
    def is_unlabelled(self) -> bool:
        """Return whether the row is a file in a folder for unlabelled data."""
        folders = str(self.values[0]).lower().split("/")[:-1] if self._part.documents else ()
        return not UNLABELLED.isdisjoint(folders)

    @property
    def is_padded(self) -> bool:
        """Return whether a null in one of the row's objects may only be Arrow's padding."""
        return self._part.is_padded

    def text(self, column: int) -> str:
        """Return a column's value as it was typed, or "" where it is missing."""
        return self.spell(self.values[column], self._part.columns[column])

    def items(self, column: int) -> list[Any]:
        """Return the items of a column's list, or else the words of its text."""
        value = parse_literal(self.values[column])
        return value if isinstance(value, list) else as_text(self.values[column]).split()

    def spell(self, value: Any, column: str) -> str:
        if isinstance(value, str):
            if len(value) > MAX_ROW_CHARACTERS:
                refuse_long_row(self.where)
            return value
        if isinstance(value, list | dict | bytes):
            if isinstance(value, list):
                kind = "a list"
            elif isinstance(value, dict):
                kind = "an object"
            else:
                kind = "binary data"
            raise UsageError(
                f"{self.where}, column {column!r}: expected one text or number, found {kind}. "
                f"Choose another column, or a value inside this one by its path, as in {column}.0 or {column}.text."
            )
        return as_text(value)


def as_text(value: Any) -> str:
    """Return a single value as text. None gives "", and so does NaN, which is how pandas stores a missing value."""
    if value is None or value != value:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def normalize_name(name: str) -> str:
    """Return the form in which column names are compared, so that `Label Text` matches `label_text`."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name)).casefold()


def list_columns(columns: Sequence[str]) -> str:
    """Number the columns for a message. In a file without a header they are whole sentences, so they are cut."""
    cut = (name if len(name) <= 40 else f"{name[:37]}..." for name in columns)
    return first_few((f"{position} {name!r}" for position, name in enumerate(cut, 1)), 30)


def refuse_long_row(where: str) -> NoReturn:
    raise UsageError(f"{where}: a row may hold at most {MAX_ROW_CHARACTERS:,} characters. Split it or remove it.")
