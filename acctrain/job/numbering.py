"""Names that a recipe numbers by their order, which `list(set(names))` changes from one process to the next.

A loss may number its labels itself, where no sample of the data can see it.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from acctrain.data.batches import MicroBatch
from acctrain.data.digest import digest
from acctrain.data.order import shuffled
from acctrain.job.splitting import undoing_side_effects
from acctrain.metrics import Totals, WholeBatch
from acctrain.update.state import TrainState
from acctrain.weights import evaluating

Numberings = Mapping[str, list[str]]
"""For each attribute of a recipe, the digests of its members and of their order."""

_EXAMPLES = 8


def find_numberings(recipe: Any) -> Numberings:
    """Describe each list of names among a recipe's attributes, and each dict that numbers names consecutively."""
    found = {}
    for attribute, value in getattr(recipe, "__dict__", {}).items():
        if isinstance(value, dict) and len(value) < 10**5 and all(type(number) is int for number in value.values()):
            numbers = set(value.values())
            if len(numbers) == len(value) and max(numbers, default=0) - min(numbers, default=0) < len(value):
                value = sorted(value, key=value.__getitem__)
        if isinstance(value, list | tuple) and 1 < len(value) < 10**5 and all(isinstance(name, str) for name in value):
            found[attribute] = [digest("\0".join(sorted(value))), digest("\0".join(value))]
    return found


def reordered(ours: Numberings, theirs: Numberings) -> list[str]:
    """Return the attributes that have the same members in another order."""
    shared = [attribute for attribute in ours if attribute in theirs]
    return [name for name in shared if ours[name][0] == theirs[name][0] and ours[name][1] != theirs[name][1]]


def order_matters(state: TrainState, attribute: str, examples: Any) -> bool:
    """Return whether the loss changes with an attribute's order, or might. Every rank must call it."""
    if not examples or state.optimizers.takes_turns:
        return True
    with undoing_side_effects(state), state.strategy.reading_weights(), evaluating(state.model):
        before = _loss(state, examples)
        with _rotated(state.recipe, attribute):
            after = _loss(state, examples)
    return any(state.group.all_gather(not math.isclose(before, after, rel_tol=1e-6)))


def _loss(state: TrainState, examples: Any) -> float:
    """Return the loss of a few examples, or NaN if it cannot be had."""
    size = min(len(examples), state.config.micro_batch_size or _EXAMPLES, _EXAMPLES)
    indices = shuffled(0, 0, len(examples), 0, size)
    try:
        scores = state.forward(examples, MicroBatch(indices, seed=0), state.recipe.loss)
    except Exception:  # It may need training mode or gradients, and training will raise any real error.
        return math.nan
    if isinstance(scores["loss"], WholeBatch):
        return sum(float(tensor.double().sum()) for tensor in scores["loss"].tensors)
    totals = Totals()
    totals.add_scores(scores)
    return totals.means().get("loss", math.nan)


@contextmanager
def _rotated(recipe: Any, attribute: str) -> Iterator[None]:
    """Give each name its neighbour's number. Lists and dicts are changed in place, since other code may hold them."""
    names = getattr(recipe, attribute)
    order = list(names.values() if isinstance(names, dict) else names)

    def assign(values: list[Any]) -> None:
        if isinstance(names, dict):
            names.update(zip(list(names), values, strict=True))
        elif isinstance(names, list):
            names[:] = values
        else:
            vars(recipe)[attribute] = tuple(values)

    assign([*order[1:], order[0]])
    try:
        yield
    finally:
        assign(order)
