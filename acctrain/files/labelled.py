"""Read labelled texts that are not tables: fastText's lines, and a folder of documents for each class."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from acctrain.files.rows import MAX_ROW_CHARACTERS, UNLABELLED, Blank, Options, Part
from acctrain.files.text import open_text, read_head, read_lines

_LABEL = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")


def is_fasttext(path: Path, options: Options) -> bool:
    lines = [line for line in read_head(path, options).lstrip().splitlines()[:50] if line.strip()]
    return bool(_LABEL.search(lines[0])) and 2 * sum(bool(_LABEL.search(line)) for line in lines) > len(lines)


def read_fasttext(path: Path, options: Options) -> Part:
    def records() -> Iterator[tuple[int, list[Any]]]:
        for number, line in enumerate(read_lines(path, options), 1):
            yield number, Blank() if line.isspace() else [_LABEL.sub("", line).strip(), _LABEL.findall(line) or None]

    return Part(str(path), "line", ["text", "label"], records)


def is_document(path: Path) -> bool:
    """Return whether a file's suffix is that of a text. Some well-known corpora have none, or a number or a hash."""
    return bool(re.fullmatch(r"(\.(txt|text|md|eml|\d+|[0-9a-f]{16,}))?", path.suffix.lower()))


def read_documents(folder: Path, files: list[Path], unreadable: list[Path], options: Options) -> Part:
    """Return a row for each file, labelled by its subfolder. An `unreadable` one has no text, and so counts as lost."""

    def records() -> Iterator[tuple[int, list[Any]]]:
        for number, path in enumerate([*files, *unreadable], 1):
            name = path.relative_to(folder)
            text = None
            if number <= len(files):
                with open_text(path, options) as file:
                    text = file.read(MAX_ROW_CHARACTERS + 1).strip()
            has_label = len(name.parts) > 1 and name.parts[0].lower() not in UNLABELLED
            yield number, [str(name), text, name.parts[0] if has_label else None]

    return Part(str(folder), "file", ["file", "text", "label"], records, documents=True)
