"""A four-direction RNN over images. Its directions run side by side, in the backward pass too.

acctrain train recipes/multidirectional_rnn.py

The data is scikit-learn's copy of the UCI handwritten digits (E. Alpaydin and C. Kaynak).
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, random_split

from acctrain import Data, Mean, ParallelBranches, Recipe, UsageError


class Sweep(nn.Module):
    """Reads an image pixel by pixel from one corner. A pixel's state comes from its two neighbours already read."""

    def __init__(self, width: int, flips: tuple[int, ...]) -> None:
        super().__init__()
        self.width, self.flips = width, flips
        self.gates = nn.Linear(1 + 2 * width, 3 * width)

    def forward(self, images: Tensor) -> Tensor:
        """From [batch, rows, columns] to the state at the far corner, which has seen every pixel."""
        pixels = images.flip(self.flips).permute(1, 2, 0).unsqueeze(-1)
        border = images.new_zeros(len(images), self.width)
        above = [border] * pixels.shape[1]
        for row in pixels:
            state = border
            for column, pixel in enumerate(row):
                new, keep, side = self.gates(torch.cat([pixel, state, above[column]], dim=1)).chunk(3, dim=1)
                past = state + side.sigmoid() * (above[column] - state)
                state = above[column] = past + keep.sigmoid() * (new.tanh() - past)
        return state


class FourWayRNN(nn.Module):
    def __init__(self, width: int, classes: int, workers: int | None) -> None:
        super().__init__()
        self.sweeps = ParallelBranches([Sweep(width, flips) for flips in [(), (1,), (2,), (1, 2)]], workers=workers)
        self.head = nn.Linear(4 * width, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(torch.cat(self.sweeps(images), dim=1))


@dataclass
class MultidirectionalRNN(Recipe):
    """Classify 8 by 8 images of digits."""

    width: int = 32
    """The size of each direction's state."""
    workers: int | None = None
    """Processes that share the four directions. The default is one a core; 1 runs them in a plain loop."""

    defaults: ClassVar[dict[str, Any]] = {"epochs": 12, "batch_size": 64, "lr": 0.02, "precision": "fp32"}

    def __post_init__(self) -> None:
        if self.width < 1:
            raise UsageError(f"width is {self.width}. It must be 1 or more.")

    def build_data(self) -> Data:
        digits = load_digits()
        examples = TensorDataset(torch.tensor(digits.images).float() / 4 - 1, torch.tensor(digits.target))
        train, valid = random_split(examples, [0.8, 0.2], torch.Generator().manual_seed(0))
        return Data(train, eval=valid)

    def build_model(self) -> nn.Module:
        return FourWayRNN(self.width, 10, self.workers)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Any]:
        images, labels = batch
        logits = model(images)
        return {
            "loss": F.cross_entropy(logits, labels),
            "accuracy": Mean((logits.argmax(-1) == labels).sum(), len(labels)),
        }
