"""Define one type for a conversation, and read each of the forms that people write one in."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

from acctrain import UsageError
from acctrain.files.literals import parse_literal
from acctrain.files.roles.columns import Columns
from acctrain.files.rows import Row, as_text

_ROLES = {
    alias: role
    for role, aliases in {
        "system": "system",
        "developer": "developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt bing bard bot ai model function_call tool_call",
        "tool": "tool function observation function_response tool_response ipython",
    }.items()
    for alias in aliases.split()
}
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "train", "loss", "loss_mask", "loss_weight")
_INLINE_THOUGHT = re.compile(r"\s*<think>(.*?)</think>|(.*?)^</think>", re.DOTALL | re.MULTILINE)
_EXAMPLE = '{"role": "user", "content": "Hello"}'


@dataclass(frozen=True)
class Call:
    """A call is the assistant's request to run a tool."""

    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Message:
    """A message is one turn of a conversation."""

    role: str
    content: str = ""
    thought: str = ""
    calls: tuple[Call, ...] = ()
    scored: bool = True  # it means something for the assistant alone
    extras: dict[str, Any] = field(default_factory=dict)  # what else a template may read, such as a name

    @property
    def thought_and_answer(self) -> tuple[str, str]:
        """Return the thought and the answer apart.

        A thought in the content starts with <think>, or ends with </think> at the start of a line.
        """
        found = _INLINE_THOUGHT.match(self.content) if self.role == "assistant" and not self.thought else None
        if found is None:
            return self.thought.strip(), self.content.strip()
        return (found[1] or found[2] or "").strip(), self.content[found.end() :].strip()

    @property
    def says_something(self) -> bool:
        return bool(self.content.strip() or self.calls)


@dataclass(frozen=True)
class Conversation:
    """A conversation is its turns, and the schemas of the tools that the assistant may call."""

    turns: tuple[Message, ...]
    tools: list[Any] | None = None

    def before(self, turn: int) -> "Conversation":
        return Conversation(self.turns[:turn], self.tools)


class _Malformed(Exception):
    """This error means that messages cannot be read. Its catcher adds where they are."""


def read_conversation(row: Row, columns: Columns) -> Conversation:
    try:
        return _read(row, columns)
    except _Malformed as error:
        raise UsageError(f"{row.where}: {error}") from None


def _read(row: Row, columns: Columns) -> Conversation:
    values = {role: field.value(row) for role, field in columns.items()}
    if row.is_padded:
        values = {role: _without_padding(value) for role, value in values.items()}
    turns = _turns(values["messages"]) if "messages" in columns else _exchange(row, columns, values)
    if "system" in columns and (system := columns["system"].text(row)).strip():
        if not turns or turns[0].role != "system":
            turns.insert(0, Message("system", system))
        elif system.strip() != turns[0].content.strip():
            raise _Malformed(
                f"it has a system turn, and another text in the column {columns['system'].name!r}. Keep one, or give "
                "none as the system column."
            )
    tools = _tools(values.get("tools"))
    if tools and turns and turns[0].role == "system" and _lists(turns[0].content, tools):
        tools = None  # as in Hermes' files, the system turn has them already
    return Conversation(tuple(_linked(turns)), tools)


def _exchange(row: Row, columns: Columns, values: dict[str, Any]) -> list[Message]:
    """Return the turns of a prompt, and perhaps of its history, its context and a response."""
    asked = _spelt_turns(values["prompt"]) or [
        Message("user", "" if values["prompt"] == [] else columns["prompt"].text(row))
    ]
    answered = _spelt_turns(values.get("response"))
    if [turn for turn in answered if turn.role != "system" or turn in asked][: len(asked)] == asked:
        return answered  # the response is the whole conversation
    if "response" in columns and (
        not answered or (isinstance(values["response"], str) and answered[0].role != "assistant")
    ):
        answered = [Message("assistant", "" if values["response"] == [] else columns["response"].text(row))]
    context = values.get("context")
    texts = [row.spell(item, "context") for item in (context if isinstance(context, list) else [context])]
    asked[-1] = replace(asked[-1], content="\n\n".join([text for text in (asked[-1].content, *texts) if text.strip()]))
    history = _turns(values.get("history"), pairs=True) if asked[-1].says_something else []
    return [*history, *asked, *answered]


def _lists(text: str, tools: list[Any]) -> bool:
    names = [str(tool.get("function", tool).get("name")) for tool in tools]
    return "parameters" in text and all(f'"{name}"' in text or f"'{name}'" in text for name in names)


def _spelt_turns(value: Any) -> list[Message]:
    """Return the turns of a value that is a message or a list of them. A text has none, even one in JSON."""
    if isinstance(value, dict) and _is_message(_fields(value)):
        return _turns([value])
    items = parse_literal(value)
    if not isinstance(items, list):
        return []
    has_roles = all(isinstance(item, dict) and _is_message(_fields(item)) for item in items)
    return _turns(items) if has_roles or isinstance(value, list) else []


def _turns(value: Any, *, pairs: bool = False) -> list[Message]:
    value = parse_literal(value)
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    if not isinstance(value, list):
        raise _Malformed(f"expected a list of messages such as {_EXAMPLE}, but found {value!r:.100}.")
    turns: list[Message] = []
    for item in value:
        if pairs and isinstance(item, list) and len(item) == 2:
            turns += [
                *_message({"role": "user", "content": item[0]}),
                *_message({"role": "assistant", "content": item[1]}),
            ]
        else:
            turns += _message(item)
    return turns


def _fields(message: dict[Any, Any]) -> dict[str, Any]:
    """Return a message's keys in lower case, without the nulls by which Parquet gives it those of all others."""
    return {str(key).strip().lower(): value for key, value in message.items() if value is not None}


def _is_message(fields: dict[str, Any]) -> bool:
    speaker = fields.get("role", fields.get("from"))
    return str(speaker).strip().lower() in _ROLES and any(key in fields for key in ("content", "value", "tool_calls"))


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Return the value of the first of several spellings of a key, and take all of them out."""
    values = [fields.pop(name) for name in names if name in fields]
    return next((value for value in values if value != ""), values[0] if values else None)


def _message(item: Any) -> list[Message]:
    fields = _fields(item) if isinstance(item, dict) else {}
    speaker = str(_take(fields, "role", "from", "speaker")).strip().lower()
    content = _take(fields, "content", "value", "text", "parts")
    calls = parse_literal(_take(fields, "tool_calls", "function_call"))
    if speaker not in _ROLES or (content is None and not calls and not (item.keys() & {"content", "value"})):
        raise _Malformed(
            f"expected a list of messages such as {_EXAMPLE}, with the roles system, user, assistant or tool, "
            f"but found {item!r:.100}."
        )
    role = _ROLES[speaker]
    thought = _take(fields, *_THOUGHTS) or ""
    weight = _take(fields, *_WEIGHTS)
    if speaker in ("function_call", "tool_call"):
        calls = parse_literal(content)
        content = None
    weight = {"0": 0, "1": 1}.get(weight, weight) if isinstance(weight, str) else weight
    if role == "assistant" and weight not in (None, 0, 1):
        raise _Malformed(f"a turn has the weight {weight!r:.20}. Give 1 to score it, or 0 only to show it.")
    if not isinstance(thought, str) or ((calls or thought) and role != "assistant"):
        raise _Malformed(f"only the assistant has tool calls and thoughts, which are text, but found {item!r:.100}.")
    if not isinstance(calls, list):
        calls = [calls] if calls else []
    turn = Message(role, "", thought, tuple(map(_call, calls)), weight != 0, fields)
    is_data = isinstance(content, dict) or (isinstance(content, list) and not all(map(_is_part, content)))
    if is_data and role == "tool":
        return [replace(turn, content=json.dumps(content, ensure_ascii=False, default=str))]
    if is_data or isinstance(content, list):
        return _with_parts(turn, content if isinstance(content, list) else [content])
    return [replace(turn, content=as_text(content))]


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and (part.get("type") in ("text", "image", "image_url") or part.keys() == {"text"})


def _with_parts(turn: Message, parts: list[Any]) -> list[Message]:
    """Return the turns of a content that is a list.

    In Anthropic's form, tools' results are parts of the user's turn.
    """
    texts = []
    results = []
    for part in parts:
        fields = _fields(part) if isinstance(part, dict) else {"text": part}
        kind = fields.get("type", "text")
        text = next((fields[key] for key in ("text", "value", "content", "thinking") if key in fields), None)
        if kind in ("text", "input_text", "output_text") and isinstance(text, str):
            texts.append(text)
        elif kind in ("thinking", "reasoning") and isinstance(text, str):
            turn = replace(turn, thought=turn.thought + text)
        elif kind == "tool_call" and isinstance(text, str):
            turn = replace(turn, calls=(*turn.calls, _call(parse_literal(text))))
        elif kind == "tool_use":
            turn = replace(turn, calls=(*turn.calls, _call(fields)))
        elif kind == "tool_result":
            result = {"role": "tool", "content": fields.get("content", ""), "tool_call_id": fields.get("tool_use_id")}
            results += _message(result)
        else:
            raise _Malformed(
                f"a message has a part that is no text, such as a picture or a sound: {part!r:.80}. This recipe trains "
                "on text alone, and the answer may depend on that part. Take the row out."
            )
    return results + ([replace(turn, content="\n".join(texts))] if texts or not results else [])


def _call(item: Any) -> Call:
    fields = _fields(item) if isinstance(item, dict) else {}
    function = _fields(fields["function"]) if isinstance(fields.get("function"), dict) else fields
    given: Any = _take(function, "arguments", "parameters", "input", "args") or {}
    arguments = parse_literal(json.loads(given, strict=False) if _is_json_text(given) else given)
    if not (isinstance(function.get("name"), str) and function["name"] and isinstance(arguments, dict)):
        raise _Malformed(f"a tool call needs a name, and arguments that are a JSON object, but found {item!r:.150}.")
    return Call(function["name"], arguments, as_text(fields.get("id")))


def _is_json_text(value: Any) -> bool:
    """Return whether a value is a text in JSON's quotes, as arguments are that have been encoded twice."""
    return isinstance(value, str) and value.startswith('"{') and parse_literal(f"[{value}]") != f"[{value}]"


def _tools(value: Any) -> list[Any] | None:
    value = parse_literal(value)
    if not value or (isinstance(value, str) and not value.strip()):
        return None
    tools = [parse_literal(tool) for tool in (value if isinstance(value, list) else [value])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise _Malformed(f"expected the tools as a list of JSON schemas, but found {value!r:.100}.")
    return [*map(_tool, tools)]


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("name") is None:
        return tool
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def _without_padding(value: Any) -> Any:
    """Take out the nulls with which Arrow gives each object the keys of all the others. A message keeps its own."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None or _is_message(value)}
    return [*map(_without_padding, value)] if isinstance(value, list) else value


def _linked(turns: list[Message]) -> Iterator[Message]:
    """Give each call an id, and each result the id and the name of its call. Some templates need them."""
    waiting: list[Call] = []
    for number, turn in enumerate(turns):
        if turn.calls:
            waiting = [
                replace(call, id=call.id or f"call{number:03}{place:02}") for place, call in enumerate(turn.calls)
            ]
            turn = replace(turn, calls=tuple(waiting))
        elif turn.role == "tool" and waiting:
            call = next((call for call in waiting if call.id == turn.extras.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            turn = replace(turn, extras={"tool_call_id": call.id, "name": call.name} | turn.extras)
        yield turn


def conversation_of(messages: Sequence[Mapping[str, Any] | str]) -> Conversation:
    """Return the conversation of some messages. Plain texts take turns, from the user's on."""
    roles = cycle(["user", "assistant"])
    spelt = [{"role": next(roles), "content": one} if isinstance(one, str) else dict(one) for one in messages]
    try:
        return Conversation(tuple(_linked(_turns(spelt))))
    except _Malformed as error:
        raise UsageError(f"The messages cannot be read: {error}") from None
