"""Choose each next token. A sample's random numbers depend on its seed alone, and not on its neighbours in a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from acctrain.errors import UsageError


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

    def choose(self, logits: Tensor, uniforms: Sequence[float]) -> Tensor:
        """Return a token for each row of logits, given a random number from 0 to 1 for each."""
        if not self.temperature:
            return logits.argmax(1)
        probabilities = ((logits - logits.amax(1, keepdim=True)) / self.temperature).softmax(1)
        if self.top_p < 1:
            descending = probabilities.sort(1, descending=True).values
            kept = (descending.cumsum(1) - descending < self.top_p).sum(1, keepdim=True)
            probabilities = probabilities.masked_fill(probabilities < descending.gather(1, kept - 1), 0)
        cumulative = probabilities.cumsum(1)
        # In (0, total], a point lies within a token whose probability is above 0.
        points = (1 - torch.tensor(uniforms, device=logits.device))[:, None].clamp(min=1e-30) * cumulative[:, -1:]
        return (cumulative < points).sum(1)
