"""Read character spans, as doccano, Label Studio, Prodigy and spaCy export them."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from itertools import zip_longest
from typing import Any

from acctrain import UsageError
from acctrain.files import as_text, parse_literal
from acctrain.recipes.token_classification.offsets import COUNTINGS, Counting
from acctrain.recipes.token_classification.tags import Entity

_KEYS = {
    "start": ("start", "start_offset", "startOffset", "start_char", "begin"),
    "end": ("end", "end_offset", "endOffset", "end_char"),
    "label": ("label", "labels", "entity_group", "type", "entity_type", "tag", "entity"),
}
_PLACES = ("span", "offset", "offsets", "char_span")  # keys for the start and the end together
# Scripts without spaces between words, and Korean, which joins particles to names. Each token is a word there.
_UNSPACED = re.compile(
    r"[\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
REFUSALS = ("reject", "ignore")
"""With these answers, Prodigy turns down a task or one span."""
_SHAPE = 'a list of spans such as [[0, 3, "PER"]] or [{"start": 0, "end": 3, "label": "PER"}]'

Remark = Callable[[str], None]


def holds_spans(value: Any) -> bool:
    items = _unwrapped(value)
    return isinstance(items, list) and any(isinstance(item, list | dict) for item in items)


def read_spans(value: Any, text: str, where: str, remark: Remark, counting: Counting) -> list[Entity] | None:
    """Return a text's entities in order and each once, or None if its annotation was cancelled.

    A span that quotes its text shows by itself how it was counted. The others are read by the file's `counting`.
    """
    if (items := _items(value, where, remark)) is None:
        return None
    places = cache(lambda way: way.places(text))
    entities = set()
    for item in items:
        start, end, labels, quoted = _parts(item, where)
        way: Counting | None = counting
        if quoted is not None:
            way = next((way for way in COUNTINGS if _same(text[places(way)(start) : places(way)(end)], quoted)), None)
            if way is None:
                raise UsageError(
                    f"{where}: the span from {start} to {end} quotes {quoted!r:.60}, but the text there is "
                    f"{text[start:end]!r:.60}. Export the annotations again, with the text as it was annotated."
                )
            if any(way):
                remark(f"whose offsets count {way}, as their quoted text shows")
        start = places(way)(start)
        end = places(way)(end)
        if isinstance(item, list) and len(item) > 3 and item[2] == text[start:end]:  # [0, 3, "Ada", "PER"]
            labels = _parts([start, end, item[3]], where)[2]
        if not 0 <= start < end <= len(text) or text[start:end].isspace():
            problem = "is blank" if 0 <= start <= end <= len(text) else f"is outside the text's {len(text)} characters"
            raise UsageError(
                f"{where}: the span from {start} to {end} {problem}. Count characters from 0, and end after the "
                "span's last one."
            )
        if (trimmed := trim(text, start, end)) != (start, end):
            remark("with a span that starts or ends with a space, which is taken off")
        entities |= {Entity(*trimmed, label) for label in labels}
    return sorted(entities)


def countings_that_fit(value: Any, text: str, where: str) -> Iterator[set[Counting]]:
    """Yield, for each span that quotes no text, the ways of counting under which it lies on whole words."""

    def fits(start: int, end: int) -> bool:
        if not 0 <= start < end <= len(text) or text[start:end].isspace():
            return False
        if text[start] in "\r\n" or text[end - 1] in "\r\n":  # In a script without spaces, only this tells.
            return False
        inner = [edge for edge in trim(text, start, end) if 0 < edge < len(text)]
        return not any(is_letter(text[edge - 1]) and is_letter(text[edge]) for edge in inner)

    places = {way: way.places(text) for way in COUNTINGS}
    for item in _items(value, where, lambda _: None) or ():
        start, end, _, quoted = _parts(item, where)
        if quoted is None:
            yield {way for way, place in places.items() if fits(place(start), place(end))}


def is_letter(character: str) -> bool:
    """Return whether a character is part of a word that goes on until a space or a sign."""
    return unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(character)


def trim(text: str, start: int, end: int) -> tuple[int, int]:
    """Return a span without the white space at either end. What is all space becomes empty, at its start."""
    piece = text[start:end]
    stripped = piece.lstrip()
    if not stripped:
        return start, start
    start += len(piece) - len(stripped)
    return start, start + len(stripped.rstrip())


def _items(value: Any, where: str, remark: Remark) -> list[Any] | None:
    """Return a cell's spans as the file spells them, without what the tools put around and between them."""
    items = _unwrapped(value)
    if not isinstance(items, list):
        raise UsageError(f"{where}: expected {_SHAPE}, but found {value!r:.80}.")
    if items and all(isinstance(item, dict) and "result" in item for item in items):
        if not (annotations := [item for item in items if not item.get("was_cancelled")]):
            return None
        if len(annotations) > 1:
            remark("with several annotations, of which the ground truth or else the last is used")
        chosen = next((item for item in annotations if item.get("ground_truth")), annotations[-1])
        results = chosen["result"] if isinstance(chosen["result"], list) else []
        items = [item for item in results if not isinstance(item, dict) or item.get("type") in ("labels", None)]
        if len(items) < len(results):
            remark("with annotations other than spans, such as relations, which are left out")
    accepted = [item for item in items if not (isinstance(item, dict) and item.get("answer") in REFUSALS)]
    if len(accepted) < len(items):
        remark("with a span that Prodigy marks as rejected or ignored, which is left out")
    return accepted


def _unwrapped(value: Any) -> Any:
    value = parse_literal(value)
    if not isinstance(value, dict):
        return value
    if "entities" in value:
        return parse_literal(value["entities"])
    if value and all(isinstance(column, list) for column in value.values()):  # how datasets keeps a list of objects
        return [dict(zip(value, row, strict=True)) for row in zip_longest(*value.values())]
    return value


def _same(found: str, quoted: str) -> bool:
    """Return whether a span's text is the quoted one. Label Studio quotes a line break as a backslash and an n."""
    return found.split() in (quoted.split(), quoted.replace("\\n", "\n").split())


def _parts(item: Any, where: str) -> tuple[int, int, list[str], str | None]:
    """Return a span's start, its end, its labels and its quoted text."""
    start = end = label = quoted = None
    if isinstance(item, list) and len(item) >= 3:
        start, end, label = item[:3]
    elif isinstance(item, dict):
        own = item["value"] if isinstance(item.get("value"), dict) else item
        match next((own[key] for key in _PLACES if own.get(key) is not None), None):
            case [start, end] | [[start, end]] | {"start": start, "end": end}:
                own = {"start": start, "end": end} | own
        start, end, label = (next((own[k] for k in keys if own.get(k) is not None), None) for keys in _KEYS.values())
        quoted = own.get("text") if isinstance(own.get("text"), str) else None
    labels = label if isinstance(label, list) else [label]
    names = [as_text(one).strip() for one in labels if not isinstance(one, list | dict)]
    offsets = [as_text(offset).removesuffix(".0") for offset in (start, end)]
    are_numbers = all(offset.removeprefix("-").isdecimal() and len(offset) < 18 for offset in offsets)
    if not (are_numbers and names and all(names) and len(names) == len(labels)):
        raise UsageError(f"{where}: expected {_SHAPE}, but one is {item!r:.100}.")
    return int(offsets[0]), int(offsets[1]), names, quoted
