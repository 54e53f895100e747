"""Detect the rows of a sheet that add up the rows above them, and so are no examples."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

_SUM = r"(sub-?|grand )?total(e|s|t)?|totaal|sum(a|ma|me)?|gesamt\w*|итого|всего|合计|合計|总计|합계"
_BARE_CAPTION = re.compile(rf"\W*({_SUM}|average|mean|count)\W*", re.IGNORECASE)
_SUM_CAPTION = re.compile(rf"\W*(\w+ )?({_SUM})( [\w()]+){{0,2}}\W*", re.IGNORECASE)
_CAPTION = re.compile(f"{_BARE_CAPTION.pattern}|{_SUM_CAPTION.pattern}", re.IGNORECASE)
_LONGEST_CAPTION = 30
_AMOUNT = re.compile(r"[^\w-]{0,3}(-?\d[\d.,'\s]{0,24})\W{0,3}")
_FEWEST_ABOVE = 2


@dataclass
class _Column:
    """This holds the running statistics of one column's numbers."""

    total: float = 0.0
    count: int = 0
    largest: float = 0.0
    section: list[float] = field(default_factory=list)  # the values since the last total

    def add(self, value: float) -> None:
        self.total += value
        self.count += 1
        self.largest = max(self.largest, abs(value))
        self.section.append(value)

    def is_sum(self, value: float) -> bool:
        """Return whether a value is the sum of all values or of the last section's, and not one more like them."""
        sums = (self.total, sum(self.section))
        return self._stands_out(value) and any(math.isclose(value, one, rel_tol=1e-4) for one in sums)

    def is_summary(self, value: float) -> bool:
        """Return whether a value is the mean, or far above all values, as a sum that is out of date is."""
        return self._stands_out(value) and (
            math.isclose(value, self.total / self.count, rel_tol=0.005) or value > 3 * self.largest
        )

    def _stands_out(self, value: float) -> bool:
        return self.count >= _FEWEST_ABOVE and self.largest > 0 and value not in self.section


class Totals:
    """This detects a total by its caption and its numbers.

    `rows` is a second pass, which is read only up to a caption.
    """

    def __init__(self, rows: Iterator[tuple[int, list[str]]]) -> None:
        self._rows = rows
        self._columns = defaultdict[int, _Column](_Column)
        self._above = 0
        self._ahead: tuple[int, list[str]] = 0, []  # the first row that has not been counted in

    def is_total(self, position: int, cells: Sequence[str]) -> bool:
        """Return whether a row is a total. Call it in the order of the rows.

        A row with a bare caption and only numbers needs less proof than any other.
        """
        short = [cell for cell in cells if len(cell) < _LONGEST_CAPTION and not cell.isdigit()]
        if not any(map(_is_caption, short)):
            return False
        amounts = _amounts(cells)
        if not amounts:
            return False
        texts = [cell for column, cell in enumerate(cells) if cell.strip() and column not in amounts]
        is_bare = len(texts) == 1 and _BARE_CAPTION.fullmatch(texts[0])
        if not is_bare and not any(map(_SUM_CAPTION.fullmatch, texts)):
            return False
        while self._ahead[0] < position:
            self._add_row(self._ahead[1])
            self._ahead = next(self._rows)
        pairs = [(self._columns[column], value) for column, value in amounts.items()]
        are_sums = [column.is_sum(value) for column, value in pairs]
        if not (all(are_sums) or (is_bare and (any(are_sums) or any(self._is_summary(*pair) for pair in pairs)))):
            return False
        self._ahead = position, []  # It is no part of a later total.
        for summed in self._columns.values():
            summed.section.clear()
        return True

    def _add_row(self, row: list[str]) -> None:
        if row:
            self._above += 1
        for column, value in _amounts(row).items():
            self._columns[column].add(value)

    def _is_summary(self, column: _Column, value: float) -> bool:
        counts_texts = not column.count and value == self._above >= _FEWEST_ABOVE
        return counts_texts or column.is_summary(value)


@lru_cache(4096)  # Most short cells are labels, which recur.
def _is_caption(cell: str) -> bool:
    return _CAPTION.fullmatch(cell) is not None


def _amounts(cells: Sequence[str]) -> dict[int, float]:
    """Return the numbers in a row by their columns, whatever their currency and separators."""
    matches = {column: found[1].strip() for column, cell in enumerate(cells) if (found := _AMOUNT.fullmatch(cell))}
    return {column: _number(text) for column, text in matches.items()}


def _number(text: str) -> float:
    """Read a number whose last point or comma is the decimal one, unless it is a comma before three digits."""
    whole, _, fraction = re.sub(r",(?=\d{3}$)", "", text).replace(",", ".").rpartition(".")
    return float(".".join(re.sub(r"[^\d-]", "", digits) for digits in (whole, fraction) if digits))
