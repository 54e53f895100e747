"""Make a record of each source with each of its targets."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from acctrain.files import Notes, Record, Row, Split
from acctrain.hf import TextToTextModel
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.examples import distinct_rows
from acctrain.recipes.common.lists import texts_in
from acctrain.recipes.seq2seq.columns import source_of

_CHARACTERS_SHOWN = 1000
_MOST_UNKNOWN = 0.25  # of a source's tokens


def encode(rows: list[Row], notes: Notes, *, columns: Columns, model: TextToTextModel) -> Iterator[Record]:
    usable = []
    for row in rows:
        source = source_of(columns["source"], row)
        targets = [text.strip() for text in texts_in(columns["target"], row)]
        if source and targets:
            usable.append((row, source, targets))
        else:
            notes.lose(f"with a blank {'target' if source else 'source'}", row.where)
    sources = model.tokenize_sources([source for _, source, _ in usable])
    tokens = iter(model.tokenize_targets([target for _, _, targets in usable for target in targets]))
    room = model.max_target_length - len(model.prompt)
    unwritable = set(model.tokenizer.all_special_ids)
    for (row, source, targets), (ids, is_cut) in zip(usable, sources, strict=True):
        written = [(target, next(tokens)) for target in targets]
        if any(len(own) > room for _, own in written):
            notes.lose(f"whose target has more than the model's {room:,} tokens", row.where)
            continue
        if is_cut:
            notes.add(
                "truncated", f"to the source's first {model.max_length} tokens (see --recipe.max_length)", row.where
            )
        if not all(unwritable.isdisjoint(own[:-1]) for _, own in written):
            _note_unspelt(notes, f"whose target has characters that {model.name} cannot write", row)
        elif ids.count(model.tokenizer.unk_token_id) > max(_MOST_UNKNOWN * len(ids), 1):
            _note_unspelt(notes, f"whose source is largely in characters that {model.name} cannot read", row)
        for target, own in written:
            marks = np.repeat([0, 1], [len(ids), len(own)])
            shown = source[:_CHARACTERS_SHOWN]
            yield Record(
                ids + own, marks, Record.digest_of(source), target, shown, copy_key=Record.text_key(source), row=row
            )


def _note_unspelt(notes: Notes, reason: str, row: Row) -> None:
    """Count a row as lost, and yet keep it, since an evaluation without it would flatter the model."""
    for fate in ("found", "lost"):
        notes.add(fate, f"{reason} (a multilingual or byte-level model can)", row.where)


def by_source(split: Split) -> tuple[Split, list[list[str]]]:
    """Return the first example of each distinct source, and all the targets that the split has for that source.

    The longest come first, so that a batch needs little padding.
    """
    targets = defaultdict[int, list[str]](list)
    for digest, row in zip(split.digests.tolist(), split.rows, strict=True):
        targets[digest].append(split.records.label(row))
    firsts = distinct_rows(split)
    distinct = firsts.where(np.argsort(-split.records.lengths[firsts.rows], kind="stable"))
    return distinct, [targets[digest] for digest in distinct.digests.tolist()]
