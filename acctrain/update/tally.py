"""Add up what a loss returns over an evaluation set, into the values that `Recipe.summarize` gets."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from acctrain.errors import UsageError
from acctrain.estimates import Estimate
from acctrain.metrics import Gather, MeanOfExamples, Scores, Totals
from acctrain.update.gathered import Piece, in_order, piece_of


class NotReturned(UsageError, KeyError):
    """`summarize` has asked for a value that the loss did not return."""

    __str__ = UsageError.__str__


class _Values(dict[str, Any]):
    """The values that `summarize` gets."""

    def __missing__(self, key: str) -> None:
        raise NotReturned(
            f"summarize needs {key!r}, and in evaluation the loss returned only {list(self)}. A loss that overrides "
            'another can keep its values, as in super().loss(model, batch) | {"loss": ...}.'
        )


@dataclass
class Tally:
    """What one process has found in one evaluation set."""

    totals: Totals = field(default_factory=Totals)
    gathered: dict[str, list[Piece]] = field(default_factory=lambda: defaultdict(list))
    terms: dict[str, list[Piece]] = field(default_factory=lambda: defaultdict(list))
    """Each example's total and count, for the means that were made by `Mean.of`."""

    def add(self, scores: Scores, places: list[int]) -> None:
        """Add the scores of one pass, whose examples have these places in the dataset."""
        self.totals.add_scores(scores)
        for key, score in scores.items():
            if isinstance(score, Gather):
                self.gathered[key].append(piece_of(key, score.tensor, places))
            elif isinstance(score, MeanOfExamples):
                self.terms[key].append(piece_of(key, score.terms, places))


def means_of(tallies: Sequence[Tally]) -> dict[str, float]:
    """Return each mean over all the tallies, as an `Estimate` where its examples' values are known."""
    totals = Totals.of(tally.totals for tally in tallies)
    means = totals.means()
    for key, terms in _joined([tally.terms for tally in tallies]).items():
        values, counts = torch.as_tensor(terms).T.numpy()
        is_complete = key in means and abs(counts.sum() - totals[key][1]) <= 1e-4 * counts.sum()
        if is_complete:
            means[key] = Estimate.mean(values, counts)
    return means


def values_of(tallies: Sequence[Tally]) -> dict[str, Any]:
    """Return the means, and each `Gather`'s values in the dataset's order."""
    return _Values(means_of(tallies) | _joined([tally.gathered for tally in tallies]))


def _joined(parts: Sequence[dict[str, list[Piece]]]) -> dict[str, Any]:
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: in_order([piece for part in parts for piece in part.get(key, ())]) for key in keys}
