"""Conversations and plain text become a language model's examples."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from acctrain.files import Table
from acctrain.recipes.text.batches import Example
from acctrain.recipes.text.cache import Notes, Record, digest_of, in_chunks
from acctrain.recipes.text.chat import Chat, Messages, messages_of, says_something
from acctrain.recipes.text.columns import Columns

# A tokenizer needs about 100 bytes for each character, so a long document goes to it in pieces that end with a line.
_PIECE = re.compile(r".{1,100000}(?:[^\n]{0,10000}\n)?", re.DOTALL)


def encode_chats(table: Table, columns: Columns, notes: Notes, chat: Chat, max_length: int) -> Iterator[list[Record]]:
    def usable() -> Iterator[tuple[str, Messages, str]]:
        for row in table.rows():
            notes["rows"] += 1
            messages = messages_of(row, columns)
            speakers = [message["role"] for message in messages if says_something(message)]
            if "assistant" not in speakers:
                notes.add("dropped", "without a response", row.where)
            elif all(speaker == "assistant" for speaker in speakers):
                notes.add("dropped", "without a prompt", row.where)
            else:
                yield chat.text(messages, row.where), messages, row.where

    advice = f"{max_length} tokens (see --recipe.max_length)"
    for chunk in in_chunks(usable(), lambda item: len(item[0])):
        texts = [text for text, _, _ in chunk]
        encoded = chat.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        records = []
        for (text, messages, where), ids, offsets in zip(
            chunk, encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            marks = chat.scored(messages, text, offsets[:max_length], where)
            if not marks.any():
                notes.add("dropped", f"whose prompt alone fills {advice}", where)
                continue
            if len(ids) > max_length and text[offsets[max_length - 1][1] :].strip():
                notes.add("truncated", f"to {advice}", where)
            end = marks.nonzero()[0][-1] + 1  # What follows the last scored token cannot affect the loss.
            said = [(message["role"], message["content"]) for message in messages]
            records.append(Record(ids[:end], marks[:end], digest_of(said)))
        yield records


def encode_documents(
    table: Table, columns: Columns, notes: Notes, tokenizer: Any, max_length: int
) -> Iterator[list[Record]]:
    """Nothing is truncated: a long document becomes windows, each starting on the last token of the one before."""

    def pieces() -> Iterator[tuple[str, bool]]:
        if table.plain_text:
            documents = ((text, table.name) for text in table.documents())
        else:
            documents = ((row.text(columns["text"]), row.where) for row in table.rows())
        for text, where in documents:
            notes["rows"] += 1
            if not text.strip():
                notes.add("dropped", "with a blank text", where)
                continue
            for piece in _PIECE.finditer(text):
                yield piece[0], piece.end() == len(text)

    for chunk in in_chunks(pieces(), lambda item: len(item[0])):
        records = []
        encoded = tokenizer([text for text, _ in chunk], verbose=False)["input_ids"]
        for (_, last), ids in zip(chunk, encoded, strict=True):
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
