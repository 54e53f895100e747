"""Find users' recordings, and decode each to one channel at the rate that a model takes."""

import glob
import io
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from acctrain.errors import UsageError, require
from acctrain.files.fields import Field
from acctrain.files.media import Unreadable, locate, stamp_files, without_bytes
from acctrain.files.opening import open_table
from acctrain.files.prepared.remote import is_url
from acctrain.files.roles.columns import Columns, Given
from acctrain.files.rows import Options, Part, Row
from acctrain.files.splits import VALIDATION, preferred
from acctrain.files.table import Table

# The last few cannot be decoded, and each is to be named, not passed over.
_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".sph", ".m4a", ".aac", ".wma", ".webm")
# Of each role's lists, the first with a name that the table has counts.
_USUAL = {
    "audio": (
        ("audio",),
        ("audio_path", "audio_file", "audio_filepath", "recording", "wav", "wav_path", "wav_filename", "clip"),
        ("path", "file_name", "file_path", "file"),
    ),
    "text": (("text",), ("transcript", "transcription", "sentence"), ("normalized_text", "caption")),
}
_FRAMES_AT_ONCE = 2**23
_SILENCE = 2e-4  # from the lowest sample to the highest, which is a few steps of 16 bits
_SHORT_WAV = re.compile(r"^data\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)  # in libsndfile's log
_UNKNOWN_SIZE = 0x7FFF0000  # A program that writes WAV to a pipe declares this many bytes, or more.


@dataclass(frozen=True)
class AudioTable:
    """An audio table holds or names a recording in each row, with its columns `audio` and perhaps `text`."""

    table: Table
    columns: Columns

    KNOWN: ClassVar[tuple[str, ...]] = tuple(name for lists in _USUAL.values() for names in lists for name in names)
    """These are the usual names of its columns."""

    @staticmethod
    def open(source: str, *, split: str = "train", **options: Any) -> Table:
        """Open a table, or Common Voice's folder. It takes the options of `open_table`."""
        _libraries()
        if is_url(source) and source.lower().endswith((".csv", ".tsv", ".json", ".jsonl", ".xlsx")):
            raise UsageError(
                f"{source} is a table, and the recordings that it names are not fetched from the bucket. Give the URL "
                "of the folder that has both, or of a Parquet file that holds the recordings."
            )
        folder = Path(os.path.expanduser(source))
        splits = {file.stem: file for file in folder.glob("*.tsv")} if (folder / "clips").is_dir() else {}
        if chosen := next((splits[name] for name in preferred(split) if name in splits), None):
            table = open_table(chosen, split=split, **options)
            table.has_validation = not splits.keys().isdisjoint(VALIDATION)
            return table
        return open_table(source, split=split, **options)

    @staticmethod
    def open_untranscribed(source: str, **options: Any) -> Table:
        """Open a source as `open` does, or a recording, a pattern, or a folder of recordings that has no table."""
        _libraries()
        path = Path(os.path.expanduser(source))
        found = [path] if path.is_file() else path.rglob("*") if path.is_dir() else map(Path, glob.glob(str(path)))
        files = sorted(file for file in found if file.is_file() and not file.name.startswith("."))
        recordings = [file for file in files if AudioTable.is_audio(file.name)]
        if not recordings or any(file.stem.lower() == "metadata" or file.suffix == ".tsv" for file in files):
            return AudioTable.open(source, **options)
        part = Part("the recordings", "file", ["audio"], lambda: enumerate(([str(file)] for file in recordings), 1))
        return Table(source, [part], recordings, Options(None, True, "test", frozenset(), options["flag_prefix"]))

    @staticmethod
    def is_audio(cell: Any) -> bool:
        """Return whether a cell has the name of a recording."""
        name = without_bytes(cell)
        return isinstance(name, str) and name.strip().lower().endswith(_SUFFIXES)

    @staticmethod
    def find_columns(table: Table, given: Given) -> Columns:
        """Find the roles that are keys of `given`."""
        found = {}
        for role, name in given.items():
            every_name = [usual for names in _USUAL[role] for usual in names]
            found[role] = Field.find(table, role, next(filter(table.matching, _USUAL[role]), every_name), name)
        if "text" in found and found["text"].parts == found["audio"].parts:
            raise table.role_conflict(found["text"].name, "audio", "text")
        return found

    def stamp(self) -> None:
        """Make the table's fingerprint follow the files of its recordings too."""
        with Table.quietly():
            self.table.fingerprint += stamp_files(self.table, self._place)

    def name(self, row: Row) -> str:
        """Return the name of a row's recording, or else the row's place."""
        name = without_bytes(self.columns["audio"].value(row))
        return name[-200:] if name and isinstance(name, str) else row.where

    def forget_bytes(self, row: Row) -> None:
        """Leave only their names of the files that a row holds, so that it can be written out."""
        row.values[:] = map(without_bytes, row.values)

    def decode(self, row: Row, rate: int, max_seconds: float = math.inf) -> np.ndarray | str:
        """Return a row's samples, or why it has none, in words that follow "3 rows"."""
        try:
            samples = np.concatenate([*_resampled(self._blocks(row, max_seconds), rate)])
        except Unreadable as error:
            return str(error)
        if not np.isfinite(samples).all():
            return "whose recording is broken"
        return "whose recording is silent" if self.is_silent(samples) else samples

    @staticmethod
    def is_silent(samples: np.ndarray) -> bool:
        return not len(samples) or bool(np.ptp(samples) <= _SILENCE)

    def _blocks(self, row: Row, max_seconds: float) -> Iterator[tuple[np.ndarray, int]]:
        """Yield the samples of one channel with their rate, in blocks, since an hour in stereo takes gigabytes."""
        too_long = Unreadable(f"whose recording is longer than the model's {max_seconds:g} s (split it and its text)")
        value = self.columns["audio"].value(row)
        if isinstance(value, dict) and value.get("array") and value.get("sampling_rate"):
            samples = np.atleast_2d(np.asarray(value["array"], np.float32)).mean(0)
            if len(samples) > max_seconds * value["sampling_rate"]:
                raise too_long
            yield samples, value["sampling_rate"]
            return
        soundfile, _ = _libraries()
        place = self._place(row)
        if isinstance(place, Path) and not os.path.isfile(place):
            raise Unreadable("whose recording is missing (paths start from the table's folder)")
        try:
            with soundfile.SoundFile(io.BytesIO(place) if isinstance(place, bytes) else os.fsencode(place)) as file:
                if (sizes := _SHORT_WAV.search(file.extra_info)) and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
                    raise Unreadable("whose recording's file ends early")
                if file.frames > max_seconds * file.samplerate:
                    raise too_long
                while len(block := file.read(min(_FRAMES_AT_ONCE, file.frames), "float32", always_2d=True)):
                    yield block.mean(1), file.samplerate
        except (soundfile.SoundFileError, TypeError):  # The second is for a .raw file, which has no header.
            raise Unreadable("whose recording is broken, or is not WAV, FLAC, MP3 or OGG") from None

    def _place(self, row: Row) -> bytes | Path:
        place = locate(self.table, row, self.columns["audio"], "recording")
        if isinstance(place, Path) and not os.path.lexists(place):
            return place.parent / "clips" / place.name  # Common Voice names only the file.
        return place


def _resampled(blocks: Iterator[tuple[np.ndarray, int]], rate: int) -> Iterator[np.ndarray]:
    _, soxr = _libraries()
    nothing = np.empty(0, np.float32)
    stream = None
    for block, own_rate in blocks:
        if own_rate == rate:
            yield block
        else:
            stream = stream or soxr.ResampleStream(own_rate, rate, 1)
            yield stream.resample_chunk(block)
    yield stream.resample_chunk(nothing, last=True) if stream else nothing


def _libraries() -> tuple[Any, Any]:
    return require("soundfile", "speech"), require("soxr", "speech")
