"""Define the table that recipes see, whatever it was read from."""

import hashlib
import json
import logging
import os
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TextIO

from acctrain.errors import UsageError, silenced
from acctrain.files.conll import are_tags
from acctrain.files.rows import Blank, Options, Part, Row, list_columns, normalize_name
from acctrain.files.text import open_text

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 500
_SAMPLE_CHARACTERS = 20_000_000
_PIECE = 100_000  # characters
_REST_OF_LINE = 10_000
# A word, or two characters of a script that is written without spaces or with combining vowels.
WORD = re.compile(r"[\u0900-\u109f\u1780-\u17ff\u3040-\u9fff]{2}|(?<!\S)[^\W\d_]{2,}(?=[\s,.!?:;]|$)")


class Survey(NamedTuple):
    """A survey holds a table's number of rows, and a sample of them."""

    size: int
    rows: list[Row]
    """These are up to 1,000 rows from all over the table, since many tables are sorted."""


class Piece(NamedTuple):
    """A piece is a part of a long text. It ends with a line, if one ends soon enough."""

    text: str
    is_first: bool
    is_last: bool


class Table:
    """A table has rows under one set of columns. It holds no open file, and each call of `rows` is a new pass."""

    def __init__(self, name: str, parts: Sequence[Part], files: Sequence[Path], options: Options) -> None:
        self.name = name
        self.columns = parts[0].columns
        self.plain_text = all(part.plain_text for part in parts)
        self._parts = [_align(part, parts[0]) for part in parts]
        self.files = files
        self.has_documents = parts[0].documents
        self.has_validation = all(part.has_validation for part in parts)
        self._options = options
        self._stamps: dict[Path, tuple[int, int]] = {}

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of the content and of how it is read.

        Paths and times are left out, so that data can be moved.
        """
        options = self._options
        reading = [self.columns, self.plain_text, options.encoding, options.header, options.split]
        digest = hashlib.sha256(json.dumps(reading).encode())
        for path in self.files:
            self._stamps[path] = _stamp(path)
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
            if self.has_documents:  # its folder is its label
                digest.update(os.fsencode(os.path.relpath(path, self._parts[0].name)))
        return digest.hexdigest()[:32]

    def check_unchanged(self) -> None:
        """Refuse a file that has been written to since `fingerprint` read it."""
        for path, stamp in self._stamps.items():
            if not path.exists() or _stamp(path) != stamp:
                raise UsageError(f"{path} changed while it was read. Let its writer finish, or give a copy of it.")

    def rows(self, *, blank: bool = False) -> Iterator[Row]:
        """Yield the rows. With `blank`, wholly empty rows come too, except for bare lines at the end of a file."""
        for part in self._parts:
            bare: deque[int] = deque()
            for position, values in part.records():
                if blank and not values:
                    bare.append(position)
                elif blank or not isinstance(values, Blank):
                    while bare:
                        yield Row(Blank([None] * len(self.columns)), part, bare.popleft())
                    yield Row(values, part, position)

    @cached_property
    def sample(self) -> list[Row]:
        """Return the first rows. The reader's warnings are silenced, since a whole pass will give them."""
        rows = []
        size = 0
        with silenced(__package__):
            for row in self.rows():
                rows.append(row)
                size += len(str(row.values))
                if len(rows) == _SAMPLE_ROWS or size > _SAMPLE_CHARACTERS:
                    break
        return rows

    @cached_property
    def survey(self) -> Survey:
        """Count and sample the rows in one pass, with the reader's warnings silenced."""
        rows: list[tuple[Row, int]] = []
        count = 0
        stride = 1
        size = 0
        with silenced(__package__):
            for count, row in enumerate(self.rows(), 1):
                # A hash of the position picks the rows, as every second row might be of one kind.
                draw = (count - 1) * 0x9E3779B1 % 2**32
                if draw * stride < 2**32:
                    rows.append((row, draw))
                    size += len(str(row.values))
                    if len(rows) > 2 * _SAMPLE_ROWS or size > _SAMPLE_CHARACTERS:
                        stride *= 2
                        rows = [(row, draw) for row, draw in rows if draw * stride < 2**32]
                        size = sum(len(str(row.values)) for row, _ in rows)
        return Survey(count, [row for row, _ in rows])

    def folder_of(self, row: Row) -> Path:
        """Return where a row's relative paths start from: its file's folder, or for a dataset the working folder."""
        return self._folders.get(row._part.name, Path())

    @cached_property
    def _folders(self) -> dict[str, Path]:
        folders = {str(file): file.parent for file in self.files}
        files = {part.name: part.name.partition(", sheet ")[0] for part in self._parts}
        return {name: folders[file] for name, file in files.items() if file in folders}

    def pieces(self, path: Path) -> Iterator[Piece]:
        """Yield the whole text of one of the files of a plain-text table, blank lines included."""
        with open_text(path, self._options) as file:
            yield from pieces_of(file)

    def find(
        self, role: str, usual: Sequence[str], given: str | None, flag: str, *, required: bool = True
    ) -> int | None:
        """Return the index of the column that `given` names, or else of the only one that has a `usual` name."""
        if given is not None:
            return self.find_named(given, flag)
        matches = self.matching(usual)
        if len(matches) == 1:
            return matches[0]
        if matches:
            names = " and ".join(repr(self.columns[index]) for index in matches)
            raise self._column_error(f"{names} could each be the {role} column", flag)
        if required:
            raise self._column_error(f"no {role} column was found (usual names: {', '.join(usual)})", flag)
        return None

    def has(self, name: str) -> bool:
        return bool(self.matching([name]))

    def find_named(self, given: str, flag: str) -> int:
        """Return the index of a column, given its name or, failing that, its position from 1."""
        given = str(given).strip()
        matches = [index for index, name in enumerate(self.columns) if name == given] or self.matching([given])
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise self._column_error(f"several columns are named {given!r}", flag)
        if not (given.isdecimal() and 1 <= int(given) <= len(self.columns)):
            raise self._column_error(f"there is no column {given!r}", flag)
        if self.header_may_be_data:
            name = self.columns[int(given) - 1]
            log.warning("%s: %s %s is the column headed %.60r. %s", self.name, flag, given, name, self._header_advice)
        return int(given) - 1

    def matching(self, names: Sequence[str]) -> list[int]:
        folded = set(map(normalize_name, names))
        return [index for index, name in enumerate(self.columns) if normalize_name(name) in folded]

    def only_text_column(self, usual: Sequence[str], taken: Collection[int] = ()) -> str | None:
        """Return the only column besides those `taken` that holds words, unless one has a `usual` name."""

        def holds_words(column: int) -> bool:
            values = [value for row in self.sample if (value := row.values[column])]
            return 2 * sum(isinstance(value, str) and bool(WORD.search(value[:500])) for value in values) > len(values)

        def spaces(column: int) -> int:
            return sum(value.count(" ") for row in self.sample if isinstance(value := row.values[column], str))

        if self.matching(usual) or self.header_may_be_data:
            return None
        free = [column for column in range(len(self.columns)) if column not in taken]
        found = [self.columns[column] for column in free if holds_words(column)]
        if len(found) != 1 or not found[0]:
            return None
        if self.columns[max(free, key=spaces)] != found[0] and max(map(spaces, free)):
            return None
        log.info("%s: %r is the only column that can be the text, and is read as that.", self.name, found[0])
        return found[0]

    def holds_iob_tags(self, column: int) -> bool:
        """Return whether a column's first rows hold tags beyond doubt: some are O, and some start with B- or I-."""
        return are_tags([str(tag) for row in self.sample for tag in row.items(column)])

    def column_flag(self, role: str) -> str:
        """Return the flag that names a role's column, for a message."""
        return self._options.column_flag(role)

    def role_conflict(self, column: str, role: str, other: str) -> UsageError:
        """Return the error for a column that was found for two roles."""
        return UsageError(
            f"{self.name}: the column {column!r} cannot be both the {role} and the {other}. "
            f"Set {self.column_flag(role)} and {self.column_flag(other)} to different columns."
        )

    @staticmethod
    def quietly() -> AbstractContextManager[None]:
        """Return a context in which the readers give no warnings, for a second pass over a table."""
        return silenced("acctrain.files")

    @property
    def header_may_be_data(self) -> bool:
        return self._parts[0].has_header_row and not self._options.count_known(self.columns)

    @property
    def _header_advice(self) -> str:
        return f"If the first row is data and not a header, add {self._options.flag_prefix}header false."

    def _column_error(self, problem: str, flag: str) -> UsageError:
        message = f"{self.name}: {problem}. The columns are {list_columns(self.columns)}. "
        if self.plain_text:
            message += "It was read as plain text; if it is a table, name it .csv or .tsv. "
        message += f"Choose one with {flag} NAME, or by position with {flag} NUMBER."
        return UsageError(f"{message} {self._header_advice}" if self.header_may_be_data else message)


def pieces_of(file: TextIO) -> Iterator[Piece]:
    """Yield a text in pieces. A tokenizer needs about 100 bytes for each character that it is given at once."""
    ahead = file.read(_PIECE + _REST_OF_LINE + 1)
    is_first = True
    while ahead or is_first:
        end = ahead.find("\n", _PIECE) + 1 or _PIECE
        text, ahead = ahead[:end], ahead[end:]
        ahead += file.read(_PIECE + _REST_OF_LINE + 1 - len(ahead))
        yield Piece(text, is_first, not ahead)
        is_first = False


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _align(part: Part, first: Part) -> Part:
    """Put a later file's columns in the order of the first."""
    names = [normalize_name(name) for name in part.columns]
    wanted = [normalize_name(name) for name in first.columns]
    if names == wanted:
        return part
    if sorted(names) != sorted(wanted) or len(set(names)) < len(names):
        raise UsageError(
            f"{part.name} has the columns {list_columns(part.columns)}, but {first.name} has "
            f"{list_columns(first.columns)}. Make them agree, or choose the files with a pattern such as 'data/*.csv'."
        )
    order = [names.index(name) for name in wanted]
    return replace(
        part,
        columns=first.columns,
        records=lambda: (
            (position, values if isinstance(values, Blank) else [values[index] for index in order])
            for position, values in part.records()
        ),
    )
