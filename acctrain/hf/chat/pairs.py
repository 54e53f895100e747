"""Store a pair as tokens: the beginning that its texts share, the rest of the chosen one, then of the rejected."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash

from acctrain.files.prepared.records import Notes, Record
from acctrain.files.prepared.splits import Example, Split
from acctrain.files.roles.columns import Columns
from acctrain.files.rows import Row
from acctrain.hf.chat.control import Encoding
from acctrain.hf.chat.pair_texts import EQUAL, NO_PROMPT, ChatReader, PairTexts, PlainReader
from acctrain.hf.chat.sequences import Dropped, encode_beginnings, marks_of
from acctrain.hf.lengths import CHARACTERS_A_TOKEN
from acctrain.hf.packing.batches import Collator

# These are the bits of a mark.
_SCORED = 1
_CHOSEN = 2
_REJECTED = 4
_FACTS = np.dtype([("digest", "<u8"), ("length", "<u4")])  # of the tokens, and of the longer text
_SHOWN_CHARACTERS = 300


def sides_of(pair: Example) -> tuple[Example, Example, int]:
    """Return the chosen and the rejected text, and how many tokens they share."""
    chosen, rejected = ((pair.marks & other) == 0 for other in (_REJECTED, _CHOSEN))
    one, other = (Example(pair.ids[own], pair.marks[own] & _SCORED) for own in (chosen, rejected))
    return one, other, int((chosen & rejected).sum())


def padded_size(pair: Example) -> int:
    chosen, rejected, _ = sides_of(pair)
    return 2 * max(len(chosen.ids), len(rejected.ids))


@dataclass(frozen=True)
class PairSplit(Split):
    """A pair split is a dataset of the records that `LanguageModel.pair_encoder` has made."""

    @property
    def follows(self) -> np.ndarray:
        """Return whether each pair has the prompt of the one before."""
        return np.append(False, self.digests[1:] == self.digests[:-1])

    @cached_property
    def facts(self) -> np.ndarray:
        """Return each pair's `digest` of its tokens, and the `length` of its longer text."""
        return np.frombuffer(b"".join(map(self.records.extra, self.rows)), _FACTS)

    @property
    def fingerprint(self) -> str:
        """Return a hash of the tokens alone, so that reference scores outlast a move of the file."""
        return xxhash.xxh3_64_hexdigest(self.facts.tobytes())

    def sides(self, index: int) -> tuple[Example, Example]:
        """Return a pair's chosen and rejected text, each with its prompt."""
        chosen, rejected, _ = sides_of(self[index])
        return chosen, rejected


@dataclass(frozen=True)
class PairCollator(Collator):
    """This collator makes a batch of pairs, whose `parts` says of each marked token where it is in its pair n.

    That is 3n for the beginning that the two answers share, 3n + 1 for the rest of the chosen one, and 3n + 2 for the
    rest of the rejected one.
    """

    causal: bool = True

    def __call__(self, examples: list[Example]) -> dict[str, Any]:
        texts: list[Example] = []
        counts: list[int] = []
        for chosen, rejected, count in map(sides_of, examples):
            rejected.marks[:count] = 0  # Shared tokens have the same probability in both texts.
            counts += map(np.count_nonzero, (chosen.marks[:count], chosen.marks[count:], rejected.marks))
            texts += [chosen, rejected]
        batch = super().__call__(texts)
        parts = torch.from_numpy(np.repeat(np.arange(len(counts)), counts))
        return batch | {"parts": parts, "starts": batch["starts"][::2].clone(), "owners": batch["owners"] // 2}


def encode_pairs(
    rows: list[Row],
    notes: Notes,
    *,
    columns: Columns,
    reader: ChatReader | PlainReader,
    max_length: int,
    whole_answers: bool,
    end_id: int,
) -> Iterator[Record]:
    """Yield a record for each usable row.

    With `whole_answers`, a pair that is too long is dropped, since either answer would lose its end.
    """
    usable: list[tuple[PairTexts, Row]] = []
    for row in rows:
        try:
            usable.append((reader.read(row, columns), row))
        except Dropped as reason:
            notes.lose(str(reason), row.where)

    advice = f"{max_length} tokens (see --recipe.max_length)"
    texts = [side.text for pair, _ in usable for side in pair.sides]
    encoded = iter(encode_beginnings(reader.control, texts, max_length, add_special_tokens=reader.is_plain))
    for pair, row in usable:
        sides = [_marked(next(encoded), side.scored, end_id if reader.is_plain else None) for side in pair.sides]
        is_cut = any(len(side.ids) > max_length for side in sides)
        is_cut = is_cut or any(len(side.text) > CHARACTERS_A_TOKEN * max_length for side in pair.sides)
        try:
            if is_cut and whole_answers:
                raise Dropped(f"with an answer that does not end within {advice}")
            ids, marks, length = _joined(sides, max_length, advice, scores_all=reader.is_plain)
        except Dropped as reason:
            notes.lose(str(reason), row.where)
            continue
        for remark in dict.fromkeys(pair.remarks):
            notes.add("found", remark, row.where)
        if is_cut:
            notes.add("truncated", f"to {advice}", row.where)
        facts = np.array((xxhash.xxh3_64_intdigest(ids.tobytes() + marks.tobytes()), length), _FACTS).tobytes()
        shown = pair.prompt[-1].strip()[-_SHOWN_CHARACTERS:]
        digest = Record.digest_of(pair.prompt)
        copy_key = Record.text_key(*pair.prompt)
        related_key = Record.text_key(pair.question)
        yield Record(ids, marks, digest, text=shown, extra=facts, copy_key=copy_key, related_key=related_key, row=row)


def _marked(encoding: Encoding, spans: list[tuple[int, int]], end_id: int | None) -> Example:
    ids = encoding[0]
    marks = marks_of(spans, encoding[1] or [(0, 0)])[: len(encoding[0])]
    if end_id is not None and ids[-1:] != [end_id]:
        ids = [*ids, end_id]
        marks = np.append(marks, np.uint8(1))
    return Example(np.array(ids, np.int32), marks)


def _joined(
    sides: list[Example], max_length: int, advice: str, *, scores_all: bool
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return a pair's ids, its marks and its longer text's length. With `scores_all`, all that differs is scored."""
    chosen, rejected = sides
    size = min(len(chosen.ids), len(rejected.ids))
    differs = chosen.ids[:size] != rejected.ids[:size]
    if not scores_all:
        differs |= chosen.marks[:size] != rejected.marks[:size]
    shared = int(differs.argmax()) if differs.any() else size
    if not shared:
        raise Dropped(NO_PROMPT)
    rests = [(side.marks | scores_all)[shared:max_length] for side in sides]
    if not any(marks.any() for marks in rests):
        if not any(side.marks[:max_length].any() for side in sides):
            raise Dropped(f"whose prompt alone fills {advice}")
        is_cut = max(len(side.ids) for side in sides) > max_length
        raise Dropped(f"{EQUAL} within {advice}" if is_cut else f"{EQUAL} in tokens")
    ids = np.concatenate([chosen.ids[:shared], *(side.ids[shared:max_length] for side in sides)])
    marks = np.concatenate([chosen.marks[:shared], rests[0] | _CHOSEN, rests[1] | _REJECTED])
    return ids, marks, shared + max(map(len, rests))
