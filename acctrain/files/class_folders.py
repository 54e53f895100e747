"""Work out a file's split and class from the folders that it lies in."""

import logging
from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import NamedTuple

from acctrain.errors import UsageError, first_few
from acctrain.files.rows import UNLABELLED
from acctrain.files.splits import HELD_OUT, SPLIT, preferred, split_in, words_apart

log = logging.getLogger(__name__)

Name = tuple[str, ...]
"""A name is a path, as a tuple of its parts."""


class Place(NamedTuple):
    """A place says which split a folder belongs to, and what remains of its path."""

    split: str
    rest: Name
    """These parts of the path may name its class."""
    spelled: str = ""
    """This is the name of the split's folder, as it is spelled."""


def choose_split(source: str, files: Sequence[Name], split: str | None) -> dict[Name, Place]:
    """Return the place of each file in a split, or of every file if `split` is None."""
    folders = {name[:-1] for name in files}
    if not (splits := _splits(folders)):
        if split:
            _check_class_names(source, sorted(filter(None, class_names(folders).values())))
        return {name: Place("", name[:-1]) for name in files}
    if not split:
        return {name: splits.get(name[:-1], Place("", ())) for name in files}
    held_out = _held_out(splits, HELD_OUT if split == "train" else preferred(split))
    wanted = "train" if split == "train" else held_out
    if wanted is None:
        raise UsageError(f"{source} has no held-out pictures in folders by class. Give labelled pictures.")
    if split == "train":
        if outside := ["/".join(name) for name in files if name[:-1] not in splits]:
            log.warning("%s: passed over what is in no split's folder: %s.", source, first_few(outside, 1))
        if held_out is None:
            log.info("%s: its held-out pictures are not in folders by class, so they are not scored.", source)
    else:
        log.info("%s: the pictures of its split %r are scored.", source, wanted)
    joined = sorted({place.spelled for place in splits.values() if place.split == wanted})
    if len(joined) > 1:
        log.warning("%s: the folders %s are read as one split, %r.", source, ", ".join(map(repr, joined[:8])), wanted)
    return {name: place for name in files if (place := splits.get(name[:-1])) and place.split == wanted}


def classes_of(places: Collection[Place], known: Collection[str] = ()) -> dict[Place, str | None]:
    """Return each place's class. Each split is named separately, since it may wrap its classes in other folders."""
    names = {
        split: class_names({place.rest for place in places if place.split == split}, known)
        for split in {place.split for place in places}
    }
    return {place: names[place.split][place.rest] for place in places}


def has_held_out_folder(files: Sequence[Name]) -> bool:
    return _held_out(_splits({name[:-1] for name in files})) is not None


def class_names(folders: Collection[Name], known: Collection[str] = ()) -> dict[Name, str | None]:
    """Return each folder's class: its path, less the start and end that all share, or trimmed to a `known` class."""
    wrapping = _prefix_length([path for path in folders if path])
    labelled = [
        path for path in folders if path and UNLABELLED.isdisjoint(map(str.lower, path[wrapping:] or path[-1:]))
    ]
    start = _prefix_length(labelled)
    inner = [path[start:] for path in labelled if path[start:]]
    end = min(_prefix_length([path[::-1] for path in inner]), min(map(len, inner), default=1) - 1)

    def names(first: int, last: int) -> dict[Name, str | None]:
        return {path: "/".join(path[first : len(path) - last]) or None for path in labelled}

    def matches(found: dict[Name, str | None]) -> int:
        return len(folded.intersection(name.casefold() for name in found.values() if name))

    folded = {name.casefold() for name in known}
    most_at_end = _prefix_length([path[::-1] for path in labelled])
    best = max((names(first, last) for last in range(most_at_end + 1) for first in range(start + 1)), key=matches)
    return dict.fromkeys(folders) | (best if matches(best) else names(start, end))


def _splits(folders: Collection[Name]) -> dict[Name, Place]:
    """Return the place of each folder within a split, or nothing if there are no splits.

    The splits may lie above the classes or below them. A class may be called train, and another test tube.
    """
    start = _prefix_length([path for path in folders if path])
    inner = {path: path[start:] for path in folders if path[start:]}
    for end in (0, -1):
        found = {
            path: Place(split, parts[:-1] if end else parts[1:], parts[end])
            for path, parts in inner.items()
            if (split := split_in(parts[end]))
        }
        training = [place.rest for place in found.values() if place.split == "train"]
        if 0 < len(training) < len(found) and (len(found) == len(inner) or (not end and len({*training}) > 1)):
            return found
    return {}


def _held_out(splits: dict[Name, Place], wanted: Sequence[str] = HELD_OUT) -> str | None:
    """Return the first `wanted` split that has classes.

    A competition's test folder has none, even with a folder such as images in it.
    """
    trained = classes_of({place for place in splits.values() if place.split == "train"})
    classes = classes_of({*splits.values()}, {*filter(None, trained.values())})
    labelled = {place.split for place, name in classes.items() if name and not split_in(place.rest[-1])}
    return next((split for split in wanted if split in labelled), None)


def _check_class_names(source: str, names: Sequence[str]) -> None:
    """Refuse or warn of class names that look like splits, since undetected splits would be trained on as classes."""
    advice = "Give the folder that holds only the splits, each split by itself, or a table of paths and labels"
    nested = [name for name in names if "/" in name]
    seen: dict[str, str] = {}
    for name in nested:
        twin = seen.setdefault(SPLIT.sub("\0", words_apart(name)), name)
        if split_in(twin) != split_in(name):
            raise UsageError(f"{source}: {twin!r} and {name!r} would be two classes, but look like splits. {advice}.")
    if name := next((name for name in nested if any(map(SPLIT.fullmatch, name.split("/")[:-1]))), ""):
        log.warning("%s: no splits were found, so %r is the name of a class. %s.", source, name, advice)


def _prefix_length(paths: Sequence[Name]) -> int:
    """Return how many leading parts all the paths share."""
    return len([*takewhile(lambda parts: len({*parts}) == 1, zip(*paths, strict=False))])
