"""`metrics.jsonl`: one line for each logged step. A job reads and writes only its end, however long it has grown."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from acctrain.folder.atomic import to_json


class Line(NamedTuple):
    start: int
    end: int
    row: dict[str, Any]


class Recent(NamedTuple):
    """Lines that a bucket holds beside `metrics.jsonl`, since it cannot append to a file."""

    size: int
    """That of the file that they belong to."""
    next_size: int
    """The file's size once a splice that is under way has arrived. They belong to that file too."""
    keep: int
    """How many of its bytes come before them."""
    lines: bytes

    def encode(self) -> bytes:
        return b"%d %d %d\n%b" % self

    @staticmethod
    def decode(data: bytes | None, size: int) -> "Recent":
        """Return the lines in `data`, or none if they were written beside a file of another `size`."""
        header, _, lines = (data or b"").partition(b"\n")
        with suppress(ValueError):
            before, after, keep = map(int, header.split())
            if 0 <= keep <= size and size in (before, after):
                return Recent(size, size, keep, lines)
        return Recent(size, size, size, b"")


def read_history(path: Path, last_bytes: int | None = None) -> Iterator[dict[str, Any]]:
    """Yield the whole lines. A line that a kill cut short is passed over."""
    with suppress(FileNotFoundError), path.open("rb") as lines:
        lines.seek(max(path.stat().st_size - last_bytes, 0) if last_bytes else 0)
        yield from filter(None, map(_parse, lines))


def last_line(path: Path, step: float) -> Line | None:
    """Return the last whole line of `step` or of an earlier one. The steps rise, so it is found by bisection."""
    if not path.exists() or not path.stat().st_size:
        return None
    with path.open("rb") as file:
        found, low, high = None, 0, path.stat().st_size
        while low < high:
            middle = (low + high) // 2
            line = _first_line_from(file, middle)
            if line and line.row["step"] <= step:
                found, low = line, line.end
            else:
                high = middle
        return found


def take_in_recent(path: Path, recent: Path) -> None:
    """Complete the file of a run that was copied out of a bucket."""
    if recent.exists():
        with path.open("ab") as file:
            newest = Recent.decode(recent.read_bytes(), file.tell())
            file.truncate(newest.keep)
            file.write(newest.lines)
        recent.unlink()


class History:
    """Appends rows. Values for the step of the last line join that line, so that no step stands twice."""

    def __init__(self, path: Path, last: Line | None) -> None:
        """Open the file, and drop all that follows its `last` line."""
        self._last = last or Line(0, 0, {})
        self._file = path.open("ab")
        self._file.truncate(self._last.end)

    def write(self, row: dict[str, Any]) -> None:
        start = self._last.end
        if row["step"] == self._last.row.get("step"):
            start, row = self._last.start, self._last.row | row
            self._file.truncate(start)
        written = self._file.write(to_json(row).encode() + b"\n")
        self._last = Line(start, start + written, row)
        self._file.flush()

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported by `write`
            self._file.close()


def _first_line_from(file: BinaryIO, place: int) -> Line | None:
    """Return the first whole line that starts at `place` or later."""
    file.seek(max(place - 1, 0))
    if place:
        file.readline()
    while text := file.readline():
        if text.endswith(b"\n") and (row := _parse(text)):
            return Line(file.tell() - len(text), file.tell(), row)
    return None


def _parse(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
            return row
    return None
