"""Passing a run's progress on: to `metrics.jsonl`, trackers, `run.json` and the console."""

import math
from collections.abc import Mapping
from time import monotonic
from typing import Any

import torch

from acctrain.core.data import size_of
from acctrain.core.metrics import Totals
from acctrain.core.state import RunState
from acctrain.core.stopping import is_due
from acctrain.core.stopwatch import Stopwatch
from acctrain.folder.history import History
from acctrain.folder.run import RunFolder
from acctrain.monitoring.console import ProgressDisplay, format_metrics, say, say_table
from acctrain.monitoring.journal import Journal
from acctrain.monitoring.trackers import start_tracker
from acctrain.runtime.team import Team
from acctrain.settings.recipes import recipe_name
from acctrain.settings.units import format_duration
from acctrain.training.learner import Learner
from acctrain.training.pacer import Pacer
from acctrain.training.update import Update

_DISPLAY_SECONDS = 0.2
_JOURNAL_SECONDS = 2.0


class Silent:
    """The monitor of every process but the main one."""

    def __init__(self) -> None:
        self.evaluating, self.saving = Stopwatch(), Stopwatch()

    def trained(self, seconds: float, loading: float, waiting: float) -> None: ...

    def updated(self, update: Update, seconds: float) -> None: ...

    def evaluated(self, metrics: Mapping[str, float]) -> None: ...

    def saved(self, checkpoint: str) -> None: ...

    def log(self, values: Mapping[str, Any]) -> None: ...

    def log_training(self) -> None: ...

    def stopped(self, stop_reason: str) -> None: ...

    def close(self) -> None: ...


class Monitor(Silent):
    def __init__(
        self,
        learner: Learner,
        state: RunState,
        pacer: Pacer,
        team: Team,
        folder: RunFolder,
        earlier: dict[str, Any],
        settings: dict[str, Any],
    ) -> None:
        super().__init__()
        self._learner, self._state, self._pacer, self._team = learner, state, pacer, team
        job = {"start_step": state.step, "start_elapsed": state.elapsed - pacer.clock.now(), "num_processes": team.size}
        self._journal = Journal(folder, earlier, job | {"device": team.device.type, "precision": learner.precision})
        name, run_id = recipe_name(learner.recipe), self._journal.values["id"]
        self._rate: float | None = None
        self._training = self._loading = self._waiting = 0.0
        self._displayed = self._journaled = monotonic()
        self._write_journal()  # before any other file, since it marks the folder as a run's
        self._history = History(folder.metrics, state.step)
        self._own_trackers = [
            start_tracker(tracker, name, folder.trackers, run_id, state.step, settings)
            for tracker in learner.config.log_with or ()
        ]
        self._trackers = [*self._own_trackers, *team.accelerator.trackers]
        say_table(f"Training {name} in {folder.shown}", self._summary())
        self._display = ProgressDisplay(pacer.plan.steps)

    def trained(self, seconds: float, loading: float, waiting: float) -> None:
        self._training += seconds
        self._loading += loading
        self._waiting += waiting

    def updated(self, update: Update, seconds: float) -> None:
        state, self._rate = self._state, update.lr
        if not math.isnan(update.grad_norm):
            state.window.add(update.totals)
            state.window.add({"grad_norm": (update.grad_norm, 1), "examples_per_second": (update.examples, seconds)})
        self._pacer.tick()
        if is_due(self._pacer.plan.log_every, state.logged, state):
            self.log_training()
            state.logged, state.window = state.mark, Totals()
        if (now := monotonic()) - self._displayed > _DISPLAY_SECONDS:
            self._displayed = now
            latest = state.train_metrics or state.window.means("train/")
            self._display.show(state.step, self._pacer.progress, self._pacer.seconds_left(), latest)
            if now - self._journaled > _JOURNAL_SECONDS:
                self._write_journal()

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        self.log(metrics)
        say(f"step {self._state.step}  {format_metrics(metrics)}")

    def saved(self, checkpoint: str) -> None:
        self._write_journal(checkpoint=checkpoint)

    def log(self, values: Mapping[str, Any]) -> None:
        self._pacer.tick()
        rate = {} if self._rate is None else {"lr": self._rate}
        self._history.write({"step": self._state.step, "elapsed": round(self._state.elapsed, 3), **rate, **values})
        for tracker in self._trackers:
            tracker.log(rate | dict(values), step=self._state.step)

    def log_training(self) -> None:
        """Log the means since the last regular line, if this job has made an update since."""
        state = self._state
        if self._rate is not None and state.step != state.logged.steps:
            means = state.window.means("train/")
            speed = {"examples_per_second": means.pop("train/examples_per_second")} if means else {}
            state.train_metrics = means | ({"train/skipped": state.skipped} if state.skipped else {})
            self.log(state.train_metrics | speed)

    def stopped(self, stop_reason: str) -> None:
        self._display.close()
        self._write_journal(stop_reason, elapsed=self._state.elapsed + self._pacer.costs.exit, seconds_left=None)

    def close(self) -> None:
        self._display.close()
        self._history.close()
        for tracker in self._own_trackers:
            tracker.finish()

    def _write_journal(self, stop_reason: str | None = None, **values: Any) -> None:
        state, pacer, self._journaled = self._state, self._pacer, monotonic()
        seconds = {
            "startup": pacer.plan.ready,
            "data": self._loading,
            "compute": self._training - self._loading - self._waiting,
            "waiting": self._waiting,
            "evaluation": self.evaluating.total,
            "saving": self.saving.total,
        }
        current = {
            "step": state.step,
            "progress": pacer.progress,
            "elapsed": state.elapsed,
            "seconds_left": pacer.seconds_left(),
        }
        self._journal.write(seconds, stop_reason, **(current | {"costs": pacer.timed} | values))

    def _summary(self) -> dict[str, str]:
        learner, team, pacer = self._learner, self._team, self._pacer
        config, plan, clock = learner.config, pacer.plan, pacer.clock
        processes = (
            f"{team.size}{', sharded' if learner.sharded else ''}, {_count(torch.get_num_threads(), 'thread')} each"
        )
        if workers := config.hogwild.workers:
            processes = f"{_count(workers, 'Hogwild worker')}, {'with' if config.hogwild.lock else 'without'} the lock"
        trained = sum(parameter.numel() for parameter in learner.parameters.values() if parameter.requires_grad)
        sets = {"training": learner.data.train} | {
            name or "evaluation": data for name, data in learner.eval_sets.items()
        }
        sizes = [
            f"{size:,} {name}" if (size := size_of(data)) else f"streamed {name}"
            for name, data in sets.items()
            if data is not None
        ]
        lengths = [
            f"{plan.steps:,} steps" if plan.steps < math.inf else "",
            f"{plan.epochs:g} epochs" if plan.epochs < math.inf else "",
        ]
        lengths.append(f"a budget of {format_duration(self._state.budget)}" if self._state.budget else "")
        return {
            "processes": processes,
            "device": f"{team.device.type}, precision {learner.precision}",
            "model": f"{trained:,} trained parameters",
            "examples": ", ".join(sizes),
            "batch": "one rollout from each process"
            if learner.data.train is None
            else f"{config.batch_size} examples an update",
            "length": " or ".join(filter(None, lengths)),
            "resuming": f"from step {plan.first_step:,}" if plan.first_step else "",
            "deadline": f"in {format_duration(clock.limit - clock.now())}, from {clock.source}"
            if clock.limit < math.inf
            else "none",
        }


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
