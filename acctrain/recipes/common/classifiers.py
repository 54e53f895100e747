"""Define what the recipes that give a whole example its labels share."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from acctrain import UsageError, hf
from acctrain.files import Field, Records, Table
from acctrain.recipes.common.sources import Sources
from acctrain.recipes.common.tasks.cells import BadLabel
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
