"""The learning rate's schedule: the settings', or the recipe's own."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from acctrain.errors import UsageError
from acctrain.update.optimizer import Optimizer
from acctrain.update.rates import Rates, Scaled, Scheduled
from acctrain.update.state import TrainState

logger = logging.getLogger(__name__)

_WSD_DECAY = 0.2


def rate_factor(schedule: str, warmup: float, start: float, end: float) -> float:
    """Return the share of the peak rate for the update that takes the run's progress from `start` to `end`.

    Warm-up is read at the update's end and decay at its start, so neither the first update nor the last is wasted.
    """
    if not end:  # The run's length is unknown.
        return 1.0
    if start < warmup:
        return min(end / warmup, 1.0)
    decayed = min((start - warmup) / (1 - warmup), 1.0)
    match schedule:
        case "linear":
            return 1 - decayed
        case "cosine":
            return (1 + math.cos(math.pi * decayed)) / 2
        case "wsd":
            return min((1 - decayed) / _WSD_DECAY, 1.0)
    return 1.0


class Schedule:
    """Sets the learning rates of all the optimizers."""

    def __init__(self, state: TrainState, length: float, given: Collection[str]) -> None:
        """Prepare for a run of `length` steps. `given` names the settings that the user chose. `build` follows."""
        self._state = state
        self._steps = math.ceil(length) if length < math.inf else None
        self._given = [name for name in ("schedule", "warmup") if name in given]
        self._saved: Mapping[int, Mapping[str, Any]] = {}
        self._rates: list[Rates] = []

    def build(self) -> None:
        """Build each optimizer's schedule, once they and this have their state back. That decides how it is built."""
        state = self._state
        for number, optimizer in enumerate(state.optimizers.all):
            self._rates.append(self._build_rates(optimizer, self._saved.get(number, {})))
        self._saved = {}
        if any(isinstance(rates, Scheduled) for rates in self._rates):
            state.strategy.check(state.workload()._replace(has_lr_scheduler=True))

    def set_rates(self, start: float, end: float) -> float:
        """Set the rates for the update that takes the run's progress from `start` to `end`.

        Return the rate of the first optimizer's first group.
        """
        for rates in self._rates:
            rates.before_update(start, end)
        return float(self._state.optimizers.all[0].inner.param_groups[0]["lr"])

    def updated(self) -> None:
        """Step any torch scheduler, after all of a step's turns."""
        for rates in self._rates:
            rates.after_update()

    def evaluated(self, score: float) -> None:
        """Hand the value of `best_metric` to any scheduler that watches it."""
        for rates in self._rates:
            rates.evaluated(score)

    def state_dict(self) -> dict[str, Any]:
        return {"schedules": {number: rate.state_dict() for number, rate in enumerate(self._rates)}}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._saved = saved["schedules"]

    def _build_rates(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> Rates:
        state = self._state
        config = self._state.config
        groups = optimizer.inner.param_groups
        if optimizer.came_with_a_scheduler:
            raise UsageError(
                "build_optimizer makes a torch scheduler, which the trainer could neither step nor checkpoint. Return "
                "it from the recipe's build_schedule(self, optimizer, steps), and do not step it yourself."
            )
        resumed = [dict(group) for group in groups]
        for group, peak in zip(groups, optimizer.peak_rates, strict=False):  # A scheduler takes these for its start.
            group["lr"] = peak
            if "scheduler" in saved:
                group.pop("initial_lr", None)
        built = self._ask_recipe(optimizer)
        if isinstance(built, LRScheduler):
            self._check(built, optimizer)
            return Scheduled(optimizer, saved, built, resumed, state.progress.step)
        for group, then in zip(groups, resumed, strict=True):
            group["lr"] = then["lr"]
        if built:
            return Scaled(optimizer, saved, partial(_users_factor, built))
        if optimizer.has_modes and config.schedule != "constant" and "schedule" not in self._given:
            logger.warning(
                "%s is meant to run at a constant rate, and the schedule is %s. Set schedule to constant.",
                type(optimizer.inner).__name__,
                config.schedule,
            )
        return Scaled(optimizer, saved, partial(rate_factor, config.schedule, config.warmup))

    def _ask_recipe(self, optimizer: Optimizer) -> Any:
        built = self._state.recipe.build_schedule(optimizer.inner, self._steps)
        if not (built is None or isinstance(built, LRScheduler) or callable(built)):
            raise UsageError(
                f"build_schedule returned a {type(built).__name__}. It must return a function from progress to a "
                "factor, a torch LRScheduler, or None."
            )
        if built is not None and self._given:
            logger.warning("The recipe's build_schedule sets the rate, so %s has no effect.", " or ".join(self._given))
            self._given = []
        return built

    def _check(self, scheduler: LRScheduler, optimizer: Optimizer) -> None:
        best = self._state.best
        if scheduler.optimizer is not optimizer.inner:
            raise UsageError(
                "build_schedule returned the scheduler of another optimizer. Use the one that it is given."
            )
        if isinstance(scheduler, ReduceLROnPlateau):
            if not best.metric:
                raise UsageError("ReduceLROnPlateau needs a metric to watch. Add best_metric, such as min:eval/loss.")
            worst = math.inf if best.direction == "min" else -math.inf
            scheduler.load_state_dict({"mode": best.direction, "best": worst})


def _users_factor(function: Callable[[float], float], start: float, _end: float) -> float:
    factor = float(function(start))
    if not 0 <= factor < math.inf:
        raise UsageError(
            f"The function from build_schedule gave {factor} at the progress {start:g}. It must be 0 or more."
        )
    return factor
