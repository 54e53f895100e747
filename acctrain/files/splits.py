"""Decide which of a source's files, folders, sheets or keys hold the training data, and which the held-out data."""

import logging
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from acctrain.errors import UsageError, first_few

log = logging.getLogger(__name__)

VALIDATION = ("validation", "valid", "val", "dev", "eval")
HELD_OUT = (*VALIDATION, "test")
SPLIT = re.compile(
    rf"(?<![a-z])(train|{'|'.join(HELD_OUT)})(?:ing|uation)?(?:set|data|images)?(?![a-z])", re.IGNORECASE
)


class Chosen(NamedTuple):
    """This holds the names that make up a split, and whether their source has a validation split."""

    names: list[str]
    has_validation: bool = False


def words_apart(name: str) -> str:
    """Put a space between the words of a name such as ChestTrain."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)


def split_in(name: str) -> str | None:
    """Return the split that a name speaks of."""
    match = SPLIT.search(words_apart(name))
    return match[1].lower() if match else None


def preferred(split: str) -> tuple[str, ...]:
    """Return the splits that can serve as `split`, the best first. Held-out data never stands in for training data."""
    if split == "eval":
        return HELD_OUT
    return (split, *HELD_OUT) if split in HELD_OUT else (split,)


def choose(source: str, names: Sequence[str], split: str, is_like: Callable[[str, str], bool]) -> Chosen | None:
    """Return the names that make up a split, or None unless there is both training data and held-out data.

    `is_like` says whether the part that its first argument names holds data of the same kind as its second.
    """
    splits = _splits(source, names)
    found = set(splits.values())
    if "train" not in found or found.isdisjoint(HELD_OUT):
        return None
    training = [name for name in splits if splits[name] == "train"]
    others = [name for name in names if name not in splits]
    if alike := [name for name in others if is_like(name, training[0])]:
        if len(alike) >= len(splits) and not any(re.search("train(?!ing)", name.lower()) for name in training):
            return None  # Training and Dev are two departments among several.
        raise UsageError(
            f"{source} holds training and held-out data ({first_few(splits, 3)}), and data that belongs to no split "
            f"({first_few(alike, 3)}). Rename or remove that, or give each split by itself."
        )
    wanted = next(one for one in preferred(split) if one in found)
    chosen = [name for name in splits if splits[name] == wanted]
    passed = f", and passing over {first_few(others, 3)}" if others else ""
    log.info("%s: reading %s as the split %r%s.", source, first_few(chosen, 3), wanted, passed)
    return Chosen(chosen, has_validation=not found.isdisjoint(VALIDATION))


def _splits(source: str, names: Sequence[str]) -> dict[str, str]:
    """Return the split of each name that has one. What all of them say, as in tweet_eval_test, tells nothing."""
    words = {name: Counter(word.lower() for word in SPLIT.findall(words_apart(name))) for name in names}
    words = {name: own for name, own in words.items() if own}
    shared = reduce(operator.and_, words.values()) if words else Counter[str]()
    splits = {}
    for name, own in words.items():
        said = set(own - shared) or set(own)
        if "train" in said and len(said) > 1 and any(other != own for other in words.values()):
            raise UsageError(f"{source}: {name} may hold training data or held-out data. Give each split by itself.")
        splits[name] = "test" if "test" in said else min(said)
    return splits
