"""This module defines `DeadlineCallback`, a `Deadline` for transformers' `Trainer` and its subclasses."""

import logging
from contextlib import ExitStack
from time import monotonic
from typing import Any

from transformers import TrainerCallback

from acctrain.config.units import Duration
from acctrain.deadline.costs import untimed_write
from acctrain.launching.launcher import job_start
from acctrain.monitor.console import showing_warnings
from acctrain.own_loop.deadline import Deadline, parse_seconds

logger = logging.getLogger(__name__)


class DeadlineCallback(TrainerCallback):
    """This callback ends `train()` with a checkpoint, in time for `time_limit` or Slurm's, or after a signal."""

    def __init__(self, time_limit: Duration | None = None, *, save_time: Duration | None = None) -> None:
        self.reason: str | None = None
        """This says why the last `train()` was stopped before its end: "time_limit" or "signal"."""
        self._time_limit = parse_seconds("time_limit", time_limit)
        self._save_time = parse_seconds("save_time", save_time)
        self._start = job_start()
        self._resources = ExitStack()
        self._last_event = 0.0  # the trainer tells of a save only once it is over

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._resources.close()  # after a `train()` that raised
        deadline = Deadline(args.distributed_state, self._time_limit, save_time=self._save_time)
        self._deadline = deadline
        self.reason = None
        deadline._start = self._start
        self._resources.enter_context(deadline)
        deadline._expect_saves_of([model])
        deadline._costs.export = untimed_write(sum(p.nbytes for p in model.parameters()))  # for `save_model`
        if args.save_only_model:
            with showing_warnings(args.process_index):
                logger.warning("With save_only_model, the checkpoint at the deadline cannot resume the optimizer.")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        ends_an_epoch = (state.epoch or 0) % 1 == 0
        saves = {"epoch": ends_an_epoch, "best": ends_an_epoch or control.should_evaluate}
        if self._deadline._reached(saves_first=saves.get(args.save_strategy, control.should_save)):
            control.should_training_stop = control.should_save = True
            control.should_evaluate = False
            self.reason = self._deadline.reason if state.global_step < state.max_steps else None
        self._last_event = monotonic()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._deadline.reason:  # the trainer takes the stop for an epoch's end, and has saved already
            control.should_evaluate = control.should_save = False
        self._last_event = monotonic()

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._last_event = monotonic()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._deadline._record_save(monotonic() - self._last_event)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._resources.close()
