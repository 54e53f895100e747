"""A folder in brat's standoff format: each text file has its annotations in a .ann file beside it."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from acctrain.errors import UsageError
from acctrain.files.rows import MAX_ROW_CHARACTERS, Options, Part
from acctrain.files.text import open_text, read_lines

_ENTITY = re.compile(r"T\S*\s+(?P<label>\S+) (?P<places>\d+ \d+(;\d+ \d+)*)(\s(?P<quoted>.*))?")


def read_brat(folder: Path, annotations: list[Path], options: Options) -> tuple[Part, list[Path]]:
    """Return a row for each annotated text, and the files that it reads. Relations, events and notes are left out."""
    pairs = [(path.with_suffix(".txt"), path) for path in annotations]
    for text, path in pairs:
        if not text.is_file():
            raise UsageError(f"{path} has no {text.name} beside it. brat keeps each text with its annotations.")

    def records() -> Iterator[tuple[int, list[Any]]]:
        for number, (text_path, path) in enumerate(pairs, 1):
            with open_text(text_path, options, newline="") as file:
                text = file.read(MAX_ROW_CHARACTERS + 1)
            yield number, [str(text_path.relative_to(folder)), text, [*_spans(path, text, options)]]

    part = Part(str(folder), "file", ["file", "text", "spans"], records, documents=True)
    return part, [file for pair in pairs for file in pair]


def _spans(path: Path, text: str, options: Options) -> Iterator[dict[str, Any]]:
    """Yield each entity. One in several fragments is one span if only white space parts them, and else one each."""
    for number, line in enumerate(read_lines(path, options), 1):
        if not line.startswith("T"):
            continue
        if not (found := _ENTITY.fullmatch(line.rstrip())):
            raise UsageError(f"{path}, line {number}: expected an entity such as 'T1<tab>PER 0 3<tab>Ada'. Mend it.")
        fragments = [[*map(int, fragment.split())] for fragment in found["places"].split(";")]
        if any(text[end:start].strip() for (_, end), (start, _) in pairwise(fragments)):
            yield from ({"start": start, "end": end, "label": found["label"]} for start, end in fragments)
        else:
            yield {"start": fragments[0][0], "end": fragments[-1][1], "label": found["label"], "text": found["quoted"]}
