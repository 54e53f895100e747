"""What a checkpoint holds: one ordered table of the owners of state, which both a save and a resume walk.

An owner returns its entries from `state_dict`, under names that no other owner uses. Its `load_state_dict` gets the
whole checkpoint, and takes its own entries back. To checkpoint something new, add a row to `TABLE`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, Protocol

from acctrain.checkpoint.catalog import Catalog
from acctrain.checkpoint.format import Checkpoint
from acctrain.checkpoint.identity import changed_data, check_identity, recorded_fingerprint
from acctrain.checkpoint.relay import Relay
from acctrain.data.datasets import size_of
from acctrain.data.loaders import Loader
from acctrain.errors import UsageError
from acctrain.job.same_data import DataCheck
from acctrain.parallel.group import ProcessGroup
from acctrain.recipe import has_trusted_loss
from acctrain.shards import joint_checksum, map_tensors
from acctrain.update.non_finite import check_finite
from acctrain.update.optimizers import each_optimizer
from acctrain.update.state import TrainState


class Owner(Protocol):
    """Something that has entries in a checkpoint."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, saved: Mapping[str, Any]) -> None: ...


class Stage(Enum):
    """The moment in the opening of a job at which an owner exists, and gets its state back."""

    RECIPE = auto()
    """The recipe is built."""
    DATA = auto()
    """The loader is made. That waits for the recipe's and the callbacks' state, which may steer the data."""
    PLAN = auto()
    """The run's length is known, which takes the loader's."""
    FOLDER = auto()
    """Every check has passed, so the job may write to its folder."""


@dataclass(frozen=True)
class Row:
    """One owner of state, and how it is saved and restored."""

    stage: Stage
    find: Callable[["Owners"], Owner | None]
    sharded: bool = False
    """Whether each rank may hold a part, and so saves its own. All other state is saved by one rank."""
    collective: bool = False
    """Whether every rank must call its `state_dict`."""
    for_evaluation: bool = False
    """Whether it is restored to evaluate or export too, and not only to train on."""


TABLE = (
    # The identity comes first, to refuse another run's checkpoint before anything has changed.
    Row(Stage.RECIPE, lambda run: _Identity(run.state, run.training), for_evaluation=True),
    # The large tensors come before any others, so that each save finds them in the memory that was reserved for them.
    # The optimizers precede the weights, which a schedule-free one may move as it is loaded.
    Row(Stage.RECIPE, lambda run: _Optimizers(run.state, run.training), sharded=True, for_evaluation=True),
    Row(Stage.RECIPE, lambda run: run.state.weights, sharded=True, for_evaluation=True),
    Row(Stage.RECIPE, lambda run: run.state.ema, sharded=True, for_evaluation=True),
    Row(Stage.RECIPE, lambda run: run.state.best, sharded=True, for_evaluation=True),
    Row(Stage.RECIPE, lambda run: run.state.reference or _NO_REFERENCE, sharded=True, for_evaluation=True),
    Row(Stage.RECIPE, lambda run: run.state.rounds or _NO_ROUNDS, sharded=True),
    Row(Stage.RECIPE, lambda run: run.state.modes, for_evaluation=True),
    Row(Stage.RECIPE, lambda run: run.state.attributes, sharded=True, collective=True, for_evaluation=True),
    Row(Stage.RECIPE, lambda run: run.state.user_state, for_evaluation=True),
    Row(Stage.RECIPE, lambda run: run.state.progress, for_evaluation=True),
    Row(Stage.RECIPE, lambda run: _Position(run.state), for_evaluation=True),
    Row(Stage.RECIPE, lambda run: run.state.skips),
    Row(Stage.RECIPE, lambda run: run.callbacks, collective=True),
    # The settings decide what is built, so `job/building.py` reads them before any owner exists.
    Row(Stage.RECIPE, lambda run: run.settings),
    Row(Stage.DATA, lambda run: run.loader),
    Row(Stage.DATA, lambda run: run.data_check, for_evaluation=True),
    Row(Stage.PLAN, lambda run: run.schedule),
    Row(Stage.PLAN, lambda run: run.scaler),
    Row(Stage.FOLDER, lambda run: run.monitor),
)


@dataclass
class Owners:
    """The owners that `TABLE` names. One that only a job has is None until the opening has made it."""

    state: TrainState
    training: bool
    callbacks: Owner | None = None
    settings: Owner | None = None
    loader: Owner | None = None
    data_check: Owner | None = None
    schedule: Owner | None = None
    scaler: Owner | None = None
    monitor: Owner | None = None

    def restore(self, stage: Stage, saved: Mapping[str, Any] | None) -> None:
        """Give a stage's owners their state back, if there is a checkpoint. Every rank must call it."""
        if saved is None:
            return
        for row in TABLE:
            if row.stage is stage and (self.training or row.for_evaluation):
                self._owner(row).load_state_dict(saved)

    def collect(self, *, leads: bool, without: Owner | None = None) -> dict[str, Any]:
        """Return the entries that this rank saves. The rank that `leads` saves all, and any other its shards."""
        entries: dict[str, Any] = {}
        for row in TABLE:
            owner = self._owner(row)
            if owner is without:
                continue
            if leads or row.sharded:
                entries |= owner.state_dict()
            elif row.collective:
                owner.state_dict()
        return entries

    def collect_large(self) -> dict[str, Any]:
        """Return the entries that grow with the model, with no collective."""
        rows = [row for row in TABLE if row.sharded and not row.collective]
        return {name: value for row in rows for name, value in self._owner(row).state_dict().items()}

    def _owner(self, row: Row) -> Owner:
        owner = row.find(self)
        assert owner is not None, f"An owner of the stage {row.stage.name} has not been made."
        return owner


def read_newest(catalog: Catalog, group: ProcessGroup) -> Checkpoint | None:
    """Return the newest whole checkpoint, as rank 0 sees it. Every rank must call it."""
    name = group.on_main(catalog.newest_whole)
    folder = catalog.folder
    return Checkpoint(Relay(folder, group, "reading").share(name), trusted=folder.trusted) if name else None


def load_for_use(saved: Checkpoint | None, state: TrainState) -> None:
    """Make a built recipe ready to be scored or exported. Every rank must call it."""
    owners = Owners(state, training=False)
    owners.restore(Stage.RECIPE, saved)
    if saved or state.group.size > 1:  # Otherwise there is nothing to compare the data with.
        owners.data_check = data_check = DataCheck(state)
        owners.restore(Stage.DATA, saved)
        train = state.data.train
        data_check.run(train if size_of(train) else None, math.inf, training=False)


def steady_entries(state: TrainState) -> set[str]:
    """Return the names of the entries that no pass changes, and that stay as they are until the optimizer's step."""
    names = {"optimizer", "more optimizers", "ema", "reference weights", "starting weights"}
    if has_trusted_loss(state.recipe) and not state.weights.buffers():
        names.add("model")
    return names


def validate(state: TrainState, snapshot: Mapping[str, Any]) -> None:
    """Fail the run before it saves weights or optimizer state that are not finite."""
    for name, value in snapshot["model"].items():
        map_tensors(partial(check_finite, name, is_learned=name in state.weights.parameters), value)
    for entries in each_optimizer(snapshot):
        map_tensors(partial(check_finite, "the optimizer's state", is_learned=True), entries["optimizer"]["state"])


class Recorded:
    """An owner whose entries are only written: a resume gives nothing back to it."""

    def __init__(self, entries: Callable[[], dict[str, Any]]) -> None:
        self._entries = entries

    def state_dict(self) -> dict[str, Any]:
        return self._entries()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        pass


_NO_REFERENCE: Owner = Recorded(lambda: {"reference weights": {}})  # Every checkpoint has this entry.
_NO_ROUNDS: Owner = Recorded(dict)


class LoaderPlace:
    """The loader as an owner. It goes to its place in a step of its own, `open`, which can be cut short."""

    def __init__(self, loader: Loader, group: ProcessGroup) -> None:
        self._loader = loader
        self._group = group
        self._saved: Mapping[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(saved)
        self._saved = saved

    def open(self, seconds: float) -> bool:
        """Go to the saved place or to the start, and return False if that was cut short. Every rank must call it.

        Finding a place in a stream can take as long as reading up to there did.
        """
        group = self._group

        def find_place() -> bool:
            return not group.is_main or self._loader.open(self._saved, seconds)

        outcomes = group.all_gather(group.interrupts.attempt(find_place, seconds=seconds, grace=0.0))
        if outcomes[0] is False:
            raise changed_data(
                "The stream has another batch at its place. Likely causes: a shuffle without a seed, labels numbered "
                "in the order of a set, or files in the order of os.listdir. "
            )
        return all(outcomes)


@dataclass
class _Identity:
    """What has to stay the same for a job to carry a run on. Loading compares it, and changes nothing."""

    state: TrainState
    training: bool

    def state_dict(self) -> dict[str, Any]:
        return {"identity": self._current()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        trusts_data = self.state.config.check_data is False
        check_identity(saved["identity"], self._current(), training=self.training, trusts_data=trusts_data)

    def _current(self) -> dict[str, Any]:
        state = self.state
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


@dataclass
class _Optimizers:
    """The optimizers as an owner. Evaluation needs only a schedule-free one, through which the weights are read."""

    state: TrainState
    training: bool

    def state_dict(self) -> dict[str, Any]:
        return self.state.optimizers.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        optimizers = self.state.optimizers
        identity = saved["identity"]
        self.state.widen(saved["model"])  # An optimizer casts its state to the type of its parameters.
        if self.training or (optimizers.has_modes and identity["optimizer"] == optimizers.kind):
            optimizers.load_state_dict(saved)
        elif identity["optimizer has modes"]:
            raise UsageError(
                f"The run's weights can only be read through its optimizer, {identity['optimizer']}. "
                "Let build_optimizer return that."
            )


@dataclass
class _Position:
    """The fraction of the run that `acctrain.progress()` reports."""

    state: TrainState

    def state_dict(self) -> dict[str, Any]:
        return {"run/fraction": self.state.position.fraction}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.state.move_to(saved["run/fraction"])
