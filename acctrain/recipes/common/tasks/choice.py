"""Choose the task that the labels call for. If they are not clear, it is single-label, and a message names the flag."""

import logging
import re
from collections import Counter
from typing import NamedTuple

from acctrain import UsageError
from acctrain.files import parse_list, parse_number
from acctrain.recipes.common.tasks.cells import split_labels

log = logging.getLogger(__name__)

_SEPARATORS = "#|;,\n"
_DOUBTFUL_SEPARATORS = "+/ "  # too common within a label's name for `auto` to split at
_MISSING = {"na", "n/a", "nan", "null", "none", "-", "?"}
_NAMES_CLASSES = re.compile(r"categor|class|code|intent|topic|section|type", re.IGNORECASE)
_NAMES_AMOUNTS = re.compile(
    r"(?<![a-z])(price|amount|cost|salary|revenue|score|rating|point|count|vote|like|view|age|year|day|hour|minute"
    r"|second|duration|length|size|weight|quantity)s?(?![a-z]|.?(categor|class|code|type|id))"
)
_MANY = 20  # different numbers
_VERY_MANY = 100


class Choice(NamedTuple):
    """A choice is a task's name, and what joins several labels in a cell."""

    task: str
    separator: str | None = None


def choose(cells: Counter[str], task: str, separator: str | None, column: str = "") -> Choice:
    """Return the task for the labels, and say why. `cells` counts the training rows by their label cell, as typed."""
    if separator or task == "multi-label":
        return Choice("multi-label", separator or _only_separator(cells))
    if task != "auto":
        return Choice(task)
    choice, reason = _guess(cells, column)
    if choice.task != "single-label":
        log.info("The task is %s, because %s. To train for another, set --recipe.task.", choice.task, reason)
    elif reason:
        # Classes that are numbered from 0 are too common to warn of.
        numbered = {cell.strip() for cell in cells} == set(map(str, range(len(cells))))
        log.log(logging.INFO if numbered else logging.WARNING, "The task is single-label, although %s.", reason)
    return choice


def choose_quietly(cells: Counter[str], task: str, separator: str | None, column: str = "") -> str:
    """Return the name of the task that `choose` would give, without its remarks."""
    if separator:
        return "multi-label"
    return _guess(cells, column)[0].task if task == "auto" else task


def are_amounts(cells: Counter[str], column: str) -> bool:
    """Return whether many different whole numbers are amounts, and not classes. Refuse to guess where it is open."""
    numbers = {cell: value for cell in cells if (value := parse_number(cell)) is not None}
    values = set(numbers.values())
    rows = sum(cells[cell] for cell in numbers)
    if len(values) <= _MANY or rows < 0.9 * cells.total() or any("," in cell for cell in numbers):
        return False
    if not all(value.is_integer() for value in values) or any(re.match(r"\s*0\d", cell) for cell in numbers):
        return False
    is_numbering = min(values) in (0, 1) and len(values) > 0.9 * max(values)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower()  # as in SalePrice
    if _NAMES_AMOUNTS.search(words):
        reason = f"{column!r} names an amount"
    elif _NAMES_CLASSES.search(column) or is_numbering:
        return False
    elif rows < (3 if len(values) > _VERY_MANY else 1.5) * len(values):
        reason = "few of them repeat"
    elif "label" in column.lower() and rows > 10 * len(values):
        return False
    else:
        raise UsageError(
            f"The column {column!r} holds {len(values):,} different whole numbers, from {min(values):g} to "
            f"{max(values):g}. If they are amounts, add --recipe.task regression. If they are the numbers of classes, "
            "add --recipe.task single-label."
        )
    log.info(
        "The task is regression, because the labels are %d different whole numbers, and %s. To train for another, set "
        "--recipe.task.",
        len(values),
        reason,
    )
    return True


def _guess(cells: Counter[str], column: str) -> tuple[Choice, str]:
    single = Choice("single-label")
    if 2 * sum(count for cell, count in cells.items() if parse_list(cell) is not None) > cells.total():
        if any(len(labels) != 1 for labels in split_labels(cells, None).values()):
            return Choice("multi-label"), f"the rows have any number of labels in {column!r}"
        return single, ""
    found = [separator for separator in _SEPARATORS if _joined(cells, separator)]
    decimals = "," in found and _has_decimal_commas(cells)
    for separator in found:
        if _share_alone(cells, separator) >= 0.6 and not (separator == "," and decimals):
            example = _joined(cells, separator)[0]
            return Choice("multi-label", separator), f"cells such as {example!r:.60} join labels that also occur alone"

    numbers = {cell: value for cell in cells if (value := parse_number(cell)) is not None}
    distinct = len(set(numbers.values()))
    present = sum(count for cell, count in cells.items() if cell.strip().lower() not in _MISSING)
    if sum(cells[cell] for cell in numbers) >= 0.9 * present and ("," not in found or decimals):
        many = distinct > _MANY or (distinct > 4 and distinct >= 0.8 * cells.total())
        if many and not all(value.is_integer() for value in numbers.values()) and not _are_codes(numbers, column):
            return Choice("regression"), f"the labels are {distinct:,} different numbers, with fractions"
        advice = "the labels are numbers. If they are ratings or amounts, and not classes, add --recipe.task regression"
        return single, advice if distinct > 2 else ""
    found += [separator for separator in _DOUBTFUL_SEPARATORS if _share_alone(cells, separator) >= 0.9]
    if not found:
        return single, ""
    return single, (
        f"labels such as {_joined(cells, found[0])[0]!r:.60} hold {found[0]!r}. If that joins several, add "
        f"--recipe.task multi-label --recipe.label_separator {found[0]!r}"
    )


def _joined(cells: Counter[str], separator: str) -> list[str]:
    """Return the cells that a separator would split. It does not split `C#`."""
    return [
        cell for cell in cells if sum(bool(part.strip()) for part in cell.split(separator)) > 1 and not parse_list(cell)
    ]


def _share_alone(cells: Counter[str], separator: str) -> float:
    """Return the share of the parts of joined cells that also occur as a whole cell, counted by rows."""
    alone = {cell.strip().strip(separator).casefold() for cell in cells}
    parts = [
        (part.strip().casefold() in alone, cells[cell])
        for cell in _joined(cells, separator)
        for part in cell.split(separator)
        if part.strip()
    ]
    return sum(count for occurs, count in parts if occurs) / max(sum(count for _, count in parts), 1)


def _has_decimal_commas(cells: Counter[str]) -> bool:
    """Return whether the commas are decimal ones. `3,5` may be three and a half, or the labels 3 and 5."""
    joined = _joined(cells, ",")
    if any(parse_number(cell) is None for cell in joined):
        return False
    pairs = [cell.strip().split(",") for cell in joined]
    return (
        any(whole == fraction or whole[0] == "-" or re.match(r"0\d", fraction) for whole, fraction in pairs)
        or {fraction for _, fraction in pairs} <= {"0", "5", "25", "75"}
        or sum(cells[cell] for cell in joined) > 0.7 * cells.total()
    )


def _are_codes(numbers: dict[str, float], column: str) -> bool:
    """Return whether the numbers are codes, as where both 1.1 and 1.10 occur, or the column's name says so."""
    return bool(_NAMES_CLASSES.search(column)) or any(cell.endswith(".1") and f"{cell}0" in numbers for cell in numbers)


def _only_separator(cells: Counter[str]) -> str | None:
    found = [separator for separator in _SEPARATORS if _joined(cells, separator)]
    found = found or [separator for separator in _DOUBTFUL_SEPARATORS if _share_alone(cells, separator) >= 0.9]
    if len(found) > 1:
        raise UsageError(
            f"The labels hold both {found[0]!r} and {found[1]!r}. Say which joins them, with --recipe.label_separator."
        )
    if not found and all(parse_list(cell) is None for cell in cells):
        log.warning("Each row has one label. If a cell joins several, say how with --recipe.label_separator.")
    return found[0] if found else None
