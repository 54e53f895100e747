"""Rows become records: one for the query, and then one for each of its passages, with the grade as its label."""

from collections.abc import Iterator

import numpy as np

from acctrain import UsageError
from acctrain.files import Notes, Record, Records, Row, Table, parse_list, parse_literal
from acctrain.hf import TextModel
from acctrain.recipes.common.aliases import Columns, Given
from acctrain.recipes.common.lists import items_in
from acctrain.recipes.common.pairs import find_pairs, grade

SIDES = ("query", "passage")
RIGHT = "inf"
WRONG = "-inf"
"""A passage that is right or wrong by its column has the highest or the lowest grade, whatever the file's scale."""


def find_columns(table: Table, given: Given) -> Columns:
    """Find the columns of pairs. MS MARCO has its passages and their labels as two lists in one object."""
    cells = (parse_literal(row.values[column]) for column in table.matching(["passages"]) for row in table.sample[:1])
    if given["passage"] is None and any(isinstance(cell, dict) and "is_selected" in cell for cell in cells):
        given = {**given, "passage": "passages.passage_text", "label": given["label"] or "passages.is_selected"}
    return find_pairs(table, given, SIDES)


def encode(rows: list[Row], notes: Notes, *, columns: Columns, model: TextModel) -> Iterator[Record]:
    """Yield each text with its own tokens, by which negatives are mined. A pair is tokenised when it is used."""
    for row in rows:
        query = columns["query"].text(row)
        passages = _passages(row, columns)
        if not query.strip() or not passages:
            notes.lose(f"with a blank {'passage or label' if query.strip() else 'query'}", row.where)
            continue
        texts = [query, *(text for text, _ in passages)]
        asked, *answers = (tokens.ids for tokens in model.tokenize([(text,) for text in texts]))
        longest = texts[1 + max(range(len(answers)), key=lambda place: len(answers[place]))]
        if (
            len(asked) + max(map(len, answers)) >= model.max_length
            and model.tokenize([(query, longest)])[0].is_truncated
        ):
            notes.add("truncated", f"to {model.max_length} tokens (see --recipe.max_length)", row.where)
        key = Record.text_key(query)
        yield Record(asked, [], _identity(query), text=query, copy_key=key, related_key=key, row=row)
        for ids, (text, label) in zip(answers, passages, strict=True):
            related = Record.text_key(text) if float(label) > 0 else 0
            yield Record(ids, [], _identity(text), label, text, follows=True, related_key=related, row=row)


def query_groups(records: Records) -> np.ndarray:
    """Join the queries that share a right passage, or are one another's, unless that chains most of the file."""
    groups = records.groups()
    return groups if 2 * np.bincount(groups).max() <= len(groups) else records.groups(np.zeros(len(records), np.uint64))


def _identity(text: str) -> int:
    return Record.digest_of(text.split())


def _passages(row: Row, columns: Columns) -> list[tuple[str, str]]:
    """Return a row's passages that are not blank, each with its grade."""
    texts = items_in(columns["passage"], row)
    labels = [RIGHT] * len(texts)
    if "label" in columns:
        cell = columns["label"].label(row)
        cells = parse_list(cell)
        if cells is not None and len(cells) != len(texts):
            raise UsageError(f"{row.where} has {len(texts)} passages and {len(cells)} labels. Give each passage one.")
        labels = [_label(one, row, columns) for one in ([cell] * len(texts) if cells is None else cells)]
    judged = [(text, label) for text, label in zip(texts, labels, strict=True) if text.strip() and label]
    return judged + [(text, WRONG) for text in (columns["negative"].value(row) if "negative" in columns else ())]


def _label(cell: str, row: Row, columns: Columns) -> str:
    value = grade(cell)
    if value is None and cell.strip():
        raise UsageError(
            f"{row.where}, column {columns['label'].name!r}: expected 1 for a right passage, 0 for a wrong one, or a "
            f"grade such as 2, but found {cell!r:.40}. Turn the labels into numbers, or add --recipe.label_column none "
            "if every passage is right."
        )
    return "" if value is None else repr(value)
