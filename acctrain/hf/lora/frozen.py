"""Frozen weights that are held in 16 or 4 bits. Each is widened only while it is used, so the arithmetic stays."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from acctrain.hf.loading import training_device
from acctrain.hf.lora import nf4
from acctrain.hf.lora.token_rows import rows_of
from acctrain.hf.packing.experts import is_experts, product_type
from acctrain.hf.stored import Source, source_of, store
from acctrain.readers import children_read
from acctrain.weights import with_parameters

FrozenType = Literal["auto", "fp32", "bf16", "nf4"]
Slot = tuple[nn.Module, str]
_SHAPES = "_acctrain_shapes"  # on a module: the true shape of each narrow weight


def hold_frozen(model: Any, kind: FrozenType) -> None:
    """Choose the types of a stored model's large frozen weights. The small ones, such as norms, stay in fp32."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    wide = {weight for child in _read_at_large(model) for weight in child.parameters()}
    slots = [(module, key) for module, key in _large_weights(model, type(table)) if getattr(module, key) not in wide]
    shapes = [getattr(module, key).shape for module, key in slots]
    for (module, key), shape in zip(slots, shapes, strict=True):
        weight = getattr(module, key)
        _narrow(weight, kind, is_table=weight is head.weight or isinstance(module, nn.Embedding))
        if weight.dtype != torch.float32:
            vars(module).setdefault(_SHAPES, {})[key] = shape
    _widen_in_use(model, _Room())


def widened(module: nn.Module, key: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a module's parameter in `dtype`, with its true shape and values."""
    if (weight := getattr(module, key)).dtype != torch.uint8:
        return weight.to(dtype)
    return nf4.unpack(weight, weight.new_empty(true_shape(module, key), dtype=dtype))


def true_shape(module: nn.Module, key: str) -> torch.Size:
    weight = getattr(module, key)
    return vars(module).get(_SHAPES, {}).get(key, weight.shape) if weight.dtype == torch.uint8 else weight.shape


def narrowed(model: nn.Module) -> set[nn.Parameter]:
    weights = (getattr(module, key) for module, key in _narrow_slots(model))
    return {weight for weight in weights if weight.dtype != torch.float32}


def _large_weights(model: nn.Module, table: type) -> Iterator[Slot]:
    for module in model.modules():
        for key, weight in module.named_parameters(recurse=False):
            is_matrix = key == "weight" and (isinstance(module, nn.Linear | Conv1D) or type(module) is table)
            is_stack = is_experts(module) and weight.ndim == 3
            if (is_matrix or is_stack) and source_of(weight) and not weight.requires_grad:
                yield module, key


def _narrow(weight: Tensor, kind: FrozenType, *, is_table: bool) -> None:
    source = source_of(weight)
    assert source
    if kind == "fp32" or weight.dtype != torch.float32:  # a tied weight comes twice
        return
    if kind == "nf4" and not is_table and not weight.numel() % nf4.BLOCK:
        packed = Source(source.dtype, lambda: nf4.pack(source.read(), training_device()))
        store(weight, packed, (nf4.packed_bytes(weight.shape),), torch.uint8)
    elif kind == "bf16" or source.dtype.itemsize == 2:
        store(weight, source, weight.shape, torch.bfloat16 if kind == "bf16" else source.dtype)


def _widen_in_use(module: Any, room: "_Room") -> None:
    inner = module.get_base_layer() if hasattr(module, "parameter_name") else module  # peft folds into experts
    is_narrow = _SHAPES in vars(inner)
    if is_narrow and module is inner and type(module).forward in (nn.Linear.forward, Conv1D.forward):
        module.forward = partial(_multiply, module, room)
    elif isinstance(module, nn.Embedding) and (is_narrow or rows_of(module)):
        vars(module)["forward"] = partial(_look_up, module, module.forward)
    elif is_narrow or any(any(_narrow_slots(child)) for child in children_read(module)):
        module.forward = partial(_recompute, module, list(_narrow_slots(module)), module.forward)
    else:
        for child in module.children():
            _widen_in_use(child, room)


def _narrow_slots(model: nn.Module) -> Iterator[Slot]:
    return ((module, key) for module in model.modules() for key in vars(module).get(_SHAPES, ()))


def _read_at_large(model: nn.Module) -> Iterator[nn.Module]:
    """The layers whose weights are read where they cannot be widened: outside a forward pass, or in a whole model's."""
    for owner in model.modules():
        if not type(owner).__module__.startswith("peft."):  # its other methods are for merging
            yield from children_read(owner, in_forward=False)
        if isinstance(owner, PreTrainedModel):
            yield from children_read(owner)


class _Room(threading.local):
    """Where one layer after another is widened. On a CPU, fresh pages would cost more than the copy."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Room, ()

    def lend(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu" or torch.compiler.is_compiling():
            return torch.empty(shape, dtype=dtype, device=device)
        if len(self._memory) < (size := shape.numel() * dtype.itemsize):
            with torch.inference_mode(False):
                self._memory = torch.empty(size, dtype=torch.uint8)
        return self._memory[:size].view(dtype).view(shape)


def _multiply(layer: Any, room: _Room, inputs: Tensor) -> Tensor:
    device, weight = inputs.device.type, layer.weight
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    shape, is_turned = true_shape(layer, "weight"), isinstance(layer, Conv1D)

    def matrix(held: Tensor) -> Tensor:
        wide = room.lend(shape, dtype, held.device)
        wide = nf4.unpack(held, wide) if held.dtype == torch.uint8 else wide.copy_(held)
        return wide.T if is_turned else wide

    if weight.dtype == dtype or weight.requires_grad:
        return F.linear(inputs.to(dtype), (weight.T if is_turned else weight).to(dtype), layer.bias)
    return _Product.apply(inputs.to(dtype), weight, layer.bias, matrix)


class _Product(torch.autograd.Function):
    """`F.linear`, which widens the weight again for the backward pass. Autograd would keep every layer's wide copy."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, matrix: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.matrix = matrix
        return F.linear(inputs, matrix(weight), bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs_grad = upstream @ ctx.matrix(*ctx.saved_tensors) if ctx.needs_input_grad[0] else None
        bias_grad = upstream.reshape(-1, upstream.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return inputs_grad, None, bias_grad, None


def _look_up(table: Any, forward: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    """The table's own forward, which may scale, runs on wide copies of only the rows that are asked for."""
    weight, padding = table.weight, table.padding_idx
    embeddings = F.embedding(ids.flatten(), weight, padding).float()
    if rows := rows_of(table):
        embeddings = rows.replace(ids.flatten(), embeddings)
    try:
        table._parameters["weight"], table.padding_idx = embeddings, None
        return forward(torch.arange(ids.numel(), device=ids.device).view(ids.shape))
    finally:
        table._parameters["weight"], table.padding_idx = weight, padding


def _recompute(owner: nn.Module, slots: list[Slot], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a module that uses its weights in ways of its own. It runs twice, so that no copy of them is kept."""
    types = [_type_in_use(module, key) for module, key in slots]

    def run(*args: Any) -> Any:
        with ExitStack() as stack:
            for (module, key), dtype in zip(slots, types, strict=True):
                wide = widened(module, key, dtype)
                wide = wide if wide.requires_grad else nn.Parameter(wide, requires_grad=False)
                stack.enter_context(with_parameters(module, {key: wide}))
            return forward(*args, **kwargs)

    # An adapter on experts adds its change to a copy of them.
    if is_experts(owner) and types == [getattr(module, key).dtype for module, key in slots]:
        return forward(*args, **kwargs)
    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)


def _type_in_use(module: nn.Module, key: str) -> torch.dtype:
    device = getattr(module, key).device
    return product_type(true_shape(module, key), device) if is_experts(module) else torch.float32
