"""Find users' pictures in a folder or a zip, at the paths in a table, or inside a dataset. It needs no Pillow."""

import glob
import hashlib
import io
import json
import logging
import os
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from acctrain.errors import UsageError, first_few
from acctrain.files.class_folders import Name, choose_split, classes_of, has_held_out_folder
from acctrain.files.fields import Field
from acctrain.files.media import Place, Unreadable, locate, stamp_files
from acctrain.files.opening import open_table
from acctrain.files.rows import Options, Part, Row
from acctrain.files.table import Table

log = logging.getLogger(__name__)

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".jp2"}
SUFFIXES |= {".pbm", ".pgm", ".ppm", ".pnm"}
SUFFIXES |= {".heic", ".heif", ".hif"}
# These cannot be read, and each is to be counted as lost, not passed over.
_UNREADABLE = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2", ".dcm", ".exr", ".jxl", ".psd", ".svg"}
MAX_BYTES = 500_000_000
_CLUTTER = re.compile(r"\..*|__MACOSX|@eaDir|thumbs\.db|desktop\.ini", re.IGNORECASE)
_NOTES = re.compile(r"(readme|licen[sc]e)(\.(md|txt))?", re.IGNORECASE)  # only files: a class may be called license
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".parquet")


class Album:
    """An album lists the files in and under a folder, in a zip, or behind a pattern. A zip is read in place."""

    def __init__(self, path: Path, encoding: str | None = None, flag_prefix: str = "--recipe.") -> None:
        self.path = path
        self._zip = None
        found: dict[str, Any]
        if path.is_dir():
            found = {str(file.relative_to(path)): file for file in _walk(path, frozenset())}
        elif path.suffix.lower() == ".zip" and path.is_file():
            self._zip = _open_zip(path, encoding, flag_prefix)
            found = {entry.filename.replace("\\", "/"): entry for entry in self._zip.infolist()}
        else:
            if path.is_file():
                files = [path]
            else:
                files = [file for file in map(Path, glob.glob(str(path), recursive=True)) if file.is_file()]
            root = os.path.commonpath([file.parent for file in files] or [path])
            found = {str(file.relative_to(root)): file for file in files}
        self._entries: dict[Name, Any] = {}
        for text, entry in found.items():
            # A name on a disk need not be valid text.
            name = tuple(text.encode(errors="surrogateescape").decode(errors="backslashreplace").split("/"))
            name = tuple(part for part in name if part not in ("", ".", ".."))
            if (
                name
                and not text.endswith("/")
                and not any(map(_CLUTTER.fullmatch, name))
                and not _NOTES.fullmatch(name[-1])
            ):
                self._entries[name] = entry
        readable = [name for name in self._entries if _suffix(name) in SUFFIXES]
        stems = set(map(_stem, readable))  # A camera saves a raw file beside each JPEG.
        unreadable = [name for name in self._entries if _suffix(name) in _UNREADABLE and _stem(name) not in stems]
        self.pictures = sorted(readable + unreadable)
        self.others = sorted(self._entries.keys() - self.pictures)

    def files(self) -> list[Path]:
        return [self.path] if self._zip else [self._entries[name] for name in self.pictures]

    def entry(self, name: str) -> "Path | tuple[zipfile.ZipFile, zipfile.ZipInfo]":
        entry = self._entries[tuple(name.split("/"))]
        return (self._zip, entry) if self._zip else entry


class PictureFolder(Table):
    """This table has a row for each picture of an album, with the columns `image` and `label`."""

    def __init__(self, name: str, album: Album, options: Options) -> None:
        self.album = album
        is_everything = options.split == "test" and not options.labelled
        self._chosen = choose_split(name, album.pictures, None if is_everything else options.split)
        self.name_classes(())
        super().__init__(name, [Part(name, "file", ["image", "label"], self._records, documents=True)], [], options)
        self.files = album.files()

    def name_classes(self, known: Collection[str]) -> None:
        """Spell the classes as a model knows them, whichever folders wrap them here."""
        self.classes = classes_of(set(self._chosen.values()), known)

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of the rows. `stamp_of` covers the pictures themselves."""
        return hashlib.sha256(json.dumps([row.values for row in self.rows()]).encode()).hexdigest()[:32]

    def _records(self) -> Iterator[tuple[int, list[Any]]]:
        for number, (name, place) in enumerate(self._chosen.items(), 1):
            yield number, ["/".join(name), self.classes[place]]


def holds_pictures(source: str | Path) -> bool:
    """Return whether most files of a folder, a zip or a pattern are pictures, or the one file is."""
    with suppress(OSError, ValueError):
        album = Album(Path(os.path.expanduser(source)), "cp437")
        return len(album.pictures) > len(album.others)
    return False


def open_pictures(
    source: str,
    *,
    encoding: str | None = None,
    header: bool = True,
    split: str = "train",
    flag_prefix: str = "--recipe.",
    labelled: bool = False,
    **reading: Any,
) -> Table:
    """Open a source as `open_table` does, or pictures themselves. Unless `labelled`, a folder's "test" is all of it."""
    path = Path(os.path.expanduser(source))
    if path.name.lower().endswith((".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".7z", ".rar")):
        raise UsageError(f"{source}: the only archives that can be read are zips. Unpack it, and give the folder.")
    try:
        album = Album(path, encoding, flag_prefix) if source.strip() else None
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or source}: {error.strerror or error}.") from None
    is_zip = path.suffix.lower() == ".zip" and path.is_file()
    if album and not is_zip and len({name[:-1] for name in album.pictures}) < 2:
        # A dataset's folder may have a picture or two for its card.
        album = None if any(_suffix(name) in (".parquet", ".arrow") for name in album.others) else album
    if album is None or not album.pictures:
        if album and (is_zip or (path.is_dir() and not _tables_in(album))):
            raise UsageError(f"{source} holds no picture. Give JPEG, PNG, WebP, BMP, GIF, TIFF, HEIC or AVIF files.")
        return open_table(source, encoding=encoding, header=header, split=split, flag_prefix=flag_prefix, **reading)
    folder = PictureFolder(source, album, Options(encoding, header, split, frozenset(), flag_prefix, labelled))
    if split == "train" and len({*folder.classes.values()} - {None}) < 2:
        advice = "Put each class's pictures in a folder of its own, or give a table of paths and labels"
        table = next(("/".join(name) for name in _tables_in(album)), None)
        if table:
            advice += f", such as its {table}"
            if is_zip:
                advice += ", once it is unpacked"
        raise UsageError(f"{source} has fewer than two folders of pictures, so there are no classes. {advice}.")
    names = {*filter(None, folder.classes.values())}
    if split == "train" and (outer := names & {name.rpartition("/")[0] for name in names}):
        log.warning("%s: the folders within the class %r are classes of their own.", source, min(outer))
    if album.others and not (split == "eval" and has_held_out_folder(album.pictures)):  # which were named before
        tables = _tables_in(album)
        passed = first_few(map("/".join, dict.fromkeys([*tables, *album.others])), 1)
        advice = ""
        if tables and (labelled or split != "test"):
            advice = " The folders are the labels. If that table has them, give it instead."
        log.warning("%s: passed over what is no picture: %s.%s", source, passed, advice)
    return folder


def open_picture(table: Table, row: Row, field: Field) -> io.BufferedIOBase:
    """Open a row's picture as a binary file."""
    place = _place(table, row, field)
    if isinstance(place, bytes):
        return io.BytesIO(place)
    if isinstance(place, Path) and not os.path.isfile(place):
        raise Unreadable("whose picture is missing (paths start from the table's folder)")
    size = place.stat().st_size if isinstance(place, Path) else place[1].file_size
    if size > MAX_BYTES:
        raise UsageError(f"{row.where}: a picture's file may hold {MAX_BYTES // 10**6} MB. Shrink it or remove it.")
    return place.open("rb") if isinstance(place, Path) else cast(zipfile.ZipExtFile, place[0].open(place[1]))


def stamp_of(table: Table, field: Field) -> str:
    """Return a hash that changes with any picture file that a table refers to."""
    return stamp_files(table, lambda row: _place(table, row, field))


def _place(table: Table, row: Row, field: Field) -> Place:
    if isinstance(table, PictureFolder):
        return table.album.entry(row.values[0])
    return locate(table, row, field, "picture")


def _walk(folder: Path, above: frozenset[str]) -> Iterator[Path]:
    """Yield the files under a folder. Links are followed, but not in a circle."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in list(os.scandir(folder)):
            if not entry.is_dir():
                yield Path(entry)
            elif not _CLUTTER.fullmatch(entry.name):
                yield from _walk(Path(entry), above | {real})


def _open_zip(path: Path, encoding: str | None, flag_prefix: str) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(path, metadata_encoding=encoding or "utf-8")
    except (UnicodeDecodeError, LookupError):
        raise UsageError(
            f"{path}: the names in it are not {encoding or 'UTF-8'}. Name their encoding, as in "
            f"{flag_prefix}encoding cp850, or unpack it."
        ) from None
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise UsageError(f"{path} is not a readable zip ({error}). Copy or pack it again.") from None
    methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if any(entry.flag_bits & 1 or entry.compress_type not in methods for entry in archive.infolist()):
        raise UsageError(f"{path} has a password or an unusual compression. Unpack it, and give the folder.")
    return archive


def _suffix(name: Name) -> str:
    return os.path.splitext(name[-1])[1].lower()


def _stem(name: Name) -> Name:
    return (*name[:-1], os.path.splitext(name[-1])[0])


def _tables_in(album: Album) -> list[Name]:
    return [name for name in album.others if _suffix(name) in _TABLES]
