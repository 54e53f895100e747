"""An exponential moving average of a model's weights."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from acctrain.shards import local, refilled
from acctrain.weights import Weights

logger = logging.getLogger(__name__)


class Ema:
    """Averages parameters and the running statistics of norm layers, which have to match them.

    Other buffers (counters, masks) are no quantity to average, and keep their current value.
    """

    def __init__(self, weights: Weights, decay: float | None, *, warmup: bool) -> None:
        """Start from the current weights. Without a decay, it averages nothing."""
        self._weights = weights
        self._decay = decay or 0.0
        self._warmup = warmup
        self._warned = False
        self.averages: dict[str, Tensor] = {}
        self.extend()

    def extend(self) -> None:
        """Start an average for each tensor of a checkpoint that has none."""
        if not self._decay:
            return
        for name, tensor in self._weights.saved().items():
            is_quantity = name in self._weights.parameters or name.endswith(("running_mean", "running_var"))
            if is_quantity and tensor.is_floating_point() and name not in self.averages:
                # In half precision, a step of (1 - decay) would be rounded away.
                self.averages[name] = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)

    def update(self, step: int) -> None:
        """Take the current weights into the average."""
        if not self.averages:
            return
        weights = self._weights.all()
        for name, average in self.averages.items():
            if average.shape != weights[name].shape:  # A statistic may start as one number, and then have more.
                self.averages[name] = weights[name].detach().to(average.dtype, copy=True)
        means = [local(average) for average in self.averages.values()]
        current = [local(weights[name]).to(mean.dtype) for name, mean in zip(self.averages, means, strict=True)]
        decay = min(self._decay, (1 + step) / (10 + step)) if self._warmup else self._decay
        torch._foreach_lerp_(means, current, 1 - decay)

    def warn_of_initial_weights(self, steps: float, *, final: bool = True) -> None:
        """Warn, once, if the initial weights are most of the average after `steps` updates."""
        share = self._decay**steps
        if self._warmup or self._warned or share <= 0.5:
            return
        self._warned = True
        logger.log(
            logging.WARNING if final else logging.INFO,
            "With ema_decay %g, the average after %d steps is %.0f%% the initial weights, and it is what gets scored "
            "and exported. Set ema_warmup to true, or lower ema_decay to about %.4g.",
            self._decay,
            steps,
            100 * share,
            math.exp(-10 / steps),
        )

    def state_dict(self) -> dict[str, Any]:
        return {"ema": self.averages or None}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.extend()
        for name, average in self.averages.items():
            if name in saved["model"]:
                self.averages[name] = refilled(average, (saved["ema"] or {}).get(name, saved["model"][name]))
