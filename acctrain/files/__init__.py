"""One reader and one writer for users' files. Values stay as typed, and a doubt is an error, never a guess."""

from acctrain.files.conll import TokenCells, looks_like_conll
from acctrain.files.fields import Field, find_field, is_compound, names_in
from acctrain.files.literals import structured
from acctrain.files.opening import open_table
from acctrain.files.rows import MAX_ROW_CHARACTERS, Row, as_text, fold
from acctrain.files.table import Piece, Table, pieces_of
from acctrain.files.writing import write_matrix, write_table

__all__ = [
    "MAX_ROW_CHARACTERS",
    "Field",
    "Piece",
    "Row",
    "Table",
    "TokenCells",
    "as_text",
    "find_field",
    "fold",
    "is_compound",
    "looks_like_conll",
    "names_in",
    "open_table",
    "pieces_of",
    "structured",
    "write_matrix",
    "write_table",
]
