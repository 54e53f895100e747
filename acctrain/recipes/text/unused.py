"""Columns that look like input, and that the model will not see."""

import logging
import re
from typing import Any

from acctrain.files import Table, fold, structured
from acctrain.recipes.text.columns import BESIDES, Columns

log = logging.getLogger(__name__)

_INPUTS = {
    *(fold(name) for names, _ in BESIDES.values() for name in names),
    *("title", "subject", "headline", "summary", "description", "abstract", "body", "text", "passage"),
    *("instruction", "prompt", "question", "choices", "options", "reasoning", "thinking"),
}
_NOT_INPUTS = re.compile(
    r"label|categor|class|author|user(name)?$|name$|url|link|path|file|date|time|source|licen[sc]e"
)
# A word, or two characters of a script that is written without spaces.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{2}|(?<!\S)[^\W\d_]{2,}(?=[\s,.!?:;]|$)")


def warn_of_unused(table: Table, columns: Columns, flag: str = "--recipe.{}_column", *, known: bool = False) -> None:
    """One warning for all of them. With `known`, only for those whose name says that they are input."""
    used = set[int]().union(*(field.columns for field in columns.values()))
    unused = [
        name
        for column, name in enumerate(table.columns)
        if column not in used and _is_input(name, [row.values[column] for row in table.sample], known)
    ]
    if not unused:
        return
    role = next(role for role in ("text", "prompt", "messages") if role in columns)
    if role == "messages":
        advice = f"put it in the conversation, or name it with {flag.format('system')}"
    else:
        own = columns[role].name if columns[role].is_template else f"{{{columns[role].name}}}"
        advice = f"join columns with a template, as in {flag.format(role)} '{{{unused[0]}}}\\n{own}'"
    log.warning(
        "%s: the column%s %s not shown to the model. To use %s, %s.",
        table.name,
        "s" * (len(unused) > 1),
        ", ".join(map(repr, unused)) + (" are" if len(unused) > 1 else " is"),
        "one" if len(unused) > 1 else "it",
        advice,
    )


def _is_input(name: str, values: list[Any], known: bool) -> bool:
    values = [value for value in values if value not in (None, "", [], {})]
    if not values or fold(name) in _INPUTS:
        return bool(values)
    if known or _NOT_INPUTS.search(fold(name)):
        return False
    return 2 * sum(len(_WORD.findall(_words(value)[:500])) >= 3 for value in values) >= len(values)


def _words(value: Any) -> str:
    """The longest text in a value."""
    value = structured(value)
    inner = list(value.values()) if isinstance(value, dict) else value
    if isinstance(inner, list):
        return max(map(_words, inner[:20]), key=len, default="")
    return value if isinstance(value, str) else ""
