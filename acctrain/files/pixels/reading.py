"""Rows of pictures and labels become cached records."""

from collections.abc import Iterator, Mapping
from itertools import chain

import xxhash

from acctrain import UsageError
from acctrain.files import Row, Table
from acctrain.files.pictures import PictureFolder, Unreadable, without_bytes
from acctrain.files.prepared.records import Notes, Record
from acctrain.files.pixels.decoding import Decoding, decode_rows
from acctrain.files.roles.columns import CLASSIFYING, Columns, find_required
from acctrain.hf.labelled import label_of

USUAL = {
    "image": ("image", "img", "picture", "photo", "image_path", "img_path", "image_file", "image_name"),
    "label": (*CLASSIFYING["label"], "class_name", "fine_label", "species", "breed"),
}
_PATHS = ("path", "file", "file_name", "file_path", "paths", "files", "file_paths")  # beside a picture, only its name
KNOWN = (*USUAL["image"], *USUAL["label"], *_PATHS)


def find_columns(table: Table, given: Mapping[str, str | int | None], flag: str) -> Columns:
    """Find the roles that are keys of `given`. Those that it names are for tables, and a folder has its own."""
    usual = USUAL | ({} if table.matching(USUAL["image"]) else {"image": (*USUAL["image"], *_PATHS)})
    usual |= {"label": ("label",)} if table.has("label") else {}
    found = {
        role: find_required(table, role, usual[role], None if isinstance(table, PictureFolder) else name, flag)
        for role, name in given.items()
    }
    if "label" in found and found["label"].places & found["image"].places and not found["image"].is_template:
        raise UsageError(
            f"{table.name}: the column {found['label'].name!r} cannot be both the picture and the label. "
            f"Set {flag.format('image')} and {flag.format('label')} to different columns."
        )
    return found


def refuse_path_template(name: str, source: str) -> None:
    """Refuse to find another table's pictures by the template of training, unasked."""
    if "{" in name:
        raise UsageError(
            f"The training pictures were found by {name!r}. The ids in {source} may start again, and would then name "
            f"those. Say where its pictures lie, as in --image-column {name!r}."
        )


def encode_pictures(
    rows: list[Row], notes: Notes, *, table: Table, columns: Columns, decoding: Decoding
) -> Iterator[Record]:
    labelled = []
    for row in rows:
        if label_of(row, columns).strip():
            labelled.append(row)
        else:
            note = notes.leave_out if row.is_unlabelled else notes.lose
            note("in no class's folder" if table.has_documents else "with a blank label", row.where)

    for row, picture in chain.from_iterable(decode_rows(table, labelled, columns["image"], decoding)):
        name, label = str(without_bytes(columns["image"].value(row)) or "")[-200:], label_of(row, columns)
        where = f"{row.where} ({name})" if name and not table.has_documents else row.where
        if isinstance(picture, Unreadable):
            notes.lose(str(picture), where, label)
            continue
        if picture.converted:
            notes.add("found", "with transparency or over 8 bits, which a pipeline will see differently", where)
        pixels, copy_key = picture.pixels, xxhash.xxh3_64_intdigest(picture.pixels)
        yield Record(
            [], picture.miniature, picture.digest, label, name or where, extra=pixels, copy_key=copy_key, row=row
        )
