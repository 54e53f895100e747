"""Find columns that look like input, and that the model will not see."""

import logging
import re
from collections.abc import Collection

from acctrain import UsageError
from acctrain.errors import silenced
from acctrain.files.literals import texts_within
from acctrain.files.roles.columns import BESIDES, Columns, used_columns
from acctrain.files.roles.conversation import read_conversation
from acctrain.files.rows import Row, normalize_name
from acctrain.files.table import WORD, Table

log = logging.getLogger(__name__)

_INPUTS = {
    *(normalize_name(name) for names, _ in BESIDES.values() for name in names),
    *("title", "subject", "headline", "summary", "description", "abstract", "body", "text", "passage"),
    *("instruction", "prompt", "question", "choices", "options", "reasoning", "thinking"),
}
_MEDIA = {"image", "images", "audio", "video"}
_THOUGHTS = re.compile(r"reason|think|thought|rationale|cot$")
_NOT_INPUTS = re.compile(
    r"label|categor|class|author|user(name)?$|name$|url|link|path|(?<!pro)file|(?<!candi)date|time|source$|licen[sc]e"
)
_ABOUT_THE_ANSWER = re.compile(
    r"explan|justif|feedback|critique|comment|note|chosen|rejected|answer|solution|response|output"
)
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4} \d")
_TARGETS = ("response", "label", "chosen", "messages", "target")
# The share of rows with an earlier row's input and another answer: for a column that looks like input, and for any.
_UNDECIDED = 0.1
_NEARLY_ALL = 0.7


def refuse_deciding_column(table: Table, columns: Columns, *, left_out: Collection[str]) -> None:
    """Refuse an unused column where rows that the model cannot tell apart differ in it, and in their answers too."""
    role = next((role for role in ("messages", "prompt", "text", "source") if role in columns), None)
    if role is None or "{" in columns[role].name or columns.keys().isdisjoint(_TARGETS):
        return  # Whoever writes a template has chosen what the model sees.
    if not (limits := _candidates(table, columns, left_out)):
        return
    firsts: dict[int, tuple[int, list[int]]] = {}
    undecided: dict[int, list[str]] = {column: [] for column in limits}
    with silenced("acctrain.files"):
        for row in table.rows():
            seen, answer = map(hash, _seen_and_answer(row, columns))
            cells = [hash(str(row.values[column])) for column in limits]
            first_answer, first_cells = firsts.setdefault(seen, (answer, cells))
            for column, cell, first in zip(limits, cells, first_cells, strict=True):
                if answer != first_answer and cell != first:
                    undecided[column].append(row.where)
    for column, places in undecided.items():
        if len(places) > limits[column] * table.survey.size:
            name = table.columns[column]
            raise UsageError(
                f"{table.name}: the column {name!r} is not shown to the model, but it decides the answer. Without it, "
                f"{len(places):,} rows have an earlier row's input and another answer, such as {places[0]}. "
                f"{_advice(table, name, columns)} To do without it, give {table.column_flag(role)} "
                f"'{{{columns[role].name}}}'."
            )


def _candidates(table: Table, columns: Columns, left_out: Collection[str]) -> dict[int, float]:
    """Return the unused columns that could decide the answer, each with the share of rows that would show it."""
    inputs = _unused(table, columns, left_out, (), known=False)
    used = used_columns(columns)
    limits = {}
    turned_off = _turned_off(table, left_out)
    for column, name in enumerate(map(normalize_name, table.columns)):
        if column in used | turned_off or _THOUGHTS.search(name) or name == "rejected" or _repeats(table, column, used):
            continue
        texts = [" ".join(texts_within(row.values[column])) for row in table.sample]
        if column in inputs and not _ABOUT_THE_ANSWER.search(name):
            limits[column] = _UNDECIDED
        elif 2 * sum(" " in text and not _DATE.match(text) for text in texts) > len(texts) or column in inputs:
            limits[column] = _NEARLY_ALL
    return limits


def _seen_and_answer(row: Row, columns: Columns) -> tuple[str, str]:
    if "messages" in columns:
        turns = read_conversation(row, columns).turns
        return str(turns[:-1]), str(turns[-1:])
    answer = next(role for role in _TARGETS if role in columns)
    inputs = [field.value(row) for role, field in columns.items() if role not in (*_TARGETS, "rejected")]
    return str(inputs), str(columns[answer].value(row))


def warn_of_unused(
    table: Table,
    columns: Columns,
    *,
    left_out: Collection[str] = (),
    named: Collection[str] = (),
    known: bool = False,
) -> set[str]:
    """Warn once of all unused columns that look like input, and return their names.

    The `named` ones are passed over, and so are the usual ones of roles that are `left_out`.

    With `known`, it warns only of those whose name says that they are input.
    """
    unused = [table.columns[column] for column in _unused(table, columns, left_out, named, known=known)]
    if unused:
        log.warning(
            "%s: the column%s %s not shown to the model. %s",
            table.name,
            "s" if len(unused) > 1 else "",
            ", ".join(map(repr, unused)) + (" are" if len(unused) > 1 else " is"),
            _advice(table, unused[0], columns),
        )
    return set(unused)


def _unused(
    table: Table, columns: Columns, left_out: Collection[str], named: Collection[str], known: bool
) -> list[int]:
    used = used_columns(columns)
    passed_over = used | _turned_off(table, left_out) | {*table.matching(["rejected", *named])}
    return [
        column
        for column in range(len(table.columns))
        if column not in passed_over and _is_input(table, column, known) and not _repeats(table, column, used)
    ]


def _turned_off(table: Table, roles: Collection[str]) -> set[int]:
    """Return the columns that have the usual names of the roles which the user has left out."""
    return {column for role in roles for column in table.matching(BESIDES[role][0])}


def _advice(table: Table, name: str, columns: Columns) -> str:
    def inside(role: str) -> str:
        return columns[role].name if "{" in columns[role].name else f"{{{columns[role].name}}}"

    if normalize_name(name) in _MEDIA:
        return "This recipe trains on text alone."
    if "response" in columns and _THOUGHTS.search(normalize_name(name)):
        template = rf"<think>\n{{{name}}}\n</think>\n\n{inside('response')}"
        return f"To train on thoughts, add {table.column_flag('response')} '{template}'."
    if "chosen" in columns and "prompt" not in columns:
        return f"If it is the prompt, add {table.column_flag('prompt')} {name!r}."
    if "messages" in columns:
        return (
            f"What it is to see belongs in the conversation, or in the column that {table.column_flag('system')} names."
        )
    role = next((role for role in ("text", "positive", "passage", "source") if role in columns), "prompt")
    return f"To use one, join columns with a template, as in {table.column_flag(role)} '{{{name}}}\\n{inside(role)}'."


def _is_input(table: Table, column: int, known: bool) -> bool:
    name = normalize_name(table.columns[column])
    values = [value for row in table.sample if (value := row.values[column])]
    if name in _INPUTS or name in _MEDIA:
        with silenced("acctrain.files"):
            return bool(values) or any(row.values[column] for row in table.rows())
    if known or not values or _NOT_INPUTS.search(name):
        return False
    return 2 * sum(
        len(WORD.findall(max(texts_within(value), key=len, default="")[:500])) >= 3 for value in values
    ) >= len(values)


def _repeats(table: Table, column: int, used: set[int]) -> bool:
    """Return whether a column only copies what the model does see: a part of that, or all of it in another form."""
    rows = [row for row in table.sample[:50] if row.values[column]]

    def repeats(row: Row) -> bool:
        own = texts_within(row.values[column])
        seen = [text for other in used for text in texts_within(row.values[other])]
        is_part = all(any(text == other or (len(text) > 20 and text in other) for other in seen) for text in own)
        return bool(own) and (is_part or (len(seen) > 1 and all(text in "\n".join(own) for text in seen)))

    return bool(rows) and all(map(repeats, rows))
