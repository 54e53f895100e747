"""Define what the recipes that give a whole example its labels share."""

import json
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acctrain import RunFailed, UsageError, hf
from acctrain.files import Classes, Field, Records, Request, Table, parse_list
from acctrain.recipes.common.sources import Sources
from acctrain.recipes.common.tasks.cells import BadLabel
from acctrain.recipes.common.tasks.single_label import SingleLabel
from acctrain.recipes.common.tasks.task import Task


def read_task(
    sources: Sources, records: list[Records], make: Callable[[list[Counter[str]]], Task]
) -> tuple[Task, list[np.ndarray]]:
    """Return the task that `make` finds in how often each file has each label, and the codes of each file's labels."""
    try:
        task = make([file.label_counts() for file in records])
    except BadLabel as bad:
        with Table.quietly():
            rows = ((row, found) for table, found in sources.files for row in table.rows())
            where = next(row.where for row, found in rows if found["label"].label(row) == bad.cell)
        raise UsageError(f"{where}: the label {bad.cell.removeprefix(Field.LIST_PREFIX)!r:.60} {bad.advice}.") from None
    return task, [file.label_codes(task.codes) for file in records]


def with_a_faster_head(optimizer: torch.optim.Optimizer, model: Any, lr: float) -> torch.optim.Optimizer:
    """Give the output layer a higher rate.

    It starts from noise, and at the rate that suits the rest it holds up a short run.
    """
    outputs = {parameter for layer in hf.output_layers(model).values() for parameter in layer.parameters()}
    for group in list(optimizer.param_groups):
        if moved := [parameter for parameter in group["params"] if parameter in outputs]:
            group["params"] = [parameter for parameter in group["params"] if parameter not in outputs]
            optimizer.add_param_group({**group, "params": moved, "lr": max(lr, min(30 * lr, 1e-2))})
    return optimizer


def check_labels(path: Path, labels: list[str]) -> None:
    """Raise `RunFailed` unless an export names its outputs as the run does. An adapter notes them in its facts."""
    config = Request.read_facts(path).get("classifier") or json.loads((path / "config.json").read_text())
    if config["id2label"] != {str(number): label for number, label in enumerate(labels)}:
        raise RunFailed("The export disagrees with the run: its outputs have other labels.")


def labels_of(config: Any) -> list[str]:
    """Return the name of each of a trained model's outputs. transformers calls the class 0 LABEL_0."""
    labels = [config.id2label[number] for number in range(config.num_labels)]
    numbers = [str(number) for number in range(len(labels))]
    return numbers if labels == [f"LABEL_{number}" for number in numbers] else labels


def labels_for_scoring(config: Any, used: Collection[str]) -> list[str]:
    """Return a trained model's labels as a file spells them: by their names, or else by their numbers."""
    labels = labels_of(config)
    names = list(config.id2label.values())
    numbers = [str(number) for number in range(len(labels))]
    for spelling in (labels, names, numbers):
        if any(Classes.same(one, other) for one in spelling for other in used):
            return spelling
    raise UsageError(
        f"The file has none of the model's labels. It has {', '.join(sorted(used)[:5])}, and the model has "
        f"{', '.join(labels[:5])}. Check --recipe.label_column, or rename the file's labels."
    )


def single_label_for_scoring(config: Any, counts: Counter[str]) -> tuple[SingleLabel, list[str]]:
    """Return the task that has a trained model's classes, for a file with these labels, and the model's labels."""
    labels = labels_for_scoring(config, {label for cell in counts for label in parse_list(cell) or [cell]})
    files = [Counter(labels * 2), counts]  # A class with a single example would get a warning.
    task = SingleLabel(files, "auto", as_typed=False, from_folders=True)
    return task if len(task.outputs) == len(labels) else SingleLabel(files, False, as_typed=True), labels


def class_scoring(
    task: Task, logits_of: Callable[[Any, Any], Tensor], labels: list[str] | None, *, folded: bool = False
) -> Callable[[Any, Any], Any]:
    """Return the loss of a classifier that was loaded plainly. With `labels`, it is an export that has those."""

    def loss(model: Any, batch: dict[str, Any]) -> Any:
        logits = logits_of(model, batch).float()
        logits = task.as_trained(logits, labels, folded=folded) if labels else logits
        return task.loss(logits, batch["labels"], training=False)

    return loss
