"""This module freezes the statistics of a model's BatchNorm layers."""

import torch.nn.functional as F
from torch import Tensor, nn


class FrozenBatchNorm(nn.Module):
    """A frozen BatchNorm keeps its pretrained statistics, so that no image's result depends on others in its pass."""

    def __init__(self, norm: nn.BatchNorm1d | nn.BatchNorm2d) -> None:
        super().__init__()
        self.weight = norm.weight
        self.bias = norm.bias
        self.eps = norm.eps
        for name, buffer in norm.named_buffers():
            self.register_buffer(name, buffer)

    def forward(self, values: Tensor) -> Tensor:
        mean = self.get_buffer("running_mean")
        variance = self.get_buffer("running_var")
        return F.batch_norm(values, mean, variance, self.weight, self.bias, training=False, eps=self.eps)


def freeze_batch_norm(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and module.track_running_stats:
            model.set_submodule(name, FrozenBatchNorm(module))
