"""Which columns of a table hold a recipe's inputs."""

import logging
from collections.abc import Mapping
from itertools import chain

from acctrain import UsageError
from acctrain.files import Table

log = logging.getLogger(__name__)

Columns = dict[str, int]
"""From a role, such as "text" or "label", to the index of its column."""
Given = Mapping[str, str | int | None]
"""From a role to the name or position that the user gave for it."""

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
_FORMS = (("messages",), ("prompt", "response"), ("text",))
# Columns that change what a prompt means, so that leaving them out should not pass unnoticed.
_CONTEXT = {"system", "input", "context", "tools"}


def known_names(usual: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(chain(*usual.values()))


def for_classifying(table: Table, given: Given, flag: str = "--recipe.{}_column", *, pairs: bool = False) -> Columns:
    """Find the roles that are keys of `given`. Unless `pairs`, a named text gets no second text unasked."""
    roles = [role for role in given if role != "pair" or pairs or given["pair"] is not None or given["text"] is None]
    return _find(table, CLASSIFYING, given, roles, flag, optional=() if pairs else ("pair",))


def for_generating(table: Table, given: Given, flag: str = "--recipe.{}_column") -> Columns:
    """Find the first form that was named or that the table has: messages, prompt and response, or text."""
    forms = [[role for role in form if role in given] for form in _FORMS]
    named = [form for form in forms if any(given[role] is not None for role in form)]
    if len(named) > 1:
        raise UsageError(f"Give either {flag.format(named[0][0])} or {flag.format(named[1][0])}, not both.")
    form = next(chain(named, (f for f in forms if _find(table, GENERATING, given, f, flag, optional=tuple(f)))), None)
    if form is None:
        others = f"For chats use {flag.format('messages')}, and for plain text {flag.format('text')}."
        try:
            return _find(table, GENERATING, given, forms[1], flag)
        except UsageError as error:
            raise UsageError(f"{error} {others}") from None
    found = _find(table, GENERATING, given, form, flag)
    for index, name in enumerate(table.columns):
        if name.lower() in _CONTEXT and index not in found.values():
            log.warning(
                "%s: the column %r is not shown to the model. Put it in the prompt to use it.", table.name, name
            )
    return found


def _find(
    table: Table,
    usual: Mapping[str, tuple[str, ...]],
    given: Given,
    roles: list[str],
    flag: str,
    optional: tuple[str, ...] = (),
) -> Columns:
    found: Columns = {}
    for role in roles:
        name = None if given[role] is None else str(given[role])
        index = table.find(role, usual[role], name, flag.format(role), required=role not in optional)
        if index is None:
            continue
        for other in found:
            if found[other] == index:
                raise UsageError(
                    f"{table.name}: the column {table.columns[index]!r} cannot be both the {other} and the {role}. "
                    f"Set {flag.format(other)} and {flag.format(role)} to different columns."
                )
        found[role] = index
    return found
