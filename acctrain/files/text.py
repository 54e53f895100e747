"""Read text files, gzipped or not, as a stream of lines."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from acctrain.errors import UsageError
from acctrain.files.rows import MAX_ROW_CHARACTERS, Blank, Options, Part, refuse_long_row

HEAD_CHARACTERS = 2**18


@contextmanager
def open_text(path: Path, options: Options, newline: str | None = None) -> Iterator[TextIO]:
    """Open a file so that a failure anywhere in the reading of it becomes a message."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    encoding = options.encoding or "utf-8"
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        file = opener(path, "rt", encoding=codec, newline=newline)
    except LookupError:
        raise UsageError(f"{options.flag_prefix}encoding: {encoding!r} is not a text encoding. Try cp1252.") from None
    try:
        with file:
            yield file
    except UnicodeError as error:
        near = ""
        if isinstance(error, UnicodeDecodeError):
            near = f" near {error.object[max(error.start - 20, 0) : error.end + 10]!r}"
        raise UsageError(
            f"{path} is not {encoding} text{near}. Save it as UTF-8, or name its encoding: Excel on Windows writes "
            f"{options.flag_prefix}encoding cp1252, and for 'Unicode text' {options.flag_prefix}encoding utf-16."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is not a complete gzip file ({error}). Copy or compress it again.") from None


def read_head(path: Path, options: Options) -> str:
    """Return the start of a file, from which its layout is worked out."""
    with open_text(path, options) as file:
        head = file.read(HEAD_CHARACTERS)
        if "\0" in head[:4]:  # UTF-16 without its mark is valid UTF-8, and would be read as nonsense
            raise UnicodeError
    if not head.strip():
        raise UsageError(f"{path} is empty.")
    return head


def read_lines(path: Path, options: Options, newline: str | None = None) -> Iterator[str]:
    """Yield each line with its ending. One that is too long is refused before it can fill the memory."""
    with open_text(path, options, newline) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 2), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS + 1:
                refuse_long_row(f"{path}, line {number}")
            yield line


def read_plain(path: Path, options: Options) -> Part:
    def records() -> Iterator[tuple[int, list[str]]]:
        for number, line in enumerate(read_lines(path, options), 1):
            yield number, Blank() if line.isspace() else [line.removesuffix("\n")]

    return Part(str(path), "line", ["text"], records, plain_text=True)
