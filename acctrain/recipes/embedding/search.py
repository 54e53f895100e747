"""Evaluate by a search. The dataset is every text that the search needs, and the trainer embeds each once."""

import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from acctrain import Estimate
from acctrain.files import Split, fixed_permutation
from acctrain.recipes.common.tasks.task import ROWS_SHOWN
from acctrain.recipes.embedding.examples import AnchorPairs, Texts, identities
from acctrain.recipes.embedding.losses import row_losses

log = logging.getLogger(__name__)

MOST_CANDIDATES = 20_000
"""One query has at most so many. That keeps the cost in proportion to the number of queries."""
_SCORES_AT_ONCE = 2**21

Chunk = tuple[slice, slice, Tensor, Tensor]
"""A chunk is some queries, their candidates, and for each pair whether it is right and whether it is wrong."""


class Search:
    """A search is a dataset of queries and candidates, which scores how their vectors rank."""

    def __init__(self, queries: Split, candidates: Split, examples: int) -> None:
        self.queries = queries
        self.candidates = candidates
        self.example_count = examples
        # The trainer times the first batches to foresee the rest, so short and long texts are mixed.
        self._order = fixed_permutation(len(self))

    def __len__(self) -> int:
        return len(self.queries) + len(self.candidates)

    def __getitem__(self, index: int) -> Texts:
        place = self._order[index] - len(self.queries)
        split = self.queries if place < 0 else self.candidates
        return Texts.of(split.records, [split.rows[place]], int(split.labels[place]))

    def summarize(self, vectors: Tensor, scale: float) -> dict[str, Any]:
        """Return the scores, given the unit vectors of the dataset's texts.

        A wrong candidate that ties with the right one ranks first.
        """
        queries, candidates = vectors[self._order.argsort()].split([len(self.queries), len(self.candidates)])
        losses = torch.zeros(2, len(queries), dtype=torch.float64)  # each query's, and whether it has one
        ranks = torch.full((len(queries),), math.inf, dtype=torch.float64)
        cosines = torch.zeros(2, len(queries))
        nearest = torch.zeros(2, len(queries), dtype=torch.int64)
        for some, among, right, wrong in self._chunks():
            scores = queries[some] @ candidates[among].T
            losses[:, some] = torch.stack(row_losses(scale * scores, right, wrong)).double()
            rivals = scores.masked_fill(~wrong, -math.inf)
            for side, (cosine, place) in enumerate([rivals.max(1), scores.masked_fill_(~right, -math.inf).max(1)]):
                cosines[side, some] = cosine
                nearest[side, some] = place + among.start
            best = cosines[1, some]
            ranks[some] = (1.0 + (rivals >= best[:, None]).sum(1).double()).where(best.isfinite(), math.inf)
        misses = np.flatnonzero(ranks > 1)
        worst = misses[np.argsort(-ranks.numpy()[misses], kind="stable")][:ROWS_SHOWN]
        return ({"loss": Estimate.mean(*losses.numpy())} if losses[1].any() else {}) | {
            "recall_at_1": Estimate.mean(ranks.numpy() == 1),
            "mrr": Estimate.mean(ranks.reciprocal().numpy(), highest=1),
            "Worst misses": [self._miss(query, ranks[query].item(), *nearest[:, query].tolist()) for query in worst],
        }

    def _miss(self, query: int, rank: float, found: int, right: int) -> dict[str, Any]:
        exists = rank < math.inf
        return {
            "text": _text(self.queries, query),
            "nearest": _text(self.candidates, found),
            "nearest right one": _text(self.candidates, right) if exists else "",
            "its rank": int(rank) if exists else "none",
        }

    def _chunks(self) -> Iterator[Chunk]:
        raise NotImplementedError


class LabelSearch(Search):
    """This searches for held-out texts among the training texts, of which those with their label are right."""

    def __init__(self, held_out: Split, train: Split, names: list[str]) -> None:
        if len(train) > MOST_CANDIDATES:
            order = np.lexsort((train.digests, train.labels))
            labels = train.labels[order]
            shares = (np.arange(len(order)) - labels.searchsorted(labels)) / np.bincount(labels)[labels]
            size = max(MOST_CANDIDATES, int((shares == 0).sum()))  # every label keeps a text
            log.info(
                "Evaluation searches %s of the %s training texts, from each label.", f"{size:,}", f"{len(train):,}"
            )
            train = train.where(np.sort(order[shares.argsort(kind="stable")[:size]]))
        super().__init__(held_out, train, len(held_out))
        self._names = names

    def _chunks(self) -> Iterator[Chunk]:
        for some in _slices(0, len(self.queries), len(self.candidates)):
            right = torch.from_numpy(self.queries.labels[some, None] == self.candidates.labels)
            # A model that is scored without its run searches the file's own texts, and none may find itself.
            is_other = torch.from_numpy(self.queries.rows[some, None] != self.candidates.rows)
            is_other |= self.queries.records is not self.candidates.records
            yield some, slice(0, len(self.candidates)), right & is_other, ~right

    def _miss(self, query: int, rank: float, found: int, right: int) -> dict[str, Any]:
        text, nearest, *rest = super()._miss(query, rank, found, right).items()
        label, other = (self._names[code] for code in (self.queries.labels[query], self.candidates.labels[found]))
        return dict([text, ("label", label), nearest, ("its label", other), *rest])


class PairSearch(Search):
    """This searches for each distinct anchor among the distinct positives and negatives.

    Any of its own positives is right.
    """

    def __init__(self, anchors: Split) -> None:
        records = anchors.records
        _, firsts, numbers = np.unique(anchors.digests, return_index=True, return_inverse=True)
        pairs, rows = AnchorPairs(anchors).candidates()
        owners = numbers[pairs]
        distinct = np.unique(records.digests[rows], return_inverse=True)[1]
        # Anchors are in the order of their digests, so each group is a fair sample.
        loads = np.bincount(owners)
        groups = np.zeros(len(firsts), np.int64)
        if distinct.max() >= MOST_CANDIDATES:
            groups = (loads.cumsum() - loads) * math.ceil(len(rows) / MOST_CANDIDATES) // len(rows)
            log.info("Evaluation searches in %d groups of anchors, each among its own candidates.", groups[-1] + 1)
        _, kept, places = np.unique(groups[owners] * len(rows) + distinct, return_index=True, return_inverse=True)
        super().__init__(anchors.where(firsts), Split(records, rows[kept], np.zeros(len(kept), np.int64)), len(anchors))
        self._groups = groups, groups[owners[kept]]
        positives = np.flatnonzero(rows == anchors.rows[pairs] + 1)
        positives = positives[owners[positives].argsort(kind="stable")]
        self._right = owners[positives], places[positives]

    def _chunks(self) -> Iterator[Chunk]:
        owners, places = self._right
        queries, candidates = (identities(split.records)[split.rows] for split in (self.queries, self.candidates))
        for group in np.unique(self._groups[0]):
            (first, end), (start, stop) = (side.searchsorted([group, group + 1]).tolist() for side in self._groups)
            for some in _slices(first, end, stop - start):
                own = slice(*owners.searchsorted([some.start, some.stop]))
                right = np.zeros((some.stop - some.start, stop - start), bool)
                right[owners[own] - some.start, places[own] - start] = True
                wrong = ~right & (queries[some, None] != candidates[start:stop])  # a text would find itself
                yield some, slice(start, stop), torch.from_numpy(right), torch.from_numpy(wrong)


def _slices(start: int, stop: int, candidates: int) -> Iterator[slice]:
    size = max(_SCORES_AT_ONCE // candidates, 1)
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def _text(split: Split, index: int) -> str:
    return split.records.text(split.rows[index])
