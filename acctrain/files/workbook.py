"""Read Excel workbooks."""

import datetime
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from acctrain.errors import UsageError, first_few, require
from acctrain.files.grid import Cells, find_header, is_blank, read_grid, sample_rows, typical_row, used_width
from acctrain.files.rows import Cell, Options, Part, as_text, normalize_name
from acctrain.files.splits import choose

log = logging.getLogger(__name__)

FIXED_DIGITS = re.compile(r"(0+)(?:\.(0+))?")


def read_workbook(path: Path, options: Options) -> list[Part]:
    """Read the visible sheet that has the most familiar column names, together with the sheets that are like it."""
    with _open(path) as book:
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        sampled = {sheet.title: [row for _, row in sample_rows(_rows(sheet))] for sheet in visible}
        samples = {title: rows for title, rows in sampled.items() if rows}
    if not samples:
        raise UsageError(f"{path} is empty.")
    known = {title: max(map(options.count_known, rows)) for title, rows in samples.items()}
    titles = [max(known, key=lambda title: (known[title], title.casefold() == options.split))]
    accounted_for = titles
    has_validation = False
    if options.all_parts:
        accounted_for = [title for title in samples if _are_like(samples[title], samples[titles[0]], options)]
        chosen = choose(str(path), accounted_for, options.split, lambda *_: True)
        titles, has_validation = chosen or (accounted_for, False)
    shown = first_few(map(repr, titles), 12)
    if others := [repr(title) for title in samples if title not in accounted_for]:
        plural = "s" if len(titles) > 1 else ""
        log.warning("%s: reading the sheet%s %s and leaving out %s.", path, plural, shown, ", ".join(others))
    elif len(titles) > 1:
        log.info("%s: reading the sheets %s.", path, shown)

    def read(title: str) -> Part:
        name = f"{path}, sheet {title!r}" if len(samples) > 1 else str(path)
        return read_grid(name, "row", partial(_cells, path, title), options, "Name the extra column, or clear it.")

    return [replace(sheet, has_validation=has_validation) for sheet in _with_all_columns([*map(read, titles)])]


def _are_like(rows: list[list[str]], best: list[list[str]], options: Options) -> bool:
    """Return whether a sheet has two of the best sheet's columns and of its familiar ones, or else its width."""
    if not options.header:
        return used_width(typical_row(rows)) == used_width(typical_row(best))
    own, wanted = (
        {normalize_name(name) for name in one[find_header(one, options)] if name.strip()} for one in (rows, best)
    )
    return all(len(own & names) >= min(2, len(names)) for names in (wanted, wanted & options.known))


def _with_all_columns(sheets: list[Part]) -> list[Part]:
    """Give each sheet the columns that only others have, such as one for notes."""
    names = {normalize_name(name): name for sheet in sheets for name in sheet.columns}

    def widened(sheet: Part) -> Part:
        own = set(map(normalize_name, sheet.columns))
        missing = [name for folded, name in names.items() if folded not in own]

        def records() -> Cells:
            for position, row in sheet.records():
                yield position, type(row)(row + [""] * len(missing)) if row else row

        return replace(sheet, columns=sheet.columns + missing, records=records) if missing else sheet

    return [*map(widened, sheets)]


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
        yield from _rows(book[title])


def _rows(sheet: Any) -> Cells:
    unescape = require("openpyxl.utils.escape", "xlsx").unescape
    sheet.reset_dimensions()  # some programs state a wrong size, and openpyxl would stop there
    width = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [unescape(cell.value) if isinstance(cell.value, str) else _typed(cell) for cell in row]
        if is_blank(cells):
            yield number, []
        else:
            width = max(width, len(cells))  # empty cells at the end of a row are not stored
            yield number, cells + [""] * (width - len(cells))


def _typed(cell: Any) -> str:
    if cell.value is None:
        return ""
    typed = Cell(_as_shown(cell))
    typed.value = cell.value
    typed.number_format = cell.number_format
    return typed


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
