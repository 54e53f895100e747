"""Calling a script's callbacks, and keeping their state."""

import copy
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from acctrain.callback import Callback
from acctrain.hooks import overridden
from acctrain.shards import map_tensors, whole
from acctrain.update.state import TrainState

logger = logging.getLogger(__name__)


class Callbacks:
    def __init__(self, callbacks: Sequence[Callback], trainer: Any) -> None:
        self._callbacks, self._trainer = callbacks, trainer
        self._stateful: dict[str, Callback] = {}  # by class, so that adding another callback mixes nothing up
        seen = Counter[str]()
        for callback in callbacks:
            if all(overridden(callback, Callback, name) for name in ("state_dict", "load_state_dict")):
                seen[name := type(callback).__name__] += 1
                self._stateful[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def notify(self, state: TrainState, event: str, value: Any) -> None:
        if self._callbacks:
            with state.modes.guarded():
                for callback in self._callbacks:
                    getattr(callback, event)(self._trainer, dict(value) if isinstance(value, dict) else value)
            state.notice_thawing()

    def warn_of_half_state(self) -> None:
        for callback in self._callbacks:
            if overridden(callback, Callback, "state_dict") and not overridden(callback, Callback, "load_state_dict"):
                logger.warning("%s has no load_state_dict(state), so its state is not kept.", type(callback).__name__)

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it. A copy of a sharded model's weights is saved whole."""
        return {"callbacks": map_tensors(whole, {name: one.state_dict() for name, one in self._stateful.items()})}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, own in saved.get("callbacks", {}).items():
            if name in self._stateful:
                self._stateful[name].load_state_dict(copy.deepcopy(own))
            else:
                logger.warning("The checkpoint holds the state of the callback %s, which this job does not have.", name)
