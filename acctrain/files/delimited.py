"""Read CSV and its relatives. The standard library parses; this finds the delimiter and what the quotes mean."""

import csv
import io
import logging
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from acctrain.errors import UsageError
from acctrain.files.grid import SAMPLE_ROWS, Cells, find_header, is_blank, read_grid, typical_row, used_width
from acctrain.files.rows import MAX_ROW_CHARACTERS, Options, Part
from acctrain.files.text import HEAD_CHARACTERS, read_head, read_lines, read_plain

log = logging.getLogger(__name__)

DELIMITERS = "\t,;|"
NO_DELIMITER = "\x1f"  # for a single column, whose commas are text
LINE_END = re.compile(r"\r\n?|\n")
SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """A layout describes the start of a file when it is split at one delimiter."""

    delimiter: str
    header: list[str]
    known: int
    regular: float  # the share of rows that are as wide as the header
    mostly_rows: bool = False  # whether there are more rows under the header than lines above it

    @property
    def padded(self) -> bool:
        """Return whether a space follows each delimiter, as people type it."""
        return len(self.header) > 1 and all(cell.startswith(" ") for cell in self.header[1:])


def read_delimited(path: Path, options: Options) -> Part:
    return _read(path, options, prose=False)


def read_text_or_delimited(path: Path, options: Options) -> Part:
    """Read a `.txt` file as a table or as prose, since Excel gives that suffix to its TSV too."""
    return _read(path, options, prose=True)


def _read(path: Path, options: Options, *, prose: bool) -> Part:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    head = read_head(path, options)
    declared = SEP_LINE.match(head)
    delimiters = declared[1] if declared else DELIMITERS
    layouts = [_try_layout(head, declared, delimiter, options) for delimiter in delimiters]
    tables = [layout for layout in layouts if len(layout.header) > 1]
    if prose and not declared:
        tables = [layout for layout in tables if _rules_out_prose(layout)]
        if not tables:
            return read_plain(path, options)
    elif not declared:
        tables = [layout for layout in tables if layout.known or layout.regular > 0.5]
    one_column = Layout("\t" if ".tsv" in path.name.lower() else NO_DELIMITER, [], 0, 1)
    layout = max(tables, key=lambda layout: (layout.known, layout.regular), default=one_column)

    dialect: dict[str, Any] = {"delimiter": layout.delimiter, "skipinitialspace": options.header and layout.padded}
    if layout.delimiter == "\t" and (line := _find_stray_quote(path, options, len(layout.header))):
        log.warning("%s, line %d has a quote that encloses no field, so all quotes are read as text.", path, line)
        dialect["quoting"] = csv.QUOTE_NONE

    def cells() -> Cells:
        return islice(_parse(path, options, dialect), 1 if declared else 0, None)

    advice = f"Put double quotes around a value that contains {layout.delimiter!r}, or name the extra column."
    return read_grid(str(path), "line", cells, options, advice)


def _try_layout(head: str, declared: re.Match[str] | None, delimiter: str, options: Options) -> Layout:
    """Take the more regular of two readings, since a stray quote would hide the rows that follow it."""
    layouts = [Layout(delimiter, [], 0, 0)]
    body = head[declared.end() :] if declared else head
    quotings: tuple[Any, ...] = (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if delimiter == "\t" else (csv.QUOTE_MINIMAL,)
    for quoting in quotings:
        reader = csv.reader(io.StringIO(body), delimiter=delimiter, quoting=quoting)
        sample = list(islice((cells for cells in reader if not is_blank(cells)), SAMPLE_ROWS + 1))
        if len(head) == HEAD_CHARACTERS and len(sample) > 1:
            sample.pop()  # it may have been cut short
        if sample:
            index = find_header(sample, options)
            header, *rows = sample[index:]
            if not options.header:
                header = typical_row(sample)
            fitting = sum(used_width(cells) <= len(header) <= len(cells) for cells in rows)
            known = options.count_known(header) if options.header else 0
            layouts.append(Layout(delimiter, header, known, (fitting + 1) / (len(rows) + 1), len(rows) > index))
    return max(layouts, key=lambda layout: layout.regular)


def _rules_out_prose(layout: Layout) -> bool:
    if layout.known > 1:
        return layout.known == used_width(layout.header) or layout.regular > 0.5
    tabulated = layout.delimiter == "\t" and bool(layout.header[0])  # a leading tab is only an indent
    signs = tabulated + layout.known + (layout.regular == 1)
    return layout.mostly_rows and layout.regular > 0.5 and signs > 1


def _find_stray_quote(path: Path, options: Options, width: int) -> int | None:
    """Return the first line that shows a TSV file's quotes to be text, or None.

    Excel and pandas quote fields as in CSV, while most published TSV files never do. Only the whole file tells which.
    """
    reader = csv.reader(read_lines(path, options, newline=""), delimiter="\t", strict=True)
    line = 1
    try:
        for cells in reader:
            # Two stray quotes can pair up by chance. The "field" between them then consists of complete rows.
            if reader.line_num > line and all(row.count("\t") == width - 1 for row in LINE_END.split("\t".join(cells))):
                return line
            line = reader.line_num + 1
    except csv.Error:
        return line
    return None


def _parse(path: Path, options: Options, dialect: dict[str, Any]) -> Cells:
    last = deque(["", ""], maxlen=2)

    def lines() -> Iterator[str]:
        for text in read_lines(path, options, newline=""):
            last.append(text)
            yield text

    reader = csv.reader(lines(), strict=True, **dialect)
    line = 1
    try:
        for cells in reader:
            if cells or last[1] != "\r\n" or not last[0].endswith("\r"):  # on Windows, a line may end in CR CR LF
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}: a quoted value does not end properly ({error}). "
            'Close its quote, and write each quote inside it twice: "it says ""declined""".'
        ) from None
