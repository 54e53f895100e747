"""Define training and evaluation sets as rows of a cache file, and choose the rows to hold out."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from acctrain.data.order import permuted
from acctrain.files.prepared.records import Records

_FAR_TOO_FEW = 4  # times less than a class's share of the held-out rows


class Example(NamedTuple):
    """An example is one sequence of tokens, with a mark for each and a code for its label."""

    ids: np.ndarray
    marks: np.ndarray
    """A token's mark is its type id for a classifier, or 1 where a language model is scored on it."""
    label: int = 0


@dataclass(frozen=True)
class Split:
    """A split is a map-style dataset of some of a cache file's records."""

    records: Records
    rows: np.ndarray
    labels: np.ndarray
    """Each of `rows` has a code here, which its task gives a meaning. All are zero for a language model."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        return Example(*self.records[self.rows[index]], int(self.labels[index]))

    def where(self, chosen: np.ndarray) -> "Split":
        """Return the split of the examples that a mask or some indices choose."""
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen])

    @property
    def follows(self) -> np.ndarray:
        """Return whether each example comes from the same conversation or text as the one before."""
        return self.records.follows[self.rows]

    def count_among(self, other: "Split") -> int:
        """Return how many of these examples the other split has too, in any spelling."""
        ours, theirs = (split.records.keys("copy")[split.rows] for split in (self, other))
        return int((np.isin(self.digests, other.digests) | np.isin(ours, theirs)).sum())

    @property
    def digests(self) -> np.ndarray:
        return self.records.digests[self.rows]

    def hold_out(self, strata: np.ndarray, size: int, groups: np.ndarray) -> np.ndarray:
        """Return a mask of about `size` rows, in whole groups and from each class in proportion.

        `groups` has a number for each of the cache's records. Every class keeps a training example. The choice is a
        hash of the data alone, so it is the same for every seed, model and number of processes.
        """
        starts = ~self.follows
        if not starts.all():  # A conversation counts once, however many exchanges it has.
            held = self.where(starts).hold_out(strata[starts], math.ceil(size * starts.mean()), groups)
            return held[starts.cumsum() - 1]
        numbers = groups[self.rows]
        _, firsts, members, sizes = np.unique(numbers, return_index=True, return_inverse=True, return_counts=True)
        shuffled = self.digests[firsts] + firsts.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        _, texts, copies = np.unique(self.digests[firsts], return_inverse=True, return_counts=True)
        is_repeated = copies[texts] > 1  # in another group, and so it goes last

        # Each class keeps its largest group.
        by_class = np.lexsort((shuffled[members], is_repeated[members], sizes[members], strata))
        is_spare = np.full(len(sizes), size > 0)
        is_spare[members[by_class[np.append(np.diff(strata[by_class]) != 0, True)]]] = False

        # A group counts for its rarest class, and its rank is how far into that class it lies.
        by_group = np.lexsort((np.bincount(strata)[strata], members))
        classes = strata[by_group[sizes.cumsum() - sizes]]
        order = np.lexsort((shuffled, is_repeated, classes))
        before = sizes[order].cumsum() - sizes[order]
        class_sizes = np.bincount(classes, sizes)[classes[order]]
        ranks = (before - before[classes[order].searchsorted(classes[order])] + sizes[order] / 2) / class_sizes
        waiting = order[ranks.argsort(kind="stable")]
        return np.isin(members, _take(waiting[is_spare[waiting]], sizes, classes, size))


def _take(waiting: np.ndarray, sizes: np.ndarray, classes: np.ndarray, size: int) -> np.ndarray:
    """Return the first groups that hold about `size` rows, and any larger ones that the scores cannot do without."""
    fitting = waiting[sizes[waiting] <= size]
    taken = fitting[sizes[fitting].cumsum() - sizes[fitting] / 2 <= size]
    if sizes.max() == 1:
        return taken
    # Scores on some of the classes, or on a few stray rows, would choose the wrong weights.
    due = np.bincount(classes, sizes) * size / sizes.sum()
    lacking = np.bincount(classes[taken], sizes[taken], len(due)) < due / _FAR_TOO_FEW
    rest = waiting[~np.isin(waiting, taken) & (lacking & (due >= 1))[classes[waiting]]]
    if not len(taken) and not len(rest):
        return waiting[:1]
    return np.append(taken, rest[np.unique(classes[rest], return_index=True)[1]])


def fixed_permutation(size: int) -> np.ndarray:
    """Return the numbers below `size` in a shuffled order, which is the same on every machine and in every release."""
    return permuted(0, 0, size, np.arange(size))
