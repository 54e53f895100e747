"""This module passes a run's progress on to `metrics.jsonl`, the trackers, `run.json` and the console."""

import json
import math
from collections import deque
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

from acctrain.config.recipes import recipe_name
from acctrain.deadline.progress import Mark
from acctrain.deadline.scheduler import Scheduler
from acctrain.folder.atomic import to_json
from acctrain.folder.history import History
from acctrain.folder.layout import RunFolder
from acctrain.metrics import Totals, Update
from acctrain.monitor.console import ProgressDisplay, format_metrics, say
from acctrain.monitor.journal import Journal
from acctrain.monitor.trackers import start_tracker
from acctrain.stopwatch import Stopwatch
from acctrain.update.state import TrainState

_DISPLAY_SECONDS = 0.2
_JOURNAL_SECONDS = 2.0


class Monitor:
    """This is the monitor of every rank but 0. It writes nothing, but keeps count in case it has to save for rank 0."""

    _SAVED_LINES = 500  # A checkpoint holds the log's last lines, since rank 0 may have died before it wrote them.

    def __init__(self, state: TrainState, scheduler: Scheduler, findings: Callable[[], dict[str, list[int]]]) -> None:
        """Start counting. `findings` gives the slow ranks and skipped examples."""
        self._scheduler = scheduler
        self._progress = scheduler.progress
        self._skips = state.skips
        self._findings = findings
        self.trained_seconds = 0.0  # the seconds that the run's updates have taken
        self.evaluating = Stopwatch()
        self.saving = Stopwatch()
        self.train_metrics: dict[str, float] = {}
        self._lr: float | None = None
        self._logged = Mark()  # when the last regular line was logged
        self._window = Totals()  # the training metrics since then
        self._last_lines: deque[dict[str, Any]] = deque(maxlen=self._SAVED_LINES)

    def state_dict(self) -> dict[str, Any]:
        return {
            "run/logged": self._logged,
            "run/window": self._window,
            "run/train_metrics": self.train_metrics,
            "run/trained_seconds": self.trained_seconds,
            "last lines": to_json(list(self._last_lines)),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._logged = Mark(*saved["run/logged"])
        self._window = Totals(saved["run/window"])
        self.train_metrics = saved["run/train_metrics"]
        self.trained_seconds = saved["run/trained_seconds"] or self.trained_seconds
        self._last_lines.extend(json.loads(saved["last lines"]))

    def trained(self, seconds: float, loading: float, waiting: float) -> None: ...

    def updated(self, update: Update, seconds: float, reading: float) -> None:
        """Count an update, and log if that is due. `reading` is the time that a stream's next batch took."""
        self._lr = update.lr
        self.trained_seconds += seconds + reading
        if not math.isnan(update.grad_norm):
            self._window.add(update.totals)
            self._window.add({"grad_norm": (update.grad_norm, 1), "examples_per_second": (update.examples, seconds)})
        self._scheduler.tick()
        if self._progress.is_due(self._scheduler.plan.log_every, self._logged):
            self.log_training()
            self._progress.note_logged_loss(self.train_metrics.get("train/loss", 0.0))
            self._logged = self._progress.mark
            self._window = Totals()

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        self.log(metrics)

    def saved(self, checkpoint: str) -> None: ...

    def log(self, values: Mapping[str, Any]) -> None:
        """Add `values` to the current step's line."""
        self._scheduler.tick()
        lr_entry = {} if self._lr is None else {"lr": self._lr}
        row = {"step": self._progress.step, "elapsed": round(self._progress.elapsed, 3), **lr_entry, **values}
        if self._last_lines and self._last_lines[-1]["step"] == row["step"]:
            self._last_lines[-1] = self._last_lines[-1] | row
        else:
            self._last_lines.append(row)
        self._publish(row)

    def log_training(self) -> None:
        """Log the means since the last regular line, if this job has made an update since."""
        if self._lr is not None and self._progress.step != self._logged.steps:
            means = self._window.means("train/")
            speed = {"examples_per_second": means.pop("train/examples_per_second")} if means else {}
            counts = {
                "train/skipped": self._skips.total,
                "train/skipped_examples": len(self._findings()["skipped_examples"]),
            }
            self.train_metrics = means | {name: count for name, count in counts.items() if count}
            self.log(self.train_metrics | speed)

    def stopped(self, stop_reason: str) -> None: ...

    def close(self) -> None: ...

    def _publish(self, row: dict[str, Any]) -> None: ...


class MainMonitor(Monitor):
    """This is rank 0's monitor, which writes the metrics and the journal, and shows the progress."""

    _SAVED_LINES = 1  # The file is flushed with each checkpoint, but a kill may cut its last line as that is rewritten.

    def __init__(
        self,
        state: TrainState,
        scheduler: Scheduler,
        folder: RunFolder,
        settings: dict[str, Any],
        saved: Mapping[str, Any] | None,
        findings: Callable[[], dict[str, list[int]]],
    ) -> None:
        """Open the run's logs."""
        super().__init__(state, scheduler, findings)
        group = state.group
        progress = scheduler.progress
        job = {
            "start_step": progress.step,
            "start_elapsed": progress.elapsed - scheduler.clock.now(),
            "num_processes": group.size,
            "device": group.device.type,
            "precision": state.precision,
            "launchers": scheduler.clock.launchers,
        }
        earlier = folder.read_journal() if saved else {}
        self._journal = Journal(folder, earlier, job)
        # `load_state_dict` replaces this estimate, unless the checkpoint has no such count.
        self.trained_seconds = sum(earlier.get("seconds", {}).get(name, 0.0) for name in ("data", "compute", "waiting"))
        name = recipe_name(state.recipe)
        run_id = self._journal.values["id"]
        self._training = 0.0
        self._loading = 0.0
        self._waiting = 0.0
        self._displayed = self._journaled = monotonic()
        self._write_journal()  # before any other file, since it marks the folder as a run's
        self._history = History(folder.metrics, folder.last_metrics(progress.step if saved else -1))
        self._own_trackers = [
            start_tracker(tracker, name, folder.trackers, run_id, progress.step, settings)
            for tracker in state.config.log_with or ()
        ]
        self._trackers = [*self._own_trackers, *group.accelerator.trackers]
        self._display = ProgressDisplay(scheduler.plan.steps)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        super().load_state_dict(saved)
        self._history.restore(json.loads(saved["last lines"]))

    def trained(self, seconds: float, loading: float, waiting: float) -> None:
        """Add up the `seconds` of training, of which `loading` went to data, and `waiting` to other ranks."""
        self._training += seconds
        self._loading += loading
        self._waiting += waiting

    def updated(self, update: Update, seconds: float, reading: float) -> None:
        progress = self._progress
        super().updated(update, seconds, reading)
        now = monotonic()
        if now - self._displayed > _DISPLAY_SECONDS:
            self._displayed = now
            latest = self.train_metrics or self._window.means("train/")
            self._display.show(progress.step, self._scheduler.fraction_done, self._scheduler.seconds_left(), latest)
            if now - self._journaled > _JOURNAL_SECONDS:
                self._write_journal()

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        super().evaluated(metrics)
        say(f"step {self._progress.step}  {format_metrics(metrics)}")

    def saved(self, checkpoint: str) -> None:
        self._write_journal(checkpoint=checkpoint)

    def stopped(self, stop_reason: str) -> None:
        self._display.close()
        self._write_journal(stop_reason, elapsed=self._progress.elapsed + self._scheduler.costs.exit, seconds_left=None)

    def close(self) -> None:
        self._display.close()
        self._history.close()
        for tracker in self._own_trackers:
            tracker.finish()

    def _publish(self, row: dict[str, Any]) -> None:
        self._history.write(row)
        for tracker in self._trackers:
            tracker.log({name: row[name] for name in row if name not in ("step", "elapsed")}, step=row["step"])

    def _write_journal(self, stop_reason: str | None = None, **values: Any) -> None:
        progress = self._progress
        scheduler = self._scheduler
        self._journaled = monotonic()
        seconds = {
            "startup": scheduler.plan.startup,
            "data": self._loading,
            "compute": self._training - self._loading - self._waiting,
            "waiting": self._waiting,
            "evaluation": self.evaluating.total,
            "saving": self.saving.total,
        }
        current = {
            "step": progress.step,
            "progress": scheduler.fraction_done,
            "elapsed": progress.elapsed,
            "seconds_left": scheduler.seconds_left(),
            "trained_seconds": round(self.trained_seconds, 3),
            **self._findings(),
            "costs": scheduler.costs.timed,
        }
        self._journal.write(seconds, stop_reason, **(current | values))
