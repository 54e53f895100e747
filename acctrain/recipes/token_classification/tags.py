"""Turn a tag for each word into entities, in any of the usual schemes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from acctrain.files import normalize_name

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)", re.IGNORECASE)
_SUFFIXED = re.compile(r"(.+)[-_]([BI])")
_AS_IOBES = {"L": "E", "U": "S", "M": "I"}
_UNTYPED = "ENTITY"
_JOINED = re.compile(r".+[,;|+] ?[BI]-.+")
_IN_A_LIST = re.compile(r"""[\['"]*(O|[BI]-.+)['"]?[,;]|[\['"]+(O|[BI]-.+)['"\]]+""")


class Entity(NamedTuple):
    """An entity is a labelled span of characters or of words."""

    start: int
    end: int
    label: str


class Tag(NamedTuple):
    """A tag says where a word lies in an entity, and what that entity's label is."""

    prefix: str
    """This is B, I, E, S or O. It is empty for a bare name, which carries on an entity of its type as I does."""
    label: str


@lru_cache(4096)
def parse_tag(tag: str) -> Tag:
    if tag in (OUTSIDE, "o"):
        return Tag(OUTSIDE, "")
    if tag in ("B", "I"):
        return Tag(tag, _UNTYPED)
    if found := _PREFIXED.fullmatch(tag):
        return Tag(_AS_IOBES.get(found[1].upper(), found[1].upper()), found[2].strip())
    if found := _SUFFIXED.fullmatch(tag):
        return Tag(found[2], found[1].strip())
    return Tag("", tag)


@lru_cache(4096)
def flaw_of(tag: str) -> str | None:
    """Return advice for what is no tag in any scheme, or else None."""
    if tag.lstrip("-").replace(".", "", 1).isdecimal():
        return (
            "A number does not say where an entity begins. Write names such as O and B-PER, or give the dataset as "
            "Parquet or save_to_disk wrote it, which keeps a ClassLabel's names."
        )
    if _IN_A_LIST.fullmatch(tag):
        return 'Write a list as JSON does, as in ["B-PER", "O"], or with nothing but spaces between its items.'
    if _JOINED.fullmatch(tag):
        return "Give each token one tag, as a model cannot learn entities that overlap."
    return None


def chunks(tags: Iterable[Tag]) -> Iterator[Entity]:
    """Yield the entities by their words' positions.

    As in conlleval and seqeval, an I that carries nothing on begins an entity.
    """
    start = None
    label = ""
    position = -1
    for position, tag in enumerate(tags):
        if start is not None and (tag.prefix in ("B", "S", OUTSIDE) or tag.label != label):
            yield Entity(start, position, label)
            start = None
        if start is None and tag.prefix != OUTSIDE:
            start = position
            label = tag.label
        if start is not None and tag.prefix in ("E", "S"):
            yield Entity(start, position + 1, label)
            start = None
    if start is not None:
        yield Entity(start, position + 1, label)


def look_alikes(labels: Iterable[str]) -> list[list[str]]:
    groups: dict[str, list[str]] = {}
    for label in labels:
        groups.setdefault(normalize_name(label), []).append(label)
    return [group for group in groups.values() if len(group) > 1]


def tag_names(labels: Sequence[str]) -> list[str]:
    """Return the names of a model's outputs.

    They are IOB2 whatever the data had, since transformers' pipeline reads no other scheme.
    """
    return [OUTSIDE, *(f"{prefix}-{label}" for label in labels for prefix in "BI")]
