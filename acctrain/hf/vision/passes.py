"""This module speeds up the training passes of image models on a CPU. The weights and the results stay as they are."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from acctrain.hf.packing.dropout import use_cheap_dropout
from acctrain.hf.packing.plain_attention import Weighting, attend
from acctrain.hf.vision.batch_norm import FrozenBatchNorm

_IMPLEMENTATION = "acctrain_pictures"
_DINO = ("dinov2", "dinov2_with_registers")
_WIDEST_VECTOR = 16  # An AVX-512 register holds this many floats, and an AVX2 register holds 8.
_TOLERANCE = 0.02  # This bounds the relative error by norm. Rounding to bf16 causes about a fifth of it.


def speed_up(model: Any) -> Any:
    """Add the fast paths of the model's family in place, and return the model."""
    config = model.config
    use_cheap_dropout(model)
    _stride_before_narrow_convolutions(model)
    if config.model_type in (*_DINO, "deit", "vit"):
        model.set_attn_implementation(_IMPLEMENTATION)
    if config.model_type in _DINO and not config.use_swiglu_ffn:
        _rewrite(list(model.base_model.encoder.layer), _fold_scales, lambda layer: (2, 5, config.hidden_size))
    if config.model_type in ("regnet", "resnet"):
        layers = [
            layer for layer in model.modules() if isinstance(getattr(layer, "normalization", None), FrozenBatchNorm)
        ]
        _rewrite(layers, _fold_norm, lambda layer: (2, layer.convolution.in_channels, 5, 5))
        for layer in model.modules():
            if isinstance(layer, nn.ReLU):
                layer.inplace = True
    return model


def _rewrite(layers: list[Any], change: Callable[[Any], None], input_shape: Callable[[Any], tuple[int, ...]]) -> None:
    """Apply `change` to each class of layer whose rewritten pass still computes what transformers' own does."""
    samples = {type(layer): layer for layer in layers}
    agrees = {kind: _agrees(layer, change, input_shape) for kind, layer in samples.items()}
    for layer in layers:
        if agrees[type(layer)]:
            change(layer)


@torch.no_grad()
def _agrees(layer: Any, change: Callable[[Any], None], input_shape: Callable[[Any], tuple[int, ...]]) -> bool:
    """Return whether `change` keeps a layer's output, tried on a copy with random weights and without dropout."""
    generator = torch.Generator().manual_seed(0)
    tensors = [*layer.parameters(), *layer.buffers()]
    trial = deepcopy(layer, {id(tensor): _random_like(tensor, generator) for tensor in tensors}).eval()
    trial.training = True
    try:
        values = torch.randn(input_shape(trial), generator=generator)
        with torch.autocast("cpu", torch.bfloat16):
            expected = trial(values).float()
            change(trial)
            return not (trial(values) - expected).norm() > _TOLERANCE * expected.norm()
    except (AttributeError, TypeError, RuntimeError):
        return False


def _random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Return matrices that keep their inputs' size, and vectors near 1, as a variance has to be."""
    if tensor.ndim > 1:
        return torch.randn(tensor.shape, generator=generator) / tensor[0].numel() ** 0.5
    return torch.rand(tensor.shape, generator=generator) + 0.5


def _fold_scales(layer: Any) -> None:
    for linear in (layer.attention.o_proj, layer.mlp.fc2):
        linear.forward = MethodType(_scaled_linear, linear)
    layer.forward = MethodType(_dino_layer, layer)


def _fold_norm(layer: Any) -> None:
    layer.convolution.forward = MethodType(_scaled_convolution, layer.convolution)
    layer.forward = MethodType(_folded_layer, layer)


def _stride_before_narrow_convolutions(model: nn.Module) -> None:
    """Let each strided 1x1 convolution of few channels take every nth pixel first, and run without a stride.

    The result is the same. With the stride, channels last, and fewer input channels than a vector register holds,
    oneDNN's backward pass corrupts the heap (torch 2.13).
    """
    for conv in model.modules():
        if not isinstance(conv, nn.Conv2d) or conv.kernel_size != (1, 1) or conv.padding not in ((0, 0), "valid"):
            continue
        if conv.stride != (1, 1) and conv.in_channels // conv.groups < _WIDEST_VECTOR:
            conv.register_forward_pre_hook(partial(_every_nth_pixel, conv.stride))
            conv.stride = (1, 1)


def _every_nth_pixel(stride: tuple[int, ...], conv: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return args[0][..., :: stride[0], :: stride[1]], *args[1:]


def _folded_layer(layer: Any, values: Tensor) -> Tensor:
    """Run a convolution with its frozen BatchNorm folded into the kernel, which is smaller than the activations."""
    if not (values.is_cpu and layer.training):
        return type(layer).forward(layer, values)
    values = layer.convolution(values, *layer.normalization(None))
    return layer.activation(values) if hasattr(layer, "activation") else values


def _scaled_convolution(conv: Any, values: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
    if scale is None:
        return conv._conv_forward(values, conv.weight, conv.bias)
    bias = shift if conv.bias is None else conv.bias * scale + shift
    return conv._conv_forward(values, conv.weight * scale[:, None, None, None], bias)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attend over (images, heads, tokens, size), and return (images, tokens, heads, size) as transformers expects."""
    if attention_mask is not None or not query.is_cpu:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    weighting = Weighting(options["scaling"], options["dropout"])
    return attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), None, False, None, weighting), None


def _dino_layer(layer: Any, states: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
    """Run a DINOv2 block with its two layer scales folded into the weights before them.

    Those weights are smaller than the activations, and get cast anyway.
    """
    if attention_mask is not None or not (states.is_cpu and layer.training and torch.is_autocast_enabled("cpu")):
        return type(layer).forward(layer, states, attention_mask, **options)
    attention = layer.attention
    mlp = layer.mlp
    ones = states.new_ones(())  # A layer scale that is applied to this returns its own vector.
    normed = layer.norm1(states).to(torch.get_autocast_dtype("cpu"))  # One cast serves all three projections.
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    query, key, value = (project(normed).unflatten(2, (-1, attention.head_dim)) for project in projections)
    rate = attention.attention_dropout if attention.training else 0.0
    mixed = attend(query, key, value, None, False, None, Weighting(attention.scaling, rate))
    # Every module is still called, since that is what gathers a sharded one's weights.
    states = states + layer.drop_path(attention.o_proj(mixed.flatten(2), layer.layer_scale1(ones)))
    hidden = mlp.activation_fn(mlp.fc1(layer.norm2(states)))
    return states + layer.drop_path(mlp.fc2(hidden, layer.layer_scale2(ones)))


def _scaled_linear(linear: nn.Linear, values: Tensor, scale: Tensor | None = None) -> Tensor:
    if scale is None:
        return F.linear(values, linear.weight, linear.bias)
    return F.linear(values, linear.weight * scale[:, None], linear.bias * scale)


AttentionInterface.register(_IMPLEMENTATION, _attention)
