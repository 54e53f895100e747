"""What the three tasks have in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from acctrain import UsageError
from acctrain.recipes.tasks.classes import Classes

Weights = bool | Literal["balanced"] | dict[str, float]
ROWS_SHOWN = 20


class Task(ABC):
    """An example carries one number, its code, from which the task makes the target."""

    name: ClassVar[str]
    problem_type: ClassVar[str]
    outputs: list[str]
    codes: dict[str, int]
    """By the cell as typed. Those of the training file do not depend on the evaluation's."""

    @abstractmethod
    def strata(self, codes: np.ndarray) -> np.ndarray:
        """Groups that are to be held out in proportion, and to keep a training example each."""

    @abstractmethod
    def fit(self, codes: np.ndarray, weights: Weights) -> None:
        """Take in the examples that are trained on."""

    @abstractmethod
    def loss(self, logits: Tensor, codes: Tensor, *, training: bool) -> dict[str, Any]: ...

    @abstractmethod
    def summarize(self, metrics: Mapping[str, Any], codes: np.ndarray, text: Callable[[int], str]) -> dict[str, Any]:
        """Metrics and tables. `text` gives an example's input by its place."""

    @abstractmethod
    def describe(self, codes: np.ndarray) -> dict[str, Any]: ...

    @abstractmethod
    def show(self, code: int) -> str: ...

    def initialize(self, head: nn.Linear) -> None:  # noqa: B027
        """Fit the output layer out for training."""

    def exported(self, head: nn.Linear) -> dict[Tensor, Tensor]:
        """The output layer's parameters that the export has other values for."""
        return {}


def counts_by_file(files: list[Counter[str]], labels: Mapping[str, list[str]]) -> list[Counter[str]]:
    counts = [Counter[str]() for _ in files]
    for cells, own in zip(files, counts, strict=True):
        for cell, count in cells.items():
            own.update(dict.fromkeys(labels[cell], count))
    return counts


def class_weights(weights: Weights, classes: Classes, balanced: np.ndarray) -> Tensor | None:
    if not isinstance(weights, dict):
        return torch.tensor(balanced, dtype=torch.float32) if weights else None
    chosen = torch.ones(classes.trained)
    for label, weight in weights.items():
        if classes.numbers.get(label, classes.trained) >= classes.trained or not 0 < weight < np.inf:
            raise UsageError(
                f"--recipe.class_weights has {label}: {weight}. Give weights above 0, for some of the labels "
                f"{', '.join(classes.names[: min(classes.trained, 30)])}."
            )
        chosen[classes.numbers[label]] = weight
    return chosen


def by_label(names: list[str], support: np.ndarray, chosen: np.ndarray, hits: np.ndarray) -> dict[str, Any]:
    """As in scikit-learn, the macro average is over the classes that occur or are predicted."""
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


def describe_classes(classes: Classes, counts: np.ndarray) -> dict[str, Any]:
    facts: dict[str, Any] = {"labels": dict(zip(classes.names[: classes.trained], counts.tolist(), strict=False))}
    return facts | ({"labels_only_in_eval": unseen} if (unseen := classes.names[classes.trained :]) else {})
