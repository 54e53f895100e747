"""`Deadline`: the trainer's clock, margins and signals, around any Accelerate loop."""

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
from acctrain.own_loop.workers import sheltering_workers
from acctrain.parallel.connect import check_connected
from acctrain.parallel.group import ProcessGroup
from acctrain.patching import replaced

logger = logging.getLogger(__name__)

_AFTERWARDS = 1.0  # seconds, for what a script and its libraries do between the save and the exit


class Deadline:
    """Tells a loop when to stop, so that it can save and be gone by `time_limit` or the end of its Slurm job.

    Inside the `with` block, SIGTERM, SIGINT, SIGUSR1, SIGUSR2 and SIGHUP only make `reached` true. Time is kept for one
    more step as long as the longest so far, and for a save as long as the longest so far, or as `save_time` if more.
    """

    def __init__(
        self, accelerator: Any, time_limit: Duration | None = None, *, save_time: Duration | None = None
    ) -> None:
        if not hasattr(accelerator, "process_index"):
            raise UsageError('Deadline takes your Accelerator first, as in Deadline(accelerator, time_limit="2h").')
        self.reason: str | None = None
        """Why `reached` is true: "time_limit" or "signal"."""
        self._accelerator, self._start = accelerator, job_start()
        self._time_limit = seconds_of("time_limit", time_limit)
        self._longest_save = seconds_of("save_time", save_time) or 0.0
        self._group: ProcessGroup | None = None

    def __enter__(self) -> Self:
        """Every process must enter."""
        accelerator = self._accelerator
        check_connected(
            accelerator.num_processes, "On CPUs, use Accelerator(cpu=True) or TrainingArguments(use_cpu=True)"
        )
        group = self._group = ProcessGroup(accelerator)
        with showing_warnings(group.rank):
            self._clock = Clock(self._start, self._time_limit, asks_slurm=group.is_main, exits=is_dedicated())
        self._costs, self.reason = Costs(exit=self._clock.exit + _AFTERWARDS), None
        self._asked, self._steps, self._saved_at, self._steps_between_saves = self._clock.now(), 0, 0, math.inf
        self._expect_saves_of(getattr(accelerator, "_models", ()))
        self._resources = resources = ExitStack()
        resources.enter_context(group.interrupts.handling_signals())
        resources.enter_context(sheltering_workers())
        if hasattr(accelerator, "save_state"):
            resources.enter_context(replaced(accelerator, "save_state", self.saving()(accelerator.save_state)))
        follow_launcher()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()
        self._group = None

    def reached(self) -> bool:
        """Whether to stop now. Every process must call it after each step, and gets the same answer."""
        if self._group is None:
            raise UsageError("Call reached() inside the block: with Deadline(accelerator, ...) as deadline: ...")
        # Regular saves are taken to keep their distance, more or less.
        return self._reached(saves_first=self._steps + 2 - self._saved_at >= 0.8 * self._steps_between_saves)

    def _reached(self, *, saves_first: bool) -> bool:
        """`saves_first` says that to go on means a regular save, and then the last one."""
        group = self._group
        assert group is not None
        if self.reason:
            return True
        costs, now = self._costs, self._clock.now()
        # The first step may have compiled the model, so it counts only until there is a second.
        costs.step = max(now - self._asked, costs.step if self._steps > 1 else 0.0)
        self._asked, self._steps = now, self._steps + 1
        needed = costs.step + costs.closing + (self._longest_save or costs.save) * saves_first
        if group.is_main and now + needed > self._clock.limit:
            group.interrupts.ask(Request("time_limit"))
        # A signal may come at any moment, so only what has been gathered counts.
        requests = [request for request in group.all_gather(group.interrupts.request) if request]
        if requests:
            self.reason = "signal" if any(request.stop_reason == "signal" for request in requests) else "time_limit"
            if group.is_main:
                self._explain()
        return bool(requests)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Put it around a save of your own, to have that timed. `accelerator.save_state` is timed without it."""
        start = self._clock.now()
        yield
        self._saved(self._clock.now() - start)

    def _saved(self, seconds: float) -> None:
        self._asked += seconds  # it is no part of a step
        if self._steps > self._saved_at:
            self._steps_between_saves = min(self._steps_between_saves, self._steps - self._saved_at)
        self._saved_at = self._steps
        self._longest_save = max(self._longest_save, seconds)
        self._costs.took("save", self._longest_save)

    def _expect_saves_of(self, models: Iterable[nn.Module]) -> None:
        """Until a save has been timed: the weights, with Adam's two moments."""
        size = sum(p.nbytes * (3 if p.requires_grad else 1) for model in models for p in model.parameters())
        self._costs.save = untimed_write(size)
        if self._longest_save:
            self._costs.took("save", self._longest_save)

    def _explain(self) -> None:
        clock, costs = self._clock, self._costs
        with showing_warnings():
            if self.reason == "signal":
                logger.info("Stopping on a signal.")
                return
            left, step, closing = map(format_duration, (max(clock.limit - clock.now(), 0), costs.step, costs.closing))
            logger.info(
                "Stopping for the time limit (%s): %s is left, a step may take %s, and saving and exiting %s.",
                *(clock.source, left, step, closing),
            )


def seconds_of(name: str, duration: Duration | None) -> float | None:
    try:
        return None if duration is None else parse_duration(duration)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} cannot be {duration!r}: {error}.") from None
