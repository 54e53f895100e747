"""Rows of pictures and labels become cached records."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import xxhash

from acctrain import UsageError
from acctrain.files.class_folders import has_held_out_folder
from acctrain.files.fields import Field
from acctrain.files.media import Unreadable, without_bytes
from acctrain.files.pictures import SUFFIXES, PictureFolder, holds_pictures, open_pictures, stamp_of
from acctrain.files.pixels.copies import find_copies
from acctrain.files.pixels.decoding import AT_ONCE, ImageDecoding, decode_rows, pillow, usual_bit_depth, usual_side
from acctrain.files.prepared.encoding import Encoder
from acctrain.files.prepared.records import Notes, Record, Records
from acctrain.files.prepared.remote import is_url, local_source
from acctrain.files.roles.columns import CLASSIFYING, Columns, Given
from acctrain.files.rows import Row
from acctrain.files.table import Table

USUAL = {
    "image": ("image", "img", "picture", "photo", "image_path", "img_path", "image_file", "image_name"),
    "label": (*CLASSIFYING["label"], "class_name", "fine_label", "species", "breed"),
}
_PATHS = ("path", "file", "file_name", "file_path", "paths", "files", "file_paths")  # beside a picture, only its name


@dataclass(frozen=True)
class ImageTable:
    """An image table is a folder, a zip or a table of pictures, with its columns `image` and perhaps `label`."""

    table: Table
    columns: Columns

    KNOWN: ClassVar[tuple[str, ...]] = (*USUAL["image"], *USUAL["label"], *_PATHS)
    """These are the usual names of its columns."""

    @staticmethod
    def open(source: str, **options: Any) -> Table:
        """Open a source of pictures. It takes the options of `open_table`."""
        pillow()
        return open_pictures(local_source(source), **options)

    @staticmethod
    def holds_images(source: str | Path) -> bool:
        """Return whether most files of a folder, a zip or a pattern are pictures, or the one file is."""
        return holds_pictures(source)

    @staticmethod
    def is_image(cell: Any) -> bool:
        """Return whether a cell holds a picture, or the path of one."""
        if isinstance(cell, dict):
            return cell.keys() == {"bytes", "path"} and ImageTable.is_image(cell["path"] or ".png")
        return isinstance(cell, str) and cell.strip().lower().endswith(tuple(SUFFIXES))

    @staticmethod
    def find_columns(table: Table, given: Given) -> Columns:
        """Find the roles that are keys of `given`. The names that it gives are for tables, as a folder has its own."""
        usual = dict(USUAL)
        if not table.matching(USUAL["image"]):
            usual["image"] = (*USUAL["image"], *_PATHS)
        if table.has("label"):
            usual["label"] = ("label",)
        found = {
            role: Field.find(table, role, usual[role], None if isinstance(table, PictureFolder) else name)
            for role, name in given.items()
        }
        if "label" in found and found["label"].places & found["image"].places and not found["image"].is_template:
            raise UsageError(
                f"{table.name}: the column {found['label'].name!r} cannot be both the picture and the label. "
                f"Set {table.column_flag('image')} and {table.column_flag('label')} to different columns."
            )
        return found

    @staticmethod
    def has_validation(table: Table, *, of_tables: bool = True) -> bool:
        """Return whether a folder has a held-out subfolder or, if `of_tables`, a table has a validation split."""
        if isinstance(table, PictureFolder):
            return has_held_out_folder(table.album.pictures)
        return of_tables and table.has_validation

    @staticmethod
    def refuse_path_template(name: str, source: str) -> None:
        """Refuse to find another table's pictures by the template of training, unasked."""
        if "{" in name:
            raise UsageError(
                f"The training pictures were found by {name!r}. The ids in {source} may start again, and would then "
                f"name those. Say where its pictures lie, as in --image-column {name!r}."
            )

    @staticmethod
    def refuse_table_in_bucket(source: str, table: Table) -> None:
        """Refuse a table in a bucket, since the pictures that it names are not fetched."""
        if is_url(source) and table.name.lower().endswith((".csv", ".tsv", ".json", ".jsonl", ".xlsx")):
            raise UsageError(
                f"{source} is a table, and the pictures that it names are not fetched from the bucket. Give the URL of "
                "a folder or a zip with a folder for each class, or of a Parquet file that holds the pictures."
            )

    @staticmethod
    def group_copies(records: Records) -> np.ndarray:
        """Return a number for each picture, which is equal for those that were saved twice."""
        copies = find_copies(records.all_marks(), records.keys("copy"), records.labels()[1])
        return records.groups(copies, are_copies=True)

    @property
    def is_folder(self) -> bool:
        return isinstance(self.table, PictureFolder)

    def labels(self) -> set[str]:
        """Return the distinct labels, as they were typed."""
        with Table.quietly():
            return {self.columns["label"].label(row) for row in self.table.rows()}

    def name_classes(self, known: Collection[str]) -> None:
        """Let a folder's subfolders stand for these classes, where they can. A table's labels stay as they are."""
        if isinstance(self.table, PictureFolder):
            self.table.name_classes(known)

    def stamp(self) -> None:
        """Make the table's fingerprint follow the files of its pictures too."""
        with Table.quietly():
            self.table.fingerprint += stamp_of(self.table, self.columns["image"])

    def usual_side(self, *, heic: bool) -> int:
        """Return the median of the pictures' longer sides, from a sample."""
        return usual_side(self.table, self.columns["image"], heic=heic)

    def usual_bit_depth(self) -> int | None:
        """Return the bits that most 16-bit pictures fit in, or None if a sample has none."""
        return usual_bit_depth(self.table, self.columns["image"])

    def encoder(self, decoding: ImageDecoding) -> Encoder:
        """Return the encoder whose records have a picture's pixels as their `extra`."""
        encode = partial(_encode_pictures, table=self.table, columns=self.columns, decoding=decoding)
        return Encoder(encode, block_rows=AT_ONCE, bytes_a_character=500, has_threads=True)

    def decode(self, rows: list[Row], decoding: ImageDecoding) -> Iterator[list[tuple[Row, np.ndarray | str]]]:
        """Yield a few rows at a time, each with its pixels or with why it has none. The rows lose their raw bytes."""
        for chunk in decode_rows(self.table, rows, self.columns["image"], decoding):
            for row, _ in chunk:
                row.values[:] = map(without_bytes, row.values)
            yield [
                (row, str(picture) if isinstance(picture, Unreadable) else decoding.as_array(picture.pixels))
                for row, picture in chunk
            ]


def _encode_pictures(
    rows: list[Row], notes: Notes, *, table: Table, columns: Columns, decoding: ImageDecoding
) -> Iterator[Record]:
    labelled = []
    for row in rows:
        if columns["label"].label(row).strip():
            labelled.append(row)
        else:
            note = notes.leave_out if row.is_unlabelled else notes.lose
            note("in no class's folder" if table.has_documents else "with a blank label", row.where)

    for row, picture in chain.from_iterable(decode_rows(table, labelled, columns["image"], decoding)):
        name = str(without_bytes(columns["image"].value(row)) or "")[-200:]
        label = columns["label"].label(row)
        where = f"{row.where} ({name})" if name and not table.has_documents else row.where
        if isinstance(picture, Unreadable):
            notes.lose(str(picture), where, label)
            continue
        if picture.converted:
            notes.add("found", "with transparency or over 8 bits, which a pipeline will see differently", where)
        pixels = picture.pixels
        copy_key = xxhash.xxh3_64_intdigest(picture.pixels)
        yield Record(
            [], picture.miniature, picture.digest, label, name or where, extra=pixels, copy_key=copy_key, row=row
        )
