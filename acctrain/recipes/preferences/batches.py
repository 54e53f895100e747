"""Pairs become a model's inputs. In a stream, the beginning that a pair's two texts share is there only once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from acctrain.recipes.common.splits import Example
from acctrain.recipes.preferences.pairs import sides_of
from acctrain.recipes.text.batches import Collator


@dataclass(frozen=True)
class PairCollator(Collator):
    """Its examples are the pairs. `sides` says of each marked token whose it is: 2n for pair n's chosen, or 2n + 1."""

    causal: bool = True

    def __call__(self, examples: list[Example]) -> dict[str, Any]:
        texts = []
        for chosen, rejected, count in map(sides_of, examples):
            # Shared tokens have the same probability in both texts, so they cancel in the loss and need no logits.
            chosen.marks[:count] = rejected.marks[:count] = 0
            texts += [chosen, rejected]
        batch = super().__call__(texts)
        sides = torch.from_numpy(np.repeat(np.arange(len(texts)), [np.count_nonzero(text.marks) for text in texts]))
        return batch | {"sides": sides, "starts": batch["starts"][::2].clone(), "owners": batch["owners"] // 2}
