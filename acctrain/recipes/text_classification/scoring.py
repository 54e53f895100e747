"""Make the task of a trained model, to score it on a file without the data that it was trained on."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from acctrain import UsageError
from acctrain.files import Field
from acctrain.recipes.common.classifiers import labels_for_scoring, single_label_for_scoring
from acctrain.recipes.common.tasks.cells import BadLabel, split_labels
from acctrain.recipes.common.tasks.choice import choose
from acctrain.recipes.common.tasks.multi_label import MultiLabel
from acctrain.recipes.common.tasks.regression import Regression
from acctrain.recipes.common.tasks.task import Task


def task_for_scoring(config: Any, facts: Mapping[str, Any], counts: Counter[str]) -> tuple[Task, list[str]]:
    """Return the task for a file with these label cells, and the label of each of the model's outputs."""
    try:
        if config.problem_type == "multi_label_classification":
            return _multi_label(config, facts, counts)
        if config.num_labels > 1:
            return single_label_for_scoring(config, counts)
        task = Regression([counts], config.id2label[0], scale=facts.get("scale", 1.0))
        return task, task.outputs
    except BadLabel as bad:
        cell = bad.cell.removeprefix(Field.LIST_PREFIX)
        raise UsageError(f"The model cannot be scored on the label {cell!r:.60}, which {bad.advice}.") from None


def _multi_label(config: Any, facts: Mapping[str, Any], counts: Counter[str]) -> tuple[Task, list[str]]:
    separator = choose(counts, "multi-label", facts["separator"]).separator
    cells = split_labels(counts, separator)
    labels = labels_for_scoring(config, {label for own in cells.values() for label in own})
    every_label = Field.LIST_PREFIX + json.dumps(labels)
    task = MultiLabel([Counter({every_label: 2}), counts], "auto", separator, cells | {every_label: labels})
    if thresholds := facts.get("thresholds"):
        task.thresholds = torch.tensor(thresholds)[task.places_in(labels)].logit()
    return task, labels
