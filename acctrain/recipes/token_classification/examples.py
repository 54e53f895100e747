"""Annotated texts become cached windows, and those become batches with a target for each token."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from acctrain.files import Example, Notes, Record, Records, Split
from acctrain.hf import Collator
from acctrain.recipes.token_classification.reading import Annotated
from acctrain.recipes.token_classification.tags import Entity, tag_names
from acctrain.recipes.token_classification.windows import TokenizedText, tokenize, windows_of

UNSCORED = -1


def encode(texts: list[Annotated], notes: Notes, tokenizer: Any, max_length: int) -> Iterator[Record]:
    """Yield a record for each window. Its targets number the labels of its own text, which its `label` lists."""
    for annotated, tokens in zip(texts, tokenize(tokenizer, [one.text for one in texts]), strict=True):
        text = annotated.text.text
        row = annotated.row
        if not len(tokens.words) and not annotated.entities:
            notes.lose("in which the tokenizer finds no word", row.where)
            continue
        labels = [*dict.fromkeys(entity.label for entity in annotated.entities)]
        targets = _targets(annotated, tokens, {label: number for number, label in enumerate(labels)}, notes)
        shared = Record([], [], Record.digest_of(text), json.dumps(labels), copy_key=Record.text_key(text), row=row)
        for number, (example, scored, shift, words) in enumerate(windows_of(tokens, max_length)):
            own = np.full(len(example.ids), UNSCORED, np.int32)
            own[scored.start + shift : scored.stop + shift] = targets[scored]
            shown = "" if number else json.dumps([text, annotated.entities])
            extra = own.tobytes() + words.tobytes()
            yield shared._replace(ids=example.ids, marks=example.marks, text=shown, follows=number > 0, extra=extra)


def labels_in(records: Records) -> list[str]:
    """Return a file's labels, in the order in which they first occur."""
    return [*dict.fromkeys(label for cell in records.labels()[0] for label in json.loads(cell))]


def _targets(annotated: Annotated, tokens: TokenizedText, numbers: dict[str, int], notes: Notes) -> np.ndarray:
    """Return each token's target.

    An entity's first token has its B, and all others its I, so that a word's pieces agree wherever they are read.
    """
    targets = np.zeros(len(tokens.starts), np.int32)
    firsts, starts, ends = tokens.words.T.tolist()
    by_start = dict(zip(starts, firsts, strict=True))
    word_ends = set(ends)
    problems: dict[str, Entity] = {}
    unfit = [entity for entity in annotated.entities if entity.start not in by_start or entity.end not in word_ends]
    for entity in sorted({*annotated.entities} - {*unfit}, key=lambda entity: (entity.start - entity.end, entity)):
        own = targets[by_start[entity.start] : bisect_left(tokens.starts, entity.end)]
        if own.any():
            problems.setdefault("that overlap. The longest is learnt, and the others count as missed", entity)
        else:
            own[:] = 2 * numbers[entity.label] + 2
            own[0] -= 1
    for entity in unfit:
        how = "inside a word or a token, or on what the tokenizer drops. They are not learnt, and count as missed"
        problems.setdefault(f"that start or end {how}", entity)
        first = bisect_right(ends, entity.start)
        last = bisect_left(starts, entity.end)
        if first < last:
            own = targets[firsts[first] : bisect_left(tokens.starts, ends[last - 1])]
            own[own == 0] = UNSCORED
    for problem, (start, end, label) in problems.items():
        quoted = f"{label} {annotated.text.text[start:end]!r:.40} at {start}"
        notes.add("found", f"with entities {problem}", f"{annotated.row.where} ({quoted})")
    if 2 * len(unfit) > len(annotated.entities):
        notes.add(
            "lost", "whose entities mostly start or end inside a word, so check their offsets", annotated.row.where
        )
    return targets


def words_of(records: Records, row: int) -> np.ndarray:
    """Return a record's words, as `Window.words` has them."""
    return np.frombuffer(records.extra(row), np.int32)[records.lengths[row] :].reshape(-1, 3)


def text_of(records: Records, row: int) -> tuple[str, list[Entity]]:
    """Return a text and its entities, given the row of its first window."""
    text, entities = json.loads(records.text(row))
    return text, [Entity(*entity) for entity in entities]


class Tagged(NamedTuple):
    """This is a window's tokens, with a target for each."""

    ids: np.ndarray
    marks: np.ndarray
    targets: np.ndarray


@dataclass(frozen=True)
class Windows:
    """This is a map-style dataset of tagged windows."""

    split: Split
    outputs: dict[str, int]
    """This gives the model's output for each tag that it has."""

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> Tagged:
        ids, marks, _ = self.split[index]
        records = self.split.records
        row = self.split.rows[index]
        outputs = [self.outputs.get(name, UNSCORED) for name in tag_names(json.loads(records.label(row)))]
        return Tagged(ids, marks, np.array([*outputs, UNSCORED])[np.frombuffer(records.extra(row), np.int32, len(ids))])


@dataclass(frozen=True)
class TagCollator:
    """This collator adds `targets` for the flattened inputs, and `places`, each example's indices into those."""

    inputs: Collator

    only_lays_out = True

    def __call__(self, examples: list[Any]) -> dict[str, Any]:
        batch = self.inputs([Example(example.ids, example.marks) for example in examples])
        lengths = torch.tensor([len(example.ids) for example in examples])
        within = torch.arange(int(lengths.max()))
        places = batch["starts"][:, None] + within.minimum(lengths[:, None] - 1)
        laid_out = {"inputs": batch["inputs"], "starts": batch["starts"], "places": places}
        if isinstance(examples[0], Tagged):
            laid_out["targets"] = targets = torch.full_like(batch["owners"], UNSCORED)
            own = np.concatenate([example.targets for example in examples])
            targets[places[within < lengths[:, None]]] = torch.from_numpy(own)
        return laid_out
