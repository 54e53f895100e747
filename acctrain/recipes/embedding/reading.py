"""Rows become records, one for each text. A pair's positive and its negatives follow its anchor.

The anchor of a graded pair has the grade as its label.
"""

import heapq
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from acctrain import UsageError
from acctrain.files import Encoder, Notes, Record, Row, Table, parse_list
from acctrain.hf import TextModel
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.lists import texts_in
from acctrain.recipes.common.pairs import grade, verdict

_MOST_MEASURED = 64
_CHARACTERS_SHOWN = 500


class _Text(NamedTuple):
    """This is one text of a row, with the fields of its record."""

    row: Row
    text: str
    follows: bool = False
    label: str = ""
    copy_key: int = 0
    related_key: int = 0


def has_longer_texts(table: Table, columns: Columns, model: TextModel, prompts: tuple[str, str]) -> bool:
    """Return whether any of the table's longest texts has more tokens than the model's `max_length`."""
    fields = [columns[role] for role in columns if role != "label"]
    prompt = max(prompts, key=len)
    with Table.quietly():
        texts = (
            text[: model.max_characters]
            for row in table.rows()
            for field in fields
            if len(str(field.value(row))) > model.max_length // 4
            for text in field.all_texts(row)
        )
        longest = heapq.nlargest(_MOST_MEASURED, texts, key=lambda text: len(text.encode()))
    return any(one.is_truncated for one in model.tokenize([(prompt + text,) for text in longest]))


class Reader:
    """A reader turns rows into records.

    `prompts` are for anchors and labelled texts, and for what follows an anchor.
    """

    def __init__(
        self,
        table: Table,
        columns: Columns,
        model: TextModel,
        max_negatives: int,
        prompts: tuple[str, str],
    ) -> None:
        self._columns = columns
        self._model = model
        self._max_negatives = max_negatives
        self._prompts = prompts
        self._ignores_case = model.tokenizer.tokenize("Some Text") == model.tokenizer.tokenize("some text")
        is_judged = {"anchor", "label"} <= columns.keys()
        self._is_graded = is_judged and _has_grades(table, columns)
        self._judged = self._judged_wrong(table) if is_judged and not self._is_graded else {}

    def __call__(self, rows: list[Row], notes: Notes) -> Iterator[Record]:
        if "anchor" not in self._columns:
            texts = _labelled(rows, self._columns, notes)
        else:
            texts = _graded(rows, self._columns, notes) if self._is_graded else self._pairs(rows, notes)
        noted: Row | None = None
        for chunk in Encoder.in_chunks(texts, lambda one: len(one.text)):
            prompted = [(self._prompts[one.follows] + one.text,) for one in chunk]
            for one, (ids, types, is_cut) in zip(chunk, self._model.tokenize(prompted), strict=True):
                if is_cut and one.row is not noted:
                    noted = one.row
                    notes.add(
                        "truncated", f"to {self._model.max_length} tokens a text (see --recipe.max_length)", noted.where
                    )
                yield Record(
                    ids,
                    types,
                    self._identity(one.text),
                    label=one.label,
                    text=one.text[:_CHARACTERS_SHOWN],
                    follows=one.follows,
                    copy_key=one.copy_key,
                    related_key=one.related_key,
                    row=one.row,
                )

    def _identity(self, text: str) -> int:
        text = unicodedata.normalize("NFC", " ".join(text.split()))
        return Record.digest_of(text.lower() if self._ignores_case else text)

    def _pairs(self, rows: list[Row], notes: Notes) -> Iterator[_Text]:
        columns = self._columns
        most = self._max_negatives
        for row in rows:
            anchor, positives, matches = _read_pair(row, columns)
            if not anchor.strip() or not positives or matches is None:
                lacking = "anchor" if not anchor.strip() else "label" if positives else "positive"
                notes.lose(f"with a blank {lacking}", row.where)
                continue
            wrong = self._judged.get(self._identity(anchor)) if self._judged else None
            if not matches:
                if wrong is None:
                    notes.leave_out("whose pair is no match, and whose anchor has none in any row", row.where)
                continue
            negatives = [*(columns["negative"].value(row) if "negative" in columns else ()), *(wrong or ())]
            if len(negatives) > most:
                notes.add("truncated", f"to {most} negatives (see --recipe.max_negatives)", row.where)
            for positive in positives:
                yield from _pair(row, anchor, positive)
                yield from (_Text(row, text, follows=True) for text in negatives[:most])

    def _judged_wrong(self, table: Table) -> dict[int, list[str]]:
        """Return, for each anchor that has a match, the texts that rows with a label of 0 pair it with."""
        wrong: dict[int, list[str]] = {}
        matched = set()
        with Table.quietly():
            for row in table.rows():
                anchor, others, matches = _read_pair(row, self._columns)
                identity = self._identity(anchor)
                kept = wrong.setdefault(identity, [])
                if matches and others:
                    matched.add(identity)
                elif matches is False and len(kept) <= self._max_negatives:  # one too many shows that some are left out
                    kept += others
        return {identity: wrong[identity] for identity in matched}


def _read_pair(row: Row, columns: Columns) -> tuple[str, list[str], bool | None]:
    """Return the anchor, the texts that it is paired with, and whether they match it, or None for a blank label."""
    anchor = columns["anchor"].text(row)
    others = texts_in(columns["positive"], row)
    if "label" not in columns:
        return anchor, others, True
    return anchor, others, verdict(_label(row, columns))


def _label(row: Row, columns: Columns) -> str:
    """Return the cell with a pair's verdict or grade, which may be blank."""
    cell = columns["label"].text(row).strip()
    if cell and grade(cell) is None:
        raise UsageError(
            f"{row.where}, column {columns['label'].name!r}: expected 1 for a pair that belongs together, 0 for one "
            f"that does not, or a grade such as 3.5, but found {cell!r:.40}. Turn the labels into numbers, or add "
            "--recipe.label_column none if every pair belongs together."
        )
    return cell


def _pair(row: Row, anchor: str, positive: str, label: str = "") -> Iterator[_Text]:
    copy_key = Record.pair_key(anchor, positive)
    yield _Text(row, anchor, label=label, copy_key=copy_key, related_key=Record.text_key(anchor))
    yield _Text(row, positive, follows=True, related_key=Record.text_key(positive))


def _has_grades(table: Table, columns: Columns) -> bool:
    """Return whether any pair's label is a number other than 1 and 0."""
    with Table.quietly():
        graded = next((row for row in table.rows() if (cell := _label(row, columns)) and verdict(cell) is None), None)
    if graded and "negative" in columns:
        raise UsageError(
            f"{graded.where} has a grade, and the negatives have none. Add --recipe.negative_column none to learn the "
            "grades, or --recipe.label_column none if every positive belongs to its anchor."
        )
    return graded is not None


def _graded(rows: list[Row], columns: Columns, notes: Notes) -> Iterator[_Text]:
    for row in rows:
        anchor = columns["anchor"].text(row)
        others = texts_in(columns["positive"], row)
        value = grade(_label(row, columns))
        if not anchor.strip() or not others or value is None:
            notes.lose(
                f"with a blank {'anchor' if not anchor.strip() else 'label' if others else 'positive'}", row.where
            )
            continue
        for other in others:
            yield from _pair(row, anchor, other, repr(value))


def _labelled(rows: list[Row], columns: Columns, notes: Notes) -> Iterator[_Text]:
    for row in rows:
        text = columns["text"].text(row)
        label = columns["label"].label(row)
        if (labels := parse_list(label)) is not None:
            if len(labels) > 1:
                raise UsageError(
                    f"{row.where} has {len(labels)} labels, and this recipe takes one for each text. Keep one, or "
                    "give pairs of texts that belong together."
                )
            label = "".join(labels)
        if text.strip() and label.strip():
            yield _Text(row, text, label=label, copy_key=Record.text_key(text))
        else:
            notes.lose_unlabelled(row, label, has_text=bool(text.strip()))
