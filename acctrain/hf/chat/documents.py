"""Plain text becomes a language model's examples. Nothing is truncated: a long document becomes windows."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from acctrain.files.prepared.encoding import Encoder
from acctrain.files.prepared.records import Notes, Record
from acctrain.files.roles.columns import Columns
from acctrain.files.rows import Row
from acctrain.files.table import Piece, Table, pieces_of
from acctrain.hf.chat.control import STAYS_TEXT, ControlTokens

_MEANT = "written with control tokens, which count as such (--recipe.control_tokens false makes them text)"


class _Passage(NamedTuple):
    """A passage is a piece of a document, with what is known of the whole."""

    piece: Piece
    where: str
    is_blank: bool
    remark: str
    row: Row | None = None
    document_key: int = 0


def prepared_document(text: str, control: ControlTokens, control_tokens: bool | None) -> tuple[str, str]:
    """Return the text to tokenise, and what there is to say about it."""
    remark = _remark([Piece(text, True, True)], control, control_tokens)
    return control.escape(text) if remark == STAYS_TEXT else text, remark


def document_encoder(
    table: Table, columns: Columns, tokenizer: Any, max_length: int, *, control_tokens: bool | None
) -> Encoder:
    control = ControlTokens(tokenizer)

    def passages_of_files() -> Iterator[_Passage]:
        for path in table.files:
            is_blank = not any(piece.text.strip() for piece in table.pieces(path))
            remark = _remark(table.pieces(path), control, control_tokens)
            yield from (_Passage(piece, str(path), is_blank, remark) for piece in table.pieces(path))

    def passages_of_rows(rows: list[Row]) -> Iterator[_Passage]:
        for row in rows:
            text = columns["text"].text(row)
            remark = _remark([Piece(text, True, True)], control, control_tokens)
            key = Record.text_key(text)
            for piece in pieces_of(io.StringIO(text, newline="")):
                yield _Passage(piece, row.where, not text.strip(), remark, row, key)

    def encode(passages: Iterable[_Passage], notes: Notes) -> Iterator[Record]:
        notes["rows"] = 0
        for chunk in Encoder.in_chunks(_noted(passages, notes), lambda passage: len(passage.piece.text)):
            texts = [control.escape(one.piece.text) if one.remark == STAYS_TEXT else one.piece.text for one in chunk]
            for passage, (ids, _) in zip(chunk, control.encode(texts, add_special_tokens=True), strict=True):
                if passage.piece.is_last and ids[-1:] != [tokenizer.eos_token_id]:
                    ids.append(tokenizer.eos_token_id)
                yield from _windows(passage, ids, max_length)

    if table.plain_text:
        return Encoder(encode, passages_of_files)
    return Encoder(lambda rows, notes: encode(passages_of_rows(rows), notes))


def _remark(pieces: Iterable[Piece], control: ControlTokens, control_tokens: bool | None) -> str:
    """Say what becomes of the control tokens that a document spells, if it has any.

    One that starts or ends with a control token, or has one alone on a line, was written with them on purpose.
    """
    remark = ""
    name = control.pattern.pattern
    for text, is_first, is_last in () if control_tokens else pieces:
        if control.pattern.search(text):
            places = [rf"^(?:{name})\r?$"]
            if is_first:
                places.append(rf"\A\s*(?:{name})")
            if is_last:
                places.append(rf"(?:{name})\s*\Z")
            if control_tokens is None and re.search("|".join(places), text, re.MULTILINE):
                return _MEANT
            remark = STAYS_TEXT
    return remark


def _noted(passages: Iterable[_Passage], notes: Notes) -> Iterator[_Passage]:
    """Count each document at its first piece, and leave out the blank ones."""
    for passage in passages:
        if passage.piece.is_first:
            notes["rows"] += 1
            if passage.is_blank:  # Published corpora have an empty row for each empty line.
                notes.leave_out("with a blank text", passage.where)
            elif passage.remark:
                notes.add("found", passage.remark, passage.where)
        if not passage.is_blank:
            yield passage


def _windows(passage: _Passage, ids: list[int], max_length: int) -> Iterator[Record]:
    """Yield windows that each start on the last token of the one before."""
    is_whole = passage.piece.is_first and passage.piece.is_last and len(ids) <= max_length
    for start in range(0, len(ids) - 1, max_length - 1):
        window = ids[start : start + max_length]
        marks = np.arange(len(window)).clip(max=1).astype(np.uint8)
        digest = Record.digest_of(window)
        copy_key = (is_whole and passage.document_key) or Record.digest_of(passage.document_key, digest)
        yield Record(window, marks, digest, copy_key=copy_key, related_key=passage.document_key, row=passage.row)
