"""Decode JSON text, within stated limits and with errors that name the line."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from acctrain.errors import UsageError
from acctrain.files.literals import MAX_DEPTH, is_too_deep
from acctrain.files.rows import MAX_ROW_CHARACTERS, Options, refuse_long_row
from acctrain.files.text import open_text

MAX_DOCUMENT_CHARACTERS = 250_000_000
_AT_ONCE = 2**20  # characters
_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class Number(float):
    """A number is a float that remembers its spelling, so that the labels 1.1 and 1.10 stay apart."""

    def __init__(self, typed: str) -> None:
        self.typed = typed

    def __str__(self) -> str:
        return self.typed


_DECODER = json.JSONDecoder(parse_float=Number, strict=False)


def decode(text: str, path: Path, first_line: int) -> list[Any]:
    """Return all the values in `text`. There can be several, as `jq` prints them."""
    values = []
    end = 0
    try:
        while (start := _after_space(text, end)) < len(text):
            value, end = _value_at(text, start)
            values.append(value)
    except (RecursionError, ValueError) as error:
        raise _refusal(error, path, first_line + text.count("\n", 0, start), first_line) from None
    return values


def read_document(path: Path, options: Options) -> list[Any]:
    """Return the values of a whole file. It is measured first, since a small gzip file can unpack to any size."""
    with open_text(path, options) as file:
        size = 0
        while piece := file.read(_AT_ONCE):
            size += len(piece)
            if size > MAX_DOCUMENT_CHARACTERS:
                raise UsageError(
                    f"{path}: a JSON object is read whole, and may hold {MAX_DOCUMENT_CHARACTERS:,} characters. "
                    "Save its records as JSON Lines or as a plain list, which may have any size."
                )
    with open_text(path, options) as file:
        return decode(file.read(), path, 1)


def stream_list(path: Path, options: Options) -> Iterator[Any]:
    """Yield the items of the one list that a file holds, with little more than one of them in memory."""
    with open_text(path, options) as file:
        window = _Window(file, path)
        with window.naming_the_line():
            mark = window.take("[")
            if window.peek() == "]":
                mark = window.take("]")
            while mark != "]":
                yield window.value()
                mark = window.take(",]")
            if window.peek():
                raise json.JSONDecodeError("Extra data", window.text, window.at)


class _Window:
    """A window holds the part of a file that is being decoded, with the line and the column at which it starts."""

    def __init__(self, file: Any, path: Path) -> None:
        self._file = file
        self._path = path
        self.text = ""
        self.at = 0
        self._line = 1
        self._column = 0

    def peek(self) -> str:
        """Return the next character that is no space, or "" at the end of the file."""
        while (at := _after_space(self.text, self.at)) == len(self.text):
            self.at = at
            if not self._read_more():
                return ""
        self.at = at
        return self.text[at]

    def take(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            raise json.JSONDecodeError(f"Expecting {marks[0]!r} delimiter", self.text, self.at)
        self.at += 1
        return mark

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self.at = _value_at(self.text, self.at)
                return value
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.text) - len(r"\u0000\u0000")
                if may_go_on and len(self.text) - self.at > MAX_ROW_CHARACTERS:
                    refuse_long_row(f"{self._path}, line {self._current_line}")
                if not (may_go_on and self._read_more()):
                    raise

    @contextmanager
    def naming_the_line(self) -> Iterator[None]:
        try:
            yield
        except (UsageError, UnicodeDecodeError):
            raise
        except (RecursionError, ValueError) as error:
            raise _refusal(error, self._path, self._current_line, self._line, self._column) from None

    @property
    def _current_line(self) -> int:
        return self._line + self.text.count("\n", 0, self.at)

    def _read_more(self) -> bool:
        if not (more := self._file.read(_AT_ONCE)):
            return False
        last_break = self.text.rfind("\n", 0, self.at)
        self._column = self._column + self.at if last_break < 0 else self.at - last_break - 1
        self._line = self._current_line
        self.text = self.text[self.at :] + more
        self.at = 0
        return True


def _after_space(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def _value_at(text: str, start: int) -> tuple[Any, int]:
    value, end = _DECODER.raw_decode(text, start)
    if end - start > 2 * MAX_DEPTH and is_too_deep(value, text[start:end]):
        raise RecursionError
    if _SURROGATE.search(text, start, end):
        json.dumps(value, ensure_ascii=False).encode()
    return value, end


def _refusal(error: Exception, path: Path, line: int, first_line: int, first_column: int = 0) -> UsageError:
    """Return the error for the value at `line`, in a text that starts at `first_line` and `first_column`."""
    if isinstance(error, json.JSONDecodeError):
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        column = error.colno + first_column if error.lineno == 1 else error.colno
        return UsageError(
            f"{path}, line {first_line + error.lineno - 1}, column {column}: not valid JSON ({problem}). "
            "Mend the line. JSON allows no comments or trailing commas, and a broken last line means a cut-off file."
        )
    if isinstance(error, UnicodeEncodeError):
        return UsageError(f"{path}, line {line}: {error.object[error.start]!a} is half of a character. Remove it.")
    if isinstance(error, RecursionError):
        return UsageError(f"{path}, line {line}: JSON may be nested {MAX_DEPTH} deep. Flatten or remove this value.")
    return UsageError(f"{path}, from line {line}: this JSON is too big to read ({error}).")
