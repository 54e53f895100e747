"""Read a folder in brat's standoff format: each text file has its annotations in a .ann file beside it."""

import codecs
import logging
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from acctrain.errors import UsageError, first_few
from acctrain.files.rows import MAX_ROW_CHARACTERS, Blank, Options, Part
from acctrain.files.text import open_text, read_lines

log = logging.getLogger(__name__)

_OTHER = re.compile(r"\s*([REAMN]\d|[#*]|$)")  # relations, events, attributes, normalisations and notes
_ENTITY = re.compile(r"T\S*\s+(?P<label>\S+) (?P<places>\d+ \d+(;\d+ \d+)*)(\s(?P<quoted>.*))?")


def read_brat(folder: Path, texts: list[Path], options: Options) -> tuple[Part, list[Path]]:
    """Return a row for each text, and the files that it reads. Relations, events and notes are left out.

    A text that has no annotations yet is no example, though `predict` finds its entities.
    """
    for path in texts:
        if not path.is_file():
            raise UsageError(f"{path.with_suffix('.ann')} has no {path.name} beside it. brat keeps the two together.")
    annotations = {path: own for path in texts if (own := path.with_suffix(".ann")).is_file()}
    if len(annotations) < len(texts):
        lacking = first_few((path.name for path in texts if path not in annotations), 3)
        log.warning("%s: texts without a .ann file are neither trained on nor scored: %s.", folder, lacking)

    def records() -> Iterator[tuple[int, list[Any]]]:
        for number, path in enumerate(texts, 1):
            with open_text(path, options, newline="") as file:
                name = str(path.relative_to(folder))
                text = file.read(MAX_ROW_CHARACTERS + 1)
            if path in annotations:
                spans = list(_spans(annotations[path], text, options))
                yield number, [name, text, _adjust_for_bom(spans, path, text)]
            else:
                yield number, Blank([name, text, None])

    part = Part(str(folder), "file", ["file", "text", "spans"], records, documents=True)
    return part, [*texts, *annotations.values()]


def _adjust_for_bom(spans: list[dict[str, Any]], path: Path, text: str) -> list[dict[str, Any]]:
    """Move the spans back by one where they count a byte-order mark, which the text has lost."""
    with path.open("rb") as file:
        has_mark = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    if not has_mark or any(text[span["start"] : span["end"]] == span.get("text") for span in spans):
        return spans
    return [span | {"start": span["start"] - 1, "end": span["end"] - 1} for span in spans]


def _spans(path: Path, text: str, options: Options) -> Iterator[dict[str, Any]]:
    """Yield each entity. One in several fragments is one span if only white space parts them, and else one each."""
    for number, line in enumerate(read_lines(path, options), 1):
        if _OTHER.match(line) or not (line.lstrip().startswith("T") or "\t" in line):  # A note may go on in a new line.
            continue
        if not (found := _ENTITY.fullmatch(line.strip())):
            raise UsageError(f"{path}, line {number}: expected an entity such as 'T1<tab>PER 0 3<tab>Ada'. Mend it.")
        fragments = [[*map(int, fragment.split())] for fragment in found["places"].split(";")]
        if any(text[end:start].strip() for (_, end), (start, _) in pairwise(fragments)):
            yield from ({"start": start, "end": end, "label": found["label"]} for start, end in fragments)
        else:
            yield {"start": fragments[0][0], "end": fragments[-1][1], "label": found["label"], "text": found["quoted"]}
