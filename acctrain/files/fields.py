"""Resolve what a flag such as `--recipe.text_column` names: a column, a path into one, or a template of several."""

import json
import re
import string
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from acctrain.errors import UsageError, silenced
from acctrain.files.conll import TokenCells
from acctrain.files.literals import parse_literal, texts_within
from acctrain.files.rows import Row, normalize_name
from acctrain.files.table import Table


class Reference(NamedTuple):
    """A reference names a column, and perhaps a path of keys and positions into its values."""

    column: int
    path: tuple[str, ...] = ()
    name: str = ""  # as a template has it

    def follow(self, row: Row) -> Any:
        """Return the row's value at this reference, or None if the path leads nowhere."""
        value = row.values[self.column]
        for key in self.path:
            value = parse_literal(value)
            if isinstance(value, dict) and key in value:
                value = value[key]
            elif isinstance(value, dict):
                value = next(
                    (item for name, item in value.items() if normalize_name(str(name)) == normalize_name(key)), None
                )
            elif isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", key) and -len(value) <= int(key) < len(value):
                value = value[int(key)]
            else:
                return None
        return value


@dataclass(frozen=True)
class Field:
    """A field reads one value from each row: a column, a path into one, or a template of several."""

    name: str
    parts: tuple[Reference | str, ...]

    LIST_PREFIX: ClassVar[str] = "\0"
    """A label starts with this where the file had a real list, and not a text that spells one."""
    holds_messages: ClassVar[bool] = False
    """This is true of a preference pair's column that is read as a conversation."""

    @staticmethod
    def of(table: Table, column: int) -> "Field":
        """Return the field that reads one whole column."""
        return Field(table.columns[column], (Reference(column),))

    @staticmethod
    def find(table: Table, role: str, usual: Sequence[str] = (), given: str | int | None = None) -> "Field":
        """Return the field that `given` names, or else the only column that has a `usual` name."""
        field = find_field(table, role, usual, None if given is None else str(given), table.column_flag(role))
        assert field is not None
        return field

    @staticmethod
    def find_optional(
        table: Table, role: str, usual: Sequence[str] = (), given: str | int | None = None
    ) -> "Field | None":
        """Find a field as `find` does, but return None if nothing is given and no column has a usual name."""
        name = None if given is None else str(given)
        return find_field(table, role, usual, name, table.column_flag(role), required=False)

    @property
    def columns(self) -> set[int]:
        return {part.column for part in self.parts if isinstance(part, Reference)}

    @property
    def places(self) -> set[tuple[int, tuple[str, ...]]]:
        return {(part.column, part.path) for part in self.parts if isinstance(part, Reference)}

    @property
    def is_template(self) -> bool:
        return len(self.parts) > 1

    @property
    def key(self) -> Any:
        """Return what identifies this field in digests. For a whole column, that is its index."""
        first = self.parts[0]
        return first.column if isinstance(first, Reference) and self.parts == (Reference(first.column),) else self.parts

    def value(self, row: Row) -> Any:
        first = self.parts[0]
        return first.follow(row) if isinstance(first, Reference) and not self.is_template else self.text(row)

    def text(self, row: Row) -> str:
        """Return the field's text in a row. A template whose every value is blank is blank."""
        values = {
            part: row.spell(part.follow(row), part.name or self.name)
            for part in self.parts
            if isinstance(part, Reference)
        }
        if self.is_template and not any(map(str.strip, values.values())):
            return ""
        return "".join(part if isinstance(part, str) else values[part] for part in self.parts)

    def all_texts(self, row: Row) -> list[str]:
        """Return the texts in the row's value, at any depth of its lists and objects."""
        return texts_within(self.value(row))

    def label(self, row: Row) -> str:
        """Return the row's label as it was typed.

        A list, or an object that says which labels apply, becomes JSON behind `LIST_PREFIX`.
        """
        value = self.value(row)
        if isinstance(value, dict) and all(tick in (0, 1, None) for tick in value.values()):
            value = [name for name, tick in value.items() if tick]
        if isinstance(value, list):
            return self.LIST_PREFIX + json.dumps([row.spell(item, self.name) for item in value])
        return row.spell(value, self.name)

    def where_token(self, row: Row, index: int) -> str:
        """Return the place of one of a row's tokens, for a message. In a CoNLL file, that is the token's own line."""
        cells = self.value(row)
        return cells.where(index) if isinstance(cells, TokenCells) else f"{row.where}, token {index + 1}"


def find_field(
    table: Table, role: str, usual: Sequence[str], given: str | None, flag: str, *, required: bool = True
) -> Field | None:
    """Find a field as `Table.find` finds a column. A column's own name wins over its meaning as a path or template."""
    if given is None or table.has(given) or not is_compound(given):
        column = table.find(role, usual, given, flag, required=required)
        return None if column is None else Field.of(table, column)
    if "{" not in given:
        return Field(given, (_reference(table, given, flag),))
    parts: list[Reference | str] = []
    for literal, name in _parse(given, flag):
        if literal:
            parts.append(literal.replace("\\n", "\n").replace("\\t", "\t"))
        if name:
            parts.append(_reference(table, name, flag)._replace(name=name))
    return Field(given, tuple(parts))


def is_compound(given: str) -> bool:
    """Return whether a field's name could be a path or a template."""
    return bool(re.search(r"[{.\[]", given))


def names_in(fields: Iterable[str]) -> list[str]:
    """Return the names of the columns that these fields may refer to, other than by position."""
    names = [name for given in fields for name in (given, *re.findall(r"\{([^{}]+)\}", given))]
    names += [re.split(r"[.\[]", name)[0] for name in names]
    return [name for name in names if not name.isdigit()]


def _parse(template: str, flag: str) -> list[tuple[str, str | None]]:
    with suppress(ValueError):
        pieces = list(string.Formatter().parse(template))
        has_names = any(name for _, name, _, _ in pieces)
        has_other_syntax = any(name == "" or spec or conversion for _, name, spec, conversion in pieces)
        if has_names and not has_other_syntax:
            return [(literal, name) for literal, name, _, _ in pieces]
    raise UsageError(
        f"{flag} {template!r} is not a template. Put only columns' names in braces, as in '{{title}}: {{body}}', "
        "and double a brace that is meant as text."
    )


def _reference(table: Table, name: str, flag: str) -> Reference:
    steps = re.sub(r"\[(-?\d+)\]", r".\1", name).split(".")
    length = next((n for n in range(len(steps) - 1, 0, -1) if table.has(".".join(steps[:n]))), None)
    if table.has(name) or length is None:
        return Reference(table.find_named(name, flag))
    reference = Reference(table.find_named(".".join(steps[:length]), flag), tuple(steps[length:]))
    with silenced(__package__):
        found = any(reference.follow(row) is not None for row in table.rows())
    if not found:
        first = next((value for row in table.sample if (value := row.values[reference.column])), None)
        raise UsageError(
            f"{table.name}: no row has anything at {name!r}. Its column holds values such as {first!r:.100}. "
            f"Give {flag} a path of keys and of positions from 0, as in answers.text.0."
        )
    return reference
