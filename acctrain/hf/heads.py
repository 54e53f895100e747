"""This module copies the rows of a trained classifier's output layer into a new one, by the names of their classes."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedModel

from acctrain import UsageError
from acctrain.errors import first_few
from acctrain.files.roles.classes import spelling_key
from acctrain.hf.exporting.saving import in_model_layout, whole
from acctrain.hf.loading import is_quantized, load, load_pretrained
from acctrain.hf.lora.adapters import base_of
from acctrain.hf.stored import load_weights, source_of
from acctrain.recipe import Origin

log = logging.getLogger(__name__)


class HeadRow(NamedTuple):
    """A head row says that a new output starts as `scale` times the trained output `source`, plus `shift`."""

    source: int
    scale: float = 1.0
    shift: float = 0.0


@dataclass(frozen=True)
class Trained:
    """A trained classifier is one whose output layer may initialize a new one."""

    shown: str
    """Messages call the classifier by this name."""
    place: str
    """It is loaded from this folder or Hub name."""
    config: Any
    kind: Any
    """It is loaded by this class, such as `AutoModelForSequenceClassification`."""

    @property
    def names(self) -> list[str]:
        return [name for _, name in sorted(self.config.id2label.items())]

    def same_names(self, names: Sequence[str]) -> dict[int, HeadRow]:
        """Map the index of each of `names` to the trained output of the same name, if there is one.

        Case and spaces count only where they tell two names apart.
        """
        trained = self.names
        numbers = [str(number) for number in range(len(trained))]
        if trained == [f"LABEL_{number}" for number in numbers] and set(names) == set(numbers):
            trained = numbers  # That is what transformers calls the classes 0, 1 and so on.
        rows: dict[int, HeadRow] = {}
        for key in (spelling_key, str):
            old_keys = [key(name) for name in trained]
            new_keys = [key(name) for name in names]
            counts = Counter(old_keys + new_keys)
            old_indices = {name: index for index, name in enumerate(old_keys)}
            for index, name in enumerate(new_keys):
                if name in old_indices and counts[name] == 2:  # The name occurs once on each side.
                    rows[index] = HeadRow(old_indices[name])
        return rows

    def load(self) -> Any:
        """Return the model with its own outputs. Unless it is quantized, its weights are still in their files."""
        with torch.random.fork_rng(devices=[]):
            return load_pretrained(self.kind, self.place, lazily=not is_quantized(self.config), labels=self.names)

    def read_outputs(self) -> dict[str, Tensor]:
        """Return the output layer's tensors by their names, if its files have them."""
        layers = output_layers(self.load())
        if not is_quantized(self.config) and not all(source_of(layer.weight) for layer in layers.values()):
            return {}
        for layer in layers.values():
            load_weights(layer)
        return _tensors_of(layers)


def output_layers(model: Any) -> dict[str, nn.Linear]:
    """Return the layer that gives a classifier's logits, by its name. A distilled DeiT has two."""
    model = base_of(model)
    base = set(model.base_model.modules())
    layers = [
        (name, module)
        for name, module in model.named_modules()
        if module not in base and isinstance(module, nn.Linear) and module.out_features == model.config.num_labels
    ]
    return dict(layers if model.config.model_type in ("deit", "levit") else layers[-1:])


@dataclass(frozen=True)
class Head:
    """A head describes the output layer that a recipe trains, and initializes it from a trained classifier."""

    kind: Any
    """The model is loaded by this class, such as `AutoModelForSequenceClassification`."""
    names: Sequence[str]
    match: Callable[[Trained], dict[int, HeadRow]]
    """Given a trained classifier, return the row that each new output starts from, for those that have one."""

    def start_from_base(self, model: Any, name: str, config: Any, *, tell: bool) -> None:
        """Give a new output layer the rows that the pretrained model `name` has for its classes."""
        trained = Trained(name, name, config, self.kind)
        rows = self.match(trained) if self._is_same_task(config) else {}
        old = trained.read_outputs() if rows else {}
        own = _tensors_of(output_layers(model))
        carried = _with_trained_rows(old, own, rows)
        for key, values in carried.items():
            own[key].copy_(values)
        if tell and (carried or is_classifier(config)):
            self._log_reuse(trained, rows if carried else {})

    def fit_initial(self, model: Any, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
        """Return the tensors of `init_from`, with the output layer's rows in this model's order."""
        tensors = in_model_layout(model, tensors, origin)
        own = _tensors_of(output_layers(model)) if isinstance(model, PreTrainedModel) else {}
        if not own.keys() & tensors.keys():
            return tensors
        folder = origin.export_folder()
        if not (folder / "config.json").is_file():
            raise UsageError(
                f"init_from names {origin.shown}, which has no config.json to say what classes its outputs stand for. "
                f"If it is a run, write its model with `acctrain export {origin.shown}`."
            )
        trained = Trained(origin.shown, str(folder), load(AutoConfig, str(folder)), self.kind)
        rows = self.match(trained) if self._is_same_task(trained.config) else {}
        old = {key: whole(tensors[key]) for key in own if key in tensors}
        if rows and len(trained.names) == 1:
            # A checkpoint's score is standardized, and only the export has its units.
            old = trained.read_outputs()
        carried = _with_trained_rows(old, own, rows)
        self._log_reuse(trained, rows if carried else {})
        return {key: tensor for key, tensor in tensors.items() if key not in own} | carried

    def _is_same_task(self, config: Any) -> bool:
        task = self.kind.__name__.removeprefix("AutoModel")
        return not config.architectures or any(task in name for name in config.architectures)

    def _log_reuse(self, trained: Trained, rows: Mapping[int, HeadRow]) -> None:
        old = trained.names
        used = {row.source for row in rows.values()}
        if not rows:
            if len(old) == 1:
                level = logging.WARNING
                outputs = "one score, which does not fit these labels"
            else:
                level = logging.INFO
                outputs = f"other labels ({_preview(old)})"
            message = "The output layer starts anew, since that of %s gives %s. The layers below it are kept."
            log.log(level, message, trained.shown, outputs)
        elif len(old) == 1:
            log.info("The output layer starts from the score that %s gives.", trained.shown)
        else:
            new = [name for index, name in enumerate(self.names) if index not in rows]
            dropped = [name for index, name in enumerate(old) if index not in used]
            changes = ""
            if new:
                changes += f" New: {_preview(new)}."
            if dropped:
                changes += f" Dropped: {_preview(dropped)}."
            log.info(
                "The output layer keeps what %s has learnt of %d of the %d labels.%s",
                trained.shown,
                len(rows),
                len(self.names),
                changes,
            )


def is_classifier(config: Any) -> bool:
    return any("Classification" in name for name in config.architectures or ())


def clear_loaded_head(model: Any, config: Any) -> None:
    """Reinitialize an output layer that came from the model's files. One of the same size loads for any labels."""
    for layer in output_layers(model).values():
        if source_of(layer.weight) or is_quantized(config):
            load_weights(layer)
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def _tensors_of(layers: Mapping[str, nn.Linear]) -> dict[str, Tensor]:
    return {key: weight.detach() for name, layer in layers.items() for key, weight in layer.named_parameters(name)}


def _with_trained_rows(
    old: Mapping[str, Tensor], own: Mapping[str, Tensor], rows: Mapping[int, HeadRow]
) -> dict[str, Tensor]:
    """Return copies of `own` with the trained rows in them, or nothing if the two layers differ in input size."""
    if not rows or any(key not in old or old[key].shape[1:] != own[key].shape[1:] for key in own):
        return {}
    carried = {key: tensor.to("cpu", copy=True) for key, tensor in own.items()}
    for key, values in carried.items():
        for index, (source, scale, shift) in rows.items():
            values[index] = old[key][source].float() * scale + (shift if key.endswith(".bias") else 0)
    return carried


def _preview(names: Sequence[str]) -> str:
    return first_few([repr(name if len(name) < 30 else f"{name[:27]}...") for name in names], 5)
