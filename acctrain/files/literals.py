"""Parse the lists and objects that a cell spells out. They are read as data, and never run."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

MAX_DEPTH = 100
_MOST_CHARACTERS = 1_000_000  # for Python's parser, which needs hundreds of bytes for each
_TOKEN = re.compile(
    r"""(?P<numpy>,\s*dtype=[^()]*(?=\))|(?:array|np\.\w+)(?=\())|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[\w.+-]+|\S""",
    re.DOTALL,
)


def parse_literal(value: Any) -> Any:
    """Parse a cell that holds JSON, or what Python, pandas or NumPy print. Return any other value as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text[:1] + text[-1:] not in ("[]", "{}", "()"):
        return value
    with suppress(ValueError, RecursionError):
        parsed = json.loads(text, strict=False)
        return value if is_too_deep(parsed, text) else parsed
    if len(text) <= _MOST_CHARACTERS:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parsed = json.loads(json.dumps(ast.literal_eval("".join(_as_python(text)))))  # no bytes or sets
            return parsed if isinstance(parsed, list | dict) and not is_too_deep(parsed, text) else value
    return value


def is_too_deep(value: Any, text: str) -> bool:
    """Return whether the value that `text` spells is nested too deeply for recursive code, such as a template."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return False
    level = [value]
    for _ in range(MAX_DEPTH):
        items = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        level = [item for item in items if isinstance(item, list | dict)]
        if not level:
            return False
    return True


def _as_python(text: str) -> Iterator[str]:
    """Yield the text's tokens as a Python literal, with the commas that NumPy leaves out of an array.

    Without them, Python would silently join two neighbouring strings.
    """
    after_value = False
    for token in (found[0] for found in _TOKEN.finditer(text) if not found["numpy"]):
        if after_value and token not in ("]", "}", ")", ",", ":"):
            yield ","
        yield "None" if token == "nan" else token
        after_value = token not in ("[", "{", "(", ",", ":")


def texts_within(value: Any) -> list[str]:
    """Return the texts in a cell, at any depth of its lists and objects."""
    value = parse_literal(value)
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in texts_within(item)]
    return [value.strip()] if isinstance(value, str) and value.strip() else []
