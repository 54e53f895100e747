"""This module speeds up the training passes of image models on a CPU. The weights and the results stay as they are."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from acctrain.hf.packing.dropout import use_cheap_dropout
from acctrain.hf.packing.linear import use_faster_products
from acctrain.hf.packing.plain_attention import Weighting, attend

_IMPLEMENTATION = "acctrain_pictures"
_TRANSFORMERS = ("deit", "dinov2", "dinov2_with_registers", "vit")
_WIDEST_VECTOR = 16  # An AVX-512 register holds this many floats, and an AVX2 register holds 8.


def speed_up(model: Any) -> Any:
    """Add the fast paths of the model's family in place, and return the model."""
    use_cheap_dropout(model)
    use_faster_products(model)
    _stride_before_narrow_convolutions(model)
    if model.config.model_type in _TRANSFORMERS:
        model.set_attn_implementation(_IMPLEMENTATION)
    return model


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


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Attend over (images, heads, tokens, size), and return (images, tokens, heads, size) as transformers expects."""
    if attention_mask is not None or not query.is_cpu:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    weighting = Weighting(options["scaling"], options["dropout"])
    return attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), None, False, None, weighting), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
