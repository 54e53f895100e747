"""Turn labels as typed into numbered classes."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from acctrain import UsageError
from acctrain.errors import first_few

log = logging.getLogger(__name__)

_MOST_CLASSES = 50_000
_ALPHABET = 10  # With more labels of one letter than this, a and A are two.
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")  # as pandas writes it, once its column has a gap


@dataclass(frozen=True)
class Classes:
    """Classes are the distinct labels of some files, numbered, with their other spellings merged."""

    names: list[str]
    """These are the classes of the training data, then those seen only in evaluation."""
    trained: int
    """The model has outputs for so many of them."""
    numbers: dict[str, int]
    """This gives the class of each spelling."""

    @staticmethod
    def of(
        files: list[Counter[str]], merge: bool | Literal["auto", "numbers"] = "auto", *, from_folders: bool = False
    ) -> "Classes":
        """Number the classes, given how often each file has each label. The first file is the training data.

        `merge` says which spellings are one class, as `--recipe.merge_labels` does.
        """
        return _number_classes(files, merge, from_folders)

    @staticmethod
    def same(label: str, other: str) -> bool:
        """Return whether two labels differ at most in case or spaces."""
        return spelling_key(label) == spelling_key(other)


def _number_classes(files: list[Counter[str]], merge: bool | str, from_folders: bool) -> Classes:
    if len(files[0]) > _MOST_CLASSES:
        raise UsageError(f"There are more than {_MOST_CLASSES:,} different labels. Check --recipe.label_column.")

    # Nobody makes the folders a and A by accident.
    variants = Counter(spelling_key(label) for label in {label.strip() for label in files[0]})
    is_alphabet = sum(len(label) == 1 for label in variants) > _ALPHABET
    meant = {label for label in variants if variants[label] > 1 and (from_folders or (is_alphabet and len(label) == 1))}

    def key(label: str) -> str:
        if not merge:
            return label
        folded = spelling_key(label)
        if merge != "auto":
            return _as_number(folded) if merge == "numbers" else folded
        if folded in meant:
            return label.strip()
        whole = _WHOLE_NUMBER.fullmatch(folded)
        return whole[1] if whole else folded

    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for position, counts in enumerate(files):
        for label, count in counts.items():
            # Only training rows vote on a name, so that it does not depend on the evaluation file.
            spellings[key(label)][label] += 0 if position else count
    names = {group: counts.most_common(1)[0][0] for group, counts in spellings.items()}
    if merge:
        names = {group: name.strip() for group, name in names.items()}
    trained = sorted(group for group, counts in spellings.items() if counts.total())
    unseen = sorted(spellings.keys() - trained)
    if len(trained) < 2:
        found = f"the label {names[trained[0]]!r}" if trained else "no label"
        raise UsageError(
            f"Every training row has {found}, and a classifier needs at least two. Check --recipe.label_column."
        )

    if merged := [" = ".join(map(repr, counts)) for counts in spellings.values() if len(counts) > 1]:
        log.warning(
            "Merged labels that differ only in %s: %s. To keep them apart, add --recipe.merge_labels false.",
            "case or spaces" if merge is True else "their spelling",
            first_few(merged, 8),
        )
    if lone := [repr(names[group]) for group in trained if spellings[group].total() == 1]:
        log.warning("Labels with a single example, which is trained on and never held out: %s.", first_few(lone, 8))
    if unseen:
        log.warning(
            "Labels seen only in evaluation: %s. Their rows count as mistakes, and are left out of the loss.",
            first_few((repr(names[group]) for group in unseen), 8),
        )
    alike = defaultdict(list)
    for group in spellings:
        alike[_as_number(group)].append(repr(names[group]))
    if same := [" and ".join(group) for group in alike.values() if len(group) > 1]:
        log.warning(
            "Labels that look like one number, and are kept apart as typed: %s. "
            "To merge them, add --recipe.merge_labels numbers.",
            first_few(same, 8),
        )
    groups = trained + unseen
    numbers = {label: number for number, group in enumerate(groups) for label in spellings[group]}
    return Classes([names[group] for group in groups], len(trained), numbers)


def spelling_key(label: str) -> str:
    """Return one spelling for all those of a label that differ only in case or spaces."""
    return " ".join(unicodedata.normalize("NFC", label).casefold().split())


def _as_number(label: str) -> str:
    """Return one spelling for all those of a number."""
    return format(Decimal(label).normalize() + 0, "f") if re.fullmatch(r"[+-]?\d{1,12}(\.\d{0,12})?", label) else label
