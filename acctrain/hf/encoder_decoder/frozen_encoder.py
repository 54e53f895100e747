"""Keep a frozen encoder's states, so that each example goes through it once and not in each epoch."""

import os
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from acctrain.hf.generation.decoding import is_sharded
from acctrain.memory import process_limit
from acctrain.weights import evaluating

_MEMORY_SHARE = 1 / 4

_KEPT: WeakKeyDictionary[nn.Module, dict[tuple[int, torch.dtype], Tensor]] = WeakKeyDictionary()


def encoder_states(encoder: nn.Module, features: Tensor, keys: Sequence[Any]) -> Tensor:
    """Return the states for a batch of features. Examples with equal `keys` have equal features."""
    if any(parameter.requires_grad for parameter in encoder.parameters()):
        _KEPT.pop(encoder, None)
        return encoder(features).last_hidden_state
    with evaluating(encoder):
        # A GPU has no memory to spare, and the ranks of a sharded model all have to make the same passes.
        if not features.is_cpu or is_sharded(encoder) or None in keys:
            return encoder(features).last_hidden_state
        return torch.stack([_states_of(encoder, own, key) for own, key in zip(features, keys, strict=True)])


def _states_of(encoder: nn.Module, features: Tensor, key: int) -> Tensor:
    """Return one example's states. It is encoded alone, so they have the same bits whether or not they were kept."""
    # Only linear layers read the states, and autocast would round them for each.
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else features.dtype
    kept = _KEPT.setdefault(encoder, {})
    if (key, dtype) in kept:
        return kept[key, dtype]
    states = encoder(features[None]).last_hidden_state[0].to(dtype)
    room = _MEMORY_SHARE * process_limit() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if sum(one.nbytes for one in kept.values()) + states.nbytes <= room:
        kept[key, dtype] = states
    return states
