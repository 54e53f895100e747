"""This module keeps a job's time: since its launcher started, and until it has to have exited."""

import copy
import math
import time
from time import monotonic
from typing import Any

from acctrain.config.units import Duration, format_duration, parse_duration
from acctrain.deadline.costs import exit_margin
from acctrain.deadline.slurm import slurm_seconds_left
from acctrain.errors import UsageError


class Clock:
    """A clock counts the seconds since a job started. Its `limit` is `time_limit` or Slurm's, whichever is earlier."""

    def __init__(
        self,
        start: float | None,
        time_limit: Duration | None,
        *,
        asks_slurm: bool,
        exits: bool,
        closing: float = 0.0,
        startup: float = math.inf,
    ) -> None:
        """Count from `start`, which is a `time.monotonic()`, or from now.

        `exits` says that the process ends with the job, unlike a notebook. `closing` seconds are kept for the run
        folder's last writes. `startup` bounds what starting has cost, where the launcher is older than its workers.
        """
        self._start = monotonic() if start is None else start
        own = parse_duration(time_limit) if time_limit else math.inf
        slurm = self.now() + slurm_seconds_left() if asks_slurm else math.inf
        self.limit = min(own, slurm)
        self.source = "time_limit" if own <= slurm else "the Slurm job"
        self.exit = exit_margin(min(self.now(), startup), self.limit, exits=exits) + closing
        self.launchers: list[str] = []  # the ids of this job's launchers
        self.restarted_at = 0.0  # when their earlier round of workers ended, if there was one
        self._is_remainder = False

    @property
    def began_late(self) -> bool:
        """Whether other work has taken some of the job's time, so that the next job will have more."""
        return bool(self.restarted_at) or self._is_remainder

    def remainder(self, since: float | None = None) -> "Clock":
        """Return a clock with the same deadline that starts now, or at the time `since` on this one."""
        rest = copy.copy(self)
        gone = self.now() if since is None else since
        rest._start += gone
        rest.limit -= gone
        rest.restarted_at = 0.0
        rest._is_remainder = True
        return rest

    def now(self) -> float:
        return monotonic() - self._start

    def left(self) -> float:
        """Return the seconds until the trainer has to return."""
        return self.limit - self.exit - self.now()

    def follow(self, journal: dict[str, Any]) -> None:
        """Find out from a run's journal whether its last job was an earlier round of this one."""
        if journal.get("jobs") and set(self.launchers).intersection(journal["jobs"][-1].get("launchers", ())):
            last_update = self.now() - (time.time() - journal["updated"])
            self.restarted_at = min(max(last_update, 1e-3), self.now())

    def too_short(self, setting: str | None = None, work: str = "a single step") -> UsageError:
        """Return the error for a time limit, or another `setting`, that leaves no time for `work`."""
        limit = setting or f"time limit ({self.source}, {format_duration(self.limit)})"
        return UsageError(
            f"The {limit} is too short for {work}: {format_duration(self.now())} of it had gone by the time that was "
            "clear, start-up included, and saving and exiting need time too. Give it more; nothing was lost."
        )
