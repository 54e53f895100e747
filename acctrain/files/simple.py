"""Reading a few columns of any file that the built-in recipes read, for a recipe of one's own."""

from typing import Any

from acctrain.files.fields import Field, find_field, names_in
from acctrain.files.opening import open_table
from acctrain.files.prepared.remote import local_source
from acctrain.files.table import Table


def read_columns(source: str, *names: str, **options: Any) -> list[tuple[str, ...]]:
    """Return each row's texts in the named columns. A name may also be a position from 1, a path or a template.

    `source` is a file, a glob, a folder, a URL or a Hugging Face dataset. `options` go to `open_table`.
    """
    table = open_table(local_source(str(source)), known=names_in(names), **options)
    fields = [named_field(table, name, "the recipe") for name in names]
    return [tuple(field.text(row) for field in fields) for row in table.rows()]


def named_field(table: Table, name: str, flag: str) -> Field:
    """Return the column of that name. If there is none, the error says that `flag` has named it."""
    field = find_field(table, name, (), name, flag)
    assert field is not None
    return field
