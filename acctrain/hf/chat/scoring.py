"""Find which text of a conversation is scored, under any chat template and with no need for generation marks.

Each answer is learnt behind the very prompt that the template gives at inference. Answers whose prompts continue one
another share an example. Where a template rewrites earlier turns, they do not, and each exchange is an example.

A twin of the conversation, with a stand-in for each text, shows the template's own part. Twins of one shape are the
same, so each is rendered once.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from acctrain.config.recording import texts_in
from acctrain.files.roles.conversation import Conversation, Message
from acctrain.hf.chat.template import STAND_IN, Chat, TemplateRefuses, stand_in, stand_in_call, stand_in_tools


class Unverified(Exception):
    """This error means that what the template made of a conversation's own texts is not what it should be."""


@dataclass
class Exchanges:
    """This is the text of one example, with the spans of it that are scored."""

    text: str
    turns: int  # of the conversation that it covers
    scored: list[tuple[int, int]] = field(default_factory=list)


class _Shape(NamedTuple):
    """A shape says which parts a turn has, without their texts."""

    role: str
    has_answer: bool
    thought: str  # "inline", "apart" or ""
    calls: int


class _Frame(NamedTuple):
    """A frame is the template's own text around one answer."""

    header: str  # from the last text before it up to where the model takes over
    prefill: str  # what the prompt adds to that, and a finished turn lacks
    own: str  # the completion, with stand-ins
    unseen: tuple[str, ...]


class Scorer:
    """A scorer renders conversations with a chat template, and finds the assistant's text in them."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._frame = lru_cache(4096)(self._find_frame)

    def examples(self, conversation: Conversation) -> tuple[list[Exchanges], set[str]]:
        """Return the examples in the conversation's order, and what there is to say about them."""
        examples: list[Exchanges] = []
        remarks: set[str] = set()
        turns = conversation.turns
        shapes = tuple(map(_shape, conversation.turns))
        for number, turn in reversed([*enumerate(turns)]):
            if not (turn.role == "assistant" and turn.scored and turn.says_something):
                continue
            try:
                frame = self._frame(shapes[: number + 1], bool(conversation.tools)) if number else None
            except TemplateRefuses:
                if any(earlier.role == "user" for earlier in turns[:number]):
                    raise
                frame = None
            if frame is None:
                remarks.add("whose assistant speaks first, in a turn that is shown and not scored")
                continue
            remarks.update(f"whose {what} the chat template leaves out" for what in frame.unseen)
            prompt, completion = self._exchange(conversation.before(number + 1), frame, remarks)
            self._verify(turns[:number], turn, completion, frame)
            text = prompt + completion
            if (example := next((other for other in examples[::-1] if other.text.startswith(text)), None)) is None:
                if not self.chat.markers(self.chat.ending(False).closing):  # the model needs some token to stop with
                    text += self.chat.tokenizer.eos_token
                example = Exchanges(text, number + 1)
                examples.append(example)
            example.scored.insert(0, (len(prompt), len(text)))
        return examples[::-1], remarks

    def opening(self) -> str:
        """Return what the model writes before a plain answer, such as the name of a channel."""
        shapes = _Shape("user", True, "", 0), _Shape("assistant", True, "", 0)
        return STAND_IN.split(self._frame(shapes, False).own)[0]

    def _exchange(self, conversation: Conversation, frame: _Frame, remarks: set[str]) -> tuple[str, str]:
        """Return the prompt for a conversation's last turn, and what the model is to write."""
        turn = conversation.turns[-1]
        prompt = self.chat.render(conversation.before(-1), prompt=True)
        finished = self.chat.render(conversation)
        if not prompt.endswith(frame.header + frame.prefill):
            raise Unverified
        bare = prompt.removesuffix(frame.prefill)
        if finished.startswith(prompt) and not frame.prefill.isspace():
            bare = prompt
        thought, answer = turn.thought_and_answer
        start = len(bare) if finished.startswith(bare) else _after_header(finished, frame.header, answer)
        completion = self._closed(finished[start:], turn)
        if thought and _squeezed(thought) in _squeezed(completion):
            return bare, completion

        # DeepSeek's templates take the thought out of every finished turn, and the model still has to write one.
        if thought and self.chat.has_think_tags and "</think>" not in frame.header + frame.prefill + completion:
            written = f"{thought}\n</think>\n\n{completion.lstrip()}"
            return (prompt, written) if prompt.rstrip().endswith("<think>") else (bare, f"<think>\n{written}")
        if thought:
            remarks.add("whose thoughts the chat template leaves out")
        # A prompt may write an empty thought for the model. One that only opens a thought does not fit a plain answer.
        skips_thinking = len(re.findall(r"<[^<>]+>", frame.prefill)) > 1 or frame.prefill.startswith("</")
        return (prompt if skips_thinking else bare), completion

    def _closed(self, completion: str, turn: Message) -> str:
        """Return a completion up to the token that the model stops with."""
        ending = self.chat.ending(bool(turn.calls))
        return completion.removesuffix(ending.trailer).rstrip() + ending.added

    def _verify(self, earlier: tuple[Message, ...], turn: Message, completion: str, frame: _Frame) -> None:
        """Check that all that the assistant says is scored, and nothing that anybody else does."""
        rest = _squeezed(completion)
        (thought, answer) = turn.thought_and_answer
        if "</think>" in answer and answer not in completion:  # the template took a mention of it for a thought's end
            raise Unverified
        called = [text for call in turn.calls for text in (call.name, *texts_in(call.arguments))]
        for text in (answer, *called):
            if not any(_squeezed(spelling) in rest for spelling in _spellings(text)):
                raise Unverified
        own = [
            _squeezed(spelling) for text in (turn.content, thought, *called, frame.own) for spelling in _spellings(text)
        ]
        if len(rest) <= sum(len(_squeezed(text)) for text in (answer, STAND_IN.sub("", frame.own))):
            return  # there is no room for anything else
        own += [_squeezed(json.dumps([call.arguments, call.id])) for call in turn.calls]
        for other in earlier:
            text = _squeezed(other.content)
            if other.role != "assistant" and len(text) > 11 and text in rest and not any(text in mine for mine in own):
                raise Unverified

    def _find_frame(self, shapes: tuple[_Shape, ...], has_tools: bool) -> _Frame:
        twin = Conversation(tuple(_twins(shapes)), stand_in_tools() if has_tools else None)
        prompt = self.chat.render(twin.before(-1), prompt=True)
        finished = self.chat.render(twin)
        turn = twin.turns[-1]
        last = len(shapes) - 1
        needed = {text: "a tool call" for call in turn.calls for text in (call.name, call.arguments["key"])}
        needed |= {stand_in("answer", last): "an answer"} if shapes[-1].has_answer else {}
        before = STAND_IN.findall(prompt)
        if not before:
            raise TemplateRefuses("the chat template leaves the prompt out")

        asked = prompt.rpartition(before[-1])[2]
        if finished.startswith(prompt[: len(prompt) - len(asked)]):
            answered = finished[len(prompt) - len(asked) :]
        else:
            answered = finished.partition(before[-1])[2]
        header = self.chat.shared(asked, answered)
        own = answered[len(header) :]
        for text, what in needed.items():
            if text not in own:
                raise TemplateRefuses(f"the chat template leaves out {what}, so the model would not learn it")
        mine = {*needed, stand_in("thought", last)}
        said = {stand_in("answer", number) for number, shape in enumerate(shapes) if shape.role == "assistant"}
        if not (header or before[-1] in said) or {*STAND_IN.findall(own)} - mine:  # one token could span both
            raise TemplateRefuses("the chat template mixes an answer with other turns, so it cannot be scored alone")

        unseen = ["tools"] if has_tools and stand_in("tool") not in prompt else []
        since = max((number + 1 for number, shape in enumerate(shapes[:-1]) if shape.role == "assistant"), default=0)
        for number, shape in enumerate(shapes[:-1]):
            if shape.has_answer and stand_in("answer", number) not in prompt:
                if shape.role in ("system", "developer"):
                    unseen.append(f"{shape.role} turn")
                elif number >= since:
                    raise TemplateRefuses(f"the chat template leaves out the {shape.role} turn before an answer")
        return _Frame(header, asked[len(header) :], self._closed(own, turn), tuple(unseen))


def _shape(turn: Message) -> _Shape:
    thought, answer = turn.thought_and_answer
    return _Shape(turn.role, bool(answer), "apart" if turn.thought else "inline" if thought else "", len(turn.calls))


def _twins(shapes: tuple[_Shape, ...]) -> Iterator[Message]:
    waiting: list[Any] = []
    for number, shape in enumerate(shapes):
        turn = Message(shape.role, stand_in("answer", number) if shape.has_answer else "")
        if shape.thought == "inline":
            turn = replace(turn, content=f"<think>\n{stand_in('thought', number)}\n</think>\n\n{turn.content}")
        elif shape.thought:
            turn = replace(turn, thought=stand_in("thought", number))
        if shape.calls:
            waiting = [stand_in_call(100 * number + place) for place in range(shape.calls)]
            turn = replace(turn, calls=tuple(waiting))
        elif shape.role == "tool" and waiting:
            call = waiting.pop(0)
            turn = replace(turn, extras={"tool_call_id": call.id, "name": call.name})
        yield turn


def _after_header(finished: str, header: str, answer: str) -> int:
    """Return where the last turn starts, in a text whose earlier turns differ from the prompt's."""
    at = len(finished)
    while header and (at := finished.rfind(header, 0, at + len(header) - 1)) >= 0:
        if _squeezed(answer) in _squeezed(finished[at + len(header) :]):
            return at + len(header)
    raise Unverified


def _spellings(text: str) -> list[str]:
    return [text, json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1], repr(text)[1:-1]]


def _squeezed(text: str) -> str:
    """Return a text without its white space, which templates trim and add as they like."""
    return "".join(text.split())
