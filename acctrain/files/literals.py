"""Lists and objects that a cell spells out. They are read as data, and never run."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_MOST_CHARACTERS = 1_000_000  # for Python's parser, which needs hundreds of bytes for each
_TOKEN = re.compile(
    r"""(?P<numpy>,\s*dtype=[^()]*(?=\))|(?:array|np\.\w+)(?=\())|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[\w.+-]+|\S""",
    re.DOTALL,
)


def structured(value: Any) -> Any:
    """What a cell spells as JSON, or as Python, pandas or NumPy print it. Any other value stays as it is."""
    if not (isinstance(value, str) and (text := value.strip())[:1] + text[-1:] in ("[]", "{}", "()")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    if len(text) <= _MOST_CHARACTERS:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parsed = json.loads(json.dumps(ast.literal_eval("".join(_as_python(text)))))  # no bytes or sets
            return parsed if isinstance(parsed, list | dict) else value
    return value


def _as_python(text: str) -> Iterator[str]:
    """NumPy prints an array without commas, and between two texts Python would join them in silence."""
    after_value = False
    for token in (found[0] for found in _TOKEN.finditer(text) if not found["numpy"]):
        if after_value and token not in ("]", "}", ")", ",", ":"):
            yield ","
        yield "None" if token == "nan" else token
        after_value = token not in ("[", "{", "(", ",", ":")
