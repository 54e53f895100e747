"""This module adds the fast paths for training to a Hugging Face model."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation

from acctrain.hf.packing.attention import IMPLEMENTATION
from acctrain.hf.packing.dropout import use_cheap_dropout
from acctrain.hf.packing.experts import autocast_experts
from acctrain.hf.packing.linear import use_faster_products

# In other families, norms of these names also feed the residual stream, or a router that works in fp32.
_LIKE_LLAMA = {"gemma", "granite", "llama", "ministral", "ministral3", "mistral", "phi3", "qwen2", "qwen3", "smollm3"}
_WITH_PLAIN_ATTENTION = {"bart", "m2m_100", "marian", "mbart", "mt5", "t5", "whisper"}
_NORMS = (".input_layernorm", ".post_attention_layernorm")


def fit_out(model: Any, *, packed: bool) -> Any:
    """Add the fast paths. The model's state dict and the result of its ordinary forward pass stay as they are."""
    if packed:
        model.set_attn_implementation(IMPLEMENTATION)
        for name, module in model.named_modules():
            if model.config.model_type in _LIKE_LLAMA and name.endswith(_NORMS):
                module.register_forward_hook(_cast_once)
    use_cheap_dropout(model)
    use_faster_products(model)
    autocast_experts(model)
    # cuDNN's attention, which an H100 prefers, makes a plan for each new shape, and texts have many. The switch is the
    # process's, since a block that is recomputed in the backward pass has to choose the same kernel again.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return model


def fit_out_padded(model: Any) -> Any:
    """Add the fast paths to an encoder-decoder model, whose examples are padded."""
    if model.config.model_type in _WITH_PLAIN_ATTENTION and model._can_set_attn_implementation():
        for part in model.modules():
            if isinstance(part, PreTrainedModel):  # T5's encoder and decoder each have a copy of the config.
                part.set_attn_implementation(IMPLEMENTATION)
    for name, module in list(model.named_modules()):
        if type(module) is NewGELUActivation:  # It is the same function, in eight operations.
            model.set_submodule(name, nn.GELU(approximate="tanh"))
    return fit_out(model, packed=False)


def _cast_once(norm: nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
    """Cast a norm's output to the autocast type. Only linear layers read it, and each would keep its own cast."""
    device = output.device.type
    return output.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else output
