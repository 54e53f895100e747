"""One reader and one writer for users' files. Values stay as typed, and a doubt is an error, never a guess."""

from acctrain.recipes.tables.opening import open_table
from acctrain.recipes.tables.rows import MAX_ROW_CHARACTERS, Row
from acctrain.recipes.tables.table import Table
from acctrain.recipes.tables.writing import write_table

__all__ = ["MAX_ROW_CHARACTERS", "Row", "Table", "open_table", "write_table"]
