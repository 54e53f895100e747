"""Define the dataset of queries with their passages, and score how a model ranks them."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import ndcg_score

from acctrain import Estimate
from acctrain.files import Split
from acctrain.hf import TextModel
from acctrain.recipes.common.tasks.task import ROWS_SHOWN
from acctrain.recipes.reranker.mining import Miner

_CHARACTERS_SHOWN = 500
_FEWEST_WRONG = 0.1


class Pair(NamedTuple):
    """A pair is a query and a passage as one sequence, with their token types and a relevance from 0 to 1."""

    ids: np.ndarray
    marks: np.ndarray
    label: float


class Scale(NamedTuple):
    """A scale runs from 0, or from a grade below that, to the highest grade."""

    lowest: float
    highest: float

    @staticmethod
    def of(queries: Split) -> "Scale":
        grades = _judged(queries)[2]
        numbers = grades[np.isfinite(grades)]
        return Scale(float(numbers.min(initial=0)), float(numbers.max(initial=0)) or 1.0)

    def relevance(self, grades: np.ndarray) -> np.ndarray:
        return ((grades - self.lowest) / (self.highest - self.lowest)).clip(0, 1)


class Pairs:
    """This dataset has each distinct query with each passage that is judged for it, and then with any mined ones."""

    def __init__(self, queries: Split, scale: Scale, text: TextModel) -> None:
        self._records = records = queries.records
        self._text = text
        asked, passages, grades = _judged(queries)
        _, firsts, numbers = np.unique(records.digests[asked], return_index=True, return_inverse=True)
        # Of a passage that is judged twice for a query, the higher grade counts.
        order = np.lexsort((-grades, records.digests[passages], numbers))
        keys = np.stack([numbers[order].astype(np.uint64), records.digests[passages[order]]])
        kept = order[np.append(True, (keys[:, 1:] != keys[:, :-1]).any(0))]
        self._queries = asked[firsts]
        self._passages = passages[kept]
        self.relevance = scale.relevance(grades[kept])
        self._judged = np.append(0, np.bincount(numbers[kept]).cumsum())  # Each query's passages start here.
        self._bounds = self._judged
        self._miner: Miner | None = None
        self.query_count = len(firsts)
        self.duplicates = len(passages) - len(kept)

    @property
    def has_rankings(self) -> bool:
        """Return whether a fair share of the queries that have a relevant passage also have a less relevant one."""
        highest, lowest = (extreme.reduceat(self.relevance, self._judged[:-1]) for extreme in (np.maximum, np.minimum))
        return bool(4 * (highest > lowest).sum() > (highest > 0).sum())

    @property
    def has_wrong_passages(self) -> bool:
        """Return whether enough of the judged passages lie in the lower half of the scale."""
        return bool((self.relevance < 0.5).mean() >= _FEWEST_WRONG)

    @property
    def mined(self) -> int:
        return len(self) - len(self._passages)

    def mine(self, count: int) -> None:
        """Give each query up to `count` of the other queries' passages as wrong ones. They are found on use."""
        digests = self._records.digests
        distinct, firsts = np.unique(digests[self._passages], return_index=True)
        self._miner = Miner(self._records, self._passages[firsts])
        sizes = np.diff(self._judged)
        others = len(distinct) - sizes - np.isin(digests[self._queries], distinct)  # A query may be a passage too.
        self._bounds = np.append(0, (sizes + others.clip(0, count)).cumsum())

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, index: int) -> Pair:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = int(self._bounds.searchsorted(index, "right")) - 1
        place = index - self._bounds[number]
        rows, relevance = self.candidates(number)
        (tokens,) = self._text.tokenize([(self.query(number), self._records.text(rows[place]))])
        return Pair(np.array(tokens.ids), np.array(tokens.types), float(relevance[place]))

    def query(self, number: int) -> str:
        return self._records.text(self._queries[number])

    def candidates(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of a query's passages, and the relevance of each."""
        own = slice(*self._judged[number : number + 2])
        rows = self._passages[own]
        wanted = int(np.diff(self._bounds[number : number + 2])[0]) - len(rows)
        if not (self._miner and wanted):
            return rows, self.relevance[own]
        query = self._queries[number]
        mined = self._miner.negatives(query, set(self._records.digests[[query, *rows]].tolist()), wanted)
        return np.append(rows, mined), np.append(self.relevance[own], np.zeros(wanted))


class RankedPairs(Pairs):
    """These pairs are evaluated, and their scores are means over the queries."""

    @property
    def example_count(self) -> int:
        return self.query_count

    def summarize(self, scores: np.ndarray) -> dict[str, Any]:
        """Return the metrics over the queries whose passages differ in relevance, given a score for each pair.

        The reciprocal rank is that of a query's best passage, and a worse one that ties with it ranks first.
        """
        gains = []
        ranks = []
        mistakes = []
        for number, own in enumerate(np.split(scores, self._bounds[1:-1])):
            rows, relevance = self.candidates(number)
            if not np.ptp(relevance):
                continue
            order = np.lexsort((relevance, -own))
            rank = int(relevance[order].argmax())
            gains.append(ndcg_score(relevance[None], np.nan_to_num(own)[None], k=10))
            ranks.append(rank + 1)
            if rank:
                mistakes.append((rank + 1, number, rows[order[0]], rows[order[rank]]))
        if not ranks:
            return self._judged_loss(scores)
        worst = sorted(mistakes, key=lambda mistake: -mistake[0])[:ROWS_SHOWN]
        return {
            **self._judged_loss(scores),
            "mrr": Estimate.mean(1 / np.array(ranks), highest=1),
            "ndcg_at_10": Estimate.mean(np.array(gains), highest=1),
            "Worst mistakes": [self._mistake(*mistake) for mistake in worst],
        }

    def _judged_loss(self, scores: np.ndarray) -> dict[str, float]:
        """Return the loss without the mined passages, which may well be right, where the file judges wrong ones too."""
        if not (self.mined and self.has_wrong_passages):
            return {}
        shifts = np.repeat(self._bounds[:-1] - self._judged[:-1], np.diff(self._judged))
        logits = scores[np.arange(len(shifts)) + shifts].astype(np.float64)
        return {"loss": Estimate.mean(np.logaddexp(0, logits) - self.relevance * logits)}

    def _mistake(self, rank: int, number: int, first: int, right: int) -> dict[str, Any]:
        query, first_text, right_text = (
            self._records.text(row)[:_CHARACTERS_SHOWN] for row in (self._queries[number], first, right)
        )
        return {"query": query, "ranked first": first_text, "right passage": right_text, "its rank": rank}


def _judged(queries: Split) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each passage that follows one of these queries, the query's row, its own row, and its grade."""
    records = queries.records
    owners = np.maximum.accumulate(np.where(records.follows, 0, np.arange(len(records))))
    passages = np.flatnonzero(records.follows & np.isin(owners, queries.rows))
    cells, codes = records.labels()
    return owners[passages], passages, np.array([float(cell or "nan") for cell in cells])[codes[passages]]
