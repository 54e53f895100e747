"""The logit above which each label applies."""

import torch
from torch import Tensor

_GRID = torch.linspace(-6, 4, 101)
_AT_ONCE = 256  # labels
_TRUST = 30  # the examples of a label at which its own best threshold counts as much as the common one


def choose_thresholds(logits: Tensor, true: Tensor) -> Tensor:
    """By F1. A label with few examples stays near the threshold that suits all, since its own best one is luck."""
    support = true.sum(0)
    if not support.any():
        return torch.zeros(true.shape[1])
    f1 = torch.cat([_f1(*some) for some in zip(logits.split(_AT_ONCE, 1), true.split(_AT_ONCE, 1), strict=True)], 1)
    smoothed = torch.softmax(-((_GRID[:, None] - _GRID) ** 2) / (2 * 0.3**2), 1) @ f1
    smoothed -= 1e-4 * _GRID[:, None].abs()  # among equals, the one nearest a half
    common, own = _GRID[smoothed[:, support > 0].mean(1).argmax()], _GRID[smoothed.argmax(0)]
    return torch.lerp(common, own, support / (support + _TRUST))


def _f1(logits: Tensor, true: Tensor) -> Tensor:
    """Return each label's F1 at each threshold of the grid, from a histogram of its logits."""
    exceeded = torch.bucketize(logits.contiguous().nan_to_num(nan=-torch.inf), _GRID)

    def above_each(weights: Tensor) -> Tensor:
        counts = torch.zeros(len(_GRID) + 1, logits.shape[1], dtype=torch.int64).scatter_add_(0, exceeded, weights)
        return (counts.sum(0) - counts.cumsum(0))[:-1]

    return 2 * above_each(true.long()) / (above_each(torch.ones_like(exceeded)) + true.sum(0) + 1e-9)
