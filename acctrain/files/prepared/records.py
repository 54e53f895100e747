"""Define examples as the cache stores them, with notes on what became of the rows that they were made from."""

import hashlib
import json
import os
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from acctrain.files.prepared.cache_limit import hold
from acctrain.files.prepared.groups import find_groups, hash_text, letters_of
from acctrain.files.rows import Row

_SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.int32()),
        "marks": pa.list_(pa.uint8()),
        "digest": pa.uint64(),
        "label": pa.string(),
        "text": pa.string(),
        "follows": pa.bool_(),
        "extra": pa.large_binary(),
        "copy_key": pa.uint64(),
        "related_key": pa.uint64(),
        "group_key": pa.uint64(),
    }
)
_FATES = ("dropped", "truncated", "found", "lost")
_PLACES_KEPT = 100


class Record(NamedTuple):
    """A record is one example in the cache. A key of 0 joins it to no other."""

    ids: Sequence[int] | np.ndarray
    marks: Sequence[int] | np.ndarray
    digest: int
    """This is equal for examples with the same input."""
    label: str = ""
    text: str = ""
    follows: bool = False
    """This says whether it comes from the same conversation or text as the one before."""
    extra: bytes = b""
    """This is whatever else its recipe keeps, such as a picture's pixels."""
    copy_key: int = 0
    """This is equal for copies of one example, however they are spelt."""
    related_key: int = 0
    """This is equal for examples that give one another away, such as answers to one question."""
    row: Row | None = None
    """This is where it came from. Only its group is stored."""

    @staticmethod
    def digest_of(*parts: Any) -> int:
        """Return a 64-bit hash of any values that JSON can hold."""
        return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest())

    @staticmethod
    def text_key(*texts: str) -> int:
        """Return a number that is equal for texts that differ only in case, accents, spaces or punctuation."""
        return hash_text("\0".join(map(letters_of, texts)))

    @staticmethod
    def pair_key(*texts: str) -> int:
        """Return a number that is equal for the same texts in any order, and in any spelling."""
        return hash_text("\0".join(sorted(map(letters_of, texts))))


class Notes(dict[str, Any]):
    """Notes say how many rows were read, and which were dropped, truncated or otherwise noted.

    They are stored with the records.
    """

    def __init__(self) -> None:
        super().__init__({fate: {} for fate in _FATES}, rows=0, lost_labels={}, reader=[])

    def add(self, fate: str, reason: str, where: str) -> None:
        """Note a row as "truncated", or as "found" with a remark. `reason` follows the words "3 rows"."""
        self._extend(fate, reason, 1, [where])

    def lose(self, reason: str, where: str, label: str = "") -> None:
        """Note a row that was meant to be learnt from, and cannot be."""
        self.add("dropped", reason, where)
        self.add("lost", reason, where)
        if label.strip():
            self["lost_labels"][label] = self["lost_labels"].get(label, 0) + 1

    def leave_out(self, reason: str, where: str) -> None:
        """Note a row that the file itself marks as no example."""
        self.add("dropped", reason, where)

    def lose_unlabelled(self, row: Row, label: str, *, has_text: bool) -> None:
        """Note a row that lacks its text or its label. A file in a folder such as `unsup` is meant to have no label."""
        if has_text and row.is_unlabelled:
            self.leave_out("with a blank label", row.where)
        else:
            self.lose("with a blank label" if has_text else "with a blank text", row.where, label)

    def merge(self, later: Mapping[str, Any]) -> None:
        self["rows"] += later["rows"]
        for label, count in later["lost_labels"].items():
            self["lost_labels"][label] = self["lost_labels"].get(label, 0) + count
        for fate in _FATES:
            for reason, note in later[fate].items():
                self._extend(fate, reason, note["count"], note["where"])

    def _extend(self, fate: str, reason: str, count: int, places: list[str]) -> None:
        note = self[fate].setdefault(reason, {"count": 0, "where": []})
        note["count"] += count
        note["where"] += places[: _PLACES_KEPT - len(note["where"])]


class Records:
    """These are the records of one cache file. They pickle as its path, so that workers map it and never copy it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        weakref.finalize(self, os.close, hold(path))
        self._table, self.notes = read_records(path)
        self._ids = self._table["ids"]
        self._marks = self._table["marks"]

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self.path,)

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        return self._ids[row].values.to_numpy(), self._marks[row].values.to_numpy()

    def text(self, row: int) -> str:
        return self._table["text"][row].as_py()

    def label(self, row: int) -> str:
        return self._table["label"][row].as_py()

    def extra(self, row: int) -> bytes:
        return self._table["extra"][row].as_py()

    def keys(self, kind: str) -> np.ndarray:
        """Return each record's key of a kind: copy, related or group."""
        return self._table[f"{kind}_key"].to_numpy()

    def groups(self, related: np.ndarray | None = None, *, are_copies: bool = False) -> np.ndarray:
        """Return a number for each record, which is equal for those that any chain of shared keys joins.

        `related` replaces the records' own related keys. Unless its examples `are_copies`, such a key that much of
        the file has is ignored: it is a fixed opening.
        """
        return find_groups(self, self.keys("related") if related is None else related, are_copies=are_copies)

    def all_marks(self) -> np.ndarray:
        """Return the marks of all records, end to end."""
        return np.concatenate([chunk.flatten().to_numpy() for chunk in self._marks.chunks])

    @cached_property
    def digests(self) -> np.ndarray:
        return self._table["digest"].to_numpy()

    @cached_property
    def follows(self) -> np.ndarray:
        return self._table["follows"].to_numpy()

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.concatenate([np.diff(chunk.offsets) for chunk in self._ids.chunks])

    def labels(self) -> tuple[list[str], np.ndarray]:
        """Return the distinct labels as typed, in the order of the file, and each row's index into them."""
        coded = self._table["label"].dictionary_encode().combine_chunks()
        return coded.dictionary.to_pylist(), coded.indices.to_numpy()

    def label_counts(self) -> Counter[str]:
        cells, rows = self.labels()
        return Counter(dict(zip(cells, np.bincount(rows).tolist(), strict=True)))

    def label_codes(self, codes: Mapping[str, int]) -> np.ndarray:
        """Return each row's code, given those of the labels as typed."""
        cells, rows = self.labels()
        return np.array([codes[cell] for cell in cells])[rows]


def as_batch(records: list[Record], groups: list[int]) -> pa.RecordBatch:
    columns = [list(column) for column in zip(*records, strict=True)] or [[] for _ in _SCHEMA]
    return pa.record_batch([*columns[:-1], groups], _SCHEMA)


def read_records(path: Path) -> tuple[pa.Table, dict[str, Any]]:
    """Return a file's records, mapped and not read, and its notes."""
    reader = pa.ipc.open_file(pa.memory_map(str(path)))
    last = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
    return reader.read_all(), json.loads(last.custom_metadata[b"notes"])


def write_records(path: Path, batches: Iterable[pa.RecordBatch], notes: Notes) -> None:
    """Write a file whole or not at all. The notes are read last, so making the batches may still add to them."""
    # The draft has a name of its own, since a network file system may not honour a lock between machines.
    draft = path.with_suffix(f".{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("wb") as file:
            with pa.ipc.new_file(file, _SCHEMA) as writer:
                for batch in filter(len, batches):
                    writer.write_batch(batch)
                writer.write_batch(as_batch([], []), {"notes": json.dumps(notes)})
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
