"""Reading a label cell as several labels, or as a number."""

import json
import re
import unicodedata
from collections.abc import Collection

from acctrain.files import as_text, structured

LISTED = "\0"
"""What a list's JSON starts with, where a file had a real list and not a text."""
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,2})?")


def listed(cell: str) -> list[str] | None:
    """The items of a list, whether the file had a real one or spelt it out."""
    items = json.loads(cell[1:]) if cell.startswith(LISTED) else structured(cell)
    if not isinstance(items, list) or any(isinstance(item, list | dict) for item in items):
        return None
    return [as_text(item) for item in items]


def split_all(cells: Collection[str], separator: str | None) -> dict[str, list[str]]:
    """Each cell's labels. Lists of 0s and 1s, all as long, tick the labels 0, 1, 2 and so on."""
    lists = {cell: listed(cell) for cell in cells}
    widths = {len(items) if items and {*items} <= {"0", "1", "0.0", "1.0"} else 0 for items in lists.values()}
    if len(widths) == 1 and min(widths) > 1:
        return {cell: [str(n) for n, tick in enumerate(items or ()) if float(tick)] for cell, items in lists.items()}
    found = {
        cell: (cell.split(separator) if separator else [cell]) if items is None else items
        for cell, items in lists.items()
    }
    return {cell: [*dict.fromkeys(filter(None, map(str.strip, labels)))] for cell, labels in found.items()}


def number(cell: str) -> float | None:
    """With a decimal point or a decimal comma."""
    cell = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")
    return float(cell.replace(",", ".")) if len(cell) < 100 and _NUMBER.fullmatch(cell) else None
