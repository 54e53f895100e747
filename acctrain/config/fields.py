"""Reading a dataclass as settings: its help texts, and typed values from whatever was typed."""

import ast
import dataclasses
import difflib
import inspect
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any, get_args

import yaml

from acctrain.errors import UsageError


def field_help(cls: type) -> dict[str, str]:
    """Return each field's help text: `metadata={"help": ...}`, or the docstring under it."""
    texts = {}
    for base in reversed(cls.__mro__):
        with suppress(OSError, TypeError):  # Some classes, such as `object`, have no source to read.
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
            for field, after in pairwise(definition.body):
                match field, after:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                        texts[name] = " ".join(text.split())
    return {field.name: field.metadata.get("help", texts.get(field.name, "")) for field in dataclasses.fields(cls)}


def coerce(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the annotated type. Text, as from a flag, may spell a number, a switch, null or a list."""
    from pydantic import ValidationError

    members = get_args(annotation) or (annotation,)
    if isinstance(value, str) and type(None) in members and value in ("null", "None"):
        return None
    if isinstance(value, bool) and (int in members or float in members) and bool not in members:
        raise UsageError(f"{name} cannot be {value}: it takes a number.")
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as error:
        if isinstance(value, str):
            with suppress(ValidationError, yaml.YAMLError):
                parsed = yaml.safe_load(value)
                return _adapter(annotation).validate_python(
                    parsed if isinstance(parsed, list | dict) else value.split(",")
                )
        reason = error.errors()[0]["msg"].replace("Input should", "it should").partition(", unable")[0]
        raise UsageError(f"{name} cannot be {value!r}: {reason}.") from None


@cache
def _adapter(annotation: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    if dataclasses.is_dataclass(annotation):
        return TypeAdapter(annotation)
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True))


def check_names(given: Iterable[str], known: Iterable[str], kind: str, prefix: str = "") -> None:
    """Refuse a name that is not known, and offer the nearest."""
    known = list(known)
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name).lower(), known, n=1)
            choices = f"Choose from: {', '.join(prefix + name for name in known)}." if known else "It takes none."
            raise UsageError(
                f"Unknown {kind} '{prefix}{name}'. " + (f"Did you mean '{prefix}{close[0]}'?" if close else choices)
            )
