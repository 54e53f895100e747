"""From labels as typed to numbered classes."""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from acctrain import UsageError
from acctrain.recipes.text.cache import Tokens

log = logging.getLogger(__name__)

_MOST_CLASSES = 50_000


@dataclass(frozen=True)
class Classes:
    names: list[str]
    """The classes of the training data, then those seen only in evaluation."""
    trained: int
    """How many of them the model has outputs for."""


def number_classes(files: list[Tokens], merge: bool) -> tuple[Classes, list[np.ndarray]]:
    """The classes, and each row's class for each file. The first file is the training data."""
    typed = [file.labels() for file in files]
    if len(typed[0][0]) > _MOST_CLASSES:
        raise UsageError(f"There are more than {_MOST_CLASSES:,} different labels. Check --recipe.label_column.")

    def key(label: str) -> str:
        return " ".join(unicodedata.normalize("NFC", label).casefold().split()) if merge else label

    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for position, (labels, rows) in enumerate(typed):
        for label, count in zip(labels, np.bincount(rows), strict=True):
            # Only training rows vote on a name, so that it does not depend on the evaluation file.
            spellings[key(label)][label] += 0 if position else int(count)
    names = {group: counts.most_common(1)[0][0] for group, counts in spellings.items()}
    if merge:
        names = {group: name.strip() for group, name in names.items()}
    trained = sorted(group for group, counts in spellings.items() if counts.total())
    unseen = sorted(spellings.keys() - trained)
    if len(trained) < 2:
        raise UsageError(
            f"Every training row has the label {names[trained[0]]!r}, and a classifier needs at least two. "
            "Check --recipe.label_column."
        )

    if merged := [" = ".join(map(repr, counts)) for counts in spellings.values() if len(counts) > 1]:
        log.warning(
            "Merged labels that differ only in case or spaces: %s. "
            "To keep them apart, add --recipe.merge_labels false.",
            _some(merged),
        )
    if lone := [repr(names[group]) for group in trained if spellings[group].total() == 1]:
        log.warning("Labels with a single example, which is trained on and never held out: %s.", _some(lone))
    if unseen:
        log.warning(
            "Labels seen only in evaluation: %s. Their rows count as mistakes, and are left out of the loss.",
            _some(repr(names[group]) for group in unseen),
        )
    numbers = {group: number for number, group in enumerate(trained + unseen)}
    classes = Classes([names[group] for group in numbers], len(trained))
    return classes, [np.array([numbers[key(label)] for label in labels])[rows] for labels, rows in typed]


def _some(items: Iterable[str], shown: int = 8) -> str:
    items = list(items)
    return ", ".join(items[:shown]) + (f" and {len(items) - shown:,} more" if len(items) > shown else "")
