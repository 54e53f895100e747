"""This module computes a language model's weights as its export holds them, to write them or to evaluate with them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from acctrain.errors import require
from acctrain.hf.exporting.saving import Pending, write_model
from acctrain.hf.loading import pretrained_within, quietly, training_device
from acctrain.hf.lora import adapters as lora
from acctrain.hf.lora.frozen import true_shape, widened
from acctrain.hf.lora.token_rows import TokenRows, rows_of
from acctrain.hf.stored import Source
from acctrain.patching import replaced
from acctrain.readers import children_read

# Among this many weights, a trained tensor nearly always has one that needs all its bits.
_SAMPLE_SIZE = 4096


class _Weight(NamedTuple):
    """A weight is a parameter's module and key, with the peft layer that adapts it, if any."""

    module: Any
    key: str
    adapter: Any

    @property
    def held(self) -> Any:
        return self.module._parameters[self.key]

    @property
    def is_quantized(self) -> bool:
        """Return whether bitsandbytes holds the weight, as in a base that came quantized."""
        return type(self.held).__name__ in ("Params4bit", "Int8Params")


@dataclass(frozen=True)
class Export:
    """An export describes how the exported weights are derived from those that are held for training."""

    file_types: Mapping[str, torch.dtype] = field(default_factory=dict)
    """Each weight has this type in the base model's files."""
    dtype: torch.dtype | None = None
    """All weights are written in this type. Without one, each has the narrowest that loses nothing."""
    dequantizes: bool = False
    """True means that the base came quantized, and is exported in floating point."""
    originals: Mapping[str, Source] = field(default_factory=dict)
    """An unmerged adapter will be loaded onto these base weights, of which training holds rounded copies."""

    def onto(self, files: Mapping[str, Source], model: Any) -> "Export":
        """Return the export of an unmerged adapter, which will be loaded onto the weights in `files`."""
        held = {name: weight.held.dtype for name, weight in self._weights(model).items()}
        originals = {name: file for name, file in files.items() if held[name] not in (file.dtype, torch.float32)}
        return replace(self, originals=originals)

    def write(self, model: Any, path: Path, replacing: Mapping[Tensor, Tensor | None]) -> None:
        """Write the whole model, a tensor at a time. Unless `dtype` is set, transformers will load it in fp32."""
        tensors = _replaced(self._tensors(model), model, replacing)
        if self.dequantizes:
            generation = model.generation_config
            model = lora.skeleton(model.config)
            model.generation_config = generation
        write_model(model, tensors, path, dtype=self.dtype or torch.float32)

    def _tensors(self, model: Any) -> dict[str, Pending]:
        """Return the state dict with the adapters and the token rows merged in. The model stays as it is."""
        weights = self._weights(model)
        tensors = {}
        quantized = tuple(name.removesuffix("weight") for name, weight in weights.items() if weight.is_quantized)
        for held_name, tensor in model.state_dict(keep_vars=True).items():
            name = lora.unwrapped_name(held_name)
            if ".lora_" in name or ".token_rows." in name:
                continue
            if name.startswith(quantized) and not self.dequantizes:
                tensors[name] = Pending.of(tensor)
            elif name in weights:
                tensors[name] = self._pending(name, weights[name])
            elif not name.startswith(quantized):  # A quantized layer also lists its scales.
                tensors[name] = Pending.of(tensor)
        return tensors

    @contextmanager
    def evaluating(self, model: Any) -> Iterator[None]:
        """Let passes without gradients compute with the export's weights. Each is made only while it is used."""
        if self.dtype in (None, torch.float32) and not (self.dequantizes or self.originals):
            yield
            return
        weights = self._weights(model)
        in_place: set[str] = set()
        own: dict[nn.Module, dict[str, _Weight]] = {module: {} for module in model.modules()}
        for name, weight in weights.items():
            own[weight.module][name] = weight

        def within(*modules: nn.Module) -> dict[str, _Weight]:
            descendants = (part for module in modules for part in module.modules())
            return {name: weight for part in descendants for name, weight in own[part].items()}

        def run(used: dict[str, _Weight], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._swapped(used, in_place):
                return forward(*args, **kwargs)

        adapters = {weight.adapter for weight in weights.values()}
        with ExitStack() as stack:
            for module in own:
                used = within(module) if module in adapters else own[module] | within(*children_read(module))
                is_quantized = self.dequantizes and any(weight.is_quantized for weight in own[module].values())
                forward = partial(_linear, module) if is_quantized else module.forward
                if used:
                    stack.enter_context(_patch_item(vars(module), "forward", partial(run, used, forward)))
            # The loss reads the head's weight itself, and neither table calls its token rows.
            table = model.get_input_embeddings()
            head = model.get_output_embeddings()
            read = [head, table] if table.weight is head.weight else [head, *table.children()]
            stack.enter_context(self._swapped(within(*read), in_place))
            yield

    def _weights(self, model: nn.Module) -> dict[str, _Weight]:
        adapters = lora.adapters_of(model)
        weights = {}
        for path, module in model.named_modules():
            if ".lora_" in path:
                continue
            for key, parameter in module._parameters.items():
                if parameter is not None:
                    name = lora.unwrapped_name(f"{path}.{key}".lstrip("."))
                    weights[name] = _Weight(module, key, adapters.get(name))
        return weights

    def _pending(self, name: str, weight: _Weight) -> Pending:
        module = weight.module
        held = weight.held
        if weight.is_quantized:
            shape = torch.Size([module.out_features, module.in_features])
            return Pending(shape, self.dtype or torch.float32, partial(_merged, weight))
        if weight.adapter or held.dtype == torch.uint8:
            return Pending(true_shape(module, weight.key), self.dtype or torch.float32, partial(_merged, weight))
        dtype = self.dtype or _lossless_dtype(held.detach(), self.file_types.get(name, held.dtype))
        if weight.key == "weight" and (rows := rows_of(module)):
            return Pending(held.shape, dtype, lambda: held.index_copy(0, rows.ids, rows.values().to(held.dtype)))
        return Pending(held.shape, dtype, held.detach)

    @contextmanager
    def _swapped(self, weights: Mapping[str, _Weight], in_place: set[str]) -> Iterator[None]:
        """Swap in the export's values for a while, for those of `weights` that are not `in_place` yet."""
        made: dict[int, Tensor | None] = {}  # Tied weights are computed once, and so stay tied.
        with ExitStack() as stack:
            for name in weights.keys() - in_place:
                weight = weights[name]
                if id(weight.held) not in made:
                    made[id(weight.held)] = self._values(name, weight)
                values = made[id(weight.held)]
                if values is not None:
                    parameter = nn.Parameter(values, requires_grad=False)
                    stack.enter_context(_patch_item(weight.module._parameters, weight.key, parameter))
                if self.dtype and weight.adapter:  # The adapter is already merged into the rounded values.
                    stack.enter_context(_patch_item(weight.adapter.scaling, lora.ADAPTER, 0.0))
                in_place.add(name)
                stack.callback(in_place.remove, name)
            yield

    def _values(self, name: str, weight: _Weight) -> Tensor | None:
        """Return the values to compute with, or None if they are those that are held."""
        held = weight.held
        if name in self.originals:
            return self.originals[name].read().to(held.device)
        if not self.dtype:
            return _in_fp32(weight) if self.dequantizes and weight.is_quantized else None
        if isinstance(weight.module, TokenRows):
            return weight.module.values().to(self.dtype).float()
        if held.itemsize == 2 and not (weight.adapter or weight.is_quantized):  # Its module upcasts it in use.
            return held.to(self.dtype)
        return _merged(weight).to(self.dtype).float()


def _lossless_dtype(tensor: Tensor, file_type: torch.dtype) -> torch.dtype:
    """Return the type that the tensor had in the base model's files, if that still holds it exactly."""
    parts = (tensor.flatten()[:_SAMPLE_SIZE], tensor)
    fits = file_type.itemsize < tensor.itemsize and all(torch.equal(part.to(file_type), part) for part in parts)
    return file_type if fits else tensor.dtype


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    """Compute a quantized layer from its dequantized weight. bitsandbytes may have cast its bias in training."""
    return nn.functional.linear(inputs, layer.weight, None if layer.bias is None else layer.bias.float())


def _in_fp32(weight: _Weight) -> Tensor:
    if weight.is_quantized:
        return require("peft", "lora").utils.integrations.dequantize_module_weight(weight.module).float()
    return widened(weight.module, weight.key)


_PLANNED: WeakKeyDictionary[nn.Module, Export] = WeakKeyDictionary()


def plan_export(model: nn.Module, export: Export) -> None:
    """Note how a model will be exported, for `as_exported` and `save_model`."""
    _PLANNED[model] = export


@contextmanager
def as_exported(model: nn.Module, *, rounded: bool = True) -> Iterator[None]:
    """Compute as the export will when it is loaded plainly: in fp32, and with the weights that it will hold.

    Unless `rounded`, those are not rounded to `export_dtype`. Where training is in 16 bits, a GPU multiplies in TF32,
    which is faster and keeps 3 more bits than bf16.
    """
    device = training_device().type
    with ExitStack() as stack:
        if device != "cpu" and torch.is_autocast_enabled(device):
            # torch's compiler reads the older switch, which raises once the newer one has been set, as a user may have.
            with suppress(RuntimeError):
                stack.enter_context(replaced(torch.backends.cuda.matmul, "allow_tf32", True))
        stack.enter_context(torch.autocast(device, enabled=False))
        if inner := pretrained_within(model):
            export = _PLANNED.get(inner, Export())
            if not rounded:
                export = replace(export, dtype=None)
            stack.enter_context(export.evaluating(inner))
        yield


def save_model(model: Any, path: Path, *, replacing: Mapping[Tensor, Tensor | None] | None = None) -> None:
    """Write a model as `save_pretrained` does, with any adapters merged in, and a tensor in memory at a time.

    `replacing` maps some of a model's tensors to other values for the export, or to None to leave them out.
    """
    model = lora.base_of(model)
    with quietly():
        if model in _PLANNED or lora.adapters_of(model):
            _PLANNED.get(model, Export()).write(model, path, replacing or {})
            return
        tensors = {name: Pending.of(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
        write_model(model, _replaced(tensors, model, replacing or {}), path)


def _replaced(tensors: dict[str, Pending], model: Any, replacing: Mapping[Tensor, Tensor | None]) -> dict[str, Pending]:
    """Return the tensors to write, with other values for those that `replacing` has."""
    tensors = dict(tensors)
    for name, held in model.state_dict(keep_vars=True).items():
        if held in replacing:
            key = name if name in tensors else lora.unwrapped_name(name)
            if (values := replacing[held]) is None:
                del tensors[key]
            else:
                tensors[key] = Pending.of(values)
    return tensors


def _merged(weight: _Weight) -> Tensor:
    """Return a weight in fp32, with its adapter merged in if it has one."""
    base = _in_fp32(weight)
    if not weight.adapter:
        return base
    # peft rounds an expert's change to the type of its weight.
    with _patch_item(weight.module._parameters, weight.key, nn.Parameter(base, requires_grad=False)):
        return base + weight.adapter.get_delta_weight(lora.ADAPTER)


@contextmanager
def _patch_item(mapping: Any, key: str, value: Any) -> Iterator[None]:
    """Set an item for a while, and then restore it or, if it was absent, delete it."""
    was_present = key in mapping
    before = mapping.get(key)
    mapping[key] = value
    try:
        yield
    finally:
        if was_present:
            mapping[key] = before
        else:
            del mapping[key]
