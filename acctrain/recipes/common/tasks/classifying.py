"""Define what the tasks with classes have in common: their numbering, their weights, and the scores of each."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acctrain import UsageError
from acctrain.files import Classes
from acctrain.recipes.common.aliases import Merge
from acctrain.recipes.common.tasks.task import Task, Weights


class Classifying(Task):
    """This is the base of the tasks that have classes."""

    def __init__(
        self, files: list[Counter[str]], labels: Mapping[str, list[str]], merge: Merge, *, from_folders: bool = False
    ) -> None:
        """Number the classes. `files` counts each file's cells, and `labels` has each cell's labels."""
        counts = [Counter[str]() for _ in files]
        for cells, own in zip(files, counts, strict=True):
            for cell, count in cells.items():
                own.update(dict.fromkeys(labels[cell], count))
        self._classes = Classes.of(counts, merge, from_folders=from_folders)
        self.outputs = self._classes.names[: self._classes.trained]
        self._weights: Tensor | None = None

    def describe(self, codes: np.ndarray) -> dict[str, Any]:
        facts: dict[str, Any] = {"labels": dict(zip(self.outputs, self._counts(codes).tolist(), strict=False))}
        if unseen := self._classes.names[len(self.outputs) :]:
            facts["labels_only_in_eval"] = unseen
        return facts

    @abstractmethod
    def _counts(self, codes: np.ndarray) -> np.ndarray:
        """Return the number of examples of each class."""

    def _weights_on(self, device: torch.device) -> Tensor | None:
        """Return the class weights on a device. They stay there, since each copy to a GPU would wait for it."""
        self._weights = None if self._weights is None else self._weights.to(device)
        return self._weights

    def _class_weights(self, weights: Weights, balanced: np.ndarray) -> Tensor | None:
        if not isinstance(weights, dict):
            return torch.tensor(balanced, dtype=torch.float32) if weights else None
        classes = self._classes
        chosen = torch.ones(classes.trained)
        for label, weight in weights.items():
            if classes.numbers.get(label, classes.trained) >= classes.trained or not 0 < weight < np.inf:
                raise UsageError(
                    f"--recipe.class_weights has {label}: {weight}. Give weights above 0, for some of the labels "
                    f"{', '.join(self.outputs[:30])}."
                )
            chosen[classes.numbers[label]] = weight
        return chosen


def by_label(names: list[str], support: np.ndarray, chosen: np.ndarray, hits: np.ndarray) -> dict[str, Any]:
    """Return each class's scores, and their macro F1.

    As in scikit-learn, that is over the classes that occur or are predicted.
    """
    present = np.flatnonzero(support + chosen)
    f1 = 2 * hits / np.maximum(support + chosen, 1)
    return {
        "macro_f1": float(f1[present].mean()) if len(present) else 0.0,
        "Scores by class": [
            {
                "label": names[label],
                "examples": int(support[label]),
                "precision": float(hits[label] / max(chosen[label], 1)),
                "recall": float(hits[label] / max(support[label], 1)),
                "f1": float(f1[label]),
            }
            for label in sorted(present, key=lambda label: f1[label])
        ],
    }
