"""What a checkpoint of a run holds. Each owner offers its entries by name, and takes them back itself."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Protocol

from acctrain.checkpoint.catalog import Catalog
from acctrain.checkpoint.format import Checkpoint
from acctrain.checkpoint.identity import check_identity
from acctrain.checkpoint.tensors import map_tensors
from acctrain.data.datasets import size_of
from acctrain.job.same_data import DataCheck
from acctrain.parallel.group import ProcessGroup
from acctrain.update.non_finite import check_finite
from acctrain.update.state import TrainState


class Owner(Protocol):
    def state_dict(self) -> dict[str, Any]:
        """Its entries, under names that no other owner uses."""


def collect(owners: Iterable[Owner]) -> dict[str, Any]:
    return {name: value for owner in owners for name, value in owner.state_dict().items()}


def tensor_owners(state: TrainState) -> list[Owner]:
    """Those of whose state every rank may hold a part. All other state is rank 0's."""
    return [state.weights, state.optimizer, state.ema, state.best]


def identity(state: TrainState) -> dict[str, Any]:
    return {
        "seed": state.config.seed,
        "batch_size": state.config.batch_size,
        "data size": size_of(state.data.train),
        "data fingerprint": state.data.fingerprint,
        "optimizer": type(state.optimizer.inner).__name__,
        "frozen weights": state.weights.frozen_checksum,
        "reshaped buffers": state.weights.reshaped_buffers(),
        "model": {name: list(tensor.shape) for name, tensor in state.weights.all().items()},
    }


def validate(state: TrainState, snapshot: Mapping[str, Any]) -> None:
    for name, value in snapshot["model"].items():
        map_tensors(partial(check_finite, name, is_learned=name in state.weights.parameters), value)
    map_tensors(partial(check_finite, "the optimizer's state", is_learned=True), snapshot["optimizer"]["state"])


def read_newest(catalog: Catalog, group: ProcessGroup) -> Checkpoint | None:
    """The newest whole checkpoint, as rank 0 sees it. Every rank must call it."""
    name = group.on_main(catalog.newest_whole)
    return Checkpoint(catalog.store.get(name)) if name else None


def restore(saved: Mapping[str, Any], state: TrainState, *, training: bool) -> None:
    """Unless `training`, only what evaluation needs."""
    check_identity(saved["identity"], identity(state), training=training, trusts_data=state.config.check_data is False)
    if training:
        state.optimizer.load_state_dict(saved)
    for owner in (
        state.weights,
        state.attributes,
        state.ema,
        state.best,
        state.user_state,
        state.progress,
        state.skips,
    ):
        owner.load_state_dict(saved)


def load_for_use(saved: Checkpoint | None, state: TrainState) -> None:
    """Make a built recipe ready to be scored or exported. Every rank must call it."""
    if saved:
        restore(saved, state, training=False)
    if saved or state.group.size > 1:  # else there is nothing to compare the data with
        train = state.data.train
        DataCheck(state, saved).run(train if size_of(train) else None, math.inf, training=False)
