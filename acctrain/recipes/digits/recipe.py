"""This is the default recipe. It needs no files and no network."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import distribution
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from acctrain import Data, Mean, Recipe


@dataclass(kw_only=True)
class Digits(Recipe):
    """Handwritten digits of 8 by 8 pixels (Alpaydin and Kaynak's, as bundled with scikit-learn), a fifth held out."""

    width: int = 256
    """Units in each of the two hidden layers."""
    dropout: float = 0.1
    """The share of units dropped in training."""

    command_name = "digits"
    trusted_loss = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "epochs": 40,
        "batch_size": 64,
        "lr": 3e-3,
        "warmup": 0.05,
        "eval_at_start": True,
        "eval_every": "10epoch",
        "best_metric": "max:eval/accuracy",
    }

    def build_data(self) -> Data:
        # Importing scikit-learn, to call `load_digits`, would take longer than the training.
        file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
        rows = torch.from_numpy(np.loadtxt(str(file), delimiter=",", dtype=np.int64))
        images = rows[:, :-1] / 8 - 1
        labels = rows[:, -1]
        held_out = torch.arange(len(labels)) % 5 == 0
        return Data(
            TensorDataset(images[~held_out], labels[~held_out]), eval=TensorDataset(images[held_out], labels[held_out])
        )

    def build_model(self) -> nn.Module:
        def hidden(inputs: int) -> list[nn.Module]:
            return [nn.Linear(inputs, self.width), nn.ReLU(), nn.Dropout(self.dropout)]

        return nn.Sequential(*hidden(64), *hidden(self.width), nn.Linear(self.width, 10))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Any]:
        images, labels = batch
        logits = model(images)
        is_right = logits.argmax(-1) == labels
        if model.training:
            return {"loss": F.cross_entropy(logits, labels), "accuracy": Mean(is_right.sum(), len(labels))}
        return {"loss": Mean.of(F.cross_entropy(logits, labels, reduction="none")), "accuracy": Mean.of(is_right)}
