"""This module builds the table that a job prints when it starts."""

import math
from typing import Any

from acctrain.config.units import counted, format_duration
from acctrain.data.datasets import size_of
from acctrain.deadline.scheduler import Scheduler
from acctrain.update.state import TrainState

_EXAMPLE_CHARACTERS = 1500


def shortened(text: str, most: int) -> str:
    """Return the text with its middle cut out if it has more than `most` characters."""
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"


def summarize_job(state: TrainState, scheduler: Scheduler) -> dict[str, str]:
    """Return the rows of the table. One that does not apply is empty."""
    plan = scheduler.plan
    clock = scheduler.clock
    budget = scheduler.progress.budget
    train = state.data.train
    sets = {"training": train} | {name or "evaluation": data for name, data in state.eval_sets.items()}
    sizes = [_describe_size(name, data) for name, data in sets.items() if data is not None]
    lengths = [
        counted(plan.steps, "step") if plan.steps < math.inf else "",
        counted(plan.epochs, "epoch") if plan.epochs < math.inf else "",
        f"a budget of {format_duration(budget)}" if budget else "",
    ]
    batch = counted(state.config.batch_size, "example")
    left = clock.limit - clock.now()
    return {
        "processes": state.strategy.describe(),
        "device": f"{state.group.device.type}, precision {state.precision}",
        "model": f"{state.weights.count_trained():,} trained parameters",
        "examples": ", ".join(sizes),
        "batch": "one rollout from each process" if train is None else f"{batch} an update",
        "length": " or ".join(filter(None, lengths)),
        "resuming": f"from step {plan.first_step:,}" if plan.first_step else "",
        "deadline": f"in {format_duration(left)}, from {clock.source}" if left < math.inf else "none",
        "example": shortened(state.data.example, _EXAMPLE_CHARACTERS),
    }


def _describe_size(name: str, data: Any) -> str:
    size = size_of(data)
    if not size:
        return f"streamed {name}"
    return f"{getattr(data, 'example_count', size):,} {name}"
