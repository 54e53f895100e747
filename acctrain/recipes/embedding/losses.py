"""Define contrastive losses over a whole batch. They take unit vectors, as (examples, slots, width)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acctrain import Mean

NEVER = -1e9  # finite, so that a text without negatives has a gradient of 0 and not of NaN


def row_losses(scores: Tensor, right: Tensor, wrong: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's mean cross-entropy of a right candidate among the wrong ones, and whether it has one."""
    rivals = scores.masked_fill(~wrong, NEVER).logsumexp(1, keepdim=True)
    counts = right.sum(1)
    return (F.softplus(rivals - scores) * right).sum(1) / counts.clamp(min=1), counts > 0


def contrast(scores: Tensor, right: Tensor, wrong: Tensor) -> Mean:
    """Return the mean of `row_losses` over the rows that have a right candidate."""
    losses, is_counted = row_losses(scores, right, wrong)
    return Mean(losses.sum(), is_counted.sum())


def _scores(queries: Tensor, candidates: Tensor, scale: float) -> Tensor:
    with torch.autocast(queries.device.type, enabled=False):  # bf16 would round close cosines together
        return scale * queries @ candidates.T


class PairLoss:
    """Under this loss, each anchor picks its positive from the batch's candidates.

    Its own text and its other matches are left out.
    """

    def __init__(self, anchors: np.ndarray, positives: np.ndarray, scale: float) -> None:
        # The XOR of two identities stands for the pair in either order, and is 0 for equal texts.
        self._matches = torch.from_numpy(np.unique(np.append(anchors ^ positives, 0)))
        self._scale = scale
        self._copies: dict[torch.device, Tensor] = {}

    def __call__(self, vectors: Tensor, identities: Tensor, _labels: Tensor) -> Mean:
        if (device := vectors.device) not in self._copies:
            self._copies[device] = self._matches.to(device)
        matches = self._copies[device]
        candidates = identities[:, 1:].T.flatten()
        pairs = identities[:, :1] ^ candidates
        is_match = matches[torch.searchsorted(matches, pairs).clamp(max=len(matches) - 1)] == pairs
        scores = _scores(vectors[:, 0], vectors[:, 1:].transpose(0, 1).flatten(0, 1), self._scale)
        own = torch.eye(*scores.shape, dtype=torch.bool, device=device)
        return contrast(scores, own, ~is_match & (candidates != 0))


class LabelLoss:
    """Under this loss, each text picks every other of its label from those of other labels.

    Equal texts are not compared.
    """

    def __init__(self, scale: float) -> None:
        self._scale = scale

    def __call__(self, vectors: Tensor, identities: Tensor, labels: Tensor) -> Mean:
        labels = labels[:, None].expand_as(identities).flatten()
        vectors = vectors.flatten(0, 1)
        identities = identities.flatten()
        compared = (identities[:, None] != identities) & (identities[:, None] != 0) & (identities != 0)
        same = labels[:, None] == labels
        return contrast(_scores(vectors, vectors, self._scale), compared & same, compared & ~same)
