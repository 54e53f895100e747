"""Tell whether two datasets are the same, from as many examples as can be read in a moment.

Each example is read twice, and digested field by field. The global generators are seeded alike for both readings, so
a field that changes between them draws on a generator of the dataset's own, and says little about the data.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from acctrain.data.batches import read
from acctrain.data.datasets import is_seekable, is_stream
from acctrain.data.digest import digest
from acctrain.data.order import seed_generators, shuffled

Sample = dict[str, str]
"""A sample maps each field to the digests of its values, end to end."""
Readings = list[list[Any]]
"""Readings hold a few examples, as they were read the first time and the second."""

_WIDTH = 8
_RANDOM = "?" * _WIDTH
_UNREAD = "!" * _WIDTH
_OPAQUE = digest(object())[:_WIDTH]
_BLOCK = 8
_MOST_FIELDS = 32
_MOST_COLLATED = 64


def sample_examples(
    dataset: Any, seconds: float, at_least: int = 0, kept: list[Readings] | None = None, *, tolerant: bool = False
) -> Sample:
    """Digest as many examples as can be read in `seconds`, and no fewer than `at_least` if the dataset has an index.

    The first blocks that it reads are added to `kept`. If `tolerant`, a block that raises is marked as unread.
    """
    if is_stream(dataset):
        return _sample_stream(dataset, seconds)
    deadline = monotonic() + seconds
    size = len(dataset)
    names: list[str] = []
    rows: list[list[str]] = []
    for seed, start in enumerate(range(0, size, _BLOCK)):
        indices = (shuffled(0, 0, size, start, min(start + _BLOCK, size)) * _BLOCK)[:_BLOCK]
        readings, digests = [], []
        try:
            for _ in range(2):
                seed_generators(seed)
                examples = read(dataset, indices)
                readings.append(examples)
                names = names or list(_fields(examples[0]))
                digests.append([_digests(example, names) for example in examples])
        except Exception:
            if not tolerant:
                raise
            rows += [[]] * _BLOCK
            kept = None  # Later blocks would be at other positions than in another job's list.
        else:
            rows += map(_mark_random, *digests)
        if kept is not None and start < _MOST_COLLATED:
            kept.append(readings)
        if len(rows) >= at_least and monotonic() > deadline:
            break
    return _columns(names, [row or [_UNREAD] * len(names) for row in rows])


def sample_batches(blocks: list[Readings], collate: Callable[[list[Any]], Any], seconds: float) -> Sample:
    """Digest collated batches of two examples, since `collate` is where many recipes number their labels and words."""
    deadline = monotonic() + seconds
    names: list[str] = []
    rows: list[list[str]] = []
    with suppress(Exception):  # it may need more than two examples, and training will raise any real error
        for seed, readings in enumerate(blocks):
            digests = []
            for examples in readings:
                seed_generators(seed)
                batches = [collate(copy.deepcopy([examples[at - 1], examples[at]])) for at in range(len(examples))]
                names = names or list(_fields(batches[0]))
                digests.append([_digests(batch, names) for batch in batches])
            rows += map(_mark_random, *digests)
            if monotonic() > deadline:
                break
    return _columns(names, rows)


def sample_of(examples: Sequence[Any]) -> Sample:
    """Digest examples that have been read once."""
    names = list(_fields(examples[0])) if examples else []
    return _columns(names, [_digests(example, names) for example in examples])


def length(sample: Sample) -> int:
    return len(next(iter(sample.values()), "")) // _WIDTH


def random_fields(sample: Sample) -> set[str]:
    return {name for name, digests in sample.items() if _RANDOM in digests}


def is_partly_unread(sample: Sample) -> bool:
    return not sample or _UNREAD in next(iter(sample.values()))


def is_telling(sample: Sample) -> bool:
    """Return whether a change to any field would show. A change to an object of an unknown type would not."""
    return bool(sample) and not random_fields(sample) and not any(own.startswith(_OPAQUE) for own in sample.values())


def differences(ours: Sample, theirs: Sample) -> dict[str, float]:
    """Return the fields that differ beyond random augmentation, each with the share of examples in which it does."""
    if not (ours and theirs):
        return {}
    found = dict.fromkeys(ours.keys() ^ theirs.keys(), 1.0)
    random = random_fields(ours) | random_fields(theirs)
    size = min(length(ours), length(theirs))
    for name in ours.keys() & theirs.keys():
        pairs = (
            (ours[name][at : at + _WIDTH], theirs[name][at : at + _WIDTH]) for at in range(0, size * _WIDTH, _WIDTH)
        )
        share = sum(one != other and not {_RANDOM, _UNREAD} & {one, other} for one, other in pairs) / size
        # Augmentation can come out the same twice here and another way twice there, but in one example of 8 at most.
        if share > (0.5 if name in random else 0):
            found[name] = share
    return dict(sorted(found.items()))


def find_random_fields(dataset: Any, seconds: float) -> set[str]:
    """Sample for up to `seconds`, and return the fields that change between readings, even if they seldom do."""
    start = monotonic()
    while (spent := monotonic() - start) < seconds:
        if found := random_fields(sample_examples(dataset, min(spent + 0.05, seconds - spent))):
            return found
    return set()


def whole_digest(dataset: Any, examples: int) -> str:
    """Return the digest by which checkpoints without a sample identify their data."""
    seed_generators(0)
    indices = shuffled(0, 0, len(dataset), 0, min(examples, len(dataset)))
    return digest([digest(read(dataset, indices[start : start + 32])) for start in range(0, len(indices), 32)])


def _sample_stream(dataset: Any, seconds: float) -> Sample:
    beginning = copy.deepcopy(dataset.state_dict()) if is_seekable(dataset) else None
    names: list[str] = []
    readings: list[list[list[str]]] = [[], []]
    for rows in readings:
        if beginning is not None:
            dataset.load_state_dict(copy.deepcopy(beginning))
        seed_generators(0)
        deadline = monotonic() + seconds / 2
        for example in dataset:
            names = names or list(_fields(example))
            rows.append(_digests(example, names))
            if len(rows) >= _BLOCK and monotonic() > deadline:
                break
    return _columns(names, list(map(_mark_random, *readings)))


def _fields(example: Any) -> dict[str, Any]:
    """Split an example into named fields. A list of numbers or words is one field: a sequence, not a record."""
    if isinstance(example, Mapping) and 0 < len(example) <= _MOST_FIELDS:
        return {ascii(name): value for name, value in example.items()}
    is_record = isinstance(example, list) and example and not isinstance(example[0], int | float | str)
    if (is_record or isinstance(example, tuple)) and 0 < len(example) <= _MOST_FIELDS:
        return {str(place): value for place, value in enumerate(example)}
    return {"": example}


def _digests(example: Any, names: list[str]) -> list[str]:
    fields = _fields(example)
    if len(fields) == len(names) and all(name in fields for name in names):
        return [digest(fields[name])[:_WIDTH] for name in names]
    return [digest(example)[:_WIDTH]] * len(names)


def _mark_random(first: list[str], second: list[str]) -> list[str]:
    return [one if one == other else _RANDOM for one, other in zip(first, second, strict=True)]


def _columns(names: list[str], rows: list[list[str]]) -> Sample:
    return dict(zip(names, map("".join, zip(*rows, strict=True)), strict=False))
