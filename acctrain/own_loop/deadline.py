"""This module defines `Deadline`, which puts the trainer's clock, margins and signals around any Accelerate loop."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from torch import nn

from acctrain.config.units import Duration, format_duration, parse_duration
from acctrain.deadline.clock import Clock
from acctrain.deadline.costs import Costs, untimed_write
from acctrain.deadline.interrupts import Request
from acctrain.errors import UsageError
from acctrain.launching.launcher import follow_launcher, is_dedicated, job_start
from acctrain.monitor.console import showing_warnings
from acctrain.own_loop.workers import shielding_workers
from acctrain.parallel.connect import check_connected
from acctrain.parallel.group import ProcessGroup
from acctrain.patching import replaced

logger = logging.getLogger(__name__)

_AFTER_SAVE_SECONDS = 1.0  # for what a script and its libraries do between the save and the exit


class Deadline:
    """A deadline tells a loop when to stop, so that it can save and exit by `time_limit` or its Slurm job's end.

    Inside the `with` block, SIGTERM, SIGINT, SIGUSR1, SIGUSR2 and SIGHUP only make `reached` true. Time is kept for one
    more step as long as the longest so far, and for a save as long as the longest so far, or as `save_time` if more.
    """

    def __init__(
        self, accelerator: Any, time_limit: Duration | None = None, *, save_time: Duration | None = None
    ) -> None:
        if not hasattr(accelerator, "process_index"):
            raise UsageError('Deadline takes your Accelerator first, as in Deadline(accelerator, time_limit="2h").')
        self.reason: str | None = None
        """This says why `reached` is true: "time_limit" or "signal"."""
        self._accelerator = accelerator
        self._start = job_start()
        self._time_limit = parse_seconds("time_limit", time_limit)
        self._longest_save = parse_seconds("save_time", save_time) or 0.0
        self._group: ProcessGroup | None = None

    def __enter__(self) -> Self:
        """Start handling signals and timing steps. Every process must enter."""
        accelerator = self._accelerator
        check_connected(
            accelerator.num_processes, "On CPUs, use Accelerator(cpu=True) or TrainingArguments(use_cpu=True)"
        )
        group = ProcessGroup(accelerator)
        self._group = group
        with showing_warnings(group.rank):
            self._clock = Clock(self._start, self._time_limit, asks_slurm=group.is_main, exits=is_dedicated())
        self._costs = Costs(exit=self._clock.exit + _AFTER_SAVE_SECONDS)
        self.reason = None
        self._step_start = self._clock.now()
        self._steps = 0
        self._saved_at = 0
        self._steps_between_saves = math.inf
        self._expect_saves_of(getattr(accelerator, "_models", ()))
        resources = ExitStack()
        self._resources = resources
        resources.enter_context(group.interrupts.handling_signals())
        resources.enter_context(shielding_workers())
        if hasattr(accelerator, "save_state"):
            resources.enter_context(replaced(accelerator, "save_state", self.saving()(accelerator.save_state)))
        follow_launcher()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()
        self._group = None

    def reached(self) -> bool:
        """Return whether to stop now. Every process must call it after each step, and gets the same answer."""
        if self._group is None:
            raise UsageError("Call reached() inside the block: with Deadline(accelerator, ...) as deadline: ...")
        # Regular saves are assumed to come at about the same interval as before.
        return self._reached(saves_first=self._steps + 2 - self._saved_at >= 0.8 * self._steps_between_saves)

    def _reached(self, *, saves_first: bool) -> bool:
        """Return whether to stop now. `saves_first` says that going on means a regular save before the last one."""
        group = self._group
        assert group is not None
        if self.reason:
            return True
        costs = self._costs
        now = self._clock.now()
        # The first step may have compiled the model, so it counts only until there is a second.
        costs.step = max(now - self._step_start, costs.step if self._steps > 1 else 0.0)
        self._step_start = now
        self._steps += 1
        needed = costs.step + costs.closing
        if saves_first:
            needed += self._longest_save or costs.save
        if group.is_main and now + needed > self._clock.limit:
            group.interrupts.ask(Request("time_limit"))
        # A signal may come at any moment, so only what has been gathered counts.
        requests = [request for request in group.all_gather(group.interrupts.request) if request]
        if requests:
            self.reason = "signal" if any(request.stop_reason == "signal" for request in requests) else "time_limit"
            if group.is_main:
                self._log_stop()
        return bool(requests)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Time a save of your own that is made in the block. `accelerator.save_state` is timed without it."""
        start = self._clock.now()
        yield
        self._record_save(self._clock.now() - start)

    def _record_save(self, seconds: float) -> None:
        self._step_start += seconds  # it is no part of a step
        if self._steps > self._saved_at:
            self._steps_between_saves = min(self._steps_between_saves, self._steps - self._saved_at)
        self._saved_at = self._steps
        self._longest_save = max(self._longest_save, seconds)
        self._costs.took("save", self._longest_save)

    def _expect_saves_of(self, models: Iterable[nn.Module]) -> None:
        """Estimate a save's time from the size of the weights and Adam's two moments, until one has been timed."""
        size = sum(p.nbytes * (3 if p.requires_grad else 1) for model in models for p in model.parameters())
        self._costs.save = untimed_write(size)
        if self._longest_save:
            self._costs.took("save", self._longest_save)

    def _log_stop(self) -> None:
        clock = self._clock
        costs = self._costs
        with showing_warnings():
            if self.reason == "signal":
                logger.info("Stopping on a signal.")
                return
            logger.info(
                "Stopping for the time limit (%s): %s is left, a step may take %s, and saving and exiting %s.",
                clock.source,
                format_duration(max(clock.limit - clock.now(), 0)),
                format_duration(costs.step),
                format_duration(costs.closing),
            )


def parse_seconds(name: str, duration: Duration | None) -> float | None:
    """Return the seconds of the argument called `name`, or None if it was not given."""
    try:
        return None if duration is None else parse_duration(duration)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} cannot be {duration!r}: {error}.") from None
