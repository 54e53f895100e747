"""Columns that look like input, and that the model will not see."""

import logging
import re
from collections.abc import Collection
from typing import Any

from acctrain.errors import silenced
from acctrain.files import Row, Table, fold, structured
from acctrain.recipes.text.columns import BESIDES, COLUMN_FLAG, Columns, used_columns

log = logging.getLogger(__name__)

_INPUTS = {
    *(fold(name) for names, _ in BESIDES.values() for name in names),
    *("title", "subject", "headline", "summary", "description", "abstract", "body", "text", "passage"),
    *("instruction", "prompt", "question", "choices", "options", "reasoning", "thinking"),
}
_MEDIA = {"image", "images", "audio", "video"}
_THOUGHTS = re.compile(r"reason|think|thought|rationale|cot$")
_NOT_INPUTS = re.compile(
    r"label|categor|class|author|user(name)?$|name$|url|link|path|file|date|time|source|licen[sc]e"
)
# A word, or two characters of a script that is written without spaces.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{2}|(?<!\S)[^\W\d_]{2,}(?=[\s,.!?:;]|$)")


def warn_of_unused(
    table: Table,
    columns: Columns,
    flag: str = COLUMN_FLAG,
    *,
    left_out: Collection[str] = (),
    named: Collection[str] = (),
    known: bool = False,
) -> set[str]:
    """One warning for all of them, but for the `named` ones and the usual ones of roles that are `left_out`.

    With `known`, only for those whose name says that they are input. Returns their names.
    """
    used = used_columns(columns)
    passed_over = used | {column for role in left_out for column in table.matching(BESIDES[role][0])}
    passed_over |= {*table.matching(["rejected", *named])}
    unused = [
        name
        for column, name in enumerate(table.columns)
        if column not in passed_over and _is_input(table, column, known) and not _repeats(table, column, used)
    ]
    if unused:
        log.warning(
            "%s: the column%s %s not shown to the model. %s",
            table.name,
            "s" * (len(unused) > 1),
            ", ".join(map(repr, unused)) + (" are" if len(unused) > 1 else " is"),
            _advice(unused[0], columns, flag),
        )
    for column in table.matching(["label"]) if "response" in columns and not known else ():
        if column not in used and any(str(row.values[column]).lower() == "false" for row in table.sample):
            log.warning(
                "%s: rows whose label is false are trained on like the others. Take out bad answers.", table.name
            )
    return set(unused)


def _advice(name: str, columns: Columns, flag: str) -> str:
    def inside(role: str) -> str:
        return columns[role].name if "{" in columns[role].name else f"{{{columns[role].name}}}"

    if fold(name) in _MEDIA:
        return "This recipe trains on text alone."
    if "response" in columns and _THOUGHTS.search(fold(name)):
        template = rf"<think>\n{{{name}}}\n</think>\n\n{inside('response')}"
        return f"To train on thoughts, add {flag.format('response')} '{template}'."
    if "chosen" in columns and "prompt" not in columns:
        return f"If it is the prompt, add {flag.format('prompt')} {name!r}."
    if "messages" in columns:
        return f"What it is to see belongs in the conversation, or in the column that {flag.format('system')} names."
    role = next((role for role in ("text", "positive") if role in columns), "prompt")
    return f"To use one, join columns with a template, as in {flag.format(role)} '{{{name}}}\\n{inside(role)}'."


def _is_input(table: Table, column: int, known: bool) -> bool:
    name, values = fold(table.columns[column]), [value for row in table.sample if (value := row.values[column])]
    if name in _INPUTS or name in _MEDIA:
        with silenced("acctrain.files"):
            return bool(values) or any(row.values[column] for row in table.rows())
    if known or not values or _NOT_INPUTS.search(name):
        return False
    return 2 * sum(len(_WORD.findall(max(_texts(value), key=len, default="")[:500])) >= 3 for value in values) >= len(
        values
    )


def _repeats(table: Table, column: int, used: set[int]) -> bool:
    """Whether it only copies what the model does see: a part of that, or all of it in another layout."""
    rows = [row for row in table.sample[:50] if row.values[column]]

    def repeats(row: Row) -> bool:
        own, seen = _texts(row.values[column]), [text for other in used for text in _texts(row.values[other])]
        is_part = all(any(text == other or (len(text) > 20 and text in other) for other in seen) for text in own)
        return bool(own) and (is_part or (len(seen) > 1 and all(text in "\n".join(own) for text in seen)))

    return bool(rows) and all(map(repeats, rows))


def _texts(value: Any) -> list[str]:
    value = structured(value)
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)]
    return [value.strip()] if isinstance(value, str) and value.strip() else []
