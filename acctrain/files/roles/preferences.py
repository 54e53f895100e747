"""Find which columns hold a prompt and its two answers, and whether they are a conversation or plain text."""

import re
from dataclasses import dataclass
from typing import Any

from acctrain import UsageError
from acctrain.files.fields import Field
from acctrain.files.literals import parse_literal
from acctrain.files.roles.columns import BESIDES, GENERATING, Columns, Given, for_generating
from acctrain.files.roles.conversation import read_conversation
from acctrain.files.rows import Row
from acctrain.files.table import Table

ANSWERS = {
    "chosen": ("chosen", "preferred_output", "chosen_response", "response_chosen", "preferred", "chosen_messages"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "rejected_messages"),
}
_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant):")
_FEWEST_WORDS = 2  # of a prompt that plain texts imply


@dataclass(frozen=True)
class ConversationField(Field):
    """This field reads a conversation. It also takes hh-rlhf's transcripts, and the `input` of OpenAI's files."""

    holds_messages = True

    @staticmethod
    def within(field: Field) -> "ConversationField":
        return ConversationField(field.name, field.parts)

    def value(self, row: Row) -> Any:
        value = super().value(row)
        request = parse_literal(value)
        if isinstance(request, dict):
            turns = request.get("messages", request)
            return turns if isinstance(value, dict) or _are_turns(turns) else value  # a text may be any JSON
        if not is_transcript(value):
            return value
        _, *parts = _SPEAKER.split(value)
        turns = [{"role": role, "content": text.strip()} for role, text in zip(parts[::2], parts[1::2], strict=True)]
        return turns if turns[-1]["content"] else turns[:-1]  # a prompt ends by calling on the assistant


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "Assistant" in _SPEAKER.findall(value)


def begun_answer(transcript: str) -> str:
    """Return what a transcript has of the assistant's turn that it ends with."""
    *_, speaker, text = _SPEAKER.split(transcript)
    return text if speaker == "Assistant" else ""


def common_start(one: str, other: str) -> str:
    differences = (place for place, (first, second) in enumerate(zip(one, other, strict=False)) if first != second)
    return one[: next(differences, len(other))]


def for_preferences(table: Table, given: Given, *, plain: bool = False) -> Columns:
    """Find the columns of a prompt and its two answers.

    Unless `plain`, they are read as a conversation wherever the prompt can be told from the answer.
    """
    found = {role: Field.find(table, role, _usual(table, role), given[role]) for role in ANSWERS}
    besides = {role: given[role] for role in BESIDES}
    prompt = _prompt_name(table, given["prompt"])
    if not prompt and not plain:
        plain = not any(has_turns(found["chosen"], row) for row in table.sample)
    if plain:
        if named := [role for role, name in besides.items() if name is not None and str(name).lower() != "none"]:
            raise UsageError(
                f"{table.column_flag(named[0])} needs a chat template and a prompt column, and {table.name} is read "
                f"as plain text. Join the columns in {table.column_flag('prompt')}, as in '{{system}}\\n{{prompt}}'."
            )
        besides = {}
    if prompt:
        found = for_generating(table, {**prompt, **besides}) | found
    elif plain:
        _check_implied_prompts(table, found)
    else:
        found |= for_generating(table, {"messages": given["chosen"] or found["chosen"].name, **besides})
        del found["messages"]
    roles = [role for role in ("prompt", *ANSWERS) if role in found]
    if len({found[role].parts for role in roles}) < len(roles):
        raise UsageError(f"{table.name}: give {', '.join(map(table.column_flag, roles))} different columns.")
    if plain:
        return found
    if prompt and given["tools"] is None and "tools" not in found:
        found |= _tools_within(table, found["prompt"])
    return found | {role: ConversationField.within(found[role]) for role in roles}


def _usual(table: Table, role: str) -> tuple[str, ...]:
    """Return a role's usual names. The last, for whole conversations, counts only where the table has no other."""
    return ANSWERS[role][:-1] if table.matching(ANSWERS[role][:-1]) else ANSWERS[role]


def has_turns(field: Field, row: Row) -> bool:
    return _are_turns(parse_literal(ConversationField.within(field).value(row)))


def is_whole(field: Field, row: Row) -> bool:
    """Return whether an answer is a conversation from the user's first turn on."""
    if not (isinstance(parse_literal(field.value(row)), list) and has_turns(field, row)):
        return False
    roles = (turn.role for turn in read_conversation(row, {"messages": field}).turns)
    return next((role for role in roles if role not in ("system", "developer")), "") == "user"


def _are_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    keys = {str(key).strip().lower() for key in first} if isinstance(first, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "text", "parts", "tool_calls", "function_call"})


def _prompt_name(table: Table, given: str | int | None) -> Given:
    """Return the prompt's column as `for_generating` takes it, or nothing if the answers imply the prompt."""
    if given is not None:
        return {} if str(given).lower() == "none" and not table.has(str(given)) else {"prompt": given}
    if table.matching(GENERATING["prompt"]):
        return {"prompt": None}
    turns = table.matching(GENERATING["messages"])  # as ShareGPT's files have those before the answers
    return {"prompt": table.columns[turns[0]]} if turns else {}


def _tools_within(table: Table, prompt: Field) -> Columns:
    requests = () if prompt.is_template else (parse_literal(prompt.value(row)) for row in table.sample)
    if not any(isinstance(request, dict) and _are_turns(request.get("messages")) for request in requests):
        return {}
    first = prompt.parts[0]
    assert not isinstance(first, str)
    return {"tools": Field(f"{prompt.name}.tools", (first._replace(path=(*first.path, "tools")),))}


def _check_implied_prompts(table: Table, columns: Columns) -> None:
    """Refuse answers that do not begin alike. With a prompt in another column, they would be trained on without it."""
    starts = [common_start(*(columns[role].text(row) for role in ANSWERS)) for row in table.sample]
    implied = sum(len(start.split()) >= _FEWEST_WORDS or (len(start) > 3 and not start.isascii()) for start in starts)
    if 2 * implied < len(starts):
        raise UsageError(
            f"{table.name} has no prompt column, and most of its chosen and rejected texts do not begin alike, so they "
            f"hold no prompt either. Name one with {table.column_flag('prompt')}. The columns are: "
            f"{', '.join(table.columns)}."
        )
