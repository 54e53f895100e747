"""The weights that `init_from` names."""

import logging
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from acctrain.bucket.folder import view_folder
from acctrain.checkpoint.catalog import Catalog, NoWholeCheckpoint
from acctrain.checkpoint.format import Checkpoint
from acctrain.config.settings import TrainConfig
from acctrain.config.url import Url, locate
from acctrain.data.order import seed_generators
from acctrain.errors import Refusal, UsageError, first_few, silenced
from acctrain.folder.layout import RunFolder
from acctrain.recipe import Origin, Recipe
from acctrain.shards import Blocks, joint_checksum, same_weights
from acctrain.update.best import is_chosen
from acctrain.update.building import build_model
from acctrain.update.state import type_names
from acctrain.weights import Weights, plain_name, unwrap

logger = logging.getLogger(__name__)

Found = dict[str, Tensor | Blocks]


def refuse_own_folder(source: Path | str, folder: RunFolder) -> None:
    """Refuse an `init_from` that names the run's own folder or export."""
    place = locate(source)
    own = (folder.shown, folder.shown / "model", folder.path.resolve(), folder.model.resolve())
    if (place if isinstance(place, Url) else place.expanduser().resolve()) in own:
        raise Refusal(f"init_from names this run's own folder, {source}. Give the new run another output_dir.")


class Source:
    """A run or an export to start from."""

    def __init__(self, place: Path | str, *, trusted: bool) -> None:
        folder = self._folder = view_folder(place, trusted=trusted)
        if not folder.exists():
            raise UsageError(f"init_from names {place}, which does not exist. Give a run folder, or an exported model.")
        self._saved: Checkpoint | None = None
        if Catalog(folder).names():
            with _reading_checkpoint(folder):
                self._saved = Checkpoint(folder.store.get(str(Catalog(folder).newest_whole())), trusted=folder.trusted)
        fields = self._saved["settings"]["recipe"] if self._saved else {}
        self.origin = Origin(str(folder.shown), fields, cache(folder.fetch_model))

    def weights_for(self, recipe: Recipe, model: nn.Module, checksums: Mapping[Tensor, int]) -> Found:
        """Return the tensors that fit the model by name and shape. The others are named in a warning."""
        weights = Weights(unwrap(model), known=checksums)
        if self._saved:
            found, vouched = _of_run(self._folder, self._saved, weights)
        else:
            found = _of_export(self.origin.export(), self.origin.shown)
            vouched = set()
            if not recipe.checkpoints_frozen_weights():  # An adapter has no part of its base.
                vouched = {name for name, parameter in weights.parameters.items() if not parameter.requires_grad}
        found = recipe.fit_initial_weights(weights.model, found, self.origin)
        return _fitting(found, vouched, weights, self.origin.shown)


def _fitting(found: Found, vouched: set[str], weights: Weights, source: str) -> Found:
    """Return the `found` tensors that fit the model, under its names. `vouched` names those that it has already."""
    tensors = weights.all()
    # A file may know a tied weight by any of its names.
    first_names = {id(tensor): name for name, tensor in tensors.items()}
    names = {
        plain_name(name): first_names.get(id(one)) for name, one in weights.model.state_dict(keep_vars=True).items()
    }
    # peft exports adapters under these names.
    names = {name.replace(".default.", "."): own for name, own in names.items()} | names
    fitting: Found = {}
    for name, value in found.items():
        own = names.get(name)
        if own and _shape(value) == tensors[own].shape:
            fitting[own] = value
    if not fitting.keys() & weights.parameters.keys():
        trained = {name: parameter for name, parameter in weights.parameters.items() if parameter.requires_grad}
        theirs, ours = ([f"{name} {list(_shape(one))}" for name, one in side.items()] for side in (found, trained))
        raise UsageError(
            f"No weight of {source} fits this model by name and shape. It has {first_few(theirs, 3)}, and the model "
            f"trains {first_few(ours, 3)}. Adapters fit only adapters of the same rank. To start a built-in recipe "
            "from a whole or merged model, give its export as --recipe.model."
        )
    fresh = [name for name in tensors if name not in fitting and name not in vouched]
    unused = [name for name in found if names.get(name) not in fitting]
    if fresh or unused:
        sides = {"left as built": fresh, "not used": unused}
        parts = [f"{fate}: {first_few(some, 3)}" for fate, some in sides.items() if some]
        logger.warning("Only some weights of %s fit this model, by name and shape; %s.", source, "; ".join(parts))
    else:
        logger.info("Starting from the weights of %s.", source)
    return fitting


def rebuilt(recipe: Recipe, config: TrainConfig, source: str | None) -> Iterator[tuple[str, Tensor | Blocks]]:
    """Yield the weights that a new run would start from. Those that are in files come one at a time."""
    seed_generators(config.seed)
    with silenced("acctrain"):  # It has all been said.
        model = unwrap(build_model(recipe))
        initial = Source(source, trusted=bool(config.trust_checkpoint)).weights_for(recipe, model, {}) if source else {}
    built = Weights(model).all()
    yield from ((name, tensor.detach()) for name, tensor in built.items() if not tensor.is_meta)
    if any(tensor.is_meta and name not in initial for name, tensor in built.items()):
        yield from ((plain_name(name), values) for name, values in recipe.build_weights(model))
    yield from initial.items()


@contextmanager
def _reading_checkpoint(folder: RunFolder) -> Iterator[None]:
    """Turn an error in reading a run's checkpoint into advice to start from its export."""
    try:
        yield
    except NoWholeCheckpoint:
        raise _unreadable(folder, f"No whole checkpoint is left in {folder.shown}") from None
    except (Refusal, ImportError, AttributeError, pickle.UnpicklingError) as error:
        raise _unreadable(folder, str(error).rstrip(".")) from None


def _unreadable(folder: RunFolder, reason: str) -> UsageError:
    return UsageError(f"init_from cannot read the checkpoint of {folder.shown}: {reason}. Give {_its_export(folder)}.")


def _its_export(folder: RunFolder) -> str:
    return f"its export, {folder.shown / 'model'}, which acctrain export writes"


def _of_run(folder: RunFolder, saved: Checkpoint, weights: Weights) -> tuple[Found, set[str]]:
    """Return the weights that the run would export, and the names of the frozen ones that the model shares with it."""
    identity = saved["identity"]
    with _reading_checkpoint(folder):
        preferred = (saved["best"] if is_chosen(saved) else saved["ema"]) or {}
        found = saved["model"] | preferred
    if identity["optimizer has modes"] and not preferred:
        result = folder.read_result()
        if not result or result.model_step != saved["run/step"]:
            raise UsageError(
                f"{folder.shown} has a schedule-free optimizer, and no export of its last step. "
                f"Give {_its_export(folder)}."
            )
        return _of_export(folder.fetch_model(), folder.shown), set()
    left_out = (identity["model"].keys() - found.keys()) & weights.parameters.keys()
    _check_frozen_weights(folder, identity, weights, left_out)
    return found, left_out


def _check_frozen_weights(folder: RunFolder, identity: Mapping[str, Any], weights: Weights, left_out: set[str]) -> None:
    """Refuse a model whose frozen weights are not those that the run's checkpoints have `left_out`."""
    ours = joint_checksum({name: weights.checksum(weights.parameters[name]) for name in left_out})
    if not left_out or same_weights(identity["left-out weights"], ours):
        return
    types = type_names(parameter for parameter in weights.parameters.values() if not parameter.requires_grad)
    if types and identity["frozen types"] and types != identity["frozen types"]:
        raise UsageError(
            f"{folder.shown} holds its frozen weights in {' and '.join(identity['frozen types'])}, and this model in "
            f"{' and '.join(types)}. Hold them as it does: for a built-in recipe, give the same --recipe.frozen_dtype."
        )
    raise UsageError(
        f"{folder.shown} was trained on top of frozen weights that its checkpoints leave out, and this model has "
        f"others. Build it on the same base. Or give {_its_export(folder)}."
    )


def _of_export(path: Path, source: Path | str) -> Found:
    """Return the tensors of a safetensors file, or of all those in a folder."""
    files = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    if not files:
        raise UsageError(f"init_from names {source}, which holds neither a run's checkpoints nor a .safetensors file.")
    found: Found = {}
    for file in files:
        try:
            tensors = load_file(file)
        except (SafetensorError, OSError) as error:
            raise UsageError(f"init_from cannot read {file} as safetensors: {error}.") from None
        if found.keys() & tensors.keys():
            raise UsageError(f"{source} holds several models, such as {file.name}. Let init_from name one file.")
        found |= tensors
    return found


def _shape(value: Any) -> tuple[int, ...]:
    return (sum(map(len, value)), *value[0].shape[1:]) if isinstance(value, Blocks) else tuple(value.shape)
