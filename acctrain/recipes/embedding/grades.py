"""Learn from pairs that have grades, such as similarities from 0 to 5, and score how well the cosines follow them."""

from typing import Any

import numpy as np
import torch
from scipy.stats import pearsonr, rankdata
from torch import Tensor

from acctrain import Estimate, Mean, UsageError
from acctrain.files import Records, Split
from acctrain.recipes.common.tasks.task import ROWS_SHOWN
from acctrain.recipes.embedding.examples import Texts
from acctrain.recipes.embedding.losses import NEVER
from acctrain.recipes.embedding.search import Search

_COMPARED = 32  # The evaluation's loss is that of batches of so many pairs.


def is_graded(pairs: Records) -> bool:
    return bool(pairs.label(0))


def grades_of(anchors: Split) -> np.ndarray:
    cells, codes = anchors.records.labels()
    return np.array([float(cell or "nan") for cell in cells])[codes[anchors.rows]]


def check_grades(source: str, anchors: Split) -> None:
    if len(grades := np.unique(grades_of(anchors))) < 2:
        raise UsageError(
            f"Every pair that is taken from {source} has the grade {grades[0]:g}, so none is closer than another. "
            "Check --recipe.label_column, or give it none if every pair belongs together."
        )


class GradedPairs:
    """This dataset has each anchor with the text that it is paired with, and their grade as the label."""

    def __init__(self, anchors: Split) -> None:
        self._anchors = anchors
        self._grades = grades_of(anchors)

    def __len__(self) -> int:
        return len(self._anchors)

    def __getitem__(self, index: int) -> Texts:
        return Texts.of(self._anchors.records, self._anchors.rows[index] + np.arange(2), float(self._grades[index]))


class GradeLoss:
    """Under this loss, CoSENT, a pair is to have a higher cosine than each in its batch that has a lower grade."""

    def __init__(self, scale: float) -> None:
        self._scale = scale

    def __call__(self, vectors: Tensor, _identities: Tensor, grades: Tensor) -> Mean:
        return Mean(len(grades) * _cosent(self._scale * (vectors[:, 0] * vectors[:, 1]).sum(1), grades), len(grades))


class GradeCorrelation(Search):
    """This evaluation compares each pair's cosine with its grade, in the place of a search."""

    def __init__(self, anchors: Split) -> None:
        super().__init__(anchors, Split(anchors.records, anchors.rows + 1, anchors.labels), len(anchors))
        self._grades = grades_of(anchors)

    def summarize(self, vectors: Tensor, scale: float) -> dict[str, Any]:
        anchors, others = vectors[self._order.argsort()].chunk(2)
        cosines = (anchors * others).sum(1).double()
        grades = self._grades

        def correlations(counts: np.ndarray) -> dict[str, float]:
            drawn = [np.repeat(values, counts) for values in (cosines.numpy(), grades)]
            if not all(map(np.ptp, drawn)):
                return {"spearman": 0.0, "pearson": 0.0}
            return {"spearman": pearsonr(*map(rankdata, drawn))[0], "pearson": pearsonr(*drawn)[0]}

        batches = zip(cosines.split(_COMPARED), torch.from_numpy(grades).split(_COMPARED), strict=True)
        loss = sum(len(own) * _cosent(scale * own, wanted).item() for own, wanted in batches) / len(grades)
        gaps = np.abs(rankdata(cosines.numpy()) - rankdata(grades))
        worst = [
            {
                "text": self.queries.records.text(self.queries.rows[place]),
                "other": self.candidates.records.text(self.candidates.rows[place]),
                "grade": float(grades[place]),
                "cosine": cosines[place].item(),
            }
            for place in np.argsort(-gaps, kind="stable")[:ROWS_SHOWN]
            if gaps[place]
        ]
        return {"loss": loss, **Estimate.bootstrap(correlations, len(grades), (-1, 1)), "Worst misses": worst}


def _cosent(scores: Tensor, grades: Tensor) -> Tensor:
    excess = (scores[:, None] - scores).masked_fill(grades[:, None] >= grades, NEVER)
    return torch.cat([scores.new_zeros(1), excess.flatten()]).logsumexp(0)
