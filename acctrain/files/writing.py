"""Write rows in the format that a file's name asks for."""

import csv
import datetime
import io
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from acctrain.errors import UsageError, require
from acctrain.files.json_values import Number
from acctrain.files.rows import Cell, as_text
from acctrain.redaction import printable

Rows = Iterable[Sequence[Any]]

FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
PLAIN_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
# What XML cannot hold or would alter, and an underscore that would be taken for the start of such an escape.
XLSX_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
XLSX_MAX_ROWS = 1_048_576
XLSX_MAX_CHARACTERS = 32_767


def write_table(path: Path | None, columns: Sequence[str], rows: Rows) -> None:
    """Write a file whole or not at all; without a path, CSV on standard output.

    A bad path is refused before the first row is asked for, as rows may be costly to make.
    """
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # it is a file's content, whatever the locale says
            sys.stdout.reconfigure(encoding="utf-8")
        if sys.stdout.isatty():
            columns = [printable(name) for name in columns]
            rows = ([printable(_flatten(value)) for value in row] for row in rows)
        _print_delimited(sys.stdout, columns, rows, ",")
        return
    writer = WRITERS.get(path.suffix.lower())
    if writer is None or path.is_dir():
        raise UsageError(f"Cannot write {path}: name a file that ends in one of {', '.join(WRITERS)}.")
    with _atomic_write(path) as draft:
        writer(draft, columns, rows)


def write_matrix(path: Path, vectors: Iterable[np.ndarray | None]) -> None:
    """Write a NumPy file of float32, with a row for each vector and a row of NaN for each None."""
    if path.is_dir():
        raise UsageError(f"Cannot write {path}: it is a folder.")

    def write_header() -> None:
        # NumPy pads a header so that its length stays the same however many rows follow.
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})

    rows = width = 0
    with _atomic_write(path) as draft, draft.open("wb") as file:
        for vector in vectors:
            if not width and vector is not None:
                width = len(vector)
                write_header()
                file.writelines(repeat(np.full(width, np.nan, "<f4").tobytes(), rows))
            file.write((np.full(width, np.nan) if vector is None else vector).astype("<f4").tobytes())
            rows += 1
        file.seek(0)
        write_header()


@contextmanager
def _atomic_write(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _flatten(value: Any) -> str:
    return _to_json(value) if isinstance(value, list | dict | np.ndarray) else as_text(value)


def _to_json(value: Any) -> str:
    if isinstance(value, Cell) and isinstance(value.value, int | float) and not re.match(r"-?0\d", value):
        return str(value) if math.isfinite(value.value) else "null"  # A code such as 007 stays a text.
    if isinstance(value, np.ndarray):  # nine digits give a float32 back exactly
        return f"[{', '.join(f'{one:.9g}' if math.isfinite(one) else 'null' for one in value.tolist())}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    return str(value) if isinstance(value, Number) else json.dumps(value, ensure_ascii=False, default=str)


def _escape_formula(text: str) -> str:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    return f"'{text}" if FORMULA.match(text) and not PLAIN_NUMBER.fullmatch(text) else text


def _unique(columns: Sequence[str]) -> list[str]:
    """Make column names unique. A spreadsheet may repeat one, and as a key the repeat would overwrite the first."""
    names: list[str] = []
    for name in columns:
        while name in names:
            name += "_"
        names.append(name)
    return names


def _print_delimited(file: TextIO, columns: Sequence[str], rows: Rows, delimiter: str) -> None:
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerows([_escape_formula(_flatten(value)) for value in row] for row in chain([columns], rows))


def _write_delimited(path: Path, columns: Sequence[str], rows: Rows, delimiter: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        _print_delimited(file, columns, rows, delimiter)


def _write_json_lines(path: Path, columns: Sequence[str], rows: Rows) -> None:
    keys = [_to_json(name) for name in _unique(columns)]
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            pairs = (f"{key}: {_to_json(value)}" for key, value in zip(keys, row, strict=True))
            file.write(f"{{{', '.join(pairs)}}}\n")


def _write_workbook(path: Path, columns: Sequence[str], rows: Rows) -> None:
    openpyxl = require("openpyxl", "xlsx")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def make_cell(value: Any, number: int) -> Any:
        if isinstance(value, Cell):
            cell = openpyxl.cell.WriteOnlyCell(sheet, value.value)
            cell.number_format = value.number_format
            return cell
        if isinstance(value, datetime.date) and not getattr(value, "tzinfo", None):  # Excel has no time zones.
            return value
        if type(value) in (int, float) and abs(value) < 1e15:  # Excel keeps 15 digits, which would spoil a long id
            return value
        text = XLSX_ESCAPED.sub(lambda match: f"_x{ord(match[0]):04X}_", _flatten(value))
        if len(text) > XLSX_MAX_CHARACTERS or number > XLSX_MAX_ROWS:
            raise UsageError(
                f"Row {number} does not fit a workbook, which holds {XLSX_MAX_ROWS:,} rows and "
                f"{XLSX_MAX_CHARACTERS:,} characters a cell. Write a .csv or .jsonl file."
            )
        cell = openpyxl.cell.WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # openpyxl takes whatever starts with "=" for a formula
        return cell if text else None

    with closing(sheet):
        for number, row in enumerate(chain([columns], rows), 1):
            sheet.append([make_cell(value, number) for value in row])
    book.save(path)


def _write_parquet(path: Path, columns: Sequence[str], rows: Rows) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def make_array(values: Sequence[Any]) -> Any:
        try:
            if any(isinstance(value, Cell) for value in values):
                return pa.array([value.value if isinstance(value, Cell) else value or None for value in values])
            return pa.array(values)
        except (pa.ArrowException, OverflowError):  # JSON may mix types in a column, and Parquet may not
            return pa.array([None if value is None else _flatten(value) for value in values])

    # A column's type is known only once all of it has been seen, so this format is not streamed.
    by_column = list(zip(*rows, strict=True)) or [()] * len(columns)
    pq.write_table(pa.table([make_array(values) for values in by_column], names=_unique(columns)), path)


WRITERS: dict[str, Callable[[Path, Sequence[str], Rows], None]] = {
    ".csv": partial(_write_delimited, delimiter=","),
    ".tsv": partial(_write_delimited, delimiter="\t"),
    ".jsonl": _write_json_lines,
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
}
