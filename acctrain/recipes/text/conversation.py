"""One type for a conversation, and reading each of the forms that people write one in."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from acctrain import UsageError
from acctrain.files import Row, as_text, structured
from acctrain.recipes.text.columns import Columns

_ROLES = {
    alias: role
    for role, aliases in {
        "system": "system",
        "developer": "developer",
        "user": "user human prompter",
        "assistant": "assistant gpt chatgpt bot ai model function_call tool_call",
        "tool": "tool function observation function_response tool_response ipython",
    }.items()
    for alias in aliases.split()
}
_THOUGHTS, _WEIGHTS = ("reasoning_content", "reasoning", "thinking"), ("weight", "train", "loss")
_EXAMPLE = '{"role": "user", "content": "Hello"}'


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Turn:
    role: str
    content: str = ""
    thought: str = ""
    calls: tuple[Call, ...] = ()
    scored: bool = True  # it means something for the assistant alone
    extras: dict[str, Any] = field(default_factory=dict)  # what else a template may read, such as a name

    @property
    def says_something(self) -> bool:
        return bool(self.content.strip() or self.calls)


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    tools: list[Any] | None = None

    def before(self, turn: int) -> "Conversation":
        return Conversation(self.turns[:turn], self.tools)


class _Malformed(Exception): ...


def read_conversation(row: Row, columns: Columns) -> Conversation:
    try:
        return _read(row, columns)
    except _Malformed as error:
        raise UsageError(f"{row.where}: {error}") from None


def _read(row: Row, columns: Columns) -> Conversation:
    values = {role: field.value(row) for role, field in columns.items()}
    if "messages" in columns:
        turns = _turns(values["messages"])
    else:
        asked = _side(values["prompt"], "user", row, columns["prompt"].name)
        context = values.get("context")
        context = context if isinstance(context, list) else [context]
        if about := [text for item in context if (text := row.spell(item, "context")).strip()]:
            asked[-1:] = [
                replace(last, content="\n\n".join(filter(None, [last.content, *about]))) for last in asked[-1:]
            ]
        answered = (
            _side(values["response"], "assistant", row, columns["response"].name) if "response" in columns else []
        )
        if asked and answered[: len(asked)] == asked:  # a response that is the whole conversation again
            answered = answered[len(asked) :]
        turns = [*_turns(values.get("history"), pairs=True), *asked, *answered]
    if "system" in columns and (system := columns["system"].text(row)).strip():
        if not turns or turns[0].role != "system":
            turns.insert(0, Turn("system", system))
        elif system.strip() != turns[0].content.strip():
            raise _Malformed(
                f"it has a system turn, and another text in the column {columns['system'].name!r}. Keep one, or give "
                "none as the system column."
            )
    return Conversation(tuple(_linked(turns)), _tools(values.get("tools")))


def _side(value: Any, role: str, row: Row, column: str) -> list[Turn]:
    """A prompt or a response: a text, a message or a list of them. JSON in a text stays text, unless it has roles."""
    parsed = structured(value)
    items = parsed if isinstance(parsed, list) else [parsed]
    has_roles = all(isinstance(item, dict) and _is_message(_fields(item)) for item in items)
    if isinstance(value, list) or (has_roles and items and (isinstance(parsed, list) or isinstance(value, dict))):
        return _turns(items)
    return [Turn(role, row.spell(value, column))]


def _turns(value: Any, *, pairs: bool = False) -> list[Turn]:
    value = structured(value)
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    if not isinstance(value, list):
        raise _Malformed(f"expected a list of messages such as {_EXAMPLE}, but found {value!r:.100}.")
    turns: list[Turn] = []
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
    """Parquet gives every message the keys of all the others, as nulls."""
    return {str(key).strip().lower(): value for key, value in message.items() if value is not None}


def _is_message(fields: dict[str, Any]) -> bool:
    speaker = fields.get("role", fields.get("from"))
    return str(speaker).strip().lower() in _ROLES and any(key in fields for key in ("content", "value", "tool_calls"))


def _take(fields: dict[str, Any], *names: str) -> Any:
    """The first of several spellings of a key. All are taken out."""
    values = [fields.pop(name) for name in names if name in fields]
    return next((value for value in values if value != ""), values[0] if values else None)


def _message(item: Any) -> list[Turn]:
    fields = _fields(item) if isinstance(item, dict) else {}
    speaker = str(_take(fields, "role", "from", "speaker")).strip().lower()
    content, calls = (
        _take(fields, "content", "value", "text", "parts"),
        structured(_take(fields, "tool_calls", "function_call")),
    )
    if speaker not in _ROLES or (content is None and not calls and not (item.keys() & {"content", "value"})):
        raise _Malformed(
            f"expected a list of messages such as {_EXAMPLE}, with the roles system, user, assistant or tool, "
            f"but found {item!r:.100}."
        )
    role, thought, weight = _ROLES[speaker], _take(fields, *_THOUGHTS) or "", _take(fields, *_WEIGHTS)
    if speaker in ("function_call", "tool_call"):
        content, calls = None, structured(content)
    weight = {"0": 0, "1": 1}.get(weight, weight) if isinstance(weight, str) else weight
    if role == "assistant" and weight not in (None, 0, 1):
        raise _Malformed(f"a turn has the weight {weight!r:.20}. Give 1 to score it, or 0 only to show it.")
    if not isinstance(thought, str) or ((calls or thought) and role != "assistant"):
        raise _Malformed(f"only the assistant has tool calls and thoughts, which are text, but found {item!r:.100}.")
    calls = [] if not calls else calls if isinstance(calls, list) else [calls]
    turn = Turn(role, "", thought, tuple(map(_call, calls)), weight != 0, fields)
    is_data = isinstance(content, dict) or (isinstance(content, list) and not all(map(_is_part, content)))
    if is_data and role == "tool":
        return [replace(turn, content=json.dumps(content, ensure_ascii=False, default=str))]
    if is_data or isinstance(content, list):
        return _with_parts(turn, content if isinstance(content, list) else [content])
    return [replace(turn, content=as_text(content))]


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and (part.get("type") in ("text", "image", "image_url") or part.keys() == {"text"})


def _with_parts(turn: Turn, parts: list[Any]) -> list[Turn]:
    """Content as a list. In Anthropic's form, tools' results are parts of the user's turn."""
    texts, results = [], []
    for part in parts:
        fields = _fields(part) if isinstance(part, dict) else {"text": part}
        kind = fields.get("type", "text")
        if kind in ("text", "input_text", "output_text") and isinstance(fields.get("text"), str):
            texts.append(fields["text"])
        elif kind == "thinking" and isinstance(fields.get("thinking"), str):
            turn = replace(turn, thought=turn.thought + fields["thinking"])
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
    arguments: Any = _take(function, "arguments", "parameters", "input", "args") or {}
    arguments = structured(json.loads(arguments, strict=False) if _is_json_text(arguments) else arguments)
    if not (isinstance(function.get("name"), str) and function["name"] and isinstance(arguments, dict)):
        raise _Malformed(f"a tool call needs a name, and arguments that are a JSON object, but found {item!r:.150}.")
    return Call(function["name"], arguments, as_text(fields.get("id")))


def _is_json_text(value: Any) -> bool:
    """Whether it is a text in JSON's quotes, as arguments are that have been encoded twice."""
    return isinstance(value, str) and value.startswith('"{') and structured(f"[{value}]") != f"[{value}]"


def _tools(value: Any) -> list[Any] | None:
    value = structured(value)
    if not value or (isinstance(value, str) and not value.strip()):
        return None
    tools = [structured(tool) for tool in (value if isinstance(value, list) else [value])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise _Malformed(f"expected the tools as a list of JSON schemas, but found {value!r:.100}.")
    return [_tool(_without_nulls(tool)) for tool in tools]


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "name" not in tool:
        return tool
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value


def _linked(turns: list[Turn]) -> Iterator[Turn]:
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
