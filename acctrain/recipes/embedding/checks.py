"""Check for data that would teach nothing, or that would flatter the scores."""

import logging

import numpy as np

from acctrain import UsageError
from acctrain.files import Split
from acctrain.recipes.embedding.examples import AnchorPairs, distinct_matches, identities
from acctrain.recipes.embedding.grades import is_graded

log = logging.getLogger(__name__)

_FEW_CANDIDATES = 20


def check_labelled(source: str, train: Split) -> None:
    _, distinct = np.unique(identities(train.records)[train.rows] + train.labels, return_index=True)
    if np.bincount(train.labels[distinct]).max() < 2:
        raise UsageError(
            f"No two training texts of {source} share a label, unless they are equal. Check --recipe.label_column."
        )


def check_pairs(source: str, train: Split, held_out: Split | None) -> None:
    pairs = distinct_matches(train)
    candidates = _count_candidates(train)
    if candidates < 2:
        raise UsageError(f"{source} has one positive alone, so there is nothing to tell it from. Add more.")
    if len(np.unique(pairs[0])) * candidates == pairs.shape[1]:
        raise UsageError(
            f"{source} pairs every anchor with every positive, so no text is a negative. Check "
            "--recipe.anchor_column, or add other anchors or negatives."
        )
    if held_out is None or is_graded(held_out.records):
        return
    if (candidates := _count_candidates(held_out)) < _FEW_CANDIDATES:
        log.warning(
            "Evaluation searches among only %s, so its scores are higher than a real search would get. For more, "
            "raise --recipe.eval_fraction or give a larger --recipe.eval.",
            f"{candidates} texts" if candidates > 1 else f"{candidates} text",
        )


def _count_candidates(anchors: Split) -> int:
    return len(np.unique(anchors.records.digests[AnchorPairs(anchors).candidates()[1]]))
