"""Render with a model's chat template, and find out what it does from conversations of stand-in texts."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache
from itertools import product, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken
from transformers import AutoTokenizer

from acctrain import UsageError
from acctrain.files.roles.conversation import Call, Conversation, Message
from acctrain.hf.chat.control import ControlTokens, alternatives
from acctrain.hf.loading import load

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
"""This serves a model without a template. It is exported with the tokenizer, so that inference sees the same text."""
TEMPLATE_ADVICE = "--recipe.chat_template can replace the template."

_WRAPPED = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.DOTALL)
_CLOCK = re.compile(r"""strftime_now\(\s*(?:format\s*=\s*)?(['"])(?P<format>.*?)\1\s*\)""")
STAND_IN = re.compile(r"Zq[a-z]+\d*qZ")


class TemplateRefuses(Exception):
    """This error means that the chat template cannot render a conversation, or leaves out what has to be learnt."""


class Style(NamedTuple):
    """A style is the form in which a template takes its messages."""

    parts: bool = False  # content as a list of parts
    arguments_as_text: bool = False
    blank_as_none: bool = False  # the content beside a tool call


class Ending(NamedTuple):
    """An ending is what a template writes after an answer or a tool call."""

    closing: str  # after the turn's own text, up to the token that the model stops with
    trailer: str  # what the template puts behind that, where the conversation ends
    added: str = ""  # the end of `closing` that the template writes only once another turn follows


class Template(NamedTuple):
    """This is a chat template that the user has given in place of the model's."""

    text: Any  # or a dict of texts by name
    tokens: list[AddedToken] | None = None  # the added tokens of the model that it is borrowed from


def stand_in(name: str, number: int | str = "") -> str:
    return f"Zq{name}{number}qZ"


def stand_in_call(number: int) -> Call:
    return Call(stand_in("call", number), {"key": stand_in("argument", number)}, f"call{number:05}")


def stand_in_tools() -> list[Any]:
    parameters = {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A key."}},
        "required": ["key"],
    }
    return [
        {"type": "function", "function": {"name": stand_in("tool"), "description": "A tool.", "parameters": parameters}}
    ]


def read_template(source: str) -> Template:
    """Read a template from its own text, from a file that holds one, or from a model that has one."""
    if "{%" in source or "{{" in source:
        return Template(source)
    tokens = None
    if (path := Path(source).expanduser()).is_file():
        try:
            text = path.read_text(encoding="utf-8-sig")
            template = json.loads(text).get("chat_template") if path.suffix.lower() == ".json" else text
        except (OSError, ValueError, AttributeError) as error:
            raise UsageError(f"Cannot read the chat template {source}: {error}.") from None
    elif path.suffix.lower() in (".jinja", ".j2", ".jinja2", ".json", ".txt"):
        raise UsageError(f"There is no file {source}. Check the path that --recipe.chat_template gives.")
    else:
        lender = load(AutoTokenizer, source)
        template = lender.chat_template
        tokens = [token for _, token in sorted(lender.added_tokens_decoder.items())]
    if not isinstance(template, str | dict) or not template:
        raise UsageError(f"{source} has no chat template. Give --recipe.chat_template a Jinja file, or a chat model.")
    return Template(template, tokens)


class Chat:
    """A chat is a tokenizer's template, with what has been found out about it."""

    def __init__(self, tokenizer: Any, date: str | None = None) -> None:
        """Probe the template. `date` is what it takes for today's, in place of the clock's."""
        self.tokenizer = tokenizer
        self._date = date
        added = alternatives(token for token in tokenizer.get_added_vocab() if len(token.strip()) > 1)
        self._added = re.compile(added)
        self._units = re.compile(rf"{added}|<[^<>\s]+>|\w+|.", re.DOTALL)
        self.ending = cache(self._ending)
        user = Message("user", stand_in("user"))
        answer = Message("assistant", stand_in("answer"))
        self.style, frame = self._find_style(user, answer)
        self.control = ControlTokens(tokenizer, frame=frame)
        self._source = str(tokenizer.chat_template)
        self.has_think_tags = "</think>" in self._source
        self._has_own_thoughts = False
        with suppress(TemplateRefuses):
            thinking = self.render(Conversation((user, replace(answer, thought=stand_in("thought")))))
            self._has_own_thoughts = stand_in("thought") in thinking and not self.has_think_tags

    def adapted(self, conversation: Conversation) -> Conversation:
        """Return the conversation with what a file spells for one family of models in this template's form."""

        def adapt(turn: Message) -> Message:
            if turn.role == "developer" and "developer" not in self._source:
                return replace(turn, role="system")
            if (
                turn.role == "tool"
                and "<tool_response>" in self._source
                and (found := _WRAPPED.fullmatch(turn.content))
            ):
                return replace(turn, content=found[1].strip())
            if self._has_own_thoughts and (parts := turn.thought_and_answer)[0]:
                return replace(turn, thought=parts[0], content=parts[1])
            return turn

        return replace(conversation, turns=tuple(map(adapt, conversation.turns)))

    def render(self, conversation: Conversation, *, prompt: bool = False) -> str:
        messages = [self._message(turn) for turn in conversation.turns]
        try:
            template = _dated(self.tokenizer.get_chat_template(tools=conversation.tools), self._date)
            return self.tokenizer.apply_chat_template(
                messages, conversation.tools, chat_template=template, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is code, and may fail in any way
            raise TemplateRefuses(f"the chat template refuses this conversation: {str(error).rstrip('.')}") from None

    def shared(self, one: str, other: str) -> str:
        """Return what two texts both start with, in whole words and tokens."""
        pairs = zip(self._units.findall(one), self._units.findall(other), strict=False)
        return "".join(unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    def markers(self, text: str) -> list[str]:
        """Return the added tokens in a text."""
        return self._added.findall(text)

    def stop_tokens(self) -> list[str]:
        """Return the tokens that training teaches the model to end a turn with."""
        markers = self.markers(self.ending(False).closing) or [self.tokenizer.eos_token]
        with suppress(TemplateRefuses):
            markers += [name for name in self.markers(self.ending(True).closing)[-1:] if name in self.control.names]
        return markers

    def _ending(self, calls: bool) -> Ending:
        """Return how an answer ends, or a tool call."""
        last, going_on = self._tails(calls)
        if calls:
            plain = self.ending(False)
            closing = last.removesuffix(plain.trailer) if last.endswith(plain.closing + plain.trailer) else last
            has_end_token = not plain.added
        else:
            first = self.control.pattern.search(last)
            if first and re.search(r"\w", self._added.sub("", last[first.end() :])):
                closing = last[: first.end()]  # the rest opens another turn, asked for or not
            else:  # without an end-of-text token that only the last turn has
                both = self.shared(last, going_on)
                closing = both if self._has_control_token(both) else last
            has_end_token = self._has_control_token(closing)
        closing = closing.rstrip()
        # Where nothing closes a turn, as with GLM, the model stops by opening the next.
        opening = re.match(rf"\s*(?:{self.control.pattern.pattern})", going_on.removeprefix(closing))
        added = opening[0] if opening and not has_end_token else ""
        return Ending(closing + added, last[len(closing) :], added)

    def _tails(self, calls: bool) -> tuple[str, str]:
        """Return what follows the assistant's own text: at the end of a conversation, and before a reply."""
        own = stand_in("answer")
        reply = Message("user", stand_in("next"))
        said = Message("assistant", own)
        tools = None
        if calls:
            call = stand_in_call(0)
            tools = stand_in_tools()
            said = Message("assistant", calls=(call,))
            own = call.arguments["key"]
            reply = replace(reply, role="tool", extras={"tool_call_id": call.id, "name": call.name})
        conversation = Conversation((Message("user", stand_in("user")), said, reply), tools)
        going_on = ""
        finished = self.render(conversation.before(2))
        if own not in finished:
            raise TemplateRefuses("the chat template leaves out a tool call, so the model would not learn it")
        with suppress(TemplateRefuses):
            going_on = STAND_IN.split(self.render(conversation, prompt=True).rpartition(own)[2])[0]
        return finished.rpartition(own)[2], going_on

    def _has_control_token(self, text: str) -> bool:
        return bool(self.control.pattern.search(text))

    def _find_style(self, user: Message, answer: Message) -> tuple[Style, str]:
        """Return the style that the template takes, and the text of a plain exchange."""
        problem: object = "it leaves the user's text or the answer out"
        for parts in (False, True):
            self.style = Style(parts)
            try:
                frame = self.render(Conversation((user, answer))) + self.render(Conversation((user,)), prompt=True)
            except TemplateRefuses as error:
                problem = problem if parts else error
                continue
            if user.content in frame and answer.content in frame and "'text'" not in frame:
                break
        else:
            raise UsageError(f"A question and its answer cannot be rendered: {problem}. {TEMPLATE_ADVICE}")
        call = stand_in_call(0)
        for as_text, as_none in product((False, True), repeat=2):
            self.style = Style(parts, as_text, as_none)
            with suppress(TemplateRefuses):
                text = self.render(Conversation((user, replace(answer, content="", calls=(call,))), stand_in_tools()))
                if call.name in text and call.arguments["key"] in text and repr(call.arguments) not in text:
                    return self.style, frame
        return Style(parts), frame

    def _message(self, turn: Message) -> dict[str, Any]:
        content: Any = [{"type": "text", "text": turn.content}] if self.style.parts else turn.content
        message = turn.extras | {"role": turn.role, "content": content}
        if turn.thought:  # templates differ in the name
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.thought)
        if turn.calls:
            message["content"] = None if self.style.blank_as_none and not turn.content else content
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": self._arguments(call)}}
                for call in turn.calls
            ]
        return message

    def _arguments(self, call: Call) -> Any:
        return json.dumps(call.arguments, ensure_ascii=False) if self.style.arguments_as_text else call.arguments


@cache
def _dated(template: str, date: str | None) -> str:
    """Write a date in the place of each call to the clock. transformers lets no function of ours into a template."""
    if date is None:
        return template
    return _CLOCK.sub(lambda call: json.dumps(datetime.fromisoformat(date).strftime(call["format"])), template)


def stop_ids(model: Any, tokenizer: Any, chat: Chat | None) -> list[int]:
    """Return the ids that end generation: the model's own, and those that training puts at the end of a response."""
    taught = tokenizer.convert_tokens_to_ids(chat.stop_tokens() if chat else [tokenizer.eos_token])
    own = model.generation_config.eos_token_id
    return list(dict.fromkeys([*([own] if isinstance(own, int) else own or []), *taught]))
