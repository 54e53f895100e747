"""Columns that look like input, and that the model will not see."""

import logging
import re
from collections.abc import Collection

from acctrain import UsageError
from acctrain.errors import silenced
from acctrain.files import Row, Table, fold
from acctrain.recipes.text.columns import BESIDES, COLUMN_FLAG, WORD, Columns, texts_within, used_columns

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
_ABOUT_THE_ANSWER = re.compile(r"explan|feedback|critique|comment|note|chosen|rejected|answer|solution|response|output")
_TARGETS = ("response", "label", "chosen")
_MOST_UNDECIDED = 0.02  # of the rows


def refuse_deciding_column(table: Table, columns: Columns, *, left_out: Collection[str]) -> None:
    """Refuse an unused column where rows that the model cannot tell apart differ in it, and in their answers too."""
    target = next((role for role in _TARGETS if role in columns), None)
    inputs = [field for role, field in columns.items() if role not in (*_TARGETS, "rejected")]
    if target is None or {"anchor", "messages"} & columns.keys() or any("{" in field.name for field in inputs):
        return  # Whoever writes a template has chosen what the model sees.
    for column in _unused(table, columns, left_out, (), known=False):
        name = table.columns[column]
        if not inputs or _THOUGHTS.search(fold(name)) or _ABOUT_THE_ANSWER.search(fold(name)):
            continue
        firsts: dict[int, tuple[int, int]] = {}
        undecided, rows, example = 0, 0, ""
        with silenced("acctrain.files"):
            for rows, row in enumerate(table.rows(), 1):  # noqa: B007
                own = hash(str(columns[target].value(row))), hash(str(row.values[column]))
                first = firsts.setdefault(hash(str([field.value(row) for field in inputs])), own)
                if first[0] != own[0] and first[1] != own[1]:
                    undecided, example = undecided + 1, example or row.where
        if undecided > _MOST_UNDECIDED * rows:
            role = "prompt" if "prompt" in columns else "text"
            raise UsageError(
                f"{table.name}: the column {name!r} is not shown to the model, but it decides the answer. Without it, "
                f"{undecided:,} rows have an earlier row's input and another answer, such as {example}. "
                f"{_advice(name, columns, COLUMN_FLAG)} To do without it, give {COLUMN_FLAG.format(role)} "
                f"'{{{inputs[0].name}}}'."
            )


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
    unused = [table.columns[column] for column in _unused(table, columns, left_out, named, known=known)]
    if unused:
        log.warning(
            "%s: the column%s %s not shown to the model. %s",
            table.name,
            "s" * (len(unused) > 1),
            ", ".join(map(repr, unused)) + (" are" if len(unused) > 1 else " is"),
            _advice(unused[0], columns, flag),
        )
    return set(unused)


def _unused(
    table: Table, columns: Columns, left_out: Collection[str], named: Collection[str], known: bool
) -> list[int]:
    used = used_columns(columns)
    passed_over = used | {column for role in left_out for column in table.matching(BESIDES[role][0])}
    passed_over |= {*table.matching(["rejected", *named])}
    return [
        column
        for column in range(len(table.columns))
        if column not in passed_over and _is_input(table, column, known) and not _repeats(table, column, used)
    ]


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
    return 2 * sum(
        len(WORD.findall(max(texts_within(value), key=len, default="")[:500])) >= 3 for value in values
    ) >= len(values)


def _repeats(table: Table, column: int, used: set[int]) -> bool:
    """Whether it only copies what the model does see: a part of that, or all of it in another layout."""
    rows = [row for row in table.sample[:50] if row.values[column]]

    def repeats(row: Row) -> bool:
        own, seen = (
            texts_within(row.values[column]),
            [text for other in used for text in texts_within(row.values[other])],
        )
        is_part = all(any(text == other or (len(text) > 20 and text in other) for other in seen) for text in own)
        return bool(own) and (is_part or (len(seen) > 1 and all(text in "\n".join(own) for text in seen)))

    return bool(rows) and all(map(repeats, rows))
