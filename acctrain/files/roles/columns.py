"""Find which columns of a table hold a recipe's inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from acctrain import UsageError
from acctrain.files.fields import Field
from acctrain.files.literals import parse_literal
from acctrain.files.roles.cells import parse_bool
from acctrain.files.rows import Row, as_text, normalize_name
from acctrain.files.table import Table

Columns = dict[str, Field]
"""This maps a role, such as "text" or "label", to where it is."""
Given = Mapping[str, str | int | None]
"""This maps a role to the name, position, path or template that the user gave for it."""


_FIRST_OF_PAIR = ("sentence1", "premise", "question1", "text1", "text_a")
CLASSIFYING = {
    "text": (
        *("text", "sentence", "message", "utterance", "review", "comment", "content", "body", "query", "question"),
        *_FIRST_OF_PAIR,
    ),
    "pair": ("text_pair", "sentence2", "hypothesis", "question2", "text2", "text_b"),
    "label": ("label", "labels", "category", "class", "intent", "sentiment", "topic", "target"),
}
GENERATING = {
    "messages": ("messages", "conversation", "conversations", "chat"),
    "prompt": ("prompt", "question", "instruction", "input", "query"),
    "response": ("response", "completion", "answer", "output"),
    "text": ("text", "content", "document"),
}
_ELSE = {"text": ("comment_text",), "label": ("score", "similarity", "rating", "stars", "tags", "categories", "topics")}
"""These names count only where the table has no usual one."""
_FORMS = (("messages",), ("prompt", "response"), ("text",))


def _is_text(value: Any) -> bool:
    return not isinstance(value, dict) and (not isinstance(value, list) or all(isinstance(item, str) for item in value))


BESIDES: dict[str, tuple[tuple[str, ...], Callable[[Any], bool]]] = {
    "system": (
        ("system", "system_prompt", "system_message", "system_instruction"),
        lambda value: isinstance(value, str),
    ),
    "tools": (("tools", "functions"), lambda value: isinstance(parse_literal(value), list | dict)),
    "history": (("history", "chat_history"), lambda value: isinstance(parse_literal(value), list)),
    "context": (("input", "context"), _is_text),
}
"""A conversation may have these roles in further columns. Each has its usual names, and a test of its values."""


def used_columns(columns: Columns) -> set[int]:
    return {column for field in columns.values() for column in field.columns}


@dataclass(frozen=True)
class Ticks(Field):
    """This field reads a column for each label, which says whether a row has it."""

    labels: tuple[Field, ...]

    @staticmethod
    def among(fields: list[Field]) -> "Ticks":
        parts = tuple(part for field in fields for part in field.parts)
        return Ticks(",".join(field.name for field in fields), parts, tuple(fields))

    def value(self, row: Row) -> Any:
        cells = {field.name: field.text(row).strip() for field in self.labels}
        for name, cell in cells.items():
            if _tick(cell) is None:
                raise UsageError(
                    f"{row.where}, column {name!r}: expected 1 or 0, but found {cell!r:.40}. If it is no label, "
                    "name those that are with --recipe.label_column, joined by commas."
                )
        return [name for name, cell in cells.items() if _tick(cell)] if any(cells.values()) else None


def _tick(cell: str) -> bool | None:
    return parse_bool(cell, yes=("y", "x"), no=("n",)) if cell else False


def for_classifying(table: Table, given: Given, *, pairs: bool = False) -> Columns:
    """Find the roles that are keys of `given`. Unless `pairs`, a named text gets no second text unasked."""
    roles = [role for role in given if role != "pair" or pairs or given["pair"] is not None or given["text"] is None]
    usual = {
        role: names if table.matching(names) else names + _ELSE.get(role, ()) for role, names in CLASSIFYING.items()
    }
    ticks = _find_ticks(table, given["label"], table.column_flag("label")) if "label" in given else None
    if ticks:
        roles.remove("label")
    if given["text"] is None and not table.matching(usual["text"]):
        others = _find(table, usual, given, [role for role in roles if role != "text"], optional=tuple(roles))
        taken = used_columns(others | ({"label": ticks} if ticks else {})) | {*table.matching(usual["label"])}
        given = {**given, "text": table.only_text_column(usual["text"], taken)}
    found = _find(table, usual, given, roles, optional=() if pairs else ("pair",))
    return found | {"label": ticks} if ticks else found


def for_generating(table: Table, given: Given) -> Columns:
    """Find the first form that was named or that the table has (messages, prompt and response, or text).

    Then find what goes with it, for those roles of `BESIDES` that are keys of `given`.
    """
    prompts = GENERATING["prompt"]
    if len(table.matching(prompts)) > 1:  # as in Alpaca, an input beside a prompt is what the prompt is about
        prompts = tuple(name for name in prompts if name != "input")
    usual = GENERATING | {"prompt": prompts}
    forms = [[role for role in form if role in given] for form in _FORMS]
    named = [form for form in forms if any(given[role] is not None for role in form)]
    if len(named) > 1:
        raise UsageError(f"Give either {table.column_flag(named[0][0])} or {table.column_flag(named[1][0])}, not both.")
    form = next(chain(named, (f for f in forms if _find(table, usual, given, f, optional=tuple(f)))), None)
    try:
        found = _find(table, usual, given, form or forms[1])
    except UsageError as error:
        if table.has("chosen") and table.has("rejected") and "response" in given and given["response"] is None:
            advice = f"to fine-tune on the chosen answers alone, add {table.column_flag('response')} chosen."
            raise UsageError(f"{table.name} has no response column; {advice}") from None
        others = f" For chats use {table.column_flag('messages')}, and for plain text {table.column_flag('text')}."
        raise UsageError(f"{error}{'' if form else others}") from None
    for role in [role for role in BESIDES if role in given]:
        found |= _find_besides(table, role, given[role], found, table.column_flag(role))
    return found


def _find_besides(table: Table, role: str, given: str | int | None, found: Columns, flag: str) -> Columns:
    fits = "prompt" in found or ("messages" in found and role in ("system", "tools"))
    if given is not None:
        if str(given).lower() in ("none", "") and not table.has(str(given)):
            return {}
        if not fits:
            raise UsageError(f"{flag} does not go with a {next(iter(found))} column. Leave it out.")
        return {role: Field.find(table, role, given=given)}
    if not fits or (role == "context" and found["prompt"].is_template):
        return {}
    names, is_like = BESIDES[role]
    used = used_columns(found)
    for column in (column for name in names for column in table.matching([name]) if column not in used):
        if all(is_like(value) for row in table.sample if (value := row.values[column]) not in (None, "")):
            return {role: Field.of(table, column)}
    return {}


def _find_ticks(table: Table, given: str | int | None, flag: str) -> Ticks | None:
    if given is not None:
        if table.has(str(given)) or "," not in str(given) or "{" in str(given):
            return None
        return Ticks.among([Field.of(table, table.find_named(name, flag)) for name in str(given).split(",")])
    if table.matching(CLASSIFYING["label"]):
        return None

    def is_ticked(column: int) -> bool:
        """Return whether a column holds ticks.

        A few bad cells do not hide it, and get a message when their rows are read.
        """
        cells = [as_text(row.values[column]).strip() for row in table.sample]
        bad = sum(_tick(cell) is None for cell in cells)
        is_id = normalize_name(table.columns[column]) in ("", "id", "index", "unnamed:0")
        return not is_id and bad <= max(len(cells) // 20, len(cells) > 3) and bad <= sum(map(bool, cells)) // 2

    ticked = [Field.of(table, column) for column in range(len(table.columns)) if is_ticked(column)]
    filled = sum(any(field.text(row).strip() for row in table.sample) for field in ticked)
    return Ticks.among(ticked) if filled > 1 and not table.matching(_ELSE["label"]) else None


def _find(
    table: Table,
    usual: Mapping[str, tuple[str, ...]],
    given: Given,
    roles: list[str],
    optional: tuple[str, ...] = (),
) -> Columns:
    found: Columns = {}
    for role in roles:
        find = Field.find_optional if role in optional else Field.find
        field = find(table, role, usual[role], given[role])
        if field is None:
            continue
        for other in found:
            shared = found[other].places & field.places
            if found[other].parts == field.parts or (role == "label" and shared):
                raise table.role_conflict(field.name, other, role)
        found[role] = field
    return found
