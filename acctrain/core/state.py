"""Where a run stands. Its fields are part of the checkpoint format."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from acctrain.core.metrics import Totals


class Mark(NamedTuple):
    """A moment of the run, in each unit that an interval can have."""

    steps: int = 0
    epochs: float = 0.0
    seconds: float = 0.0


class Evaluation(NamedTuple):
    step: int
    metrics: dict[str, float]
    tables: dict[str, list[dict[str, Any]]]


@dataclass
class RunState:
    step: int = 0
    epochs: float = 0.0
    elapsed: float = 0.0
    budget: float | None = None
    budget_used: float = 0.0  # the share of the time budget's schedule that lies behind
    exhausted: bool = False  # a stream that can be read only once has ended

    logged: Mark = field(default_factory=Mark)
    evaluated: Mark = field(default_factory=Mark)
    saved: Mark = field(default_factory=Mark)
    window: Totals = field(default_factory=Totals)  # training metrics since `logged`
    train_metrics: dict[str, float] = field(default_factory=dict)

    best: Evaluation | None = None
    evaluations_since_best: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    loss_scale: float = 1024.0  # for fp16

    @property
    def mark(self) -> Mark:
        return Mark(self.step, self.epochs, self.elapsed)

    @staticmethod
    def from_json(values: dict[str, Any]) -> "RunState":
        state = RunState(**values)
        state.logged, state.evaluated, state.saved = Mark(*state.logged), Mark(*state.evaluated), Mark(*state.saved)
        state.window = Totals(state.window)
        state.best = Evaluation(*state.best) if state.best else None
        return state
