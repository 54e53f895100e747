"""Conversations become a language model's examples."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np

from acctrain import UsageError
from acctrain.files.prepared.encoding import Encoder
from acctrain.files.prepared.records import Notes, Record
from acctrain.files.prepared.splits import Example
from acctrain.files.roles.columns import Columns
from acctrain.files.roles.conversation import Conversation, Message, read_conversation
from acctrain.files.roles.verdicts import is_marked_bad
from acctrain.files.rows import Row
from acctrain.hf.chat.control import STAYS_TEXT, ControlTokens, Encoding
from acctrain.hf.chat.scoring import Exchanges, Scorer, Unverified
from acctrain.hf.chat.template import PLAIN_TEMPLATE, TEMPLATE_ADVICE, Chat, TemplateRefuses
from acctrain.hf.lengths import CHARACTERS_A_TOKEN

_NOTHING_SCORED = "without a response that is to be scored"
_FEW_ANSWERS = 16  # A conversation with no more is rendered whole, however long it is.


class Dropped(Exception):
    """This error means that a row cannot be used. Its message goes on from "Dropped 3 rows"."""


class _Rendered(NamedTuple):
    """This is a row whose conversation has been rendered, and not yet tokenised."""

    row: Row
    conversation: Conversation
    examples: list[Exchanges]
    is_cut: bool


def escaped(conversation: Conversation, control: ControlTokens) -> Conversation:
    def escape(turn: Message) -> Message:
        calls = tuple(replace(call, arguments=control.escape(call.arguments)) for call in turn.calls)
        return replace(turn, content=control.escape(turn.content), thought=control.escape(turn.thought), calls=calls)

    return Conversation(tuple(map(escape, conversation.turns)), control.escape(conversation.tools))


def render_prompt(conversation: Conversation, chat: Chat, *, control_tokens: bool | None) -> str:
    """Return the text after which the model writes a conversation's next answer."""
    conversation = chat.adapted(conversation)
    return chat.render(conversation if control_tokens else escaped(conversation, chat.control), prompt=True)


def without_bad_answers(rows: list[Row], columns: Columns, notes: Notes) -> Iterator[Row]:
    """Yield the rows, but for those whose label marks their answer as bad. Those are noted."""
    for row in rows:
        if is_marked_bad(row, columns):
            name = columns["label"].name
            notes.leave_out(f"whose answer {name!r} marks as bad (see --recipe.label_column)", row.where)
        else:
            yield row


def rendered(
    conversation: Conversation, scorer: Scorer, where: str, *, control_tokens: bool
) -> tuple[list[Exchanges], list[str]]:
    """Return a conversation's examples, and what there is to say about them."""
    safe = conversation if control_tokens else escaped(conversation, scorer.chat.control)
    try:
        examples, remarks = scorer.examples(safe)
    except TemplateRefuses as error:
        raise UsageError(f"{where}: {error}. {TEMPLATE_ADVICE}") from None
    except Unverified:
        raise Dropped("whose answer the chat template alters, or mixes with other turns") from None
    if not examples:
        raise Dropped(_NOTHING_SCORED)
    if safe != conversation:
        return examples, [*sorted(remarks), STAYS_TEXT]
    return examples, sorted(remarks)


class ChatEncoder:
    """This turns rows into examples.

    With `whole_answers`, one that is too long is cut after an answer, and never in one.
    """

    def __init__(
        self, columns: Columns, chat: Chat, max_length: int, *, whole_answers: bool, control_tokens: bool
    ) -> None:
        self._columns = columns
        self._chat = chat
        self._scorer = Scorer(chat)
        self._max_length = max_length
        self._whole_answers = whole_answers
        self._control_tokens = control_tokens
        self._limit = f"{max_length} tokens (see --recipe.max_length)"

    def __call__(self, rows: list[Row], notes: Notes) -> Iterator[Record]:
        for chunk in Encoder.in_chunks(
            self._usable(rows, notes), lambda one: sum(len(own.text) for own in one.examples)
        ):
            texts = [example.text for one in chunk for example in one.examples]
            encodings = iter(encode_beginnings(self._chat.control, texts, self._max_length))
            for one in chunk:
                yield from self._records(one, [next(encodings) for _ in one.examples], notes)

    def _usable(self, rows: list[Row], notes: Notes) -> Iterator[_Rendered]:
        for row in without_bad_answers(rows, self._columns, notes):
            whole = self._chat.adapted(read_conversation(row, self._columns))
            speakers = speakers_of(whole)
            if "assistant" not in speakers or all(speaker == "assistant" for speaker in speakers):
                notes.lose(f"without a {'prompt' if 'assistant' in speakers else 'response'}", row.where)
                continue
            if not any(turn.role == "assistant" and turn.scored for turn in whole.turns):
                notes.leave_out(_NOTHING_SCORED, row.where)
                continue
            conversation = self._first_turns(whole) if self._whole_answers else whole
            try:
                examples, remarks = rendered(conversation, self._scorer, row.where, control_tokens=self._control_tokens)
            except Dropped as reason:
                notes.lose(str(reason), row.where)
                continue
            for remark in remarks:
                notes.add("found", remark, row.where)
            yield _Rendered(row, conversation, examples, conversation is not whole)

    def _first_turns(self, conversation: Conversation) -> Conversation:
        """Leave out the answers that would begin beyond the limit. Each costs a rendering of all that is before it."""
        turns = conversation.turns
        answers = [number for number, turn in enumerate(turns) if number and turn.role == "assistant" and turn.scored]

        def begins_too_late(answer: int) -> bool:
            with suppress(TemplateRefuses):
                prompt = self._chat.render(conversation.before(answer), prompt=True)
                ((_, offsets),) = encode_beginnings(self._chat.control, [prompt], self._max_length)
                return len(offsets) >= self._max_length or len(prompt) > CHARACTERS_A_TOKEN * self._max_length
            return False

        if len(answers) <= _FEW_ANSWERS:
            return conversation
        late = bisect_left(answers, True, 1, min(len(answers), self._max_length), key=begins_too_late)
        return conversation if late == len(answers) else conversation.before(answers[late])

    def _records(self, one: _Rendered, encodings: list[Encoding], notes: Notes) -> list[Record]:
        records: list[Record] = []
        is_cut = one.is_cut
        turns = one.conversation.turns
        for example, (ids, offsets) in zip(one.examples, encodings, strict=True):
            reach = reach_of(example.text, offsets, self._max_length)
            whole = [(start, stop) for start, stop in example.scored if stop <= reach]
            is_cut = is_cut or whole != example.scored
            marks = marks_of(whole if self._whole_answers else example.scored, offsets[: self._max_length])
            if marks.any():
                end = marks.nonzero()[0][-1] + 1  # What follows the last scored token cannot affect the loss.
                said = [(turn.role, turn.content) for turn in turns[: example.turns]]
                records.append(
                    Record(ids[:end], marks[:end], Record.digest_of(said), follows=bool(records), row=one.row)
                )
        if not records:
            problem = "whose first answer does not end within" if self._whole_answers else "whose prompt alone fills"
            notes.lose(f"{problem} {self._limit}", one.row.where)
            return []
        if is_cut:
            kept = f"the turns that fit in {self._limit}" if self._whole_answers else self._limit
            notes.add("truncated", f"to {kept}", one.row.where)
        opening = [
            turn.content for turn in takewhile(lambda turn: turn.role != "assistant", turns) if turn.role == "user"
        ]
        everything = [text for turn in turns for text in (turn.content, *(str(call.arguments) for call in turn.calls))]
        records[0] = records[0]._replace(copy_key=Record.text_key(*everything), related_key=Record.text_key(*opening))
        return records


def encode_conversation(conversation: Conversation, tokenizer: Any) -> tuple[list[int], np.ndarray]:
    """Return the tokens of a whole conversation, and a mark on those that the assistant says."""
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    if tokenizer.eos_token is None:  # BERT has other names for its first and its last token.
        tokenizer.bos_token = tokenizer.cls_token
        tokenizer.eos_token = tokenizer.sep_token
    scorer = _scorer(tokenizer, str(tokenizer.chat_template))
    conversation = scorer.chat.adapted(conversation)
    examples: list[Exchanges] = []
    with suppress(Dropped):
        examples, _ = rendered(conversation, scorer, "The conversation", control_tokens=False)
    text = scorer.chat.render(escaped(conversation, scorer.chat.control))
    ((ids, offsets),) = scorer.chat.control.encode([text])
    spans = [span for example in examples if text.startswith(example.text) for span in example.scored]
    return ids, marks_of(spans, offsets)


@lru_cache(maxsize=4)
def _scorer(tokenizer: Any, _template: str) -> Scorer:
    return Scorer(Chat(tokenizer))


def encode_beginnings(
    control: ControlTokens, texts: list[str], tokens: int, *, add_special_tokens: bool = False
) -> list[Encoding]:
    """Encode no more of each text than so many tokens can hold."""
    return control.encode(
        [text[: CHARACTERS_A_TOKEN * tokens] for text in texts], add_special_tokens=add_special_tokens
    )


def reach_of(text: str, offsets: list[tuple[int, int]], tokens: int) -> int:
    """Return how many characters of a text its first tokens hold whole, given the offsets of `encode_beginnings`."""
    return offsets[tokens][0] if len(offsets) > tokens else min(len(text), CHARACTERS_A_TOKEN * tokens)


def speakers_of(conversation: Conversation) -> list[str]:
    """Return the roles that say something. A system turn does not make up for a blank question."""
    roles = [turn.role for turn in conversation.turns if turn.says_something]
    is_blank = "user" not in roles and any(turn.role == "user" for turn in conversation.turns)
    return [role for role in roles if role == "assistant" or not is_blank]


def marks_of(spans: list[tuple[int, int]], offsets: list[tuple[int, int]]) -> np.ndarray:
    begins, ends = np.array(offsets).T
    marks = np.zeros(len(offsets), np.uint8)
    for start, stop in spans:
        marks[(ends > start) & (begins < stop)] = 1
    marks[0] = 0  # Nothing predicts the first token.
    return marks


def show_scored(example: Example, tokenizer: Any) -> str:
    """Return the example's text, with the scored tokens between double brackets."""
    runs = groupby(zip(example.ids.tolist(), example.marks, strict=True), key=lambda pair: pair[1])
    texts = ((scored, tokenizer.decode([token for token, _ in run])) for scored, run in runs)
    return "".join(f"[[{text}]]" if scored else text for scored, text in texts)
