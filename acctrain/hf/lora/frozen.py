"""This module holds frozen weights in 16 or 4 bits. Each is upcast only while it is used, so no arithmetic changes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from acctrain.hf.language_model_fields import FrozenType
from acctrain.hf.loading import training_device
from acctrain.hf.lora import nf4
from acctrain.hf.lora.token_rows import rows_of
from acctrain.hf.losses.chunked_loss import weight_slices
from acctrain.hf.packing.experts import is_experts, product_type
from acctrain.hf.packing.linear import Linear, linear
from acctrain.hf.stored import Source, source_of, store
from acctrain.readers import children_read
from acctrain.weights import with_parameters

Slot = tuple[nn.Module, str]
_LINEAR_FORWARDS = (nn.Linear.forward, Linear.forward, Conv1D.forward)
_SLICED_FROM = 2**24  # A layer with this many weights, such as a head, is upcast in slices for inference on a CPU.
_SHAPES = "_acctrain_shapes"  # This attribute of a module holds the unpacked shape of each low-precision weight.


def hold_frozen(model: Any, kind: FrozenType) -> None:
    """Choose the types of a lazily loaded model's large frozen weights. The small ones, such as norms, stay in fp32."""
    table = model.get_input_embeddings()
    head = model.get_output_embeddings()
    in_fp32 = {weight for child in _read_outside_layers(model) for weight in child.parameters()}
    slots = [(module, key) for module, key in _large_weights(model, type(table)) if getattr(module, key) not in in_fp32]
    shapes = [getattr(module, key).shape for module, key in slots]
    for (module, key), shape in zip(slots, shapes, strict=True):
        weight = getattr(module, key)
        _set_precision(weight, kind, is_table=weight is head.weight or isinstance(module, nn.Embedding))
        if weight.dtype != torch.float32:
            vars(module).setdefault(_SHAPES, {})[key] = shape
    _upcast_on_use(model, _ScratchBuffer())


def widened(module: nn.Module, key: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a module's parameter in `dtype`, dequantized if it is held in 4 bits."""
    weight = getattr(module, key)
    if weight.dtype != torch.uint8:
        return weight.to(dtype)
    return nf4.unpack(weight, weight.new_empty(true_shape(module, key), dtype=dtype))


def true_shape(module: nn.Module, key: str) -> torch.Size:
    """Return the shape of a module's parameter, as it was before any packing into 4 bits."""
    weight = getattr(module, key)
    return vars(module).get(_SHAPES, {}).get(key, weight.shape) if weight.dtype == torch.uint8 else weight.shape


def narrowed(model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters that `hold_frozen` has put in 16 or 4 bits."""
    weights = (getattr(module, key) for module, key in _low_precision_slots(model))
    return {weight for weight in weights if weight.dtype != torch.float32}


def _large_weights(model: nn.Module, table: type) -> Iterator[Slot]:
    for module in model.modules():
        for key, weight in module.named_parameters(recurse=False):
            is_matrix = key == "weight" and (isinstance(module, nn.Linear | Conv1D) or type(module) is table)
            is_stack = is_experts(module) and weight.ndim == 3
            if (is_matrix or is_stack) and source_of(weight) and not weight.requires_grad:
                yield module, key


def _set_precision(weight: Tensor, kind: FrozenType, *, is_table: bool) -> None:
    """Set an unloaded weight to be held in the type that `kind` asks for. A token table is never put in 4 bits."""
    source = source_of(weight)
    assert source
    if kind == "fp32" or weight.dtype != torch.float32:  # A tied weight comes twice.
        return
    if kind == "nf4" and not is_table and not weight.numel() % nf4.BLOCK:
        packed = Source(source.dtype, lambda: nf4.pack(source.read(), training_device()))
        store(weight, packed, (nf4.packed_bytes(weight.shape),), torch.uint8)
    elif kind == "bf16" or source.dtype.itemsize == 2:
        store(weight, source, weight.shape, torch.bfloat16 if kind == "bf16" else source.dtype)


def _upcast_on_use(module: Any, scratch: "_ScratchBuffer") -> None:
    """Wrap the forward methods in and below `module`, so that each upcasts the low-precision weights that it uses."""
    # peft's layer for fused experts adds its change to their weights, so the two are wrapped as one.
    inner = module.get_base_layer() if hasattr(module, "parameter_name") else module
    is_low_precision = _SHAPES in vars(inner)
    if is_low_precision and module is inner and type(module).forward in _LINEAR_FORWARDS:
        module.forward = partial(_linear_forward, module, scratch)
    elif isinstance(module, nn.Embedding) and (is_low_precision or rows_of(module)):
        vars(module)["forward"] = partial(_embedding_forward, module, module.forward)
    elif is_low_precision or any(any(_low_precision_slots(child)) for child in children_read(module)):
        module.forward = partial(_checkpointed_forward, module, list(_low_precision_slots(module)), module.forward)
    else:
        for child in module.children():
            _upcast_on_use(child, scratch)


def _low_precision_slots(model: nn.Module) -> Iterator[Slot]:
    return ((module, key) for module in model.modules() for key in vars(module).get(_SHAPES, ()))


def _read_outside_layers(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers whose weights are read where they cannot be upcast.

    That is outside a forward pass, or in the forward method of a whole model.
    """
    for owner in model.modules():
        if not type(owner).__module__.startswith("peft."):  # peft's other methods are only for merging.
            yield from children_read(owner, in_forward=False)
        if isinstance(owner, PreTrainedModel):
            yield from children_read(owner)


class _ScratchBuffer(threading.local):
    """A scratch buffer holds one upcast weight after another. On a CPU, fresh pages would cost more than the copy."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ScratchBuffer, ()

    def take(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu" or torch.compiler.is_compiling():
            return torch.empty(shape, dtype=dtype, device=device)
        size = shape.numel() * dtype.itemsize
        if len(self._memory) < size:
            with torch.inference_mode(False):
                self._memory = torch.empty(size, dtype=torch.uint8)
        return self._memory[:size].view(dtype).view(shape)


def _linear_forward(layer: Any, scratch: _ScratchBuffer, inputs: Tensor) -> Tensor:
    device = inputs.device.type
    weight = layer.weight
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    shape = true_shape(layer, "weight")
    is_transposed = isinstance(layer, Conv1D)

    def matrix(held: Tensor) -> Tensor:
        upcast = scratch.take(shape, dtype, held.device)
        upcast = nf4.unpack(held, upcast) if held.dtype == torch.uint8 else upcast.copy_(held)
        return upcast.T if is_transposed else upcast

    if weight.dtype == dtype or weight.requires_grad:
        return linear(inputs.to(dtype), (weight.T if is_transposed else weight).to(dtype), layer.bias)
    has_plain_rows = weight.is_floating_point() and not is_transposed
    if has_plain_rows and weight.is_cpu and weight.numel() >= _SLICED_FROM and not torch.is_grad_enabled():
        return _linear_in_slices(inputs.to(dtype), weight, layer.bias, scratch)
    return _UpcastLinear.apply(inputs.to(dtype), weight, layer.bias, matrix)


def _linear_in_slices(inputs: Tensor, weight: Tensor, bias: Tensor | None, scratch: _ScratchBuffer) -> Tensor:
    """Return what `F.linear` does, without growing the scratch buffer to the whole weight for the rest of the job."""
    outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
    for rows in weight_slices(weight):
        upcast = scratch.take(weight[rows].shape, inputs.dtype, weight.device).copy_(weight[rows])
        outputs[..., rows] = linear(inputs, upcast, None if bias is None else bias[rows])
    return outputs


class _UpcastLinear(torch.autograd.Function):
    """This function is `F.linear`, but upcasts the weight again in backward. Autograd would keep each layer's copy."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, matrix: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.matrix = matrix
        return linear(inputs, matrix(weight), bias)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs_grad = linear(output_grad, ctx.matrix(*ctx.saved_tensors).T) if ctx.needs_input_grad[0] else None
        bias_grad = output_grad.reshape(-1, output_grad.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return inputs_grad, None, bias_grad, None


def _embedding_forward(table: Any, forward: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    """Run an embedding's own forward, which may scale, on fp32 copies of only the rows that are asked for."""
    weight = table.weight
    padding = table.padding_idx
    embeddings = F.embedding(ids.flatten(), weight, padding).float()
    if rows := rows_of(table):
        embeddings = rows.replace(ids.flatten(), embeddings)
    try:
        table._parameters["weight"] = embeddings
        table.padding_idx = None
        return forward(torch.arange(ids.numel(), device=ids.device).view(ids.shape))
    finally:
        table._parameters["weight"] = weight
        table.padding_idx = padding


def _checkpointed_forward(
    owner: nn.Module, slots: list[Slot], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Run a module that uses its weights in its own way on upcast copies. Backward runs it again, so none is kept."""
    types = [_compute_dtype(module, key) for module, key in slots]

    def run(*args: Any) -> Any:
        with ExitStack() as stack:
            for (module, key), dtype in zip(slots, types, strict=True):
                upcast = widened(module, key, dtype)
                if not upcast.requires_grad:
                    upcast = nn.Parameter(upcast, requires_grad=False)
                stack.enter_context(with_parameters(module, {key: upcast}))
            return forward(*args, **kwargs)

    # Experts that are held in the right type need no copy, unless `owner` is an adapter, which makes one.
    if is_experts(owner) and types == [getattr(module, key).dtype for module, key in slots]:
        return forward(*args, **kwargs)
    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)


def _compute_dtype(module: nn.Module, key: str) -> torch.dtype:
    device = getattr(module, key).device
    return product_type(true_shape(module, key), device) if is_experts(module) else torch.float32
