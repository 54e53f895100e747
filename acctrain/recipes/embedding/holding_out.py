"""Hold out whole anchors, so that no held-out query has been trained on."""

from typing import Any

import numpy as np

from acctrain.files import Records, Split
from acctrain.recipes.base import FileRecipe
from acctrain.recipes.common.examples import held_out_by_digest, held_out_rows

_USUAL_HELD_OUT = 1000
_FEWEST_ANCHORS = 20  # for whole anchors to be held out


def anchor_groups(records: Records) -> np.ndarray:
    """Join an anchor to the pairs that have it as their positive too, unless that chains most of the file."""
    related = records.keys("related")
    of_anchors = np.where(records.follows, 0, related)
    groups = records.groups(np.where(np.isin(related, of_anchors), related, 0))
    return groups if 2 * np.bincount(groups).max() <= len(groups) else records.groups(of_anchors)


def held_out_anchors(recipe: FileRecipe[Any], whole: Split, groups: np.ndarray, *, paired: bool) -> np.ndarray:
    """Return a mask of the examples to evaluate on, in which all pairs of an anchor stay together."""
    if not paired or len(np.unique(whole.digests)) < _FEWEST_ANCHORS:
        return held_out_rows(recipe, whole, groups, usual=_USUAL_HELD_OUT)
    return held_out_by_digest(recipe, whole, groups, usual=_USUAL_HELD_OUT)
