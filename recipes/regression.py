"""Copy and edit: predict the last column of a CSV file of numbers from the others.

acctrain train recipes/regression.py --recipe.path houses.csv --time-limit 20m
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, random_split

from acctrain import Data, Recipe, UsageError


@dataclass
class Regression(Recipe):
    """A small network on a table of numbers, with a fifth of the rows held out."""

    path: Path
    """A comma-separated file with one header line."""
    width: int = 64
    """Units in the hidden layer."""

    defaults = {"epochs": 50, "lr": 1e-2}  # noqa: RUF012

    def build_data(self) -> Data:
        try:
            table = torch.from_numpy(np.loadtxt(self.path, np.float32, delimiter=",", skiprows=1, ndmin=2))
        except (OSError, ValueError) as error:
            raise UsageError(f"{self.path} must be a header line, then comma-separated numbers: {error}") from None
        train, valid = random_split(TensorDataset(table[:, :-1], table[:, -1:]), [0.8, 0.2])
        self.seen = table[train.indices]
        return Data(train, eval=valid)

    def build_model(self) -> nn.Module:
        return Standardized(self.seen, self.width)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Any]:
        features, target = batch
        predicted = model(features)
        return {"loss": F.mse_loss(predicted, target), "mae": F.l1_loss(predicted, target)}


class Standardized(nn.Module):
    """Takes and gives values in the table's own units, so that the export needs nothing else."""

    def __init__(self, table: Tensor, width: int) -> None:
        super().__init__()
        self.mean, self.scale = nn.Buffer(table.mean(0)), nn.Buffer(table.std(0).clamp_min(1e-6))
        self.layers = nn.Sequential(nn.Linear(table.shape[1] - 1, width), nn.GELU(), nn.Linear(width, 1))

    def forward(self, features: Tensor) -> Tensor:
        return self.layers((features - self.mean[:-1]) / self.scale[:-1]) * self.scale[-1] + self.mean[-1]
