"""An exponential moving average of a model's weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from acctrain.core.weights import local, plain_name


class Ema:
    """Averages parameters and the running statistics of norm layers, which have to match them.

    Other buffers (counters, masks) are no quantity to average, and keep their current value.
    """

    def __init__(self, model: nn.Module, weights: Mapping[str, Tensor], decay: float) -> None:
        parameters = {plain_name(name) for name, _ in model.named_parameters()}
        self._decay = decay
        self._weights = {
            name: tensor
            for name, tensor in weights.items()
            if tensor.is_floating_point() and (name in parameters or name.endswith(("running_mean", "running_var")))
        }
        # In half precision, a step of (1 - decay) would be rounded away.
        self.averages = {
            name: tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
            for name, tensor in self._weights.items()
        }

    def update(self) -> None:
        averages = [local(average) for average in self.averages.values()]
        current = [local(tensor).to(mean.dtype) for tensor, mean in zip(self._weights.values(), averages, strict=True)]
        torch._foreach_lerp_(averages, current, 1 - self._decay)
