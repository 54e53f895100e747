"""What the weights that a run started from make of each example, for a loss that compares the model with them.

The scores stand in for a second model. They are part of the run's state, so they need no cache to resume.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acctrain.data.datasets import Data, eval_sets
from acctrain.recipe import Recipe
from acctrain.shards import refilled
from acctrain.weights import Weights


@dataclass
class Scored:
    """A dataset, with a number for each example."""

    dataset: Any
    key: str  # all that the numbers depend on, but for the weights
    values: np.ndarray
    known: np.ndarray

    @staticmethod
    def of(dataset: Any, how: str) -> "Scored":
        size = len(dataset)
        return Scored(dataset, f"{how} {dataset.fingerprint}", np.zeros(size, np.float32), np.zeros(size, bool))

    def lacks(self, indices: Sequence[int]) -> bool:
        return not self.known[list(indices)].all()

    def add(self, indices: Sequence[int], values: Tensor) -> None:
        """An example keeps its first score, since one from another batch differs by rounding."""
        places = np.array(indices)
        is_new = ~self.known[places]
        self.values[places[is_new]], self.known[places] = values.numpy()[is_new], True


class Reference:
    """Every rank holds all the scores."""

    def __init__(self, recipe: Recipe, data: Data, weights: Weights, precision: str) -> None:
        self.is_needed = type(recipe).reference_scores is not Recipe.reference_scores
        self._may_lack = False
        self.training = [Scored.of(data.train, f"training {precision}")] if self.is_needed else []
        self.evaluation = [Scored.of(one, "evaluation") for one in eval_sets(data).values() if self.is_needed]
        self.copies = Copies(weights)
        self.start(None)

    def start(self, init_from: Path | str | None) -> None:
        self.checksum: list[int] | None = None  # of the starting weights
        self.source = str(init_from) if init_from else None  # where they came from
        self.copies.tensors.clear()
        for scored in (*self.training, *self.evaluation):
            scored.known[:] = False

    def scores(self, dataset: Any, indices: Sequence[int]) -> Tensor:
        scored = next((one for one in (*self.training, *self.evaluation) if one.dataset is dataset), None)
        if (scored is None or scored.lacks(indices)) and not self._may_lack:
            raise RuntimeError("A batch has reached the loss without its reference scores.")
        return torch.from_numpy(scored.values[list(indices)]) if scored else torch.zeros(len(indices))

    @contextmanager
    def doing_without(self) -> Iterator[None]:
        """For passes whose losses do not matter, as in a trial. A missing score is then 0."""
        before, self._may_lack = self._may_lack, True
        try:
            yield
        finally:
            self._may_lack = before

    @property
    def unscored_evaluation(self) -> float:
        """The share of the evaluation examples."""
        return float(1 - np.concatenate([one.known for one in self.evaluation]).mean()) if self.evaluation else 0.0

    def state_dict(self) -> dict[str, Any]:
        scores = {one.key: (one.values, one.known) for one in (*self.training, *self.evaluation)}
        return {"reference": {"checksum": self.checksum, "source": self.source, "scores": scores}} if scores else {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Scores of other examples, or in another precision, are left behind."""
        if not self.is_needed:
            return
        own = saved["reference"]
        self.start(own["source"])
        self.checksum = own["checksum"]
        for scored in (*self.training, *self.evaluation):
            if scored.key in own["scores"]:
                scored.values[:], scored.known[:] = own["scores"][scored.key]
        self.copies.load_state_dict(saved)


class Copies:
    """The starting values of the trained weights, where those are only adapters. A rank may hold a part of each."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.tensors: dict[str, Tensor] = {}

    def extend(self) -> None:
        """Before the parameters that have no copy yet have changed."""
        for name, parameter in self._weights.parameters.items():
            if parameter.requires_grad and name not in self.tensors:
                self.tensors[name] = parameter.detach().clone()

    def state_dict(self) -> dict[str, Any]:
        return {"reference weights": self.tensors}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, values in saved["reference weights"].items():
            self.tensors[name] = refilled(self._weights.parameters[name].detach().clone(), values)
