"""Parse a cell as a list, as a number, or as yes or no."""

import json
import re
import unicodedata
from collections.abc import Collection

from acctrain.files.fields import Field
from acctrain.files.literals import parse_literal
from acctrain.files.rows import as_text, normalize_name

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,2})?")


def parse_list(cell: str) -> list[str] | None:
    """Return the items of a label that is a list, whether the file had a real one or spelt it out, or else None."""
    items = json.loads(cell[1:]) if cell.startswith(Field.LIST_PREFIX) else parse_literal(cell)
    if not isinstance(items, list) or any(isinstance(item, list | dict) for item in items):
        return None
    return [as_text(item) for item in items]


def parse_number(cell: str) -> float | None:
    """Return the number that a cell spells with a decimal point or a decimal comma, or else None."""
    cell = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")
    return float(cell.replace(",", ".")) if len(cell) < 100 and _NUMBER.fullmatch(cell) else None


def parse_bool(cell: str, *, yes: Collection[str] = (), no: Collection[str] = ()) -> bool | None:
    """Return whether a cell says yes or no, or None if it says neither.

    It always knows 1 and 0, true and false, and yes and no. `yes` and `no` add words, as `normalize_name` spells them.
    """
    value = parse_number(cell)
    word = normalize_name(cell)
    if value == 1 or word in ("true", "yes", *yes):
        return True
    if value == 0 or word in ("false", "no", *no):
        return False
    return None
