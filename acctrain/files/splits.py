"""Which of a source's files, folders, sheets or keys hold the training data, and which the held-out data."""

import logging
import re
from collections.abc import Iterable
from typing import NamedTuple

from acctrain.errors import first_few

log = logging.getLogger(__name__)

VALIDATION = ("validation", "valid", "val", "dev", "eval")
HELD_OUT = (*VALIDATION, "test")
SPLIT = re.compile(
    rf"(?<![a-z])(train|{'|'.join(HELD_OUT)})(?:ing|uation)?(?:set|data|images)?(?![a-z])", re.IGNORECASE
)


class Chosen(NamedTuple):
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


def choose(source: str, names: Iterable[str], split: str) -> Chosen | None:
    """Return the names that make up a split, or None unless there is both training data and held-out data."""
    splits = {name: split_in(name) for name in names}
    found = set(splits.values())
    if "train" not in found or found.isdisjoint(HELD_OUT):
        return None
    wanted = next(one for one in preferred(split) if one in found)
    chosen = [name for name in splits if splits[name] == wanted]
    log.info("%s: reading %s as the split %r.", source, first_few(chosen, 3), wanted)
    if split == "train" and (others := [name for name in splits if not splits[name]]):
        log.warning("%s: passed over what belongs to no split: %s.", source, first_few(others, 3))
    return Chosen(chosen, has_validation=not found.isdisjoint(VALIDATION))
