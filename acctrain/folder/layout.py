"""This module defines a run folder: where each file is, and what state the run is in."""

import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from acctrain.config.url import Url
from acctrain.errors import Refusal, UsageError
from acctrain.folder import atomic, lock
from acctrain.folder.history import Line, last_line, merge_recent
from acctrain.folder.result import Result, read_result, write_result
from acctrain.folder.store import Store

logger = logging.getLogger(__name__)

CHECKPOINT = re.compile(r"step-(\d+)")
SWEEP_FORMAT = "sweep_format"
"""This key tells acctrain's `sweep.json` from a user's file of that name."""
START_AFRESH = "To start afresh, choose another output_dir, or pass --resume false (resume=False in Python)."


class Limits(NamedTuple):
    """These limits say how long a job can wait for its folder."""

    seconds_left: Callable[[], float] = lambda: math.inf
    is_signalled: Callable[[], bool] = lambda: False
    hang_timeout: float = 600.0


class RunFolder:
    """This is a run folder on a disk. Its subclass in `acctrain.bucket.working_copy` keeps one in a bucket."""

    is_remote = False
    trusted = True
    """This says whether its pickles may be loaded. A job trusts a local folder that its own command names."""
    closing_seconds = 0.0
    """This many seconds are reserved for a job's last small writes."""

    def __init__(self, path: Path | str) -> None:
        self.shown: Path | Url = Path(path).expanduser()  # as the user gave it, for messages
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.recent_metrics = self.path / ".metrics.recent"
        self.result = self.path / "result.json"
        self.journal = self.path / "run.json"
        self.tables = self.path / "tables.json"
        self.model = self.path / "model"
        self.checkpoints = self.path / "checkpoints"
        self.trackers = self.path / "trackers"
        self.sweep = self.path / "sweep.json"
        self.trials = self.path / "trials"
        self.stop = self.path / "STOP"
        self.lock = self.path / ".lock"
        self.store = Store(self.checkpoints)

    def exists(self) -> bool:
        return self.path.exists()

    def holds_a_run(self) -> bool:
        return any(file.exists() for file in (self.lock, self.journal, self.result)) or self.holds_a_sweep()

    def has_run_records(self) -> bool:
        """Return whether acctrain wrote `run.json` or `result.json`. A user's file of that name does not count."""
        return "jobs" in self.read_journal() or self.read_result() is not None

    def holds_a_sweep(self) -> bool:
        values = atomic.read_json(self.sweep) if self.sweep.is_file() else None
        return isinstance(values, dict) and SWEEP_FORMAT in values

    def has_model(self) -> bool:
        return self.model.exists()

    def fetch_model(self) -> Path:
        """Return where `model/` is on this machine. Without one, the folder is taken for an export itself."""
        return self.model if self.model.is_dir() and not any(self.path.glob("*.safetensors")) else self.path

    def fetch_metrics(self) -> Path:
        """Return where all of `metrics.jsonl` is on this machine."""
        return self.metrics

    def last_metrics(self, step: int) -> Line | None:
        """Return the last line of `metrics.jsonl` that a job keeps if it goes on from `step`."""
        merge_recent(self.metrics, self.recent_metrics)
        return last_line(self.metrics, step)

    def sync_metrics(self) -> None:
        """Flush `metrics.jsonl` to the disk, so that no checkpoint or result outlasts its lines in a power cut."""
        with suppress(FileNotFoundError):
            atomic.sync(self.metrics)

    def is_running(self) -> bool:
        return lock.is_locked(self.lock)

    def status(self) -> str:
        """Return "running", "paused", "finished" or "failed", or "killed" for a job that left no result."""
        if self.is_running():
            return "running"
        result = self.read_result()
        return result.status if result else "killed"

    def read_result(self) -> Result | None:
        return read_result(self.result)

    def read_config(self) -> dict[str, Any]:
        return yaml.safe_load(self.config.read_bytes()) if self.config.exists() else {}

    def read_journal(self) -> dict[str, Any]:
        """Return the contents of `run.json`, which `acctrain.monitor.journal` writes."""
        return atomic.read_json(self.journal) or {}

    def request_stop(self) -> None:
        try:
            self.stop.touch()
        except OSError as error:
            raise UsageError(f"Cannot create {self.stop}: {error.strerror}. Send the job SIGTERM instead.") from None

    def clear_stop(self) -> None:
        self.stop.unlink(missing_ok=True)

    def record_failure(self, result: Result) -> None:
        write_result(self.result, result)

    # A disk has nothing to upload, and cannot be lost to another job.

    def prepare(self, keep: int, checkpoint_bytes: int, *, has_deadline: bool) -> None:
        """Get ready to upload checkpoints, just before training starts."""

    def upload_seconds(self, model_bytes: int) -> tuple[float, float]:
        """Return the seconds that it takes to upload a checkpoint, and those for the model."""
        return 0.0, 0.0

    def check(self) -> None:
        """Fail if the folder is no longer this job's."""

    def flush(self) -> None:
        """Wait until the newest checkpoint and the records have been uploaded, or fail."""

    def send_model(self) -> bool:
        """Wait until `model/` has been uploaded. Return False if there was no time."""
        return True

    @contextmanager
    def claimed(self, limits: Limits = Limits()) -> Iterator[None]:
        """Make the folder this job's alone, and tidy up after a killed one."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock.locked(self.lock, self.shown if self.is_remote else self.path))
                self._refuse_foreign_files()
                for path in (*self._contents(), self.checkpoints / "*"):
                    atomic.recover(path)
                for folder in (self.path, self.checkpoints):
                    if folder.exists():
                        atomic.staging(folder / "probe").write_text("writable")
                        atomic.staging(folder / "probe").unlink()
            except OSError as error:
                if self.is_remote:
                    raise Refusal(
                        f"Cannot write to the working copy {self.path}: {error.strerror}. Set XDG_CACHE_HOME to a "
                        "folder that has room for the checkpoints."
                    ) from None
                raise Refusal(
                    f"Cannot write to the run folder {self.shown}: {error.strerror}. Choose another output_dir."
                ) from None
            yield

    def set_aside(self, *, with_sweep: bool = True) -> None:
        """Move an earlier run out of the way of a fresh one, and `with_sweep` any sweep that it has won."""
        found = [path for path in self._contents(with_sweep=with_sweep) if path.exists()]
        if found:
            candidates = (self.path / f"previous-{number}" for number in count(1))
            archive = next(path for path in candidates if not path.exists())
            archive.mkdir()
            for path in found:
                path.rename(archive / path.name)
            logger.warning("Starting afresh. What the folder held is now in %s.", self.shown / archive.name)

    def _contents(self, *, with_sweep: bool = False) -> list[Path]:
        """Return the paths of the files and folders that a run writes, and `with_sweep` those of its sweep."""
        files = [self.config, self.metrics, self.recent_metrics, self.tables, self.trackers, self.journal]
        sweep = [self.trials, self.sweep] if with_sweep and self.holds_a_sweep() else []
        return [self.result, self.checkpoints, self.model, *files, *sweep]

    def _refuse_foreign_files(self) -> None:
        """Refuse a folder that holds no run, but holds files of the user's with the names of a run's files."""
        checkpoints = [path for path in self.checkpoints.glob("*") if CHECKPOINT.fullmatch(path.name)]
        if not self.has_run_records() and not checkpoints:
            for path in self._contents():
                if path.is_file() or any(path.glob("*")):
                    raise not_a_run(self.shown, path.name)


def not_a_run(folder: Path | Url, file: str) -> Refusal:
    return Refusal(f"{folder} is not a run folder, and training would replace its {file}. Choose another output_dir.")
