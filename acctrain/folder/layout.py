"""A run folder: where everything lies, and what state the run is in."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from acctrain.errors import Refusal, UsageError
from acctrain.folder import atomic, lock
from acctrain.folder.result import Result, read_result

logger = logging.getLogger(__name__)

CHECKPOINT = re.compile(r"step-(\d+)")
START_AFRESH = "To start afresh, choose another output_dir, or pass --resume false (resume=False in Python)."


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.shown = Path(path).expanduser()  # as the user gave it, for messages
        self.path = self.shown.absolute()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.result = self.path / "result.json"
        self.journal = self.path / "run.json"
        self.tables = self.path / "tables.json"
        self.model = self.path / "model"
        self.checkpoints = self.path / "checkpoints"
        self.trackers = self.path / "trackers"
        self.stop = self.path / "STOP"
        self.lock = self.path / ".lock"

    @staticmethod
    def existing(path: Path | str) -> "RunFolder":
        folder = RunFolder(path)
        if not any(file.exists() for file in (folder.lock, folder.journal, folder.result)):
            raise UsageError(f"{path} is not a run folder. Give the output_dir of a run, such as runs/digits.")
        return folder

    def status(self) -> str:
        """running, paused, finished, failed, or killed for a job that left no result."""
        if lock.is_locked(self.lock):
            return "running"
        result = self.read_result()
        return result.status if result else "killed"

    def read_result(self) -> Result | None:
        return read_result(self.result)

    def read_config(self) -> dict[str, Any]:
        return yaml.safe_load(self.config.read_bytes()) if self.config.exists() else {}

    def read_journal(self) -> dict[str, Any]:
        """`run.json`, as `acctrain.monitor.journal` writes it."""
        return atomic.read_json(self.journal) or {}

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder this job's alone, and tidy up after a killed one."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock.locked(self.lock))
                self._refuse_strangers()
                for path in (*self._contents(), self.checkpoints / "*"):
                    atomic.recover(path)
                for folder in (self.path, self.checkpoints):
                    if folder.exists():
                        atomic.staging(folder / "probe").write_text("writable")
                        atomic.staging(folder / "probe").unlink()
            except OSError as error:
                raise Refusal(
                    f"Cannot write to the run folder {self.shown}: {error.strerror}. Choose another output_dir."
                ) from None
            yield

    def set_aside(self) -> None:
        """Move an earlier run out of the way of a fresh one."""
        if found := [path for path in self._contents() if path.exists()]:
            home = next(path for number in count(1) if not (path := self.path / f"previous-{number}").exists())
            home.mkdir()
            for path in found:
                path.rename(home / path.name)
            logger.warning("Starting afresh. What the folder held is now in %s.", self.shown / home.name)

    def _contents(self) -> list[Path]:
        files = [self.config, self.metrics, self.tables, self.trackers, self.journal]
        return [self.result, self.checkpoints, self.model, *files]

    def _refuse_strangers(self) -> None:
        """A folder that holds no run may still hold files of the user's that have our names."""
        checkpoints = [path for path in self.checkpoints.glob("*") if CHECKPOINT.fullmatch(path.name)]
        if "jobs" not in self.read_journal() and not self.read_result() and not checkpoints:
            for path in self._contents():
                if path.is_file() or any(path.glob("*")):
                    raise Refusal(
                        f"{self.shown} is not a run folder, and training would replace its {path.name}. "
                        "Choose another output_dir."
                    )
