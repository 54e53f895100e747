"""Where checkpoints are kept."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from acctrain.folder import atomic


class Store:
    """Sets of files, by name. A set is there whole or not at all."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def list(self) -> list[str]:
        return [path.name for path in self._root.glob("[!.]*")]

    @contextmanager
    def put(self, name: str, *, commit: bool) -> Iterator[Path]:
        """A local folder to fill. Several ranks may put into one set; one of them, the last to leave, commits it."""
        if commit:
            with atomic.new_folder(self._root / name) as folder:
                yield folder
            self.committed(name)
        else:
            (folder := atomic.staging(self._root / name)).mkdir(parents=True, exist_ok=True)
            yield folder

    def committed(self, name: str) -> None:
        """For a store that has more to do then."""

    def get(self, name: str) -> Path:
        """A local folder that holds the files."""
        return self._root / name

    def read(self, name: str, file: str) -> Any:
        """One small JSON file of a set, without the others. None if it is missing or unreadable."""
        return atomic.read_json(self._root / name / file)

    def delete(self, name: str) -> None:
        atomic.remove_folder(self._root / name)

    def rename(self, name: str, new_name: str) -> None:
        (self._root / name).rename(self._root / new_name)
