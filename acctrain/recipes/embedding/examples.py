"""Define examples of several texts each, and their batches."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from acctrain.files import Example, Records, Split
from acctrain.hf import Collator


class Texts(NamedTuple):
    """This is one example of `embedding`: the texts that are compared with each other."""

    texts: list[Example]
    identities: list[int]
    """These are equal for equal texts."""
    are_documents: list[bool]
    label: float = 0
    """This is the number of a class, or a pair's grade."""

    @staticmethod
    def of(records: Records, rows: Any, label: float = 0) -> "Texts":
        texts = [Example(*records[row]) for row in rows]
        return Texts(texts, identities(records)[rows].tolist(), records.follows[rows].tolist(), label)


def token_count(example: Texts) -> int:
    return sum(len(text.ids) for text in example.texts)


def identities(records: Records) -> np.ndarray:
    return records.digests.view(np.int64)


def matches(anchors: Split) -> np.ndarray:
    """Return two rows: the identities of the anchors, and of their positives."""
    return identities(anchors.records)[np.stack([anchors.rows, anchors.rows + 1])]


def distinct_matches(anchors: Split) -> np.ndarray:
    """Return `matches` with each pair once."""
    pairs = matches(anchors)
    return pairs[:, np.unique(pairs[0] * 3 + pairs[1], return_index=True)[1]]  # Identities are random, so sums differ.


class AnchorPairs:
    """This dataset has each anchor with its positive and its negatives."""

    def __init__(self, anchors: Split) -> None:
        self._records = anchors.records
        self._rows = anchors.rows
        bounds = np.flatnonzero(np.append(~self._records.follows, True))
        self.sizes = bounds[bounds.searchsorted(self._rows) + 1] - self._rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Texts:
        return Texts.of(self._records, self._rows[index] + np.arange(self.sizes[index]))

    def candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each positive and negative, the number of its pair and its row in the cache."""
        counts = self.sizes - 1
        pairs = np.repeat(np.arange(len(self)), counts)
        return pairs, self._rows[pairs] + 1 + np.arange(len(pairs)) - (counts.cumsum() - counts)[pairs]


class Classmates:
    """This dataset has each text with another of its label, drawn anew each time.

    With many labels, chance would bring few together.
    """

    def __init__(self, texts: Split) -> None:
        self._texts = texts
        self._order = texts.labels.argsort(kind="stable")
        self._counts = np.bincount(texts.labels)
        self._ends = self._counts.cumsum()

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> Texts:
        label = int(self._texts.labels[index])
        chosen = [index]
        if (count := self._counts[label]) > 1:
            # The trainer seeds this generator from the batch, so the draw is the same on every rank and after a resume.
            end = self._ends[label]
            other = self._order[np.random.randint(end - count, end - 1)]
            chosen.append(self._order[end - 1] if other == index else other)
        return Texts.of(self._texts.records, self._texts.rows[chosen], label)


def for_pooling(collate: Collator, texts: list[Example], skipped: list[int]) -> dict[str, Any]:
    """Return the inputs of one pass, and which tokens make each text's vector: all but the first `skipped`."""
    part = collate(texts)
    lengths = torch.tensor([len(text.ids) for text in texts])
    unpooled = torch.tensor(skipped).minimum(lengths - 1)
    owners = part["owners"]
    starts = part["starts"]
    is_skipped = torch.arange(len(owners)) < torch.cat([starts + unpooled, starts[:1]])[owners]
    pooling = {"lengths": lengths, "skipped": unpooled, "pooled_into": owners.masked_fill(is_skipped, len(texts))}
    return {"inputs": part["inputs"], "starts": starts, **pooling}


@dataclass(frozen=True)
class TextCollator:
    """This builds `parts` for the model's passes, and says which of their vectors fills each example's `slots`."""

    texts: Collator
    slots: int
    """An example has at most so many texts. A slot without one has the identity 0."""
    skipped: tuple[int, int]
    """Pooling leaves so many tokens out of a query, and out of a document."""

    only_lays_out = True

    def __call__(self, examples: list[Texts]) -> dict[str, Any]:
        places = [(row, slot) for row, example in enumerate(examples) for slot in range(len(example.texts))]
        groups = [places]
        # Queries are not padded to their documents' length. Every pair has both, so all ranks make as many passes.
        if not self.texts.packed and any(examples[0].are_documents[1:]):
            groups = [[place for place in places if not place[1]], [place for place in places if place[1]]]
        slots, found = np.zeros((2, len(examples), self.slots), np.int64)
        for number, (row, slot) in enumerate(place for group in groups for place in group):
            slots[row, slot] = number
            found[row, slot] = examples[row].identities[slot]
        parts = [
            for_pooling(
                self.texts,
                [examples[row].texts[slot] for row, slot in group],
                [self.skipped[examples[row].are_documents[slot]] for row, slot in group],
            )
            for group in groups
        ]
        labels = torch.tensor([example.label for example in examples])
        return {
            "parts": parts,
            "slots": torch.from_numpy(slots),
            "identities": torch.from_numpy(found),
            "labels": labels,
        }
