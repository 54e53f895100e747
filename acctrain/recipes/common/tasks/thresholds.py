"""Choose the logit above which each label applies."""

from collections.abc import Iterable

import torch
from torch import Tensor

_GRID = torch.linspace(-6, 4, 101)
_TRUST = 30  # the examples of a label at which its own best threshold counts as much as the common one


def choose_thresholds(batches: Iterable[tuple[Tensor, Tensor]], labels: int) -> Tensor:
    """Choose by F1, from batches of logits and of whether each label is true. Only their histograms are kept.

    A label with few examples stays near the threshold that suits all, since its own best one is luck.
    """
    of_all, of_true = torch.zeros(2, len(_GRID) + 1, labels)
    for logits, true in batches:
        exceeded = torch.bucketize(logits.nan_to_num(nan=-torch.inf), _GRID)
        of_all.scatter_add_(0, exceeded, torch.ones_like(logits))
        of_true.scatter_add_(0, exceeded, true.float())
    support = of_true.sum(0)
    if not support.any():
        return torch.zeros(labels)
    chosen, hits = ((counts.sum(0) - counts.cumsum(0))[:-1] for counts in (of_all, of_true))
    f1 = 2 * hits / (chosen + support + 1e-9)
    smoothed = torch.softmax(-((_GRID[:, None] - _GRID) ** 2) / (2 * 0.3**2), 1) @ f1
    smoothed -= 1e-4 * _GRID[:, None].abs()  # among equals, the one nearest a half
    common = _GRID[smoothed[:, support > 0].mean(1).argmax()]
    own = _GRID[smoothed.argmax(0)]
    return torch.lerp(common, own, support / (support + _TRUST))
