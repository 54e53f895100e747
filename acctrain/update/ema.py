"""An exponential moving average of a model's weights."""

from collections.abc import Mapping
from typing import Any

import torch

from acctrain.weights import Weights, fill, local


class Ema:
    """Averages parameters and the running statistics of norm layers, which have to match them.

    Other buffers (counters, masks) are no quantity to average, and keep their current value.
    """

    def __init__(self, weights: Weights, decay: float | None) -> None:
        """Without a decay, it averages nothing."""
        self._decay = decay or 0.0
        self._weights = {
            name: tensor
            for name, tensor in (weights.saved() if decay else {}).items()
            if tensor.is_floating_point()
            and (name in weights.parameters or name.endswith(("running_mean", "running_var")))
        }
        # In half precision, a step of (1 - decay) would be rounded away.
        self.averages = {
            name: tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
            for name, tensor in self._weights.items()
        }

    def update(self) -> None:
        if self.averages:
            means = [local(average) for average in self.averages.values()]
            current = [local(tensor).to(mean.dtype) for tensor, mean in zip(self._weights.values(), means, strict=True)]
            torch._foreach_lerp_(means, current, 1 - self._decay)

    def state_dict(self) -> dict[str, Any]:
        return {"ema": self.averages or None}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, average in self.averages.items():
            fill(average, (saved["ema"] or {}).get(name, saved["model"][name]))
