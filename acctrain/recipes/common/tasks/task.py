"""Define what the three tasks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from acctrain.recipes.common.aliases import Weights

Shown = Callable[[int], str | dict[str, Any]]
"""This maps an example's place to its text, or to the cells that show it in a table."""
ROWS_SHOWN = 20


def cells_of(shown: str | dict[str, Any]) -> dict[str, Any]:
    return shown if isinstance(shown, dict) else {"text": shown}


class Task(ABC):
    """A task is what a classifier predicts. An example carries one code, from which the task makes the target."""

    name: ClassVar[str]
    problem_type: ClassVar[str]
    best_metric: str
    """This score chooses which weights are exported."""
    separator: str | None = None
    """This joins several labels in one cell."""
    outputs: list[str]
    codes: dict[str, int]
    """This gives the code of each cell as typed. Those of the training file do not depend on the evaluation's."""

    @abstractmethod
    def strata(self, codes: np.ndarray) -> np.ndarray:
        """Return groups that are to be held out in proportion, and to keep a training example each."""

    @abstractmethod
    def fit(self, codes: np.ndarray, weights: Weights) -> None:
        """Take in the examples that are trained on."""

    @abstractmethod
    def loss(self, logits: Tensor, codes: Tensor, *, training: bool) -> dict[str, Any]: ...

    @abstractmethod
    def summarize(self, metrics: Mapping[str, Any], codes: np.ndarray, text: Shown) -> dict[str, Any]:
        """Return an evaluation's metrics and tables. `text` gives an example's input by its place."""

    @abstractmethod
    def describe(self, codes: np.ndarray) -> dict[str, Any]: ...

    @abstractmethod
    def show(self, code: int) -> str: ...

    def initialize(self, head: nn.Linear) -> None:  # noqa: B027
        """Fit the output layer out for training."""

    @abstractmethod
    def as_trained(self, logits: Tensor, labels: list[str], *, folded: bool) -> Tensor:
        """Return an export's logits, for its `labels`, as the loss takes them. `folded` means after `exported`."""

    def exported(self, head: nn.Linear) -> dict[Tensor, Tensor]:
        """Return the output layer's parameters that the export has other values for."""
        return {}
