"""Define what the tasks with classes have in common: their numbering, their weights, and the scores of each."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from acctrain import Estimate, UsageError
from acctrain.files import Classes
from acctrain.recipes.common.aliases import Merge, Weights
from acctrain.recipes.common.tasks.task import Task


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

    def as_trained(self, logits: Tensor, labels: list[str], *, folded: bool) -> Tensor:
        return logits[:, self.places_in(labels)]

    def places_in(self, labels: list[str]) -> list[int]:
        """Return where each of the outputs is among an export's labels."""
        numbers = {name: number for number, name in enumerate(self.outputs)} | self._classes.numbers
        return np.argsort([numbers[label] for label in labels]).tolist()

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


class Hits(NamedTuple):
    """These sparse matrices count, for each example and class, what is true, what was chosen, and what is both."""

    support: Any
    chosen: Any
    hits: Any

    @staticmethod
    def of(classes: int, *listed: Sequence[Collection[int]]) -> "Hits":
        """Count three lists, each with the numbers of some classes for each example."""

        def matrix(rows: Sequence[Collection[int]]) -> Any:
            columns = np.fromiter(chain.from_iterable(rows), np.int64)
            bounds = np.cumsum([0, *map(len, rows)])
            return csr_array((np.ones(len(columns), np.int64), columns, bounds), shape=(len(rows), classes)).T

        return Hits(*map(matrix, listed))

    def scores(self, *names: str) -> dict[str, float]:
        """Return some of macro_f1, micro_f1, precision and recall, with their intervals.

        As in scikit-learn, the macro F1 is over the classes that occur or are predicted.
        """

        def of_draw(draws: np.ndarray) -> dict[str, float]:
            support, chosen, hits = (counts @ draws for counts in self)
            present = support + chosen > 0
            scores = {
                "macro_f1": (2 * hits[present] / (support + chosen)[present]).sum() / max(present.sum(), 1),
                "micro_f1": 2 * hits.sum() / max(support.sum() + chosen.sum(), 1),
                "precision": hits.sum() / max(chosen.sum(), 1),
                "recall": hits.sum() / max(support.sum(), 1),
            }
            return {name: float(scores[name]) for name in names}

        return Estimate.bootstrap(of_draw, self.support.shape[1])

    def by_label(self, names: list[str], counted: str = "examples") -> list[dict[str, Any]]:
        """Return a row of scores for each class that occurs or is predicted, the worst first."""
        support, chosen, hits = (counts.sum(1) for counts in self)
        f1 = 2 * hits / np.maximum(support + chosen, 1)
        return [
            {
                "label": names[label],
                counted: int(support[label]),
                "precision": float(hits[label] / max(chosen[label], 1)),
                "recall": float(hits[label] / max(support[label], 1)),
                "f1": float(f1[label]),
            }
            for label in sorted(np.flatnonzero(support + chosen), key=lambda label: f1[label])
        ]
