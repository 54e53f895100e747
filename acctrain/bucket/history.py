"""This module keeps `metrics.jsonl` in a bucket, at a cost that does not grow with the file.

The working copy holds only the end of a long file. New lines go to a small file beside it in the bucket, and are
spliced onto it inside the store once a checkpoint covers them.
"""

import threading
from pathlib import Path

from acctrain.bucket.client import Bucket, Watch
from acctrain.folder import atomic
from acctrain.folder.history import Line, RecentLines, last_line
from acctrain.folder.layout import RunFolder

_SMALL_FILE_BYTES = 1 << 18  # a file of up to this size is simply sent and fetched whole


class RemoteHistory:
    """This class syncs `metrics.jsonl` with a bucket. The upload thread sends, and the main thread fetches.

    Offsets count bytes from the start of the whole file. A line is settled once the bucket's file is known to hold it.
    """

    def __init__(self, folder: RunFolder, timeout: float) -> None:
        self._path = folder.metrics
        self._recent_name = folder.recent_metrics.name
        self._timeout = timeout
        self._start_file = folder.path / ".metrics.start"
        self._start: int = atomic.read_json(self._start_file) or 0  # where the working copy begins
        self._settled = self._start  # up to where the bucket's file is known to be right
        self._has_recent = True  # whether the bucket may hold recent lines
        self._rewinds = 0
        self._lock = threading.Lock()

    def fetch_end(self, bucket: Bucket, names: set[str], watch: Watch) -> None:
        """Make the working copy the end of what the bucket holds, given the `names` at its top."""
        self._has_recent = self._recent_name in names
        size = bucket.size(self._path.name, watch) if self._path.name in names else 0
        data = bucket.read(self._recent_name, watch, self._timeout) if self._has_recent else None
        recent = RecentLines.decode(data, size)
        self._settled = recent.keep
        self._replace(recent.keep, recent.lines)
        self._extend(bucket, _SMALL_FILE_BYTES, watch)

    def fetch_all(self, bucket: Bucket, watch: Watch) -> None:
        self._extend(bucket, self._start, watch)

    def rewind(self, bucket: Bucket, step: int, watch: Watch) -> Line | None:
        """Return the last line that a job keeps if it goes on from `step`, fetching as far back as that takes."""
        line = last_line(self._path, step)
        while not line and self._start:
            self._extend(bucket, max(len(_read_from(self._path, 0)), _SMALL_FILE_BYTES), watch)
            line = last_line(self._path, step)
        with self._lock:
            self._settled = min(self._settled, self._start + (line.start if line else 0))
            self._rewinds += 1
        return line

    def send(self, bucket: Bucket, watch: Watch) -> None:
        """Send all the lines that are not settled."""
        with self._lock:
            is_short = not self._start and self._path.stat().st_size <= _SMALL_FILE_BYTES
            if is_short:
                self._settled = 0
            keep = self._settled
            lines = _read_from(self._path, keep - self._start)
        if is_short:
            bucket.write(self._path.name, lines, watch, self._timeout)
            self._drop_recent(bucket, watch)
        else:
            self._write_recent(bucket, keep, lines, watch)

    def settle(self, bucket: Bucket, step: int, watch: Watch, *, final: bool) -> None:
        """Splice on the lines that the checkpoint of `step` covers. Unless `final`, wait until they are many."""
        with self._lock:
            # Until the job ends, an evaluation may still be merged into the line of `step`.
            line = last_line(self._path, step if final else step - 1)
            keep = self._settled
            rewinds = self._rewinds
            count = self._start + line.end - keep if line else 0
            if not self._has_recent or count < (0 if final else _SMALL_FILE_BYTES):
                return
            lines = _read_from(self._path, keep - self._start)
        if count < len(lines):  # A kill right after the splice must not lose the others.
            self._write_recent(bucket, keep, lines, watch, next_size=keep + count)
        bucket.splice(self._path.name, keep, lines[:count], watch, self._timeout)
        with self._lock:
            if rewinds == self._rewinds:
                self._settled = keep + count
        if final and count == len(lines):
            self._drop_recent(bucket, watch)
        else:
            self.send(bucket, watch)

    def _write_recent(self, bucket: Bucket, keep: int, lines: bytes, watch: Watch, next_size: int = -1) -> None:
        self._has_recent = True
        recent = RecentLines(bucket.size(self._path.name, watch), next_size, keep, lines)
        bucket.write(self._recent_name, recent.encode(), watch, self._timeout)

    def _drop_recent(self, bucket: Bucket, watch: Watch) -> None:
        if self._has_recent:
            bucket.delete([self._recent_name], watch)
            self._has_recent = False

    def _extend(self, bucket: Bucket, count: int, watch: Watch) -> None:
        """Fetch up to `count` more bytes from before the start of the working copy."""
        start = max(self._start - count, 0)
        if start < self._start:
            earlier = bucket.read_part(self._path.name, start, self._start, watch, self._timeout)
            self._replace(start, earlier + _read_from(self._path, 0))

    def _replace(self, start: int, lines: bytes) -> None:
        """Replace the working copy with `lines`, which begin at the offset `start`."""
        with self._lock:
            self._path.unlink(missing_ok=True)
            atomic.write_json(self._start_file, start)
            self._start = start
            if lines:
                self._path.write_bytes(lines)


def _read_from(path: Path, offset: int) -> bytes:
    if not path.exists():
        return b""
    with path.open("rb") as file:
        file.seek(offset)
        return file.read()
