"""Calling a script's callbacks, and keeping their state."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from acctrain.callback import Callback
from acctrain.errors import UsageError
from acctrain.shards import map_tensors, sharded_like, whole
from acctrain.update.state import TrainState

logger = logging.getLogger(__name__)


class Callbacks:
    """Holds a trainer's callbacks, and knows which of them have state."""

    def __init__(self, callbacks: Sequence[Callback], trainer: Any) -> None:
        self._callbacks = callbacks
        self._trainer = trainer
        self.stateful: dict[str, Callback] = {}  # They go by class, so that adding a callback mixes nothing up.
        seen = Counter[str]()
        for callback in callbacks:
            if _has_state(callback):
                name = type(callback).__name__
                seen[name] += 1
                self.stateful[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    @property
    def have_state(self) -> bool:
        return bool(self.stateful)

    def notify(self, state: TrainState, event: str, value: Any) -> None:
        """Call each callback's method `event`, and take in what they have done to the model."""
        with state.modes.guarded():
            for callback in self._callbacks:
                getattr(callback, event)(self._trainer, dict(value) if isinstance(value, dict) else value)
        state.notice_unfreezing()


class CallbackStates:
    """The callbacks as an owner of state."""

    def __init__(self, callbacks: Callbacks, state: TrainState) -> None:
        self._stateful = callbacks.stateful
        self._state = state

    def state_dict(self) -> dict[str, Any]:
        """Return the callbacks' states, with any sharded tensors whole. Every rank must call it."""
        states = {}
        for name, callback in self._stateful.items():
            own = callback.state_dict()
            sharded = list[bool]()
            states[name] = map_tensors(partial(_noting_shards, sharded), own), sharded
        return {"callbacks": states}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        parameter = next(iter(self._state.weights.parameters.values()))
        for name, (own, sharded) in saved["callbacks"].items():
            if name in self._stateful:
                self._stateful[name].load_state_dict(map_tensors(partial(_as_it_was, iter(sharded), parameter), own))
            else:
                logger.warning("The checkpoint holds the state of the callback %s, which this job does not have.", name)


def _has_state(callback: Callback) -> bool:
    """Return whether a callback has a `state_dict`, and refuse one that cannot load it."""
    saves, loads = (
        getattr(type(callback), name, None) not in (None, getattr(Callback, name))
        for name in ("state_dict", "load_state_dict")
    )
    if saves and not loads:
        raise UsageError(
            f"The callback {type(callback).__name__} has a state_dict but no load_state_dict(state), so a resume would "
            "lose its state. Add that method, or give state_dict another name."
        )
    return saves


def _noting_shards(sharded: list[bool], tensor: Tensor) -> Tensor:
    sharded.append(any(placement.is_shard() for placement in getattr(tensor, "placements", ())))
    return whole(tensor)


def _as_it_was(sharded: Iterator[bool], parameter: Tensor, tensor: Tensor) -> Tensor:
    return sharded_like(tensor.clone(), parameter) if next(sharded) else tensor.clone()
