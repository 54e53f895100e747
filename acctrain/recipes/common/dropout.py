"""Turn dropout off, for a loss that compares the model's probabilities with earlier ones."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

_RATES = ("dropout", "pdrop", "layerdrop", "jitter")
_NO_RATE = "router_jitter_noise"  # Phi-3.5-MoE's router weighs its experts by it, in evaluation too


def train_as_evaluated(model: nn.Module) -> None:
    """Turn off what only one of the two modes does, as it would be noise in each ratio. The export keeps it all.

    The adapters' dropout stays, since they have it only when it is asked for.
    """
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and ".lora_dropout." not in name:
            module.p = 0.0
        vars(module).update(_zeros(module))
        config = vars(module).get("config")  # some families read it in each pass
        if module is not model and isinstance(config, PreTrainedConfig) and (zeros := _zeros(config)):
            vars(module)["config"] = own = copy.copy(config)
            vars(own).update(zeros)


def _zeros(owner: Any) -> dict[str, Any]:
    """Return a zero for each of the owner's dropout rates, and for RWKV's `rescale_every`.

    That changes its weights in place for evaluation, which a swap of weights would not undo.
    """
    return {
        name: type(value)(0)
        for name, value in vars(owner).items()
        if (isinstance(value, float) and name != _NO_RATE and any(word in name for word in _RATES) and value)
        or (name == "rescale_every" and value)
    }
