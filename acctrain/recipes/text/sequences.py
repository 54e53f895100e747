"""Conversations and plain text become a language model's examples."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from acctrain import UsageError
from acctrain.files import Table
from acctrain.recipes.common.cache import Notes, Record, digest_of, in_chunks
from acctrain.recipes.text.batches import Example
from acctrain.recipes.text.chat import TEMPLATE_ADVICE, Chat, TemplateRefuses
from acctrain.recipes.text.columns import Columns
from acctrain.recipes.text.control import ControlTokens
from acctrain.recipes.text.conversation import Conversation, Turn, read_conversation
from acctrain.recipes.text.scoring import Exchanges, Scorer, Unverified

# A tokenizer needs about 100 bytes for each character, so a long document goes to it in pieces that end with a line.
_PIECE = re.compile(r".{1,100000}(?:[^\n]{0,10000}\n)?", re.DOTALL)
_STAYS_TEXT = "whose text spells a control token, which stays text (--recipe.control_tokens true makes it the token)"
_NULLS = "with a null among a tool call's arguments, left out like Parquet's padding (arguments as a JSON text keep it)"


class Dropped(Exception):
    """A row that cannot be used. The message goes on from "Dropped 3 rows"."""


def escaped(conversation: Conversation, control: ControlTokens) -> Conversation:
    def escape(turn: Turn) -> Turn:
        calls = tuple(replace(call, arguments=control.escape(call.arguments)) for call in turn.calls)
        return replace(turn, content=control.escape(turn.content), thought=control.escape(turn.thought), calls=calls)

    return Conversation(tuple(map(escape, conversation.turns)), control.escape(conversation.tools))


def rendered(
    conversation: Conversation, scorer: Scorer, where: str, *, control_tokens: bool
) -> tuple[list[Exchanges], list[str]]:
    """Its examples, and what there is to say about them."""
    safe = conversation if control_tokens else escaped(conversation, scorer.chat.control)
    try:
        examples, remarks = scorer.examples(safe)
    except TemplateRefuses as error:
        raise UsageError(f"{where}: {error}. {TEMPLATE_ADVICE}") from None
    except Unverified:
        raise Dropped("whose answer the chat template alters, or mixes with other turns") from None
    if not examples:
        raise Dropped("without a response that is to be scored")
    if any(call.had_nulls for turn in conversation.turns for call in turn.calls):
        remarks.add(_NULLS)
    return examples, sorted(remarks) + [_STAYS_TEXT] * (safe != conversation)


def encode_chats(
    table: Table, columns: Columns, notes: Notes, chat: Chat, max_length: int, *, control_tokens: bool
) -> Iterator[list[Record]]:
    scorer, advice = Scorer(chat), f"{max_length} tokens (see --recipe.max_length)"

    def usable() -> Iterator[tuple[list[Exchanges], Conversation, str]]:
        for row in table.rows():
            notes["rows"] += 1
            conversation = chat.adapted(read_conversation(row, columns))
            speakers = speakers_of(conversation)
            if "assistant" not in speakers or all(speaker == "assistant" for speaker in speakers):
                notes.add("dropped", f"without a {'prompt' if 'assistant' in speakers else 'response'}", row.where)
                continue
            try:
                examples, remarks = rendered(conversation, scorer, row.where, control_tokens=control_tokens)
            except Dropped as reason:
                notes.add("dropped", str(reason), row.where)
                continue
            for remark in remarks:
                notes.add("found", remark, row.where)
            yield examples, conversation, row.where

    for chunk in in_chunks(usable(), lambda item: sum(len(example.text) for example in item[0])):
        encoded = iter(chat.control.encode([example.text for examples, _, _ in chunk for example in examples]))
        records = []
        for examples, conversation, where in chunk:
            own: list[Record] = []
            cut = False
            for example, (ids, offsets) in zip(examples, encoded, strict=False):
                marks = marks_of(example.scored, offsets[:max_length])
                cut = cut or len(ids) > max_length
                if marks.any():
                    end = marks.nonzero()[0][-1] + 1  # What follows the last scored token cannot affect the loss.
                    said = [(turn.role, turn.content) for turn in conversation.turns[: example.turns]]
                    own.append(Record(ids[:end], marks[:end], digest_of(said), follows=bool(own)))
            if not own:
                notes.add("dropped", f"whose prompt alone fills {advice}", where)
            elif cut:
                notes.add("truncated", f"to {advice}", where)
            records += own
        yield records


def speakers_of(conversation: Conversation) -> list[str]:
    """The roles that say something. A system turn does not make up for a blank question."""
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


def prepared_document(text: str, control: ControlTokens, control_tokens: bool | None) -> tuple[str, str]:
    """The text to tokenise, and what there is to say about it.

    A document that starts or ends with a control token, or has one alone on a line, was written with them on purpose.
    """
    if control_tokens or not control.pattern.search(text):
        return text, ""
    name = control.pattern.pattern
    if control_tokens is None and re.search(rf"\A\s*(?:{name})|(?:{name})\s*\Z|^(?:{name})\r?$", text, re.MULTILINE):
        return text, "written with control tokens, which count as such (--recipe.control_tokens false makes them text)"
    return control.escape(text), _STAYS_TEXT


def encode_documents(
    table: Table, columns: Columns, notes: Notes, tokenizer: Any, max_length: int, *, control_tokens: bool | None
) -> Iterator[list[Record]]:
    """Nothing is truncated: a long document becomes windows, each starting on the last token of the one before."""
    control = ControlTokens(tokenizer)

    def pieces() -> Iterator[tuple[str, bool]]:
        if table.plain_text:
            documents = ((text, table.name) for text in table.documents())
        else:
            documents = ((columns["text"].text(row), row.where) for row in table.rows())
        for text, where in documents:
            notes["rows"] += 1
            if not text.strip():
                notes.add("dropped", "with a blank text", where)
                continue
            text, remark = prepared_document(text, control, control_tokens)
            if remark:
                notes.add("found", remark, where)
            for piece in _PIECE.finditer(text):
                yield piece[0], piece.end() == len(text)

    for chunk in in_chunks(pieces(), lambda item: len(item[0])):
        records = []
        encoded = control.encode([text for text, _ in chunk], add_special_tokens=True)
        for (_, last), (ids, _) in zip(chunk, encoded, strict=True):
            if last and ids[-1:] != [tokenizer.eos_token_id]:
                ids.append(tokenizer.eos_token_id)
            for start in range(0, len(ids) - 1, max_length - 1):
                window = ids[start : start + max_length]
                records.append(Record(window, np.arange(len(window)).clip(max=1).astype(np.uint8), digest_of(window)))
        yield records


def show_scored(example: Example, tokenizer: Any) -> str:
    """The example's text, with the scored tokens between double brackets."""
    runs = groupby(zip(example.ids.tolist(), example.marks, strict=True), key=lambda pair: pair[1])
    texts = ((scored, tokenizer.decode([token for token, _ in run])) for scored, run in runs)
    return "".join(f"[[{text}]]" if scored else text for scored, text in texts)
