"""Start a model that has adapters in its own layers from another's weights."""

from typing import Any

from acctrain import Origin, UsageError


def with_adapted_names(model: Any, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
    """Return the tensors of `init_from` under the names that an adapted layer gives its own weights.

    Checkpoints keep those weights, so they may be any model's.
    """
    held = {name.replace(".base_layer.", "."): name for name in model.state_dict()}
    if any(".lora_" in name and name not in held for name in tensors):
        raise UsageError(f"{origin.shown} has adapters. Give its --recipe.lora_rank, or start from its model/ folder.")
    return {held.get(name, name): tensor for name, tensor in tensors.items()}
