"""What a checkpoint of a run holds. Each owner offers its entries by name, and takes them back itself."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Protocol

from acctrain.checkpoint.catalog import Catalog
from acctrain.checkpoint.format import Checkpoint
from acctrain.checkpoint.identity import check_identity, recorded_fingerprint
from acctrain.checkpoint.relay import Relay
from acctrain.data.datasets import size_of
from acctrain.errors import UsageError
from acctrain.job.same_data import DataCheck
from acctrain.parallel.group import ProcessGroup
from acctrain.recipe import has_trusted_loss
from acctrain.shards import joint_checksum, map_tensors
from acctrain.update.non_finite import check_finite
from acctrain.update.optimizers import each_optimizer
from acctrain.update.state import TrainState


class Owner(Protocol):
    def state_dict(self) -> dict[str, Any]:
        """Its entries, under names that no other owner uses."""


def collect(owners: Iterable[Owner]) -> dict[str, Any]:
    return {name: value for owner in owners for name, value in owner.state_dict().items()}


def tensor_owners(state: TrainState) -> list[Owner]:
    """Those of whose state every rank may hold a part. All other state is rank 0's."""
    return [state.weights, state.optimizers, state.ema, state.best, state.reference.copies]


def steady_entries(state: TrainState) -> set[str]:
    """Those that stay as they are until `Soundness.changing`."""
    weights = {"model"} if has_trusted_loss(state.recipe) and not state.weights.buffers() else set()
    return {"optimizer", "more optimizers", "ema", "reference weights", *weights}


def identity(state: TrainState) -> dict[str, Any]:
    checksums = state.weights.checksums
    return {
        "seed": state.config.seed,
        "batch_size": state.config.batch_size,
        "data size": size_of(state.data.train),
        "data fingerprint": recorded_fingerprint(state.data.fingerprint),
        "data weights": state.sampler and state.sampler.identity,
        "drop_last": bool(state.data.drop_last),
        "optimizer": state.optimizers.kind,
        "optimizer has modes": state.optimizers.has_modes,
        "frozen weights": joint_checksum(checksums),
        "frozen types": state.frozen_types,
        "left-out weights": joint_checksum({name: checksums[name] for name in state.weights.left_out}),
        "starting model": state.starting_checksum,
        "reshaped buffers": state.weights.reshaped_buffers(),
        "model": {name: list(tensor.shape) for name, tensor in state.weights.all().items()},
    }


def validate(state: TrainState, snapshot: Mapping[str, Any]) -> None:
    for name, value in snapshot["model"].items():
        map_tensors(partial(check_finite, name, is_learned=name in state.weights.parameters), value)
    for entries in each_optimizer(snapshot):
        map_tensors(partial(check_finite, "the optimizer's state", is_learned=True), entries["optimizer"]["state"])


def read_newest(catalog: Catalog, group: ProcessGroup) -> Checkpoint | None:
    """The newest whole checkpoint, as rank 0 sees it. Every rank must call it."""
    name = group.on_main(catalog.newest_whole)
    folder = catalog.folder
    return Checkpoint(Relay(folder, group, "reading").share(name), trusted=folder.trusted) if name else None


def restore(saved: Mapping[str, Any], state: TrainState, *, training: bool) -> None:
    """Unless `training`, only what evaluation needs."""
    check_identity(saved["identity"], identity(state), training=training, trusts_data=state.config.check_data is False)
    state.widen(saved["model"])
    if training or (state.optimizers.has_modes and saved["identity"]["optimizer"] == state.optimizers.kind):
        state.optimizers.load_state_dict(saved)
    elif saved["identity"]["optimizer has modes"]:
        raise UsageError(
            f"The run's weights can only be read through its optimizer, {saved['identity']['optimizer']}. "
            "Let build_optimizer return that."
        )
    for owner in (
        state.weights,
        state.modes,
        state.attributes,
        state.ema,
        state.best,
        state.reference,
        state.user_state,
        state.progress,
        state.skips,
    ):
        owner.load_state_dict(saved)
    state.move_to(saved["run/fraction"])


def load_for_use(saved: Checkpoint | None, state: TrainState) -> None:
    """Make a built recipe ready to be scored or exported. Every rank must call it."""
    if saved:
        restore(saved, state, training=False)
    if saved or state.group.size > 1:  # else there is nothing to compare the data with
        train = state.data.train
        DataCheck(state, saved).run(train if size_of(train) else None, math.inf, training=False)
