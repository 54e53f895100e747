"""The rates of one optimizer's groups, from a function or a torch scheduler. A rate that other code has set stands."""

import copy
import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from acctrain.data.digest import digest
from acctrain.errors import UsageError
from acctrain.update.optimizer import Optimizer

logger = logging.getLogger(__name__)


class Rates:
    """Notices the groups whose rate other code has set, so that a subclass can leave those alone."""

    def __init__(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
        self._optimizer = optimizer
        self._held: set[int] = set(saved["held"]) if saved.get("peaks") == optimizer.peak_rates else set()
        self._set = self._now()

    def before_update(self, start: float, end: float) -> None:
        """Get ready for the update that takes the run's progress from `start` to `end`."""
        self._notice_changes()

    def after_update(self) -> None:
        # An optimizer may write the rate back as it steps.
        self._set = [now if now == then else then for now, then in zip(self._now(), self._set, strict=False)]

    def evaluated(self, score: float) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        self._notice_changes()
        return {"held": sorted(self._held), "peaks": self._optimizer.peak_rates}

    def _now(self) -> list[Any]:
        return [group["lr"] for group in self._optimizer.inner.param_groups]

    def _notice_changes(self) -> None:
        now = self._now()
        if len(now) > len(self._set):
            self._adopt_groups()
            self._set += now[len(self._set) :]
        for number, rate in enumerate(now):
            # By identity, since a rate that is set to what it was has been chosen too.
            if rate is not self._set[number] and number not in self._held:
                if not self._held:
                    logger.info("Other code has set the learning rate. That rate stands, in place of the schedule's.")
                self._held.add(number)

    def _adopt_groups(self) -> None:
        self._optimizer.adopt_groups()


class Scaled(Rates):
    """Sets each group's rate to its peak rate times a factor."""

    def __init__(self, optimizer: Optimizer, saved: Mapping[str, Any], factor: Callable[[float, float], float]) -> None:
        super().__init__(optimizer, saved)
        self._factor = factor

    def before_update(self, start: float, end: float) -> None:
        self._notice_changes()
        factor = self._factor(start, end)
        for number, group in enumerate(self._optimizer.inner.param_groups):
            if number not in self._held:
                group["lr"] = self._set[number] = self._optimizer.peak_rates[number] * factor


class Scheduled(Rates):
    """Lets a torch scheduler set the rates."""

    def __init__(
        self, optimizer: Optimizer, saved: Mapping[str, Any], scheduler: Any, resumed: list[dict[str, Any]], steps: int
    ) -> None:
        """Take up `saved` and the `resumed` groups if the scheduler was built alike, or else replay `steps`."""
        super().__init__(optimizer, saved)
        self._scheduler = scheduler
        self._has_stepped = False
        groups = optimizer.inner.param_groups
        self._on_plateau = isinstance(scheduler, ReduceLROnPlateau)
        rates = [(group["lr"], group.get("max_lr")) for group in groups]
        self._built = digest([scheduler.state_dict(), rates, optimizer.peak_rates])
        is_alike = saved.get("built") == self._built
        if is_alike:
            scheduler.load_state_dict(copy.deepcopy(saved["scheduler"]))
        elif not self._on_plateau:
            for _ in range(steps):
                self._step()
        for number, (group, then) in enumerate(zip(groups, resumed, strict=True)):
            if is_alike or number in self._held or (self._on_plateau and "scheduler" in saved):
                group.update(then)
        self._set = self._now()

    def after_update(self) -> None:
        if not self._on_plateau:
            self._keeping_held_rates(self._step)

    def evaluated(self, score: float) -> None:
        if self._on_plateau:
            self._keeping_held_rates(lambda: self._scheduler.step(score))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"built": self._built, "scheduler": self._scheduler.state_dict()}

    def _keeping_held_rates(self, step: Callable[[], None]) -> None:
        super().after_update()
        self._notice_changes()
        before = self._now()
        step()
        for number in self._held:
            self._optimizer.inner.param_groups[number]["lr"] = before[number]
        self._set = self._now()

    def _step(self) -> None:
        if self._has_stepped:
            self._scheduler.step()
            return
        self._has_stepped = True
        with warnings.catch_warnings():  # The optimizer may rightly not have stepped yet.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            self._scheduler.step()

    def _adopt_groups(self) -> None:
        raise UsageError(
            "A parameter group has been added to an optimizer that has a torch scheduler, which knows only the groups "
            "that it was built with. Give the optimizer the frozen parameters from the start: it passes them over "
            "until they are unfrozen."
        )
