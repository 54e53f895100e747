"""One reader and one writer for users' files. Values stay as typed, and a doubt is an error, never a guess."""

from acctrain.files.opening import open_table
from acctrain.files.rows import MAX_ROW_CHARACTERS, Row
from acctrain.files.table import Table
from acctrain.files.writing import write_table

__all__ = ["MAX_ROW_CHARACTERS", "Row", "Table", "open_table", "write_table"]
