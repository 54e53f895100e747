"""These trainers do a sweep's work: they read a candidate's data, train one leg of a trial, and finish the winner."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from acctrain.config.settings import TrainConfig
from acctrain.data.datasets import Data
from acctrain.deadline.clock import Clock
from acctrain.deadline.decision import Decision
from acctrain.deadline.interrupts import Request
from acctrain.errors import Abandoned, Refusal
from acctrain.folder.result import Result
from acctrain.folder.sweep import Sweep, write_sweep
from acctrain.job.building import Builder
from acctrain.job.closing import close_without_export
from acctrain.job.job import Job
from acctrain.parallel.group import ProcessGroup
from acctrain.recipe import Recipe
from acctrain.sweep.halving import Leg
from acctrain.trainer import TRAINED, Trainer

_AT_THE_RUNG = "it is to be compared with the sweep's other trials"


class GuestTrainer(Trainer):
    """A guest trainer works within the sweep's job: on its processes, by its clock, and under its signals."""

    def __init__(self, recipe: Recipe, config: TrainConfig, group: ProcessGroup, clock: Clock) -> None:
        super().__init__(recipe, config, accelerator=group.accelerator)
        self._group = group
        self._clock = clock

    def read(self) -> tuple[Data, TrainConfig] | None:
        """Return the recipe's data and the settings that follow from it, or None if that was cut short."""
        with self._supervised(), self._group.heartbeat.untimed(), suppress(Abandoned):
            builder = Builder(self._recipe, self._given, self._group, None, time.monotonic() + self._clock.left())
            return builder.build_data(), builder.config
        return None

    def _make_clock(self) -> Clock:
        return self._clock

    @contextmanager
    def _supervised(self) -> Iterator[ExitStack]:
        interrupts = self._group.interrupts
        try:
            with super()._supervised() as resources:
                yield resources
        finally:
            if interrupts.signalled and interrupts.request:  # The group forgets it, and the sweep has to stop too.
                self._group.interrupts.ask(interrupts.request)


class LegEnd(NamedTuple):
    """These are the facts of a leg that its `Result` does not hold."""

    trained_seconds: float
    length: float
    overhead: float
    has_worked: bool
    is_at_rung: bool


class LegTrainer(GuestTrainer):
    """A leg's trainer pauses its run at the rung, and scores it there. Nothing is exported."""

    def __init__(
        self, recipe: Recipe, config: TrainConfig, group: ProcessGroup, clock: Clock, leg: Leg, stop_file: Path
    ) -> None:
        super().__init__(recipe, config, group, clock)
        self._leg = leg
        self._stop_file = stop_file
        self.end: LegEnd | None = None  # It stays None if start-up was cut short.

    def _introduce(self, job: Job) -> None:
        if not job.progress.step and job.state.model in TRAINED:
            raise Refusal(
                "build_model returned the model that another candidate has trained. Let it make a new one each time."
            )
        if self._leg.trial == self._leg.rung == 1:
            super()._introduce(job)

    def _decide(self, job: Job) -> Decision:
        if self._group.is_main:
            if os.access(self._stop_file, os.F_OK):
                self._group.interrupts.ask(Request("stop_file"))
            if self._leg.is_over(job.progress.step, job.monitor.trained_seconds, job.scheduler.plan.length):
                self.request_stop(_AT_THE_RUNG)
        return job.decide()

    def _close(self, job: Job, stop_reason: str) -> Result:
        plan = job.scheduler.plan
        began = self._clock.now()
        is_at_rung = self._group.broadcast(self._group.interrupts.request == Request("requested", _AT_THE_RUNG))
        result = close_without_export(job, stop_reason, evaluates=is_at_rung)
        # An evaluation that happened to be due just before the rung is not made again.
        overhead = plan.ready + max(self._clock.now() - began, job.monitor.evaluating.last)
        self.end = LegEnd(job.monitor.trained_seconds, plan.length, overhead, job.has_worked, is_at_rung)
        return result


class WinnerTrainer(GuestTrainer):
    """The winner's trainer is an ordinary one, which also keeps `sweep.json` up to date while it holds the folder."""

    def __init__(self, recipe: Recipe, config: TrainConfig, group: ProcessGroup, clock: Clock, sweep: Sweep) -> None:
        super().__init__(recipe, config, group, clock)
        self._sweep = sweep

    def _close(self, job: Job, stop_reason: str) -> Result:
        result = super()._close(job, stop_reason)
        if self._group.is_main:
            self._sweep.follow_winner(result)
            write_sweep(job.folder, self._sweep)
        return result
