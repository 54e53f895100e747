"""Find the training rows whose labels are likely wrong."""

import logging
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acctrain import Data, Gather, Mean, Recipe, TrainConfig, Trainer, hf
from acctrain.files import fixed_permutation
from acctrain.recipes.base import FileRecipe

logger = logging.getLogger(__name__)

_FOLDS = 3
_FEWEST_TIMES = 10  # Another label is at least so many times as likely as a listed row's own.

LogitsOf = Callable[[Any, Any], Tensor]


def likely_mislabelled(
    recipe: FileRecipe[Any], logits_of: LogitsOf, unchanged: Any, names: list[str]
) -> list[tuple[int, dict[str, Any]]]:
    """Return the places of the suspect training examples, each with its label and a likelier one, the clearest first.

    `unchanged` has those examples without augmentation. A model knows many of its own rows by heart, so each is judged
    by one that was trained without it. A label that is merely confused with a similar one stays likelier than chance.
    """
    own, best, guesses = _cross_validated(recipe, logits_of, unchanged).T
    suspects = np.flatnonzero((best - own >= np.log(_FEWEST_TIMES)) & (own < -np.log(len(names))))
    labels = recipe.reading.examples.train.labels
    return [
        (
            int(place),
            {
                "label": names[labels[place]],
                "likely_label": names[int(guesses[place])],
                "confidence": round(float(np.exp(best[place])), 4),
            },
        )
        for place in suspects[np.argsort((own - best)[suspects], kind="stable")]
    ]


def _verdicts(recipe: FileRecipe[Any], model: Any, logits_of: LogitsOf, examples: Any) -> np.ndarray:
    """Return a row for each example: the log-probabilities of its label and of the likeliest, and that one's number."""

    def judge(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        log_probs = logits_of(model, batch).float().log_softmax(1)
        own = log_probs.gather(1, batch["labels"][:, None])[:, 0]
        return {"loss": Mean(0.0, 0), "verdicts": Gather(torch.stack([own, *log_probs.max(1)], 1))}

    data = recipe.reading.data
    with recipe.evaluation_context(model):
        return hf.score_examples(model, examples, data.collate, judge, data.length)["verdicts"].numpy()


def _cross_validated(recipe: FileRecipe[Any], logits_of: LogitsOf, unchanged: Any) -> np.ndarray:
    """Return the verdicts of models that were trained for half of the default epochs. Copies stay in one fold."""
    examples = recipe.reading.examples
    groups = np.unique(examples.groups[examples.train.rows], return_inverse=True)[1]
    folds = fixed_permutation(int(groups.max()) + 1)[groups] % _FOLDS
    verdicts = np.zeros((len(folds), 3))
    settings: dict[str, Any] = {**recipe.defaults, "best_metric": None, "eval_at_start": False, "eval_every": "never"}
    settings["epochs"] /= 2
    for fold in np.unique(folds) if groups.max() else ():
        logger.info("Training model %d of %d, each without some of the rows.", fold + 1, _FOLDS)
        with TemporaryDirectory() as folder, redirect_stderr(StringIO()):
            config = TrainConfig(**settings, output_dir=folder, save_every="never")
            trainer = Trainer(_Fold(recipe, np.flatnonzero(folds != fold).tolist()), config)
            if trainer.fit().status != "finished":
                raise KeyboardInterrupt
        left_out = np.flatnonzero(folds == fold)
        chosen = torch.utils.data.Subset(unchanged, left_out.tolist())
        verdicts[left_out] = _verdicts(recipe, trainer.model.eval(), logits_of, chosen)
    return verdicts


class _Fold(Recipe):
    """This trains as a recipe does, on some of its examples."""

    trusted_loss = True

    def __init__(self, recipe: FileRecipe[Any], places: list[int]) -> None:
        self._recipe = recipe
        self._places = places

    def build_data(self) -> Data:
        data = self._recipe.reading.data
        return replace(data, train=torch.utils.data.Subset(data.train, self._places), eval=None)

    def build_model(self) -> Any:
        return self._recipe.build_model()

    def build_optimizer(self, model: Any, config: TrainConfig) -> Any:
        return self._recipe.build_optimizer(model, config)

    def loss(self, model: Any, batch: Any) -> Any:
        return self._recipe.loss(model, batch)

    def export(self, model: Any, path: Any) -> None:
        """Write nothing, since the model is only asked for its verdicts."""
