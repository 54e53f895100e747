"""Turn a table into records, a block of rows at a time, on all cores, and in as many jobs as it takes.

Each block becomes a file that is named by the block's content. So a later job passes over the blocks that are done,
and a file that changes meanwhile cannot spoil them.
"""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from operator import itemgetter
from pathlib import Path
from time import monotonic, sleep
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import xxhash

from acctrain import files
from acctrain.deadline.kept_work import note_kept_work
from acctrain.errors import collecting_warnings, silenced
from acctrain.files.fields import Field
from acctrain.files.prepared.groups import group_key
from acctrain.files.prepared.records import Notes, Record, as_batch, read_records, write_records
from acctrain.files.table import Table
from acctrain.launching.cpu import usable_cores
from acctrain.launching.fork import can_isolate_forks, in_the_background
from acctrain.monitor.console import ProgressDisplay

T = TypeVar("T")

_BLOCK_CHARACTERS = 500_000
_SECONDS_ALONE = 1.0  # Most files are done by then, and are not worth a fork.
_MOST_PROCESSES = 16  # Each one parses all the blocks.
_PATIENCE = 5.0  # seconds, for a helper that may have died
_POLL_SECONDS = 0.02


class Encoder(NamedTuple):
    """An encoder says how a table's rows become records."""

    encode: Callable[[list[Any], Notes], Iterable[Record]]
    """This maps a block of rows to their records. The result must not depend on earlier calls."""
    items: Callable[[], Iterator[Any]] | None = None
    """This yields what to encode in place of the table's rows."""
    block_rows: int = 1024
    bytes_a_character: int = 1
    """So many bytes of a row are as much work as one character of text. Rows of pictures are large and cheap."""
    has_threads: bool = False
    """This says whether it uses all cores by itself."""

    @staticmethod
    def in_chunks(items: Iterable[T], characters: Callable[[T], int], most: int = 1024) -> Iterator[list[T]]:
        """Yield lists long enough for a tokenizer to use its threads, and short enough to keep its memory flat."""
        chunk: list[T] = []
        size = 0
        for item in items:
            chunk.append(item)
            size += characters(item)
            if len(chunk) == most or size > _BLOCK_CHARACTERS:
                yield chunk
                chunk = []
                size = 0
        if chunk:
            yield chunk


class _Block(NamedTuple):
    """A block is some rows, and the file that their records go to."""

    path: Path
    rows: list[Any]


def encode_table(table: Table, encoder: Encoder, group: Field | None, path: Path) -> None:
    """Write a table's records to `path`. `group` is the column of the rows that are held out together."""
    notes = Notes()
    # The reader warns as it goes, and a later job that finds the cache reads nothing.
    with collecting_warnings(files.__name__) as notes["reader"], _without_collecting():
        parts = _Blocks(table, encoder, group, path).write_all()
    table.check_unchanged()

    def batches() -> Iterator[pa.RecordBatch]:
        for part in parts:
            records, own_notes = read_records(part)
            notes.merge(own_notes)
            yield from records.to_batches()

    write_records(path, batches(), notes)
    for draft in [*path.parent.glob(f"{path.stem}.*.part")]:
        draft.unlink(missing_ok=True)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the collector of cycles, whose passes over all that torch has imported take a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Blocks:
    """This writes the blocks of one table, in this process and in its forks."""

    def __init__(self, table: Table, encoder: Encoder, group: Field | None, path: Path) -> None:
        self._table = table
        self._encoder = encoder
        self._group = group
        self._path = path
        self._processes = 1 if encoder.has_threads or not can_isolate_forks() else min(usable_cores(), _MOST_PROCESSES)
        self._slowest = 0.0

    def write_all(self) -> list[Path]:
        """Return the blocks' files in order. Helpers take some, and whatever they fail at is done here."""
        with ExitStack() as helpers:
            parts = self._write_own_share(helpers)
            missing = self._wait_for(parts)
        if missing:
            with silenced(files.__name__):
                parts = [self._write(block) for block in self._blocks()]
        return parts

    def _write_own_share(self, helpers: ExitStack) -> list[Path]:
        total = None if self._encoder.items else self._table.survey.size
        parts: list[Path] = []
        unseen: dict[Path, int] = {}  # the blocks that were not done at the last look, with their rows
        blocks = enumerate(self._blocks())
        start = monotonic()
        sharers = 1
        done = 0
        with closing(ProgressDisplay()) as display:
            for number, block in blocks:
                parts.append(block.path)
                unseen[block.path] = len(block.rows)
                if number % sharers or block.path.exists():
                    continue
                self._write(block)
                done += sum(unseen.pop(path) for path in list(unseen) if path.exists())
                status = f"{done:,} of {total:,} rows" if total else f"{done:,} pieces"
                if number or done != total:  # A file of one block does not explain a job without a step.
                    note_kept_work(f"{status} of {self._table.name} are prepared")
                display.show_text(done / total if total else 0.0, f"preparing {self._table.name}: {status}")
                if sharers < self._processes and monotonic() - start > _SECONDS_ALONE and done != total:
                    sharers = self._processes
                    for share in range(1, sharers):
                        helpers.enter_context(in_the_background(partial(self._write_share, blocks, share)))
        return parts

    def _write_share(self, blocks: Iterator[tuple[int, _Block]], share: int) -> None:
        """In a fork, read on from where the parent has got to."""
        for number, block in blocks:
            if number % self._processes == share:
                self._write(block)

    def _wait_for(self, parts: list[Path]) -> list[Path]:
        """Return the files that are still missing once no more arrive."""
        missing = [path for path in parts if not path.exists()]
        since = monotonic()
        while missing and monotonic() - since < _PATIENCE + 2 * self._slowest:
            sleep(_POLL_SECONDS)
            if len(left := [path for path in missing if not path.exists()]) < len(missing):
                missing = left
                since = monotonic()
        return missing

    def _blocks(self) -> Iterator[_Block]:
        def measured(row: Any) -> tuple[Any, int, bytes]:
            spelt = repr(row).encode()
            return row, len(spelt) // self._encoder.bytes_a_character, xxhash.xxh3_64_digest(spelt)

        items = map(measured, (self._encoder.items or self._table.rows)())
        for number, chunk in enumerate(Encoder.in_chunks(items, itemgetter(1), self._encoder.block_rows)):
            rows, _, digests = zip(*chunk, strict=True)
            content = xxhash.xxh3_64_hexdigest(b"".join(digests))
            yield _Block(self._path.with_suffix(f".{number}-{content}.part"), list(rows))

    def _write(self, block: _Block) -> Path:
        if not block.path.exists():
            start = monotonic()
            notes = Notes()
            notes["rows"] = len(block.rows)
            records = list(self._encoder.encode(block.rows, notes))
            groups = [group_key(self._group, record.row) if self._group and record.row else 0 for record in records]
            write_records(block.path, [as_batch(records, groups)], notes)
            del records
            gc.collect(0)  # A chat template does leave cycles behind.
            self._slowest = max(self._slowest, monotonic() - start)
        return block.path
