"""Rows become prompts that a model is to answer, each with its reference answer and the row's other values."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from acctrain import UsageError
from acctrain.files.literals import parse_literal
from acctrain.files.prepared.records import Notes, Record
from acctrain.files.roles.columns import Columns
from acctrain.files.roles.conversation import Conversation, Message, read_conversation
from acctrain.files.rows import Row, as_text
from acctrain.hf.chat.control import ControlTokens
from acctrain.hf.chat.documents import prepared_document
from acctrain.hf.chat.sequences import encode_beginnings, reach_of, render_prompt, speakers_of, without_bad_answers
from acctrain.hf.chat.template import TEMPLATE_ADVICE, Chat, TemplateRefuses


@dataclass(frozen=True)
class PromptEncoder:
    """This turns rows into prompts. A record's `label` is its reference answer, or empty.

    Its `extra` is a JSON object with the `prompt`, as a text or as messages, the `place` of its row, and the row's
    `columns` by name.
    """

    names: list[str]
    """These are the names of the table's columns."""
    columns: Columns
    control: ControlTokens
    chat: Chat | None
    """Without a chat, the model continues the prompt's text as it is."""
    max_length: int
    control_tokens: bool | None

    def __call__(self, rows: list[Row], notes: Notes) -> Iterator[Record]:
        for row in without_bad_answers(rows, self.columns, notes):
            conversation, reference = self._read(row)
            if not speakers_of(conversation):
                notes.lose("without a prompt", row.where)
                continue
            text = self._rendered(conversation, row)
            ((ids, offsets),) = encode_beginnings(
                self.control, [text], self.max_length, add_special_tokens=not self.chat
            )
            if len(ids) >= self.max_length or reach_of(text, offsets, self.max_length) < len(text):
                notes.lose(f"whose prompt alone fills {self.max_length} tokens (see --recipe.max_length)", row.where)
                continue
            yield self._record(row, conversation, reference, ids)

    def _read(self, row: Row) -> tuple[Conversation, str]:
        """Return what the model is shown, and the reference. That may be the last turn of the conversation."""
        shown = {role: field for role, field in self.columns.items() if role != "response"}
        conversation = read_conversation(row, shown)
        reference = ""
        while conversation.turns and conversation.turns[-1].role == "assistant":
            reference = reference or conversation.turns[-1].thought_and_answer[1]
            conversation = conversation.before(-1)
        if "response" in self.columns:
            reference = _text_of(self.columns["response"].value(row))
        return conversation, reference

    def _rendered(self, conversation: Conversation, row: Row) -> str:
        if self.chat is None:
            if len(conversation.turns) > 1:
                raise UsageError(
                    f"{row.where} has several turns, which need a template. Leave out --recipe.chat_template."
                )
            return prepared_document(conversation.turns[0].content, self.control, self.control_tokens)[0]
        try:
            return render_prompt(conversation, self.chat, control_tokens=self.control_tokens)
        except TemplateRefuses as error:
            raise UsageError(f"{row.where}: {error}. {TEMPLATE_ADVICE}") from None

    def _record(self, row: Row, conversation: Conversation, reference: str, ids: list[int]) -> Record:
        turns = conversation.turns
        question = turns[-1].content
        is_text = "prompt" in self.columns and not _is_messages(self.columns["prompt"].value(row))
        extra = {
            "prompt": question if is_text else [_as_message(turn) for turn in turns],
            "place": row.where,
            "columns": dict(zip(self.names, row.values, strict=True)),
        }
        return Record(
            ids,
            np.zeros(len(ids), np.uint8),
            Record.digest_of([(turn.role, turn.content) for turn in turns]),
            label=reference,
            text=question,
            extra=json.dumps(extra, default=str).encode(),
            copy_key=Record.text_key(*(turn.content for turn in turns)),
            row=row,
        )


def _is_messages(value: Any) -> bool:
    items = parse_literal(value)
    return isinstance(items, list) and bool(items) and all(isinstance(item, dict) for item in items)


def _text_of(value: Any) -> str:
    """Return a reference answer as text. Of messages, it is the last one's."""
    if _is_messages(value) and isinstance(content := parse_literal(value)[-1].get("content"), str):
        return content
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else as_text(value)


def _as_message(turn: Message) -> dict[str, Any]:
    calls = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in turn.calls]
    return {"role": turn.role, "content": turn.content} | ({"tool_calls": calls} if calls else {})
