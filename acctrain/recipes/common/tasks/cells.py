"""Read a label cell as several labels."""

from collections import Counter
from collections.abc import Collection

from acctrain.files import parse_list, parse_number


class BadLabel(Exception):
    """This error means that the task cannot read a cell. Whoever has the file can say where it is."""

    def __init__(self, cell: str, advice: str) -> None:
        self.cell = cell
        self.advice = advice


def split_labels(cells: Collection[str], separator: str | None) -> dict[str, list[str]]:
    """Return each cell's labels. Lists of 0s and 1s, all as long, tick the labels 0, 1, 2 and so on."""
    lists = {cell: parse_list(cell) for cell in cells}
    if (ticked := _ticked(lists)) is not None:
        return ticked
    found = {
        cell: (cell.split(separator) if separator else [cell]) if items is None else items
        for cell, items in lists.items()
    }
    return {cell: [*dict.fromkeys(filter(None, map(str.strip, labels)))] for cell, labels in found.items()}


def _ticked(lists: dict[str, list[str] | None]) -> dict[str, list[str]] | None:
    numbers = {cell: [*map(_truth, items)] for cell, items in lists.items() if items}
    vectors = {cell: values for cell, values in numbers.items() if all(0 <= value <= 1 for value in values)}
    widths = Counter(map(len, vectors.values()))
    # [0, 1] beside [0] names two labels. A list that has a value twice does not.
    repeats = any(len({*values}) < len(values) for values in vectors.values())
    filled = sum(items != [] for items in lists.values())
    if 2 * len(vectors) <= filled or not (repeats or (len(widths) == 1 and len(vectors) == filled and min(widths) > 1)):
        return None
    ((width, _),) = widths.most_common(1)
    for cell, items in lists.items():
        if items != [] and (len(vectors.get(cell, ())) != width or not {*vectors[cell]} <= {0, 1}):
            raise BadLabel(
                cell, f"is not a list of {width} ticks. Give a 0 or a 1 for each label, or list labels by name"
            )
    return {cell: [str(place) for place, tick in enumerate(vectors.get(cell, ())) if tick] for cell in lists}


def _truth(item: str) -> float:
    value = {"true": 1.0, "false": 0.0}.get(item, parse_number(item))
    return -1.0 if value is None else value
