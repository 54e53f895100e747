"""`metrics.jsonl`: one line for each logged step."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from acctrain.folder.atomic import to_json, write_text


def read_history(path: Path, last_bytes: int | None = None) -> Iterator[dict[str, Any]]:
    """The whole lines. A line that a kill cut short is passed over."""
    with suppress(FileNotFoundError), path.open("rb") as lines:
        lines.seek(max(path.stat().st_size - last_bytes, 0) if last_bytes else 0)
        for line in lines:
            with suppress(ValueError):
                if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
                    yield row


class History:
    """Appends rows. Values for the step of the last line join that line, so that no step stands twice."""

    def __init__(self, path: Path, step: int | None) -> None:
        """Open the file for a run that goes on from `step`, or starts afresh at None. Later rows are dropped."""
        rows = [row for row in read_history(path) if step is not None and row["step"] <= step]
        lines = [to_json(row) + "\n" for row in rows]
        write_text(path, "".join(lines))
        self._file = path.open("ab")
        self._last = rows[-1] if rows else {}
        self._last_start = sum(map(len, lines[:-1]))

    def write(self, row: dict[str, Any]) -> None:
        if row["step"] == self._last.get("step"):
            self._file.truncate(self._last_start)
            self._file.seek(self._last_start)
            row = self._last | row
        self._last, self._last_start = row, self._file.tell()
        self._file.write(to_json(row).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported by `write`
            self._file.close()
