"""Start from a model that gives one score, such as a reranker."""

import math
from typing import Any

import numpy as np
import torch

from acctrain.files import Classes, Split
from acctrain.hf import HeadRow, StoredWeights, Trained
from acctrain.recipes.common.tasks.regression import Regression, pearson
from acctrain.recipes.common.tasks.single_label import SingleLabel
from acctrain.recipes.common.tasks.task import Task

_UNNAMED = "LABEL_0"
_POSITIVE = {"1", "1.0", "true", "yes", "relevant", "positive", "pos", "match", "similar", "duplicate", "entailment"}
_TRIED = 64  # examples
_LARGEST_TRIED = 10**9  # parameters; every process holds the whole model for the trial
_CLEARLY = 0.3  # a correlation that 64 examples seldom show by chance


def rows_from_score(trained: Trained, task: Task, examples: Split, *, pairs: bool, types: bool) -> dict[int, HeadRow]:
    """Return how the task's outputs follow from the score, if they do. `types` is whether it takes token types."""
    (name,) = trained.names
    if isinstance(task, Regression):
        in_own_units = {0: HeadRow(0, 1 / task.scale, -task.mean / task.scale)}
        if Classes.same(name, task.outputs[0]):
            return in_own_units
        # A reranker's logits may run from -10 to 10 where the labels run from 0 to 1. The first updates would go
        # to that, and wear away what the model knows.
        scores, codes = _try(trained, examples, types)
        correlation = pearson(scores, task.values[codes])
        if name != _UNNAMED and abs(correlation) < _CLEARLY:  # It scores something else.
            return {}
        if len(set(scores)) < 2:
            return in_own_units
        scale = (-1 if correlation < -_CLEARLY else 1) / float(scores.std())
        return {0: HeadRow(0, scale, -float(scores.mean()) * scale)}
    if not (isinstance(task, SingleLabel) and len(task.outputs) == 2 and pairs and name == _UNNAMED):
        return {}
    positive = [any(Classes.same(label, word) for word in _POSITIVE) for label in task.outputs]
    if sum(positive) == 1:
        sign = 1.0 if positive[1] else -1.0
    elif correlation := pearson(*_try(trained, examples, types)):
        sign = math.copysign(1, correlation)
    else:
        return {}
    return {0: HeadRow(0, -sign / 2), 1: HeadRow(0, sign / 2)}  # The softmax of the two is the sigmoid of the score.


@torch.no_grad()
def _try(trained: Trained, examples: Split, types: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the model's scores for a few of the examples, and their labels' codes. A very large model gives none."""
    model: Any = trained.load().eval()
    if model.num_parameters() > _LARGEST_TRIED:
        return np.empty(0), np.empty(0, np.int64)
    StoredWeights(model).load()
    # They are spread over the labels, so that a rare class is among them.
    order = np.argsort(examples.labels, kind="stable")
    chosen = order[np.linspace(0, len(order) - 1, min(len(order), _TRIED)).astype(int)]
    scores = []
    for index in chosen:
        ids, marks, _ = examples[index]
        arrays = {"input_ids": ids} | ({"token_type_ids": marks} if types else {})
        inputs = {key: torch.tensor(values[None], device=model.device).long() for key, values in arrays.items()}
        scores.append(model(**inputs).logits.item())
    return np.array(scores), examples.labels[chosen]
