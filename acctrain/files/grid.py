"""Turn a grid of cells, as a spreadsheet or CSV file holds them, into a header and rows of its width."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import dropwhile, islice

from acctrain.errors import UsageError, first_few
from acctrain.files.rows import Blank, Options, Part, list_columns
from acctrain.files.totals import Totals

log = logging.getLogger(__name__)

SAMPLE_ROWS = 50

Cells = Iterator[tuple[int, list[str]]]


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def sample_rows(cells: Cells) -> list[tuple[int, list[str]]]:
    return list(islice(((position, row) for position, row in cells if not is_blank(row)), SAMPLE_ROWS))


def used_width(cells: Sequence[str]) -> int:
    """Return a row's width without the empty cells that spreadsheets pad it with."""
    return next((width for width in range(len(cells), 0, -1) if cells[width - 1].strip()), 0)


def typical_row(sample: Sequence[list[str]]) -> list[str]:
    """Return a row of the commonest width.

    It stands in for a missing header, as the first row may be the faulty one.
    """
    widths = [len(cells) for cells in sample]
    return max(sample, key=lambda cells: (widths.count(len(cells)), -len(cells)))


def find_header(sample: Sequence[Sequence[str]], options: Options) -> int:
    """Return the index of the header among the first rows that are not blank. Whatever is above it is a title."""
    if not options.header:
        return 0
    known = [options.count_known(cells) for cells in sample]
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in sample]
    most = known.index(max(known))
    # Familiar words occur in the data too, so an earlier row that has one and is as full comes first.
    best = next((index for index in range(most) if known[index] and filled[index] >= filled[most]), most)
    # One familiar word could be a label in the data, so it counts only if every row above it is narrower.
    if known[most] > 1 or (known[best] and all(count < filled[best] for count in filled[:best])):
        return best
    first_wide = next((index for index, count in enumerate(filled) if count > 1), 0)
    return first_wide if sum(count > 1 for count in filled) > len(filled) / 2 else 0


def read_grid(name: str, unit: str, cells: Callable[[], Cells], options: Options, too_wide: str) -> Part:
    """Find a grid's header, and return its rows as a part. `too_wide` is the advice for a row wider than the header."""
    sample = sample_rows(cells())
    if not sample:
        raise UsageError(f"{name} is empty.")
    index = find_header([row for _, row in sample], options)
    header_position, header = sample[index]
    if index:
        log.warning("%s: the header is on %s %d; what is above it is left out.", name, unit, header_position)
    if options.header:
        columns = [cell.strip() for cell in header[: used_width(header)]]
    else:
        usual = len(typical_row([row for _, row in sample]))
        used = max(used_width(row[:usual]) for _, row in sample)
        columns = [f"column{position}" for position in range(1, used + 1)]
    width = len(columns)
    # Files that were joined end to end repeat their header.
    repeated = header[:width] if options.header and width > 1 and options.count_known(header) else None

    # Where the last column can be empty, a stray delimiter pushes only an empty field off the end of its line.
    widest = max(len(header), len(typical_row([row for _, row in sample[index:]])))
    may_shift = unit == "line" and any(len(row) == widest and used_width(row) < width for _, row in sample[index + 1 :])

    def body() -> Cells:
        yield from dropwhile(lambda found: options.header and found[0] <= header_position, cells())

    def records() -> Cells:
        short = 0
        summed = []
        totals = Totals((position, row) for position, row in body() if not is_blank(row))
        for position, row in body():
            if is_blank(row):
                bare = not row or (unit == "line" and len(row) == 1 and (width > 1 or row != [""]))
                yield position, Blank([] if bare else [""] * width)
                continue
            if len(row) > width:
                if not is_blank(row[width:]) or (may_shift and len(row) > widest and used_width(row) == width):
                    found = row[: max(used_width(row), width + 1)]
                    raise UsageError(
                        f"{name}, {unit} {position} has {len(found)} fields ({list_columns(found)}), "
                        f"but the table has {width} ({list_columns(columns)}). {too_wide}"
                    )
                del row[width:]
            elif len(row) < width:
                short = short or position
                row += [""] * (width - len(row))
            if width > 1 and not options.keep_totals and totals.is_total(position, row):
                summed.append(position)
                row = Blank(row)
            yield position, Blank([""] * width) if row == repeated else row
        if summed:
            log.warning("%s, %s %s: left out, as a total of the rows above.", name, unit, first_few(summed, 5))
        if short:
            log.warning(
                "%s, %s %d is the first with under %d fields; the rest count as empty.", name, unit, short, width
            )

    return Part(name, unit, columns, records, has_header_row=options.header)
