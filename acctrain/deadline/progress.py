"""This module tracks how far a run has come, in steps, epochs and seconds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from acctrain.config.units import Interval

EPSILON = 1e-9


class Mark(NamedTuple):
    """A mark is a moment of the run, in each unit that an interval can have."""

    steps: int = 0
    epochs: float = 0.0
    seconds: float = 0.0


@dataclass
class Progress:
    """This class holds a run's counters. Anyone may read them, but only its methods change them."""

    step: int = 0
    epochs: float = 0.0
    exhausted: bool = False  # a stream that can be read only once has ended
    elapsed: float = 0.0
    budget: float | None = None
    budget_used: float = 0.0  # the fraction of the time budget's schedule that has been used
    first_loss: float | None = None
    highest_loss: float = 0.0  # the highest in the log's regular lines
    has_baseline: bool = False  # whether the evaluation of step 0 has been made or dropped
    evaluated: Mark = field(default_factory=Mark)
    saved: Mark = field(default_factory=Mark)

    @property
    def mark(self) -> Mark:
        return Mark(self.step, self.epochs, self.elapsed)

    def is_due(self, interval: Interval, last: Mark) -> bool:
        """Return whether something that is done at every `interval`, and was done at `last`, is due again."""
        if interval.unit == "never" or self.step == last.steps:
            return False
        if interval.unit == "seconds":
            return self.elapsed - last.seconds >= interval.amount
        now = self.step if interval.unit == "steps" else self.epochs
        then = last.steps if interval.unit == "steps" else last.epochs
        return (now + EPSILON) // interval.amount > (then + EPSILON) // interval.amount

    def note_first_loss(self, loss: float | None) -> None:
        self.first_loss = loss

    def note_logged_loss(self, loss: float) -> None:
        self.highest_loss = max(self.highest_loss, loss)

    def count_step(self) -> None:
        self.step += 1

    def reach(self, epochs: float, exhausted: bool) -> None:
        """Record how many epochs the data has reached, and whether it has run out."""
        self.epochs = epochs
        self.exhausted = exhausted or self.exhausted

    def count_time(self, elapsed: float) -> None:
        self.elapsed = elapsed

    def mark_evaluated(self) -> None:
        self.evaluated = self.mark
        self.has_baseline = True

    def mark_saved(self) -> None:
        self.saved = self.mark

    def set_budget(self, budget: float | None) -> None:
        """Set the time budget. One that is larger than the last job's stretches the schedule."""
        if budget != self.budget:
            self.budget = budget
            self.budget_used = min(self.budget_used, self.elapsed / (budget or math.inf))

    def budget_used_after(self, seconds: float, seconds_left: float) -> float:
        """Return the share of the schedule that is used after `seconds` more, with `seconds_left` to go then.

        What is left of the schedule is spread over the time that is left, so it never runs backwards.
        """
        return self.budget_used + (1 - self.budget_used) * seconds / (seconds + max(seconds_left, EPSILON))

    def spend_budget(self, seconds: float, seconds_left: float) -> None:
        """Advance the budget's schedule. It starts after the first step, which may compile or fill a cache."""
        self.budget_used = self.budget_used_after(seconds, seconds_left) if self.step > 1 else 0.0

    def spend_budget_to(self, used: float) -> None:
        self.budget_used = used

    def end_budget(self) -> None:
        self.budget_used = 1.0

    def state_dict(self) -> dict[str, Any]:
        return {f"run/{name}": value for name, value in vars(self).items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        vars(self).update({name: saved[f"run/{name}"] for name in vars(self)})
        self.evaluated = Mark(*self.evaluated)
        self.saved = Mark(*self.saved)
