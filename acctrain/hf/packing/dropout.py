"""This module makes dropout cheap on a CPU, where torch spends a whole Mersenne Twister draw on each element."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16


def dropout(values: Tensor, rate: float) -> Tensor:
    """Apply dropout as `F.dropout` does in training. On a CPU, the rate is rounded to a multiple of 1/65536."""
    dropped = round(rate * _LEVELS)
    if values.device.type != "cpu" or not 0 < dropped < _LEVELS:
        return F.dropout(values, rate)
    # The seed comes from torch's generator, so that exact resumes and activation checkpointing see the same mask.
    seed = int(torch.randint(2**62, ()))
    bits = np.random.SFC64(seed).random_raw(values.numel() // 4 + 1).view(np.int16)[: values.numel()]
    kept = torch.from_numpy(bits).ge_(dropped - _LEVELS // 2)
    return values * kept.to(values.dtype).mul_(_LEVELS / (_LEVELS - dropped)).view(values.shape)


class Dropout(nn.Dropout):
    """A dropout layer acts as `nn.Dropout` does, with masks that are cheaper to draw on a CPU."""

    def forward(self, values: Tensor) -> Tensor:
        return dropout(values, self.p) if self.training else values


def use_cheap_dropout(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if type(module) is nn.Dropout:
            model.set_submodule(name, Dropout(module.p).train(module.training))
