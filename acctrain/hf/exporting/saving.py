"""This module writes what `save_pretrained` does, with one tensor in memory at a time."""

import json
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from acctrain.folder.atomic import read_json
from acctrain.hf.exporting.portable import add_older_config_keys
from acctrain.hf.loading import load_pretrained
from acctrain.hf.stored import stored_weights
from acctrain.launching.cpu import release_freed_pages
from acctrain.recipe import Origin
from acctrain.shards import raw_bytes

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.bool: "BOOL",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
}


class Pending(NamedTuple):
    """A pending tensor has a known shape and type, and its values are computed only when they are written."""

    shape: torch.Size
    dtype: torch.dtype
    make: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "Pending":
        return cls(tensor.shape, tensor.dtype, tensor.detach)


@torch.no_grad()
def write_model(model: Any, tensors: Mapping[str, Pending], path: Path, *, dtype: torch.dtype = torch.float32) -> None:
    """Write a model whose `tensors` have the names of its state dict. transformers will load it in `dtype`."""
    has_own_format = getattr(model, "hf_quantizer", None) or getattr(model, "_hf_peft_config_loaded", False)
    if not isinstance(model, PreTrainedModel) or has_own_format:
        # Adapters and quantizers have formats of their own.
        model.save_pretrained(path, state_dict={name: tensor.make() for name, tensor in tensors.items()})
        add_older_config_keys(path)
        return
    left_out = {*_tied_copies(model), *(getattr(model, "_keys_to_ignore_on_save", None) or ())}
    tensors = {name: tensor for name, tensor in tensors.items() if name not in left_out}
    empty = {name: torch.empty(like.shape, dtype=like.dtype, device="meta") for name, like in tensors.items()}
    layout = revert_weight_conversion(model, empty)
    header, starts = _header(layout)
    path.mkdir(parents=True, exist_ok=True)
    with open(path / "model.safetensors", "wb") as file:
        file.write(header)
        for names in _converted_together(model, empty, layout):
            made = {name: tensors[name].make().to(tensors[name].dtype) for name in names}
            for name, tensor in revert_weight_conversion(model, made).items():
                file.seek(len(header) + starts.pop(name))
                file.write(raw_bytes(tensor))
            release_freed_pages()
    assert not starts, f"transformers' conversions gave no {min(starts)}"

    config = deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for part in filter(None, [config, *(getattr(config, name) for name in config.sub_configs)]):
        part.dtype = dtype
    config.save_pretrained(path)
    add_older_config_keys(path)
    if model.can_generate():
        model.generation_config.save_pretrained(path)


def in_model_layout(model: Any, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
    """Return the tensors of `init_from` as the model holds them, which may not be as an export's files do.

    transformers renames some weights as it loads them, and stacks the experts that its files hold apart.
    """
    if origin.fields or not isinstance(model, PreTrainedModel):
        return tensors
    export = origin.export()
    tensors = _with_model_names(model, tensors)
    lacking = {name for name, weight in model.named_parameters() if weight.ndim == 3} - tensors.keys()
    config = read_json(export / "config.json") or {}
    if lacking and config.get("architectures") == [type(model).__name__] and "quantization_config" not in config:
        fitting = {name: tensors[name] for name in model.state_dict().keys() & tensors.keys()}
        return fitting | dict(stored_weights(load_pretrained(type(model), str(export), lazily=True)))
    return tensors


def whole(value: Any) -> Tensor:
    """Join the blocks in which a sharded run has saved a tensor."""
    return torch.cat(value) if isinstance(value, list) else value


def _with_model_names(model: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Rename an export's tensors where transformers knows them by one name in its files and by another in the model."""
    renamed = dict(tensors)
    for name, tensor in model.state_dict().items():
        if name in renamed:
            continue
        empty = torch.empty(tensor.shape, device="meta")
        with suppress(KeyError, ValueError, RuntimeError):  # The files lack it, join it with others, or split it.
            ((stored, like),) = revert_weight_conversion(model, {name: empty}).items()
            if like.shape == tensor.shape:
                renamed[name] = renamed.pop(stored)
    return renamed


def _tied_copies(model: Any) -> Iterator[str]:
    tensors = model.state_dict(keep_vars=True)
    for copy, original in model.all_tied_weights_keys.items():
        if copy in tensors and tensors[copy] is tensors.get(original):
            yield copy


def _header(layout: Mapping[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """Return a safetensors header, and each tensor's offset after it. Wider types come first, to keep all aligned."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    starts = {}
    end = 0
    for name, like in sorted(layout.items(), key=lambda item: -item[1].itemsize):
        starts[name] = end
        end += like.nbytes
        entries[name] = {
            "dtype": _DTYPE_NAMES[like.dtype],
            "shape": list(like.shape),
            "data_offsets": [starts[name], end],
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, starts


def _converted_together(model: Any, empty: Mapping[str, Tensor], layout: Mapping[str, Tensor]) -> Iterator[list[str]]:
    """Yield the groups of names that have to be converted to the file layout together.

    Most groups have one name. Some models' files join tensors that the model holds apart.
    """
    names: list[str] = []
    for name in empty:
        names.append(name)
        try:
            outputs = revert_weight_conversion(model, {name: empty[name] for name in names})
        except (KeyError, ValueError, RuntimeError):
            continue
        if all(key in layout and tensor.shape == layout[key].shape for key, tensor in outputs.items()):
            yield names
            names = []
    yield names
