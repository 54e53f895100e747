"""Predict a number for each example. It is trained in standard deviations, and exported in its own units."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from acctrain import Estimate, Gather, Mean, UsageError
from acctrain.files import parse_number
from acctrain.recipes.common.aliases import Weights
from acctrain.recipes.common.tasks.cells import BadLabel
from acctrain.recipes.common.tasks.task import ROWS_SHOWN, Shown, Task, cells_of


class Regression(Task):
    """This task gives an example a number. A code stands for a value."""

    name = "regression"
    problem_type = "regression"
    best_metric = "min:eval/rmse"

    def __init__(self, files: list[Counter[str]], column: str, scale: float = 1.0) -> None:
        values = {cell: parse_number(cell) for cells in files for cell in cells}
        for cell, value in values.items():
            if value is None:
                raise BadLabel(cell, "is not a number. Mend it or leave it blank, or add --recipe.task single-label")
        commas = [cell for cell in values if "," in cell]
        if commas and all(re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", cell) for cell in commas):
            raise BadLabel(commas[0], "may have a decimal comma or a thousands separator. Write it without a comma")
        self.outputs = [column]
        self.codes = {cell: code for code, cell in enumerate(values)}
        self.values = np.array([*values.values()], np.float64)
        self.mean = 0.0
        self.scale = scale
        self._targets = self._standardized()

    def strata(self, codes: np.ndarray) -> np.ndarray:
        return np.zeros_like(codes)

    def fit(self, codes: np.ndarray, weights: Weights) -> None:
        values = self.values[codes]
        if weights:
            raise UsageError("Regression has no classes to weigh. Leave --recipe.class_weights out.")
        if values.min() == values.max():
            raise UsageError(f"Every training row has the value {values[0]:g}. Check --recipe.label_column.")
        self.mean = float(values.mean())
        self.scale = float(values.std())
        self._targets = self._standardized()

    def initialize(self, head: nn.Linear) -> None:
        if head.bias is None:  # the export could not add a mean back
            self.scale = float(np.hypot(self.mean, self.scale))
            self.mean = 0.0
            self._targets = self._standardized()

    def exported(self, head: nn.Linear) -> dict[Tensor, Tensor]:
        scaled: dict[Tensor, Tensor] = {head.weight: head.weight * self.scale}
        return scaled if head.bias is None else scaled | {head.bias: head.bias * self.scale + self.mean}

    def loss(self, logits: Tensor, codes: Tensor, *, training: bool) -> dict[str, Any]:
        self._targets = self._targets.to(codes.device)  # they stay there, since each copy to a GPU would wait for it
        targets = self._targets[codes]
        losses = (logits[:, 0] - targets).square()
        if training:
            return {"loss": Mean(losses.sum(), len(codes))}
        return {"loss": Mean.of(losses), "predicted": Gather(logits[:, 0])}

    def as_trained(self, logits: Tensor, labels: list[str], *, folded: bool) -> Tensor:
        return (logits - self.mean) / self.scale

    def summarize(self, metrics: Mapping[str, Any], codes: np.ndarray, text: Shown) -> dict[str, Any]:
        from scipy.stats import rankdata

        true = self.values[codes]
        predicted = metrics["predicted"].double().numpy() * self.scale + self.mean
        errors = np.abs(predicted - true)

        def correlations(draws: np.ndarray) -> dict[str, float]:
            one, other = true.repeat(draws), predicted.repeat(draws)
            return {"pearson": pearson(one, other), "spearman": pearson(rankdata(one), rankdata(other))}

        def distances(draws: np.ndarray) -> dict[str, float]:
            return {"mae": draws @ errors / len(draws), "rmse": np.sqrt(draws @ np.square(errors) / len(draws))}

        return {
            **Estimate.bootstrap(correlations, len(true), (-1, 1)),
            **Estimate.bootstrap(distances, len(true), (0, np.inf)),
            "Largest errors": [
                {**cells_of(text(index)), "label": float(true[index]), "predicted": float(predicted[index])}
                for index in np.argsort(-errors, kind="stable")[:ROWS_SHOWN]
            ],
        }

    def describe(self, codes: np.ndarray) -> dict[str, Any]:
        values = self.values[codes]
        return {"values": {name: float(getattr(values, name)()) for name in ("min", "mean", "max")}}

    def show(self, code: int) -> str:
        return f"{self.values[code]:g}"

    def _standardized(self) -> Tensor:
        """Return each code's value in standard deviations from the mean."""
        return torch.from_numpy((self.values - self.mean) / self.scale).float()


def pearson(one: np.ndarray, other: np.ndarray) -> float:
    """Return Pearson's correlation, or 0 where either side does not vary."""
    return float(np.corrcoef(one, other)[0, 1]) if len(one) and np.ptp(one) and np.ptp(other) else 0.0
