"""AdamW on a large embedding, of whose rows a dataset uses few.

A row that has never had a gradient has no moments either, so all that AdamW does to it is to decay it. The table's
gradient is therefore made sparse, and the optimizer is given only the rows that have ever had one. Unlike with
`sparse.py`, the weights and the state are those of an ordinary step.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from acctrain.update.state import TrainState

_FEWEST_WEIGHTS = 1 << 22
_MOST_USED = 0.3  # Copying a larger share of the rows out and back takes longer than stepping them all.
# The fused kernel rounds otherwise in what is left over from its vectors. No weight may ever lie there, since a resumed
# run no longer counts the rows whose gradients were all zero, and so has the others in other places.
_VECTOR = 16
_MOMENTS = ("exp_avg", "exp_avg_sq")


def find_sparse_embedding(state: TrainState) -> "SparseEmbedding | None":
    """Return the recipe's `sparse_embedding`, if it gains by this.

    It does not on a GPU, which steps a whole table at once, and would have to be waited for.
    """
    if state.group.device.type != "cpu" or state.optimizers.takes_turns or not state.strategy.takes_sparse_gradients:
        return None
    module = state.recipe.sparse_embedding(state.model)
    if module is None or module.sparse or not module.weight.requires_grad:
        return None
    uses = sum(parameter is module.weight for _, parameter in state.model.named_parameters(remove_duplicate=False))
    if uses > 1 or module.weight.numel() < _FEWEST_WEIGHTS or module.weight.numel() % _VECTOR:
        return None
    for optimizer in (one.inner for one in state.optimizers.all if type(one.inner) is torch.optim.AdamW):
        for group in optimizer.param_groups:
            if module.weight in set(group["params"]) and not group["amsgrad"]:
                return SparseEmbedding(module, optimizer, group)
    return None


class SparseEmbedding:
    """Gives AdamW only those rows of an embedding that have ever had a gradient."""

    def __init__(self, module: nn.Embedding, optimizer: torch.optim.AdamW, group: dict[str, Any]) -> None:
        """Find the rows that have been used, so the optimizer must have its state back already."""
        self._module = module
        self._states = optimizer.state
        self._group = group
        self._used = torch.zeros(len(module.weight), dtype=torch.bool)
        if self._states.get(module.weight):
            for name in _MOMENTS:
                self._used |= self._states[module.weight][name].any(1)

    @contextmanager
    def sparse(self) -> Iterator[None]:
        """Make the embedding's gradient sparse for one update. Outside it, the model is as it was built."""
        self._module.sparse = True
        try:
            yield
        finally:
            self._module.sparse = False

    def stepping(self) -> AbstractContextManager[None]:
        """Return the context for the optimizer's step. The gradient must be coalesced."""
        weight = self._module.weight
        if (gradient := weight.grad) is None:
            return nullcontext()
        self._used[gradient.indices()[0] if gradient.is_sparse else slice(None)] = True
        rows = self._used.nonzero()[:, 0]
        if len(rows) <= _MOST_USED * len(weight):
            return self._substituting(rows, gradient)
        weight.grad = gradient.to_dense()
        return nullcontext()

    @contextmanager
    def _substituting(self, rows: Tensor, gradient: Tensor) -> Iterator[None]:
        """Put a copy of the used rows in the weight's place for a step, and then write them back."""
        weight = self._module.weight
        group = self._group
        states = self._states
        padded = torch.cat([rows, rows.new_zeros(-len(rows) % _VECTOR)])
        part = weight.detach().index_select(0, padded)
        state = states[weight]
        places = torch.searchsorted(rows, gradient.indices()[0])
        part.grad = torch.zeros_like(part).index_copy_(0, places, gradient.values())
        states[part] = {name: one.index_select(0, padded) if name in _MOMENTS else one for name, one in state.items()}
        place = next(place for place, parameter in enumerate(group["params"]) if parameter is weight)
        group["params"][place] = part
        try:
            yield
        finally:
            group["params"][place] = weight
            stepped = states.pop(part)
        if group["weight_decay"]:
            weight.detach().mul_(1 - group["lr"] * group["weight_decay"])
        weight.detach().index_copy_(0, rows, part[: len(rows)])
        state["step"] = stepped["step"]
        for name in _MOMENTS:
            if name not in state:
                state[name] = torch.zeros_like(weight)
            state[name].index_copy_(0, rows, stepped[name][: len(rows)])
