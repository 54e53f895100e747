"""Predict any number of labels for each example, each decided by a threshold of its own."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acctrain import Estimate, Gather, Mean
from acctrain.recipes.common.aliases import Merge, Weights
from acctrain.recipes.common.tasks.cells import split_labels
from acctrain.recipes.common.tasks.classifying import Classifying, Hits
from acctrain.recipes.common.tasks.label_sets import LabelSets
from acctrain.recipes.common.tasks.task import ROWS_SHOWN, Shown, cells_of
from acctrain.recipes.common.tasks.thresholds import choose_thresholds


class MultiLabel(Classifying):
    """This task gives an example any number of labels. A code stands for a set of them."""

    name = "multi-label"
    problem_type = "multi_label_classification"
    best_metric = "max:eval/micro_f1"

    def __init__(
        self, files: list[Counter[str]], merge: Merge, separator: str | None, labels: dict[str, list[str]] | None = None
    ) -> None:
        """Number the classes. `labels` has each cell's, if the cells are split already."""
        labels = labels or split_labels(dict.fromkeys(cell for cells in files for cell in cells), separator)
        super().__init__(files, labels, merge)
        self.separator = separator
        self.codes = {cell: code for code, cell in enumerate(labels)}
        self._sets = [sorted({self._classes.numbers[label] for label in own}) for own in labels.values()]
        self._table = LabelSets(self._sets, len(self._classes.names))
        self.thresholds = torch.zeros(len(self.outputs))  # on the logits
        self._odds = np.ones(len(self.outputs))

    def strata(self, codes: np.ndarray) -> np.ndarray:
        """Return each example's rarest label."""
        counts = self._counts(codes)
        return np.array([min(own, key=counts.__getitem__, default=len(counts)) for own in self._sets])[codes]

    def fit(self, codes: np.ndarray, weights: Weights) -> None:
        counts = self._counts(codes)[: len(self.outputs)]
        self._odds = (counts + 0.5) / (len(codes) - counts + 0.5)
        self._weights = self._class_weights(weights, np.sqrt(1 / self._odds))

    def initialize(self, head: nn.Linear) -> None:
        """Start a new layer at each label's frequency, and not at a half."""
        if head.bias is not None:
            odds = torch.tensor(self._odds) * (1 if self._weights is None else self._weights.cpu())
            head.bias.detach().copy_(odds.log())

    def tune(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        """Return the thresholds for these batches of logits and codes, which are neither trained on nor scored."""
        size = len(self.outputs)
        return choose_thresholds(
            ((logits.cpu(), self._table.ticks(codes.cpu())[:, :size]) for logits, codes in batches), size
        )

    def exported(self, head: nn.Linear) -> dict[Tensor, Tensor]:
        """Return the bias less the thresholds, so that a label applies where any program scores it above a half."""
        return {} if head.bias is None else {head.bias: head.bias - self.thresholds.to(head.bias)}

    def loss(self, logits: Tensor, codes: Tensor, *, training: bool) -> dict[str, Any]:
        targets = self._table.ticks(codes)[:, : len(self.outputs)].to(logits.dtype)
        if training:
            weights = self._weights_on(logits.device)
            total = F.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="sum")
            return {"loss": Mean(total, targets.numel())}
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)
        return {"loss": Mean.of(losses), **self._judged(logits - self.thresholds.to(logits.device), codes)}

    def as_trained(self, logits: Tensor, labels: list[str], *, folded: bool) -> Tensor:
        logits = super().as_trained(logits, labels, folded=folded)
        return logits + self.thresholds.to(logits.device) if folded else logits

    def _judged(self, margins: Tensor, codes: Tensor) -> dict[str, Gather]:
        """Return each example's labels as bits, since there may be many, and the confidence of its worst mistake."""
        margins = F.pad(margins, (0, len(self._classes.names) - len(self.outputs)), value=-torch.inf)
        chosen = margins > 0
        confidence = margins.abs().sigmoid().where(chosen != self._table.ticks(codes), 0).amax(1)
        bits = F.pad(chosen, (0, -chosen.shape[1] % 8)).unflatten(1, (-1, 8)).to(torch.uint8)
        packed = (bits << torch.arange(8, device=bits.device, dtype=torch.uint8)).sum(2, dtype=torch.uint8)
        return {"chosen": Gather(packed), "confidence": Gather(confidence)}

    def summarize(self, metrics: Mapping[str, Any], codes: np.ndarray, text: Shown) -> dict[str, Any]:
        names = self._classes.names
        confidence = metrics["confidence"].numpy()
        packed = metrics["chosen"].numpy()
        chosen = [np.flatnonzero(np.unpackbits(bits, count=len(names), bitorder="little")) for bits in packed]
        true = [self._sets[code] for code in codes]
        both = [np.intersect1d(one, other, assume_unique=True) for one, other in zip(true, chosen, strict=True)]
        hits = Hits.of(len(names), true, chosen, both)
        return {
            **hits.scores("macro_f1", "micro_f1"),
            "accuracy": Estimate.mean(confidence == 0),
            "Scores by class": hits.by_label(names),
            "Most confident mistakes": [
                {
                    **cells_of(text(index)),
                    "label": self.show(codes[index]),
                    "predicted": ", ".join(names[label] for label in chosen[index]),
                    "confidence": float(confidence[index]),
                }
                for index in np.argsort(-confidence, kind="stable")[:ROWS_SHOWN]
                if confidence[index]
            ],
        }

    def show(self, code: int) -> str:
        return ", ".join(self._classes.names[label] for label in self._sets[code])

    def _counts(self, codes: np.ndarray) -> np.ndarray:
        counts = np.zeros(len(self._classes.names), np.int64)
        for own, count in zip(self._sets, np.bincount(codes), strict=False):
            counts[own] += count
        return counts
