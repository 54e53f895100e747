"""Rows of labelled texts become a classifier's examples."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from acctrain.files.prepared.records import Notes, Record
from acctrain.files.roles.columns import Columns
from acctrain.files.rows import Row
from acctrain.hf.lengths import CHARACTERS_A_TOKEN, POSITIONS_FOLLOW_PADDING
from acctrain.hf.packing.batches import Collator
from acctrain.hf.packing.families import packs_for_classifying

_CHARACTERS_SHOWN = 500


class Tokens(NamedTuple):
    """These are the tokens of a text or a pair, and whether it was cut."""

    ids: list[int]
    types: list[int]
    is_truncated: bool


def texts_of(row: Row, columns: Columns) -> tuple[str, ...]:
    """Return the row's one or two texts, or nothing if they are blank."""
    texts = tuple(columns[role].text(row) for role in ("text", "pair") if role in columns)
    return texts if any(map(str.strip, texts)) else ()


def tokenize(
    tokenizer: Any, texts: Sequence[tuple[str, ...]], max_length: int, *, both_ends: bool = False
) -> list[Tokens]:
    """Tokenise each text or pair. One that is too long loses its end or, with `both_ends`, its middle."""
    most = CHARACTERS_A_TOKEN * max_length
    short = [tuple(text if len(text) <= 2 * most else f"{text[:most]} {text[-most:]}" for text in own) for own in texts]
    backend = plain_backend(tokenizer)
    encodings = backend.encode_batch_fast([own if len(own) > 1 else own[0] for own in short])
    usual_end = "start" if tokenizer.truncation_side == "right" else "end"
    kept_end = "both" if both_ends else usual_end
    return [
        Tokens(encoding.ids, encoding.type_ids, own != whole)
        if len(encoding) <= max_length
        else _truncated(encoding, max_length, kept_end)
        for encoding, own, whole in zip(encodings, short, texts, strict=True)
    ]


def plain_backend(tokenizer: Any) -> Any:
    """Return the tokenizer's fast core, without the padding and truncation that its file or its last call has set."""
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    return backend


def _truncated(encoding: Any, max_length: int, kept_end: str) -> Tokens:
    """Cut an encoding down. The tokenizer's own truncation builds every pair of the windows that it cuts off."""
    texts = [np.flatnonzero(np.equal(encoding.sequence_ids, text)) for text in range(encoding.n_sequences)]
    is_kept = np.ones(len(encoding), bool)
    room = max_length - len(encoding) + sum(map(len, texts))
    # As with longest_first, the shorter text takes at most half of the room, and the longer one the rest.
    for left, places in zip(range(len(texts), 0, -1), sorted(texts, key=len), strict=True):
        share = min(len(places), room // left)
        tail = {"start": 0, "both": share // 2, "end": share}[kept_end]
        is_kept[places[share - tail : len(places) - tail]] = False
        room -= share
    return Tokens(np.array(encoding.ids)[is_kept].tolist(), np.array(encoding.type_ids)[is_kept].tolist(), True)


def encode_labelled(
    rows: list[Row], notes: Notes, *, columns: Columns, tokenizer: Any, max_length: int, both_ends: bool
) -> Iterator[Record]:
    usable = []
    for row in rows:
        texts = texts_of(row, columns)
        label = columns["label"].label(row)
        if texts and label.strip():
            usable.append((texts, label, row))
        else:
            notes.lose_unlabelled(row, label, has_text=bool(texts))
    encoded = tokenize(tokenizer, [texts for texts, _, _ in usable], max_length, both_ends=both_ends)
    kept = f"{max_length} tokens"
    if both_ends:
        kept += ", half from each end, where truncation=True keeps only the start"
    for (texts, label, row), (ids, types, truncated) in zip(usable, encoded, strict=True):
        if truncated:
            notes.add("truncated", f"to {kept} (see --recipe.max_length)", row.where)
        shown = " | ".join(texts)[:_CHARACTERS_SHOWN]
        yield Record(ids, types, Record.digest_of(texts), label, shown, copy_key=Record.pair_key(*texts), row=row)


def classifier_collator(config: Any, tokenizer: Any) -> Collator:
    return Collator(
        packed=packs_for_classifying(config),
        pad_id=tokenizer.pad_token_id,
        token_types="token_type_ids" in tokenizer.model_input_names
        and config.model_type not in ("distilbert", "modernbert"),
        positions_follow_padding=config.model_type in POSITIONS_FOLLOW_PADDING,
        # XLNet pools the last column. Every other head pools the first, or finds the last real token.
        pad_left=getattr(config, "summary_type", None) == "last",
    )
