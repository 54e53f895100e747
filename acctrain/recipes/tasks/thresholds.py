"""The logit above which each label applies."""

import torch
from torch import Tensor

_GRID = torch.linspace(-6, 4, 101)
_TRUST = 30  # the examples of a label at which its own best threshold counts as much as the common one


def choose_thresholds(logits: Tensor, true: Tensor) -> Tensor:
    """By F1. A label with few examples stays near the threshold that suits all, since its own best one is luck."""
    support = true.sum(0)
    if not support.any():
        return torch.zeros(true.shape[1])
    f1 = torch.stack([2 * ((chosen := logits > at) & true).sum(0) / (chosen.sum(0) + support + 1e-9) for at in _GRID])
    smoothed = torch.softmax(-((_GRID[:, None] - _GRID) ** 2) / (2 * 0.3**2), 1) @ f1
    smoothed -= 1e-4 * _GRID[:, None].abs()  # among equals, the one nearest a half
    common, own = _GRID[smoothed[:, support > 0].mean(1).argmax()], _GRID[smoothed.argmax(0)]
    return torch.lerp(common, own, support / (support + _TRUST))
