"""This module keeps checkpoints in a folder on a disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from acctrain.folder import atomic


class Store:
    """A store holds named sets of files. A set is there whole or not at all."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def list(self) -> list[str]:
        return [path.name for path in self._root.glob("[!.]*")]

    @contextmanager
    def put(self, name: str, *, commit: bool) -> Iterator[Path]:
        """Yield a local folder to fill. Several ranks may put into one set, and the last to leave must commit it."""
        if commit:
            with atomic.new_folder(self._root / name) as folder:
                yield folder
            self.committed(name)
        else:
            folder = atomic.staging(self._root / name)
            folder.mkdir(parents=True, exist_ok=True)
            yield folder

    def committed(self, name: str) -> None:
        """Do nothing after a commit. A store that uploads its sets overrides this."""

    def get(self, name: str) -> Path:
        """Return a local folder that holds the set's files."""
        return self._root / name

    def read(self, name: str, file: str) -> Any:
        """Return one small JSON file of a set, without fetching the others, or None if it is missing or unreadable."""
        return atomic.read_json(self._root / name / file)

    def delete(self, name: str) -> None:
        atomic.remove_folder(self._root / name)

    def rename(self, name: str, new_name: str) -> None:
        (self._root / name).rename(self._root / new_name)
