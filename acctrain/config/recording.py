"""Records a recipe's fields as plain values, from which the same recipe can be built again.

A value that must not or cannot be recorded leaves a marker, so that it is asked for and never guessed.
"""

import dataclasses
import enum
import glob
import numbers
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from acctrain.config.fields import coerce
from acctrain.errors import UsageError
from acctrain.redaction import SECRET, is_secret, redacted

DEFAULT = "<default>"
"""Stands for a value that is not recorded, and that the field's default gives again."""

_NOT_RECORDED = "<not recorded: "
_MOST_ITEMS = 10_000  # A larger collection is data, and would slow down every checkpoint.
_BARE_TYPE_NAME = re.compile(r"<(list|tuple|dict|set|frozenset|function|partial|type|ndarray|Tensor|SecretStr)>")
_NAMES_FILES = re.compile(r"train|eval|valid|test|data|path|file|source|input|shard|corpus")


def record_field(field: dataclasses.Field[Any], value: Any, annotation: Any, folder: Path, secrets: set[str]) -> Any:
    """Return what `config.yaml` holds for one field. `secrets` are the recipe's own, which other fields may quote."""
    if _is_secret_field(field, value):
        return DEFAULT if _is_default(field, value) else SECRET
    plain = _plain(value, secrets)
    if not is_left_out(plain, str) and not _comes_back(plain, value, annotation):
        plain = f"{_NOT_RECORDED}{type(value).__name__} {plain!r:.200}>"
    if is_left_out(plain, str):
        return DEFAULT if _is_default(field, value) else _with_paths_anchored(plain, folder, names_files=False)
    if field.name == "model" and isinstance(plain, str) and os.path.isdir(plain):  # transformers prefers it to the Hub.
        return anchored(str(plain), folder)
    return _with_paths_anchored(plain, folder, names_files=bool(_NAMES_FILES.search(field.name)))


def is_left_out(recorded: Any, annotation: Any = None) -> bool:
    """Return whether a recorded value, or any part of it, is a marker. Older runs have markers such as `<set>`."""
    if isinstance(recorded, str) and _BARE_TYPE_NAME.fullmatch(recorded):
        return annotation not in (str, str | None)
    return any(SECRET in text or text.startswith(_NOT_RECORDED) for text in texts_in(recorded))


def is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def anchored(text: str, folder: Path) -> str:
    """Make a path hold from any working directory. One inside the run's `folder` stays relative, to move with it."""
    path = Path(os.path.abspath(text))
    slash = "/" if text.endswith("/") else ""
    if path.is_relative_to(folder):
        return os.path.relpath(path) + slash if os.path.isabs(text) else text
    return text if os.path.isabs(text) else str(path) + slash


class _PathText(str):
    """The text of a `Path`, which names a file whatever it looks like."""


def _is_secret_field(field: dataclasses.Field[Any], value: Any) -> bool:
    return not (field.repr or isinstance(value, int | float)) or is_secret(field.name, value)


def _plain(value: Any, secrets: set[str]) -> Any:
    if isinstance(value, enum.Enum):
        return _plain(value.value, secrets)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral | float):
        return float(value) if isinstance(value, float) else int(value)
    if isinstance(value, str | Path):
        text = redacted(str.__str__(value) if isinstance(value, str) else str(value), secrets)
        return _PathText(text) if isinstance(value, Path) and SECRET not in text else text
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [(field, getattr(value, field.name)) for field in dataclasses.fields(value) if field.init]
        hidden = {field.name for field, item in items if _is_secret_field(field, item)}
        defaults = {field.name for field, item in items if field.name in hidden and _is_default(field, item)}
        return {
            field.name: SECRET if field.name in hidden else _plain(item, secrets)
            for field, item in items
            if field.name not in defaults
        }
    if isinstance(value, list | tuple | set | frozenset) and len(value) <= _MOST_ITEMS:
        listed = [_plain(item, secrets) for item in value]
        return sorted(listed, key=repr) if isinstance(value, set | frozenset) else listed
    if isinstance(value, dict) and len(value) <= _MOST_ITEMS:
        return {
            key if type(key) in (bool, int, float) else str(_plain(key, secrets)): (
                SECRET if is_secret(key, item, value) else _plain(item, secrets)
            )
            for key, item in value.items()
        }
    return SECRET if is_secret("", value) else f"{_NOT_RECORDED}{type(value).__name__}>"


def _with_paths_anchored(plain: Any, folder: Path, *, names_files: bool) -> Any:
    """Anchor the texts that name files. A bare pattern may be meant for layers, so it counts only if `names_files`."""
    if isinstance(plain, list):
        return [_with_paths_anchored(item, folder, names_files=names_files) for item in plain]
    if isinstance(plain, dict):
        return {key: _with_paths_anchored(item, folder, names_files=names_files) for key, item in plain.items()}
    if not isinstance(plain, str):
        return plain
    text = str(plain)
    if (code := re.fullmatch(r"(.+\.py):(\w+)", text)) and os.path.isfile(code[1]):
        return f"{anchored(code[1], folder)}:{code[2]}"
    if not isinstance(plain, _PathText) and not (len(text) < 4096 and re.search(r"\w[/.]|[/.]\w", text)):
        return text
    is_pattern = "/" in text or (names_files and re.search(r"\.\w+$|-\*$", text))
    return anchored(text, folder) if os.path.exists(text) or (is_pattern and any(glob.iglob(text))) else text


def _comes_back(plain: Any, value: Any, annotation: Any) -> bool:
    """Return whether reading `plain` as the annotated type gives `value`. If reading fails, that is a refusal too."""
    with suppress(UsageError, TypeError, NameError, RuntimeError):
        return plain != DEFAULT and _equal(coerce("", plain, annotation), value)
    return True


def _is_default(field: dataclasses.Field[Any], value: Any) -> bool:
    if is_required(field):
        return False
    return _equal(field.default if field.default_factory is dataclasses.MISSING else field.default_factory(), value)


def _equal(first: Any, second: Any) -> bool:
    """Compare two values of a field. A list passes for a tuple, and a text for the path or number that it spells."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_equal(item, second[key]) for key, item in first.items())
    if dataclasses.is_dataclass(first) and type(first) is type(second) and not isinstance(first, type):
        names = [field.name for field in dataclasses.fields(first) if field.init]
        return all(_equal(getattr(first, name), getattr(second, name)) for name in names)
    if isinstance(first, Path) or isinstance(second, Path):
        return Path(str(first)) == Path(str(second))
    if isinstance(first, float) and isinstance(second, float):
        return first == second or repr(float(first)) == repr(float(second))  # NaN too
    if isinstance(first, str) and type(second) in (int, float):
        return first == str(second)
    is_array = any(getattr(value, "ndim", 0) for value in (first, second))  # Its == gives no single answer.
    return first is second or (not is_array and bool(first == second))


def texts_in(plain: Any) -> Iterator[str]:
    """Yield each text within nested lists and dicts, without the keys."""
    if isinstance(plain, str):
        yield plain
    elif isinstance(plain, list | dict):
        for item in plain.values() if isinstance(plain, dict) else plain:
            yield from texts_in(item)
