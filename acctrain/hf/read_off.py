"""Turn a classifier's logits into the columns that `acctrain predict` adds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from acctrain.errors import UsageError
from acctrain.files.predicting import Request


class ReadOff:
    """This maps logits to a row of values for each example, one for each of its `columns`."""

    def __init__(self, config: Any, request: Request) -> None:
        self._names = config.id2label
        self._facts: Mapping[str, Any] = request.facts
        self._top_k = min(request.top_k, config.num_labels)
        self._problem = config.problem_type or ("regression" if config.num_labels == 1 else "single_label")
        if self._problem == "regression":
            if request.top_k:
                raise UsageError("This model gives a score, and has no labels to rank. Leave --top-k out.")
            self.columns = ["predicted_score"]
        elif self._problem == "multi_label_classification":
            self.columns = ["predicted_labels", "confidence"]
        else:
            self.columns = ["predicted_label", "confidence"]
            self.columns += ["calibrated_confidence"] if "calibration" in self._facts else []
        self.columns += ["top_labels", "top_confidences"] if request.top_k else []

    def __call__(self, logits: Tensor) -> list[list[Any]]:
        if self._problem == "regression":
            return [[float(f"{score:.6g}")] for (score,) in logits.tolist()]
        if self._problem == "multi_label_classification":
            return [self._all_labels(scores) + self._top(scores) for scores in logits.sigmoid()]
        return [self._one_label(scores) + self._top(scores) for scores in logits.softmax(1)]

    def _one_label(self, scores: Tensor) -> list[Any]:
        confidences = [scores.max()]
        if calibration := self._facts.get("calibration"):
            confidences.append((calibration["slope"] * scores.max().logit(1e-6) + calibration["intercept"]).sigmoid())
        return [self._names[int(scores.argmax())], *(round(value.item(), 4) for value in confidences)]

    def _all_labels(self, scores: Tensor) -> list[Any]:
        chosen = (scores > torch.tensor(self._facts.get("thresholds", 0.5))).nonzero()[:, 0].tolist()
        labels, confidences = self._listed(scores, sorted(chosen, key=lambda label: -scores[label]))
        separator = self._facts["separator"]
        return [separator.join(labels) if separator else labels, confidences]

    def _top(self, scores: Tensor) -> list[Any]:
        return self._listed(scores, scores.topk(self._top_k).indices.tolist()) if self._top_k else []

    def _listed(self, scores: Tensor, labels: list[int]) -> list[Any]:
        return [[self._names[label] for label in labels], [round(scores[label].item(), 4) for label in labels]]
