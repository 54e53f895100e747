"""This module keeps what a working copy has to remember from one job to the next."""

from pathlib import Path
from typing import Any

from acctrain.folder import atomic


class SyncState:
    """This class records which job last held a working copy, and whether the copy has more than the bucket."""

    def __init__(self, working_copy: Path) -> None:
        self._holder = working_copy / ".holder"
        self._lineage = working_copy / ".unsent"

    @property
    def has_unsent(self) -> bool:
        return self._lineage.exists()

    @property
    def holder(self) -> str:
        """Return the token of the last job's lease."""
        return self._holder.read_text() if self._holder.exists() else ""

    def hold(self, token: str) -> None:
        atomic.write_text(self._holder, token)

    def add(self, manifest: Any) -> None:
        """Record that the copy may be ahead of the bucket, and that its history includes this checkpoint."""
        with self._lineage.open("a") as file:
            print(_checksum(manifest), file=file)

    def has_checkpoint(self, manifest: Any) -> bool:
        """Return whether `add` has recorded the checkpoint of this manifest."""
        return _checksum(manifest) in self._lineage.read_text().split()

    def clear(self) -> None:
        self._lineage.unlink(missing_ok=True)


def _checksum(manifest: Any) -> str:
    return str(manifest.get("crc32") if isinstance(manifest, dict) else None)
