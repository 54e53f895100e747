"""Find hard negatives: the passages that share a query's rare tokens, and that are not known to answer it."""

from collections.abc import Collection

import numpy as np
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import TfidfTransformer

from acctrain.files import Records

_MOST_POSTINGS = 5000  # A token that more passages have tells little, and would make each search slow.


class Miner:
    """A miner ranks some of a cache file's passages by their TF-IDF cosine with a query."""

    def __init__(self, records: Records, passages: np.ndarray) -> None:
        """`passages` are the rows of distinct texts, in an order that does not depend on the file's."""
        self._records = records
        self.passages = passages
        tokens = np.concatenate([records[row][0] for row in passages])
        owners = np.repeat(np.arange(len(passages)), records.lengths[passages])
        counts = csr_array((np.ones(len(tokens)), (owners, tokens)))
        weighting = TfidfTransformer(sublinear_tf=True).fit(counts)
        self._postings = csr_array(weighting.transform(counts).T)
        self._weights = weighting.idf_ * (np.diff(self._postings.indptr) <= _MOST_POSTINGS)

    def negatives(self, query: int, known: Collection[int], count: int) -> list[int]:
        """Return the rows of the `count` passages that are most like a query's row, and whose digest is not `known`."""
        tokens = np.unique(self._records[query][0])
        tokens = tokens[tokens < len(self._weights)]
        tokens = tokens[self._weights[tokens] > 0]
        scores = csr_array(self._weights[tokens][None]) @ self._postings[tokens]
        # Rounding keeps the order the same on every machine. Passages that share no token come last.
        best = scores.indices[np.lexsort((scores.indices, -scores.data.round(6)))][: count + len(known)]
        others = (query + np.arange(count + len(known))) % len(self.passages)
        rows = self.passages[list(dict.fromkeys([*best, *others]))]
        return [row for row in rows.tolist() if int(self._records.digests[row]) not in known][:count]
