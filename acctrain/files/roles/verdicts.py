"""Read a column that says whether each answer is good, as in data for KTO or from rejection sampling."""

import re

from acctrain import UsageError
from acctrain.files.fields import Field
from acctrain.files.roles.cells import parse_bool, parse_number
from acctrain.files.roles.columns import Columns, used_columns
from acctrain.files.roles.conversation import read_conversation
from acctrain.files.rows import Row, as_text, normalize_name
from acctrain.files.table import Table

_USUAL = ("label", "correct", "is_correct", "accepted", "approved", "thumbs_up", "is_good", "desirable")
_GOOD = ("good", "correct", "desirable", "accepted")
_BAD = ("bad", "incorrect", "wrong", "undesirable", "rejected")
_OPENING = 100  # characters of an answer
_FLAG = "--recipe.label_column"


def find_verdicts(table: Table, columns: Columns, given: str | int | None) -> Columns:
    """Return the role `label`, if the table has verdicts on its answers."""
    if given is not None:
        if str(given).lower() == "none" and not table.has(str(given)):
            return {}
        if "text" in columns:
            raise UsageError(f"{_FLAG} marks good and bad answers, and plain text has none. Leave it out.")
        return {"label": Field.find(table, "label", given=given)}
    unused = [] if "text" in columns else sorted({*table.matching(_USUAL)} - used_columns(columns))
    for column in unused:
        rows = [row for row in table.survey.rows if as_text(row.values[column]).strip()]
        cells = [as_text(row.values[column]) for row in rows]
        if not rows or None in map(_verdict, cells) or _repeats_the_answer(rows, cells, columns):
            continue
        name = table.columns[column]
        if normalize_name(name) == "label" and any(
            parse_number(cell) == 0 or normalize_name(cell) == "no" for cell in cells
        ):
            values = " and ".join(sorted(set(cells))[:2])
            raise UsageError(
                f"{table.name}: the column {name!r} holds {values}, which may be classes, or may mark bad and good "
                f"answers. To leave out the bad ones, add {_FLAG} {name!r}. To train on all, add {_FLAG} none."
            )
        return {"label": Field.of(table, column)}
    return {}


def is_marked_bad(row: Row, columns: Columns) -> bool:
    if "label" not in columns or not (cell := columns["label"].text(row).strip()):
        return False
    if (is_good := _verdict(cell)) is None:
        raise UsageError(
            f"{row.where}, column {columns['label'].name!r}: expected true for a good answer or false for a bad one, "
            f"but found {cell!r:.40}. Mend it, or add {_FLAG} none to train on every row."
        )
    return not is_good


def _verdict(cell: str) -> bool | None:
    return parse_bool(cell, yes=_GOOD, no=_BAD)


def _repeats_the_answer(rows: list[Row], cells: list[str], columns: Columns) -> bool:
    """Return whether the cells are what the answers say, as with questions that are answered by yes or no."""
    agreeing = 0
    for row, cell in zip(rows, cells, strict=True):
        turns = read_conversation(row, columns).turns
        words = re.findall(r"\w+", turns[-1].content[:_OPENING] if turns else "")
        said = [verdict for word in words if (verdict := _verdict(word)) is not None]
        agreeing += said[:1] == [_verdict(cell)]
    return agreeing > 0.9 * len(rows)
