"""Read the roles that have several texts in a row: in a list, or in several columns."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from acctrain.files import Field, Row, Table, as_text, normalize_name, parse_literal
from acctrain.recipes.common.aliases import Columns


@dataclass(frozen=True)
class Several(Field):
    """This field reads several columns that each hold a text or a list of texts."""

    fields: tuple[Field, ...]

    @staticmethod
    def find_all(
        table: Table, role: str, usual: re.Pattern[str], given: str | None, used: Collection[int] = ()
    ) -> "Several | None":
        """Return the columns that `given` joins by commas, or else all with a `usual` name that are not `used`."""
        if given is None:
            columns = [column for column, name in enumerate(table.columns) if usual.fullmatch(normalize_name(name))]
            fields = [Field.of(table, column) for column in columns if column not in used]
        else:
            names = [given] if table.has(given) or "{" in given else given.split(",")
            fields = [Field.find(table, role, given=name) for name in names]
        parts = tuple(part for field in fields for part in field.parts)
        return Several(",".join(field.name for field in fields), parts, tuple(fields)) if fields else None

    def value(self, row: Row) -> list[str]:
        return [text for field in self.fields for text in texts_in(field, row)]


def refuse_shared_columns(table: Table, found: Columns) -> None:
    """Refuse a column that has been found for two roles."""
    for (role, field), (other, again) in combinations(found.items(), 2):
        if any(field.parts == one.parts for one in (again.fields if isinstance(again, Several) else [again])):
            raise table.role_conflict(field.name, role, other)


def texts_in(field: Field, row: Row) -> list[str]:
    """Return a row's texts that are not blank."""
    return [text for text in items_in(field, row) if text.strip()]


def items_in(field: Field, row: Row) -> list[str]:
    """Return a row's texts, blank ones too. A cell that only looks like a list, such as [1], is one text."""
    value = field.value(row)
    spelt = parse_literal(value)
    if isinstance(spelt, list) and _lists_texts(spelt):
        value = spelt
    return [row.spell(item, field.name) for item in (value if isinstance(value, list) else [value])]


def _lists_texts(items: list[Any]) -> bool:
    """Return whether a list is one of texts.

    pandas spells a gap as None or nan. Objects that hold a text count, so as to be refused as in a JSON file.
    """
    filled = [item for item in items if as_text(item)]
    return not filled or any(isinstance(item, str) or (isinstance(item, dict) and "text" in item) for item in filled)
