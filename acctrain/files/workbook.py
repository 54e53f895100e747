"""Excel workbooks."""

import datetime
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from acctrain.errors import UsageError, require
from acctrain.files.grid import Cells, is_blank, read_grid, sample_rows
from acctrain.files.rows import Options, Part, as_text

log = logging.getLogger(__name__)

FIXED_DIGITS = re.compile(r"(0+)(?:\.(0+))?")


def read_workbook(path: Path, options: Options) -> Part:
    """Read the visible sheet that has the most familiar column names; of equals, the first."""
    with _open(path) as book:
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        samples = {sheet.title: sample_rows(_sheet_cells(sheet)) for sheet in visible}
    known = {title: max(options.count_known(row) for _, row in rows) for title, rows in samples.items() if rows}
    if not known:
        raise UsageError(f"{path} is empty.")
    title = max(known, key=lambda title: (known[title], title.casefold() == options.split))
    if others := [repr(other) for other in known if other != title]:
        log.warning("%s: reading the sheet %r and leaving out %s.", path, title, ", ".join(others))
    name = f"{path}, sheet {title!r}" if others else str(path)
    return read_grid(name, "row", partial(_cells, path, title), options, "Name the extra column, or clear it.")


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    openpyxl = require("openpyxl", "xlsx")
    try:
        with warnings.catch_warnings(action="ignore"):  # they are about styles, which do not matter here
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            yield book
    except (BadZipFile, KeyError, SyntaxError) as error:
        raise UsageError(f"{path} is not a readable workbook ({error}). Save it again as .xlsx or CSV.") from None


def _cells(path: Path, title: str) -> Cells:
    with _open(path) as book:
        yield from _sheet_cells(book[title])


def _sheet_cells(sheet: Any) -> Cells:
    unescape = require("openpyxl.utils.escape", "xlsx").unescape
    sheet.reset_dimensions()  # some programs state a wrong size, and openpyxl would stop there
    width = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [unescape(cell.value) if isinstance(cell.value, str) else _as_shown(cell) for cell in row]
        if is_blank(cells):
            yield number, []
        else:
            width = max(width, len(cells))  # empty cells at the end of a row are not stored
            yield number, cells + [""] * (width - len(cells))


def _as_shown(cell: Any) -> str:
    """Spell a number or a date as the sheet shows it, as far as that loses nothing: 007, 1.10, 2024-03-01."""
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if type(value) in (int, float):
        if digits := FIXED_DIGITS.fullmatch(cell.number_format):
            shown = f"{value:0{len(digits[0])}.{len(digits[2] or '')}f}"
            if float(shown) == value:
                return shown
        return str(value).removesuffix(".0")
    return as_text(value)
