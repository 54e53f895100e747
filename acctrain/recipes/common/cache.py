"""Files as tokens or pixels, written once to the user's cache folder and then memory-mapped by every process."""

import hashlib
import json
import logging
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from filelock import FileLock

from acctrain import UsageError, files
from acctrain.errors import collecting_warnings
from acctrain.recipes.common.cache_limit import hold, prune, size_limit

log = logging.getLogger(__name__)
T = TypeVar("T")

_SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.int32()),
        "marks": pa.list_(pa.uint8()),
        "digest": pa.uint64(),
        "label": pa.string(),
        "text": pa.string(),
        "follows": pa.bool_(),
        "extra": pa.large_binary(),
    }
)
_LAYOUT = 3  # raise it when a file would be written otherwise from the same key
_PLACES_KEPT, _PLACES_SHOWN = 100, 5


class Record(NamedTuple):
    """One example in the cache."""

    ids: Sequence[int] | np.ndarray
    marks: Sequence[int] | np.ndarray
    digest: int
    """Equal for examples with the same input."""
    label: str = ""
    text: str = ""
    follows: bool = False
    """Whether it comes from the same conversation or text as the one before."""
    extra: bytes = b""
    """Whatever else its recipe keeps, such as a picture's pixels."""


class Notes(dict[str, Any]):
    """How many rows were read, and which were dropped, truncated or otherwise noted. It is stored with the records."""

    def __init__(self) -> None:
        super().__init__(rows=0, dropped={}, truncated={}, found={})

    def add(self, fate: str, reason: str, where: str) -> None:
        note = self[fate].setdefault(reason, {"count": 0, "where": []})
        note["count"] += 1
        if note["count"] <= _PLACES_KEPT:
            note["where"].append(where)


def digest_of(*parts: Any) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest())


def in_chunks(items: Iterable[T], characters: Callable[[T], int]) -> Iterator[list[T]]:
    """Lists long enough for a tokenizer to use its threads, and short enough to keep its memory flat."""
    chunk: list[T] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += characters(item)
        if len(chunk) == 1024 or size > 500_000:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class Records:
    """A cache file. It pickles as its path, so that workers map it and never copy it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        weakref.finalize(self, os.close, hold(path))
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        self._table = reader.read_all()
        self._ids, self._marks = self._table["ids"], self._table["marks"]
        last = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
        self.notes: dict[str, Any] = json.loads(last.custom_metadata[b"notes"])

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self.path,)

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        return self._ids[row].values.to_numpy(), self._marks[row].values.to_numpy()

    def text(self, row: int) -> str:
        return self._table["text"][row].as_py()

    def extra(self, row: int) -> bytes:
        return self._table["extra"][row].as_py()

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
        """The distinct labels as typed, and each row's index into them."""
        coded = self._table["label"].dictionary_encode().combine_chunks()
        return coded.dictionary.to_pylist(), coded.indices.to_numpy()

    def label_counts(self) -> Counter[str]:
        cells, rows = self.labels()
        return Counter(dict(zip(cells, np.bincount(rows).tolist(), strict=True)))

    def label_codes(self, codes: Mapping[str, int]) -> np.ndarray:
        """For each row, given those of the labels as typed."""
        cells, rows = self.labels()
        return np.array([codes[cell] for cell in cells])[rows]


def cached_records(key: Any, encode: Callable[[Notes], Iterable[list[Record]]]) -> Records:
    """The records that `encode` makes, from the cache if `key` was seen before. Either way, its notes are logged."""
    hub_home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = Path(hub_home, "acctrain").expanduser().absolute()
    path = folder / f"{hashlib.sha256(json.dumps([_LAYOUT, key]).encode()).hexdigest()[:32]}.arrow"
    limit = size_limit()
    try:
        if (records := _open(path)) is not None:
            for warning in records.notes["reader"]:
                log.warning(warning)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if _open(path) is None:  # Another job may have written it while this one waited.
                    _write(path, encode)
                records = Records(path)
            prune(folder, limit)
    except OSError as error:
        raise UsageError(
            f"Cannot cache the prepared data in {folder}: {error}. Set HF_HOME to a writable folder with room."
        ) from error
    for fate in ("dropped", "truncated", "found"):
        for reason, note in records.notes[fate].items():
            count, places = note["count"], "; ".join(note["where"][:_PLACES_SHOWN])
            rest = f"; and {count - _PLACES_SHOWN:,} more" if count > _PLACES_SHOWN else ""
            log.warning(f"{fate.capitalize()} {count:,} row{'s' * (count > 1)} {reason}: {places}{rest}.")
    return records


def _open(path: Path) -> Records | None:
    try:
        return Records(path)
    except (FileNotFoundError, pa.ArrowInvalid):
        return None


def _write(path: Path, encode: Callable[[Notes], Iterable[list[Record]]]) -> None:
    # A name of its own, since a network file system may not honour the lock between machines.
    draft = path.with_suffix(f".{os.urandom(4).hex()}.tmp")
    notes = Notes()
    # The reader warns as it goes, and a later job that finds the cache reads nothing.
    try:
        with collecting_warnings(files.__name__) as warnings, draft.open("wb") as file:
            with pa.ipc.new_file(file, _SCHEMA) as writer:
                for records in filter(None, encode(notes)):
                    writer.write_batch(pa.record_batch(list(map(list, zip(*records, strict=True))), _SCHEMA))
                notes["reader"] = warnings
                writer.write_batch(pa.RecordBatch.from_pylist([], _SCHEMA), {"notes": json.dumps(notes)})
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
