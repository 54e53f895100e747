"""The most tokens in one forward pass."""

import math
from collections.abc import Callable
from typing import Any

import torch

from acctrain.hf.loading import training_device
from acctrain.hf.packing.families import packs_for_classifying, packs_for_generating
from acctrain.memory import process_limit

_SHARE = 1 / 4  # of a GPU's memory, for activations; the rest is for weights, gradients and the optimizer
_SHARE_OF_ROOM = 0.7  # of what those leave free, where it is known
_BYTES_A_UNIT = 64  # what a block keeps for backward under autocast, for each token and unit of width
_USUAL_MLP, _BYTES_AN_MLP_UNIT = 3.5, 8  # its width in those units, and what it keeps for each unit of its own
_BYTES_A_LOGIT = 12  # a padded pass holds whole logits, their softmax and its gradient
_CPU_CAPS, _CPU_BYTES = (1024, 2048), 2.5e9
_STEP = 512
_MOST = 2**15  # a GPU gains nothing from more


def token_cap(
    config: Any,
    *,
    usual: int,
    checkpointed: bool = False,
    trains_all: bool = False,
    state_bytes: Callable[[], float] = lambda: math.inf,
) -> int:
    """`usual` is what a CPU is fastest with. `checkpointed` says that blocks are recomputed in the backward pass.

    Where a CPU `trains_all` weights, each pass adds up their gradients, and in bf16 casts them. So a small model gets
    fewer, longer passes.
    On a GPU it follows the total memory, less the model's `state_bytes`. It does not follow the free memory, so that a
    resumed run cuts its batches as before.
    Ranks whose GPUs differ all take the lowest cap.
    """
    device = training_device()
    if device.type == "cpu":
        longer = _CPU_CAPS if trains_all else ()
        cap = max([usual, *(one for one in longer if one * _token_bytes(config, checkpointed) <= _CPU_BYTES)])
    elif memory := _total_memory(device):
        room = max(_SHARE * memory, _SHARE_OF_ROOM * (memory - state_bytes()) / _excess_of_wide_blocks(config))
        cap = min(max(int(room / _token_bytes(config, checkpointed)) // _STEP * _STEP, usual), _MOST)
    else:
        cap = 8 * usual
    return min([cap, *_rope_switches(config.get_text_config())])


def longest_example(config: Any, *, checkpointed: bool, sharers: int = 1) -> int:
    """Return the power of two up to which one example's activations fit. `sharers` are processes on one CPU."""
    device = training_device()
    memory = (device.type != "cpu" and _total_memory(device)) or process_limit() / sharers
    return 2 ** math.floor(math.log2(max(_SHARE * memory / _token_bytes(config, checkpointed), 1)))


def _total_memory(device: torch.device) -> int | None:
    try:
        return torch.accelerator.get_memory_info(device)[1]
    except RuntimeError:  # Not every backend tells.
        return None


def _token_bytes(config: Any, checkpointed: bool) -> int:
    text = config.get_text_config()
    width, layers = getattr(text, "hidden_size", 4096), getattr(text, "num_hidden_layers", 32)
    # A recomputed block keeps only its input in fp32, but the one at work needs room for gradients too.
    blocks = width * (4 * layers + 2 * _BYTES_A_UNIT if checkpointed else _BYTES_A_UNIT * layers)
    is_packed = packs_for_generating(config) or packs_for_classifying(config)
    return blocks + (0 if is_packed else _BYTES_A_LOGIT * getattr(text, "vocab_size", 0))


def _excess_of_wide_blocks(config: Any) -> float:
    """Return by what factor a model keeps more than `_token_bytes` says, which assumes an MLP as wide as Llama's."""
    text = config.get_text_config()
    active = getattr(text, "num_experts_per_tok", None) or 1
    inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
    ratio = active * inner / getattr(text, "hidden_size", 4096) if isinstance(inner, int) else _USUAL_MLP
    return max(1 + _BYTES_AN_MLP_UNIT * (ratio - _USUAL_MLP) / _BYTES_A_UNIT, 1.0)


def _rope_switches(config: Any) -> list[int]:
    """Beyond these lengths, LongRoPE changes its frequencies for a whole pass, as in Phi-3.

    Under a cap no higher, a longer example has a pass to itself, so no example's positions depend on its neighbours.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope, *(kind for kind in rope.values() if isinstance(kind, dict))]  # one for all layers, or one a type
    return [kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"]
