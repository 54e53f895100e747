"""What the recipes that give a whole example its labels share."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from acctrain import UsageError
from acctrain.errors import silenced
from acctrain.files import Table
from acctrain.files.prepared.records import Records
from acctrain.files.roles.cells import LISTED, BadLabel
from acctrain.recipes.common.tasks.task import Task
from acctrain.files.roles.columns import Columns
from acctrain.hf.labelled import label_of


def read_task(
    files: list[Records], tables: list[Table], columns: list[Columns], make: Callable[[list[Counter[str]]], Task]
) -> tuple[Task, list[np.ndarray]]:
    """The task that `make` finds in how often each file has each label, and each file's codes."""
    try:
        task = make([file.label_counts() for file in files])
    except BadLabel as bad:
        with silenced("acctrain.files"):
            rows = ((row, found) for table, found in zip(tables, columns, strict=True) for row in table.rows())
            where = next(row.where for row, found in rows if label_of(row, found) == bad.cell)
        raise UsageError(f"{where}: the label {bad.cell.removeprefix(LISTED)!r:.60} {bad.advice}.") from None
    return task, [file.label_codes(task.codes) for file in files]


def with_a_faster_head(optimizer: torch.optim.Optimizer, model: Any, task: Task, lr: float) -> torch.optim.Optimizer:
    """The output layer starts from noise, and at the rate that suits the rest it holds up a short run."""
    added = set(model.parameters()) - set(model.base_model.parameters())
    outputs = {parameter for parameter in added if len(parameter) == len(task.outputs)}
    for group in list(optimizer.param_groups):
        if moved := [parameter for parameter in group["params"] if parameter in outputs]:
            group["params"] = [parameter for parameter in group["params"] if parameter not in outputs]
            optimizer.add_param_group({**group, "params": moved, "lr": max(lr, min(30 * lr, 1e-2))})
    return optimizer
