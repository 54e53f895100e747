"""Define the training and evaluation examples, and choose those to hold out."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from acctrain.files import Records, Split

if TYPE_CHECKING:
    from acctrain.recipes.base import FileRecipe

logger = logging.getLogger(__name__)

_FEWEST_TO_SPLIT = 20


@dataclass(frozen=True)
class Examples:
    """Examples are the rows of the cache that are trained on, and those that are evaluated."""

    columns: dict[str, str]
    """This names the training file's column for each role."""
    records: list[Records]
    """These are the training file's records, and then those of the evaluation's file if there is one."""
    groups: np.ndarray
    """Training records with the same number stay on one side of any split."""
    train: Split
    eval: Split | None

    @cached_property
    def overlap(self) -> int:
        """Return how many of the evaluation examples are also trained on."""
        return 0 if self.eval is None else self.eval.count_among(self.train)

    @property
    def lengths(self) -> np.ndarray:
        """Return the length of each training example, in tokens."""
        return self.train.records.lengths[self.train.rows]


def leading_rows(split: Split) -> Split:
    """Return the records that follow no other, such as the anchors or the queries."""
    return split.where(~split.follows)


def distinct_rows(split: Split) -> Split:
    """Return the first example with each digest, in their order."""
    return split.where(np.sort(np.unique(split.digests, return_index=True)[1]))


def held_out_by_digest(recipe: "FileRecipe[Any]", whole: Split, groups: np.ndarray, *, usual: int) -> np.ndarray:
    """Return a mask of the examples to evaluate on. Those with one digest, as a query's rows have, count as one."""
    distinct = distinct_rows(whole)
    return np.isin(whole.digests, distinct.digests[held_out_rows(recipe, distinct, groups, usual=usual)])


def held_out_rows(
    recipe: "FileRecipe[Any]", whole: Split, groups: np.ndarray, *, usual: int, strata: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask of the examples to evaluate on: about a tenth, but in a large file `usual` or a hundredth."""
    if recipe.eval_fraction is not None:
        size = int(np.ceil(recipe.eval_fraction * len(whole) - 1e-9))
    elif len(whole) < _FEWEST_TO_SPLIT:
        size = 0
    else:
        size = min(len(whole) // 10, max(usual, len(whole) // 100))
    held = whole.hold_out(whole.labels if strata is None else strata, size, groups)
    if not held.any() and recipe.eval_fraction != 0 and not recipe.eval_reader:
        logger.warning(
            "%s has too few examples, or groups of copies, to hold any out, so all %d are trained on and "
            "nothing is evaluated. For scores, give --recipe.eval.",
            recipe.train,
            len(whole),
        )
    return held
