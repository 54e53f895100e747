"""Finding the training examples that make a loss non-finite."""

import math
from contextlib import suppress

from acctrain.data.batches import MicroBatch
from acctrain.data.loaders import IndexedLoader, Loader
from acctrain.data.unreadable import name_examples
from acctrain.metrics import Totals
from acctrain.update.state import TrainState
from acctrain.weights import evaluating


def blame_examples(state: TrainState, loader: Loader) -> str:
    """Return a sentence that names the last batch's examples whose own loss is not finite, if only some are.

    Every rank must call it.
    """
    if not isinstance(loader, IndexedLoader) or not state.strategy.steps_here or state.optimizers.takes_turns:
        return ""
    indices = loader.indices(state.progress.step - 1)
    found = [index for index in indices if not _has_finite_loss(state, index)]
    if len(found) in (0, len(indices)):
        return ""
    return f"In the last batch, the loss is not finite for the training {name_examples(sorted(found))}. "


def _has_finite_loss(state: TrainState, index: int) -> bool:
    """Return False if the loss of one training example alone is not finite."""
    totals = Totals()
    with evaluating(state.model), suppress(Exception):  # A loss may need training mode, or several examples.
        totals.add_scores(state.forward(state.data.train, MicroBatch([index], seed=0), state.recipe.loss))
    return math.isfinite(totals.means().get("loss", 0.0))
