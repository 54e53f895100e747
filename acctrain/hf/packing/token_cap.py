"""This module chooses the most tokens that one forward pass may take."""

import math
from collections.abc import Callable
from typing import Any

import torch

from acctrain.hf.loading import training_device
from acctrain.hf.packing.families import packs_for_classifying, packs_for_generating
from acctrain.memory import process_limit

# Activations may take this share of the memory. The rest is for weights, gradients and the optimizer.
_ACTIVATION_SHARE = 1 / 4
_FREE_SHARE = 0.7  # Where the size of those three is known, activations may take this share of what they leave.
_BYTES_PER_UNIT = 64  # Under autocast, a block keeps this much for backward, for each token and unit of hidden size.
_USUAL_MLP_RATIO = 3.5  # That assumes an MLP of this many times the hidden size.
_BYTES_PER_MLP_UNIT = 8  # An MLP keeps this much for each token and unit of its own width.
_BYTES_PER_LOGIT = 12  # A padded pass holds whole logits, their softmax and its gradient.
_CPU_CAPS = (1024, 2048)
_CPU_BYTES = 2.5e9  # A CPU takes one of those caps only if its activations fit in this.
_STEP = 512
_MAX_TOKENS = 2**15  # A GPU gains nothing from more.


def token_cap(
    config: Any,
    *,
    usual: int,
    checkpointed: bool = False,
    trains_all: bool = False,
    state_bytes: Callable[[], float] = lambda: math.inf,
) -> int:
    """Return the most tokens for one forward pass.

    `usual` is what a CPU is fastest with. `checkpointed` says that blocks are recomputed in the backward pass. Where a
    CPU `trains_all` weights, each pass adds up their gradients, and in bf16 casts them. So a small model gets fewer,
    longer passes.

    On a GPU the cap follows the total memory, less the model's `state_bytes`. It does not follow the free memory, so
    that a resumed run cuts its batches as before. Ranks whose GPUs differ all take the lowest cap.
    """
    device = training_device()
    if device.type == "cpu":
        longer = _CPU_CAPS if trains_all else ()
        fitting = [tokens for tokens in longer if tokens * _token_bytes(config, checkpointed) <= _CPU_BYTES]
        cap = max([usual, *fitting])
    elif memory := _total_memory(device):
        room = max(_ACTIVATION_SHARE * memory, _FREE_SHARE * (memory - state_bytes()) / _wide_mlp_factor(config))
        tokens = int(room / _token_bytes(config, checkpointed)) // _STEP * _STEP
        cap = min(max(tokens, usual), _MAX_TOKENS)
    else:
        cap = 8 * usual
    return min([cap, *_rope_switches(config.get_text_config())])


def longest_example(config: Any, *, checkpointed: bool, sharers: int = 1) -> int:
    """Return the power of two up to which one example's activations fit. `sharers` are processes on one CPU."""
    device = training_device()
    device_memory = None if device.type == "cpu" else _total_memory(device)
    memory = device_memory or process_limit() / sharers
    return 2 ** math.floor(math.log2(max(_ACTIVATION_SHARE * memory / _token_bytes(config, checkpointed), 1)))


def _total_memory(device: torch.device) -> int | None:
    try:
        return torch.accelerator.get_memory_info(device)[1]
    except RuntimeError:  # Not every backend reports it.
        return None


def _token_bytes(config: Any, checkpointed: bool) -> int:
    """Estimate the bytes of activations that one token needs in a training pass."""
    text = config.get_text_config()
    width = getattr(text, "hidden_size", 4096)
    layers = getattr(text, "num_hidden_layers", 32)
    # A recomputed block keeps only its input in fp32, but the one at work needs room for gradients too.
    blocks = width * (4 * layers + 2 * _BYTES_PER_UNIT if checkpointed else _BYTES_PER_UNIT * layers)
    is_packed = packs_for_generating(config) or packs_for_classifying(config)
    return blocks + (0 if is_packed else _BYTES_PER_LOGIT * getattr(text, "vocab_size", 0))


def _wide_mlp_factor(config: Any) -> float:
    """Return by what factor a model keeps more than `_token_bytes` says, which assumes an MLP as wide as Llama's."""
    text = config.get_text_config()
    active = getattr(text, "num_experts_per_tok", None) or 1
    inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
    ratio = active * inner / getattr(text, "hidden_size", 4096) if isinstance(inner, int) else _USUAL_MLP_RATIO
    return max(1 + _BYTES_PER_MLP_UNIT * (ratio - _USUAL_MLP_RATIO) / _BYTES_PER_UNIT, 1.0)


def _rope_switches(config: Any) -> list[int]:
    """Return the lengths beyond which LongRoPE changes its frequencies for a whole pass, as in Phi-3.

    Under a cap no higher, a longer example has a pass to itself, so no example's positions depend on its neighbours.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    # A config has one set of parameters for all layers, or one for each type of layer.
    kinds = [rope, *(kind for kind in rope.values() if isinstance(kind, dict))]
    return [kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"]
