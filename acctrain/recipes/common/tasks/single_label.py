"""Predict one class for each example."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from acctrain import Gather, Mean
from acctrain.files import Field, parse_list
from acctrain.recipes.common.aliases import Merge, Weights
from acctrain.recipes.common.tasks.calibration import coverage_tables
from acctrain.recipes.common.tasks.cells import BadLabel, split_labels
from acctrain.recipes.common.tasks.classifying import Classifying, Hits
from acctrain.recipes.common.tasks.task import ROWS_SHOWN, Shown, cells_of


class SingleLabel(Classifying):
    """This task gives an example one class. A code is the number of a class."""

    name = "single-label"
    problem_type = "single_label_classification"
    best_metric = "max:eval/accuracy"

    def __init__(self, files: list[Counter[str]], merge: Merge, *, as_typed: bool, from_folders: bool = False) -> None:
        """Number the classes. Unless `as_typed`, a list of one label that a cell spells out is that label."""
        labels = {cell: [cell] for cells in files for cell in cells}
        lists = not as_typed and all(parse_list(cell) is not None for cell in files[0])
        labels |= split_labels([cell for cell in labels if lists or cell.startswith(Field.LIST_PREFIX)], None)
        for cell, own in labels.items():
            if len(own) != 1:
                raise BadLabel(cell, f"has {len(own)} labels, not one. Mend it, or add --recipe.task multi-label")
        super().__init__(files, labels, merge, from_folders=from_folders)
        self.codes = {cell: self._classes.numbers[label] for cell, (label,) in labels.items()}

    def strata(self, codes: np.ndarray) -> np.ndarray:
        return codes

    def fit(self, codes: np.ndarray, weights: Weights) -> None:
        counts = np.maximum(self._counts(codes), 1)
        self._weights = self._class_weights(weights, counts.mean() / counts)
        if weights:  # Accuracy would choose the weights that neglect the rare classes.
            self.best_metric = "max:eval/macro_f1"

    def loss(self, logits: Tensor, codes: Tensor, *, training: bool) -> dict[str, Any]:
        known = codes < len(self.outputs)
        confidence, predicted = logits.detach().softmax(1).max(1)
        targets = codes.where(known, -100)
        if not training:
            return {
                "loss": Mean.of(F.cross_entropy(logits, targets, reduction="none"), known),
                "accuracy": Mean.of(predicted == codes),
                "predicted": Gather(predicted),
                "confidence": Gather(confidence),
            }
        weights = self._weights_on(logits.device)
        total = F.cross_entropy(logits, targets, weights, reduction="sum")
        return {
            "loss": Mean(total, known.sum() if weights is None else weights[codes].sum()),
            "accuracy": Mean((predicted == codes).sum(), len(codes)),
        }

    def summarize(self, metrics: Mapping[str, Any], codes: np.ndarray, text: Shown) -> dict[str, Any]:
        names = self._classes.names
        predicted = metrics["predicted"].numpy()
        confidence = metrics["confidence"].numpy()
        right = [[code] if code == guess else [] for code, guess in zip(codes, predicted, strict=True)]
        hits = Hits.of(len(names), codes[:, None].tolist(), predicted[:, None].tolist(), right)
        wrong = np.flatnonzero(codes != predicted)
        confusions = Counter(zip(codes[wrong], predicted[wrong], strict=True))
        return {
            **hits.scores("macro_f1"),
            "Scores by class": hits.by_label(names),
            **coverage_tables(confidence, codes == predicted),
            "Commonest confusions": [
                {"label": names[label], "predicted": names[guess], "examples": count}
                for (label, guess), count in confusions.most_common(ROWS_SHOWN)
            ],
            "Most confident mistakes": [
                {
                    **cells_of(text(index)),
                    "label": names[codes[index]],
                    "predicted": names[predicted[index]],
                    "confidence": float(confidence[index]),
                }
                for index in wrong[np.argsort(-confidence[wrong], kind="stable")][:ROWS_SHOWN]
            ],
        }

    def show(self, code: int) -> str:
        return self._classes.names[code]

    def _counts(self, codes: np.ndarray) -> np.ndarray:
        return np.bincount(codes, minlength=len(self.outputs))
