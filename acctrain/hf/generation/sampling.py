"""Choose each next token. A sample's random numbers depend on its seed alone, and not on its neighbours in a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from acctrain.errors import UsageError

_BLOCK = 128  # Most vocabularies are a multiple of it.


@dataclass(frozen=True)
class Sampling:
    """These settings say how tokens are drawn. At a temperature of 0, the likeliest is taken."""

    temperature: float = 0.0
    top_p: float = 1.0
    """Tokens are drawn from the fewest likeliest ones that together have this probability."""
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UsageError(
                f"--temperature is {self.temperature}. Give 0 for the likeliest answer, or one such as 0.7."
            )
        if not 0 < self.top_p <= 1:
            raise UsageError(f"--top-p is {self.top_p}. Give a share above 0 and up to 1.")
        if self.top_p < 1 and not self.temperature:
            raise UsageError("--top-p is for sampling. Add --temperature, such as 0.7.")
        if self.seed < 0:
            raise UsageError(f"--seed is {self.seed}. Give 0 or more.")

    def choose(self, logits: Tensor, generators: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor]:
        """Return a token for each row of logits, and its log-probability at the temperature, or else at 1."""
        scaled = logits - logits.amax(1, keepdim=True)
        if self.temperature not in (0, 1):
            scaled /= self.temperature
        weights = scaled.exp()
        tokens = _draw(self._likeliest(weights), generators) if self.temperature else logits.argmax(1)
        return tokens, scaled.gather(1, tokens[:, None])[:, 0] - weights.sum(1).log()

    def _likeliest(self, weights: Tensor) -> Tensor:
        """Return the weights, with 0 for the tokens beyond `top_p`."""
        if self.top_p == 1:
            return weights
        descending = weights.sort(1, descending=True).values
        before = descending.cumsum(1) - descending
        kept = (before < self.top_p * weights.sum(1, keepdim=True)).sum(1, keepdim=True)
        return weights.masked_fill(weights < descending.gather(1, kept - 1), 0)


def _draw(weights: Tensor, generators: Sequence[np.random.Generator]) -> Tensor:
    """Draw a column of each row in proportion to its weight: first a block of columns, and then one in that block.

    Each draw is a race of exponential clocks, whose winner rounding can change only in a near-tie. With one number on
    the cumulative sum, rounding in the likely tokens' weights would shift every rare token to a neighbour.
    """
    if spare := -weights.shape[1] % _BLOCK:
        weights = F.pad(weights, (0, spare))
    blocks = weights.unflatten(1, (-1, _BLOCK))
    count = blocks.shape[1]
    times = np.stack([generator.standard_exponential(count + _BLOCK, np.float32) for generator in generators])
    of_blocks, of_columns = torch.from_numpy(times).clamp(min=1e-30).to(weights.device).split([count, _BLOCK], 1)
    block = (blocks.sum(2) / of_blocks).argmax(1)
    columns = blocks[torch.arange(len(blocks), device=weights.device), block]
    return block * _BLOCK + (columns / of_columns).argmax(1)
