"""An optimizer step that takes sparse gradients, as `nn.Embedding(sparse=True)` gives them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim

_TAKES_SPARSE = (optim.SparseAdam, optim.Adagrad)
_ROW_BY_ROW = (optim.SGD, optim.RMSprop, optim.Adam, optim.AdamW)


def step_with_sparse(optimizer: optim.Optimizer) -> None:
    """Update only the rows that a batch touched, and their state, as `SparseAdam` does.

    Optimizers whose rule is not row by row get a dense gradient, and so does SGD with momentum or weight decay, which
    in torch moves every row.
    """
    undo: list[Callable[[], None]] = []
    try:
        for group in optimizer.param_groups:
            for place, parameter in enumerate(group["params"]):
                if parameter.grad is None or not parameter.grad.is_sparse or isinstance(optimizer, _TAKES_SPARSE):
                    continue
                moves_all = isinstance(optimizer, optim.SGD) and (group["momentum"] or group["weight_decay"])
                if type(optimizer) in _ROW_BY_ROW and not moves_all:
                    undo.append(_substitute_rows(optimizer, group["params"], place))
                else:
                    parameter.grad = parameter.grad.to_dense()
        optimizer.step()
    finally:
        for write_back in undo:
            write_back()


def _substitute_rows(optimizer: optim.Optimizer, parameters: list[Any], place: int) -> Callable[[], None]:
    """Put a copy of the touched rows in the table's place, and return the function that writes them back."""
    table = parameters[place]
    rows = table.grad.indices()[0]
    state = optimizer.state[table]
    before = table.detach().index_select(0, rows)
    part = parameters[place] = before.clone()
    part.grad = table.grad.values()
    optimizer.state[part] = {
        key: value.index_select(0, rows) if _by_row(value) else value for key, value in state.items()
    }

    def write_back() -> None:
        parameters[place] = table
        table.detach().index_add_(0, rows, part - before)  # Adding keeps what another Hogwild worker did meanwhile.
        for key, value in optimizer.state.pop(part).items():
            if _by_row(value):
                if key not in state:
                    state[key] = torch.zeros_like(table)
                state[key].index_copy_(0, rows, value)
            else:
                state[key] = value

    return write_back


def _by_row(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
