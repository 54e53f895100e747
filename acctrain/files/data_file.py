"""Define a table whose columns have been found, and what a recipe does with one."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from acctrain import UsageError
from acctrain.files.fields import Field
from acctrain.files.prepared import lost_rows
from acctrain.files.prepared.cache import cached_records
from acctrain.files.prepared.encoding import Encoder, encode_table
from acctrain.files.prepared.records import Notes, Records
from acctrain.files.roles import unused
from acctrain.files.roles.columns import Columns
from acctrain.files.table import Table


class DataFile(NamedTuple):
    """A data file is an opened table, with its column for each role."""

    table: Table
    columns: Columns

    def encode(
        self, make_encoder: Callable[[Table, Columns], Encoder], key: Any, group: Field | None = None
    ) -> Records:
        """Return the table's records, which are encoded only if the cache has none for this table, columns and `key`.

        `group` is the column of the rows that are held out together.
        """
        table, columns = self
        places = {role: field.key for role, field in columns.items()}
        # The name is in the key because the stored warnings quote it.
        whole_key = [table.fingerprint, table.name, places, group and group.key, key]
        records = cached_records(whole_key, lambda path: encode_table(table, make_encoder(table, columns), group, path))
        if not len(records):
            raise UsageError(f"{table.name} has no usable row. Check its columns, and any warning above.")
        return records

    def places(self, make_encoder: Callable[[Table, Columns], Encoder]) -> list[str]:
        """Return the file and the line of each record. The cache does not hold those, so the table is encoded again."""
        encoder = make_encoder(self.table, self.columns)
        with Table.quietly():
            chunks = Encoder.in_chunks(self.table.rows(), lambda row: sum(len(str(value)) for value in row.values))
            records = (record for chunk in chunks for record in encoder.encode(chunk, Notes()))
            return [record.row.where if record.row else self.table.name for record in records]

    def refuse_lost_rows(self, records: Records, max_lost: float | None = None, *, keeps_classes: bool = False) -> None:
        """Refuse the file if its records lack more than `max_lost` of its rows, or a twentieth if that is None.

        With `keeps_classes` and no limit, it is also refused if a class has lost all its rows.
        """
        lost_rows.refuse_lost_rows(self.table.name, records, max_lost, keeps_classes=keeps_classes)

    def refuse_deciding_column(self, *, left_out: Collection[str] = ()) -> None:
        """Refuse the file if a column that the model does not see decides the answers.

        `left_out` lists the roles whose usual columns the user has turned off.
        """
        unused.refuse_deciding_column(self.table, self.columns, left_out=left_out)

    def warn_of_unused_columns(self, *, left_out: Collection[str] = (), named: Collection[str] = ()) -> set[str]:
        """Warn of the unused columns that look like input, other than those `named`, and return their names."""
        return unused.warn_of_unused(self.table, self.columns, left_out=left_out, named=named)
