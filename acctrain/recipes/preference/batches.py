"""Pairs become a model's inputs. In a stream, the beginning that a pair's two texts share is there only once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from acctrain.files import Example
from acctrain.hf import Collator
from acctrain.recipes.preference.pairs import sides_of


@dataclass(frozen=True)
class PairCollator(Collator):
    """Collates pairs. `parts` says of each marked token where it is in its pair n.

    That is 3n for the beginning that the two answers share, 3n + 1 for the rest of the chosen one, and 3n + 2 for the
    rest of the rejected one.
    """

    causal: bool = True

    def __call__(self, examples: list[Example]) -> dict[str, Any]:
        texts: list[Example] = []
        counts: list[int] = []
        for chosen, rejected, count in map(sides_of, examples):
            rejected.marks[:count] = 0  # Shared tokens have the same probability in both texts.
            counts += map(np.count_nonzero, (chosen.marks[:count], chosen.marks[count:], rejected.marks))
            texts += [chosen, rejected]
        batch = super().__call__(texts)
        parts = torch.from_numpy(np.repeat(np.arange(len(counts)), counts))
        return batch | {"parts": parts, "starts": batch["starts"][::2].clone(), "owners": batch["owners"] // 2}
