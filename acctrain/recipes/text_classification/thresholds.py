"""Choose each label's threshold, on training rows that are held out for that."""

import logging
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

from acctrain import hf
from acctrain.files import Split
from acctrain.recipes.common.examples import Examples
from acctrain.recipes.common.tasks.multi_label import MultiLabel

logger = logging.getLogger(__name__)

_FEWEST_ROWS = 200
_MOST_HELD_OUT = 2000

_CHOSEN: WeakKeyDictionary[nn.Module, tuple[Tensor, Tensor]] = WeakKeyDictionary()
"""For each model, this holds its output layer's weight when its thresholds were last chosen, and those thresholds."""


def can_export_thresholds(text: hf.TextModel) -> bool:
    """Return whether the output layer has a bias to hold them. A decoder's has none, so a pipeline would miss them."""
    if type(text.config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return False
    empty = text.build_empty(AutoModelForSequenceClassification)
    return all(layer.bias is not None for layer in hf.output_layers(empty).values())


def hold_out_for_thresholds(examples: Examples, task: MultiLabel, *, wanted: bool) -> tuple[Examples, Split | None]:
    """Return the examples without the rows that thresholds are chosen on, and those rows if there are enough."""
    train = examples.train
    if wanted and len(train) >= _FEWEST_ROWS:
        size = min(len(train) // 10, _MOST_HELD_OUT)
        held = train.hold_out(task.strata(train.labels), size, examples.groups)
        if held.any():
            logger.info("%d training rows are held out to choose each label's threshold.", held.sum())
            return replace(examples, train=train.where(~held)), train.where(held)
    logger.info("No rows are held out to choose thresholds, so a label applies from a score of 0.5.")
    return examples, None


def choose_thresholds(model: Any, head: nn.Linear, task: MultiLabel, rows: Split, text: hf.TextModel) -> None:
    """Give the task its thresholds, once for each state of the weights, so an export and its evaluation share them.

    A sharded run exports another model, on one rank, so that all ranks still make the same passes.
    """
    weight = head.weight.detach().to("cpu", copy=True)
    if model not in _CHOSEN or not torch.equal(weight, _CHOSEN[model][0]):
        _CHOSEN[model] = weight, task.tune(text.logits_by_batch(model, rows))
    task.thresholds = _CHOSEN[model][1]
