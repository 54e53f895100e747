"""The reference scores of a run. They are part of its state, so they need no cache to resume."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from acctrain.data.order import derive
from acctrain.recipe import Recipe
from acctrain.reference.passes import DatasetScores, ReferencePasses, Work
from acctrain.reference.starting_weights import Rebuild, StartingWeights
from acctrain.update.evaluation import evaluation_batch_size
from acctrain.update.state import TrainState


def make_reference(state: TrainState, rebuild: Rebuild) -> "Reference | None":
    """Return the component for a recipe that defines `reference_scores`, and None for any other."""
    if type(state.recipe).reference_scores is Recipe.reference_scores:
        return None
    return Reference(state, rebuild)


class Reference:
    """Holds a score for each training and evaluation example that has been scored so far. Every rank holds all."""

    def __init__(self, state: TrainState, rebuild: Rebuild) -> None:
        self.state = state
        self.training = DatasetScores(state.data.train, f"training {state.precision}")
        self.evaluation = [DatasetScores(dataset, "evaluation") for dataset in state.eval_sets.values()]
        self._all = [self.training, *self.evaluation]
        self.starting_weights = StartingWeights(state, rebuild)
        self.start(state.config.init_from)

    def start(self, init_from: Path | str | None) -> None:
        """Forget all scores, for a run whose starting weights come from `init_from`."""
        self.is_required = False  # A job sets it, since its updates must not train on a missing score.
        self.starting_weights.start(init_from)
        for scores in self._all:
            scores.known[:] = False

    def added_to(self, batch: Any, dataset: Any, indices: Sequence[int]) -> Any:
        """Return a collated batch with its examples' scores under "reference".

        Where the loss does not matter, as in a trial, a check or a timed sample, a missing score is 0.
        """
        scores = next((one for one in self._all if one.dataset is dataset), None)
        if self.is_required and self.state.model.training and (scores is None or scores.lacks(indices)):
            raise RuntimeError("A batch has reached the loss without its reference scores.")
        values = torch.from_numpy(scores.values[list(indices)]) if scores else torch.zeros(len(indices))
        return batch | {"reference": values}

    @property
    def unscored_evaluation(self) -> float:
        """The share of the evaluation examples that have no score yet."""
        if not self.evaluation:
            return 0.0
        return float(1 - np.concatenate([scores.known for scores in self.evaluation]).mean())

    def evaluation_batches(self) -> Work:
        """Yield the evaluation batches that lack a score."""
        state = self.state
        size = evaluation_batch_size(state)
        for scores in self.evaluation:
            for start in range(0, len(scores.dataset), size):
                indices = range(start, min(start + size, len(scores.dataset)))
                if scores.lacks(indices):
                    yield scores, state.batcher.cut(scores.dataset, indices, derive(state.config.seed, start))

    def score_evaluation_data(self, *, seconds: float, grace: float) -> bool:
        """Score what is left of the evaluation data, and return whether all has a score. Every rank must call it."""
        if self.unscored_evaluation:
            passes = ReferencePasses(self.state, self.starting_weights)
            passes.run(self.evaluation_batches(), seconds=seconds, grace=grace)
        return not self.unscored_evaluation

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's part of the starting weights' copies, and the scores, which one rank saves for all."""
        weights = self.starting_weights
        entries: dict[str, Any] = {"reference weights": weights.copies}
        if self.state.group.is_main or self.state.strategy.checkpoint_writers == 1:
            scores = {one.key: (one.values, one.known) for one in self._all}
            entries["reference"] = {"checksum": weights.checksum, "source": weights.source, "scores": scores}
        return entries

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take the scores back, except those of other examples or of another precision."""
        own = saved["reference"]
        self.start(own["source"])
        self.starting_weights.restore(own["checksum"], saved["reference weights"])
        for scores in self._all:
            if scores.key in own["scores"]:
                scores.values[:], scores.known[:] = own["scores"][scores.key]
