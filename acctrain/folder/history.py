"""This module handles `metrics.jsonl`, which has a line for each logged step. A job touches only the file's end."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from acctrain.folder.atomic import to_json


class Line(NamedTuple):
    """A line holds one parsed row, and the byte offsets at which it starts and ends."""

    start: int
    end: int
    row: dict[str, Any]


class RecentLines(NamedTuple):
    """These are the lines that a bucket holds beside `metrics.jsonl`, since it cannot append to a file."""

    size: int
    """`metrics.jsonl` had this size when the lines were written."""
    next_size: int
    """It will have this size once a splice that is under way has arrived. The lines fit that file too."""
    keep: int
    """This many of that file's bytes come before the lines."""
    lines: bytes

    def encode(self) -> bytes:
        return b"%d %d %d\n%b" % self

    @staticmethod
    def decode(data: bytes | None, size: int) -> "RecentLines":
        """Return the lines in `data`, or none if they were written beside a file of another `size`."""
        header, _, lines = (data or b"").partition(b"\n")
        with suppress(ValueError):
            before, after, keep = map(int, header.split())
            if 0 <= keep <= size and size in (before, after):
                return RecentLines(size, size, keep, lines)
        return RecentLines(size, size, size, b"")


def read_history(path: Path, last_bytes: int | None = None) -> Iterator[dict[str, Any]]:
    """Yield the rows, or those in the `last_bytes`. A line that a kill cut short is skipped."""
    with suppress(FileNotFoundError), path.open("rb") as lines:
        lines.seek(max(path.stat().st_size - last_bytes, 0) if last_bytes else 0)
        yield from filter(None, map(_parse, lines))


def last_line(path: Path, step: float) -> Line | None:
    """Return the last whole line of `step` or of an earlier one. The steps rise, so it is found by bisection."""
    if not path.exists() or not path.stat().st_size:
        return None
    with path.open("rb") as file:
        found = None
        low, high = 0, path.stat().st_size
        while low < high:
            middle = (low + high) // 2
            line = _first_line_from(file, middle)
            if line and line.row["step"] <= step:
                found = line
                low = line.end
            else:
                high = middle
        return found


def merge_recent(path: Path, recent: Path) -> None:
    """Merge the recent lines into the metrics file of a run that was copied out of a bucket."""
    if recent.exists():
        with path.open("ab") as file:
            newest = RecentLines.decode(recent.read_bytes(), file.tell())
            file.truncate(newest.keep)
            file.write(newest.lines)
        recent.unlink()


class History:
    """This class appends rows. Values for the last line's step are merged into it, so that no step appears twice."""

    def __init__(self, path: Path, last: Line | None) -> None:
        """Open the file, and drop all that follows its `last` line."""
        self._last = last or Line(0, 0, {})
        self._file = path.open("ab")
        self._file.truncate(self._last.end)

    def write(self, row: dict[str, Any]) -> None:
        start = self._last.end
        if row["step"] == self._last.row.get("step"):
            start = self._last.start
            row = self._last.row | row
            self._file.truncate(start)
        written = self._file.write(to_json(row).encode() + b"\n")
        self._last = Line(start, start + written, row)
        self._file.flush()

    def restore(self, rows: Iterable[dict[str, Any]]) -> None:
        """Write what the file lacks of `rows`, which were the last to be logged. What it holds stays as it is."""
        held = self._last.row
        last_step = held.get("step", -1)
        for row in rows:
            if row["step"] > last_step:
                self.write(row)
            elif row["step"] == last_step and row.keys() - held.keys():
                self.write(row | held)

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported by `write`
            self._file.close()


def _first_line_from(file: BinaryIO, offset: int) -> Line | None:
    """Return the first whole line that starts at `offset` or later."""
    file.seek(max(offset - 1, 0))
    if offset:
        file.readline()
    while text := file.readline():
        if text.endswith(b"\n") and (row := _parse(text)):
            return Line(file.tell() - len(text), file.tell(), row)
    return None


def _parse(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        row = json.loads(line)
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            return row
    return None
