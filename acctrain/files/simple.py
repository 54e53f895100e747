"""Read a few columns of any file that the built-in recipes read, for a recipe of one's own."""

from typing import Any

from acctrain.files.fields import find_field
from acctrain.files.opening import open_table


def read_columns(source: str, *names: str | int, **options: Any) -> list[tuple[str, ...]]:
    """Return each row's texts in the named columns. A name may also be a position from 1, a path or a template.

    `source` is a file, a glob, a folder, a URL or a Hugging Face dataset. `options` go to `open_table`.
    """
    spelt = [str(name) for name in names]
    table = open_table(source, known=spelt, **options)
    fields = [find_field(table, name, (), name, "the recipe") for name in spelt]
    return [tuple(field.text(row) for field in fields if field) for row in table.rows()]
