"""Find which columns hold pairs, their negatives and their verdicts, or texts and their labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from typing import Any

from acctrain import UsageError
from acctrain.files import (
    CLASSIFICATION_SCHEMA,
    Field,
    Row,
    Table,
    as_text,
    normalize_name,
    parse_bool,
    parse_literal,
    parse_number,
)
from acctrain.recipes.common.aliases import Columns, Given

# Of each role's lists, the first with a name that the table has counts.
USUAL = {
    "anchor": (
        ("anchor",),
        ("query", "question"),
        ("sentence1", "text1", "question1", "text_a", "sentence_a", "sent0", "premise"),
    ),
    "positive": (
        ("positive", "positives", "pos"),
        ("passage", "document", "answer", "context", "response"),
        ("sentence2", "text2", "question2", "text_b", "sentence_b", "sent1", "hypothesis", "text_pair"),
        ("text", "sentence"),
    ),
    "label": (
        ("label", "labels"),
        ("score", "similarity", "relevance", "relevant", "is_duplicate", "duplicate", "match", "rating", "gold_label"),
    ),
}
KNOWN = (*chain(*USUAL["anchor"], *USUAL["positive"], *USUAL["label"]), "negative", *CLASSIFICATION_SCHEMA.names)
_NEGATIVE = re.compile(r"(hard)?neg(ative)?s?(passage|document|doc|text|answer)?s?\d*")
_OF_SCORES = re.compile(r"score|label|similar|relevan|related|grade|rating|stars")
_OF_IDS = re.compile(r"^$|^unnamed|((?<!val)id|idx|index)$")
_MATCHING = ("y", "duplicate", "equivalent", "relevant")
_NOT_MATCHING = ("n", "notduplicate", "notequivalent", "notrelevant", "irrelevant")
# These may as well be classes, such as sentiments, so they are asked about and never taken for verdicts.
_MAYBE_FOR = {"positive", "pos", "entailment", "correct", "right", "match", "similar", "good", "t"}
_MAYBE_AGAINST = {
    *("negative", "neg", "hardnegative", "contradiction", "neutral", "notentailment", "incorrect", "wrong"),
    *("nomatch", "nonmatch", "mismatch", "dissimilar", "bad", "f"),
}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?"}


@dataclass(frozen=True)
class Several(Field):
    """This field reads several columns that each hold a text or a list of texts."""

    fields: tuple[Field, ...]

    def value(self, row: Row) -> list[str]:
        return [text for field in self.fields for text in texts_in(field, row)]


def texts_in(field: Field, row: Row) -> list[str]:
    """Return a row's texts that are not blank. A cell that only looks like a list, such as [1], is one text."""
    value = field.value(row)
    spelt = parse_literal(value)
    if isinstance(spelt, list) and _lists_texts(spelt):
        value = spelt
    texts = (row.spell(item, field.name) for item in (value if isinstance(value, list) else [value]))
    return [text for text in texts if text.strip()]


def _lists_texts(items: list[Any]) -> bool:
    """Return whether a list is one of texts.

    pandas spells a gap as None or nan. Objects that hold a text count, so as to be refused as in a JSON file.
    """
    filled = [item for item in items if as_text(item)]
    return not filled or any(isinstance(item, str) or (isinstance(item, dict) and "text" in item) for item in filled)


def verdict(cell: str) -> bool | None:
    """Return whether a pair belongs together, or None if the cell does not say."""
    return parse_bool(cell, yes=_MATCHING, no=_NOT_MATCHING)


def usual_names(table: Table, role: str) -> Sequence[str]:
    return next((names for names in USUAL[role] if table.matching(names)), (*chain(*USUAL[role]),))


def find_columns(table: Table, given: Given) -> Columns:
    """Find the columns of pairs if a flag or the columns' names say so, and else those of labelled texts."""
    of_pairs = [role for role in ("anchor", "positive", "negative") if given[role] is not None]
    if of_pairs and given["text"] is not None:
        raise UsageError(f"Give either {table.column_flag(of_pairs[0])} or {table.column_flag('text')}, not both.")
    if given["text"] is None and given["anchor"] is None and table.has("text") and table.has("text_pair"):
        return _of_pairs(table, {**given, "anchor": "text"})
    anchors, positives = (table.matching(usual_names(table, role)) for role in ("anchor", "positive"))
    if of_pairs or (given["text"] is None and anchors and positives):
        return _of_pairs(table, given)
    try:
        return CLASSIFICATION_SCHEMA.find(table, {"text": given["text"], "label": given["label"]})
    except UsageError as error:
        advice = f" For pairs, use {table.column_flag('anchor')} and {table.column_flag('positive')}."
        raise UsageError(f"{error}{advice if given['text'] is None else ''}") from None


def _of_pairs(table: Table, given: Given) -> Columns:
    found: Columns = {}
    for role in ("anchor", "positive", "negative", "label"):
        name = None if given[role] is None else str(given[role])
        used = _used_columns(found)
        if role in ("negative", "label") and name is not None and name.lower() == "none" and not table.has(name):
            continue
        if role == "negative":
            field = _negatives(table, name, used)
        else:
            free = [usual for usual in usual_names(table, role) if not used & {*table.matching([usual])}]
            find = Field.find_optional if role == "label" else Field.find
            field = find(table, role, free, name)
        found |= {role: field} if field else {}
    for (role, field), (other, again) in combinations(found.items(), 2):
        if any(field.parts == one.parts for one in (again.fields if isinstance(again, Several) else [again])):
            raise table.role_conflict(field.name, role, other)
    if "label" not in found and given["label"] is None:
        _refuse_unnamed_scores(table, _used_columns(found))
    return found


def _used_columns(found: Columns) -> set[int]:
    return {column for field in found.values() for column in field.columns}


def _negatives(table: Table, given: str | None, used: set[int]) -> Field | None:
    if given is None:
        columns = [column for column, name in enumerate(table.columns) if _NEGATIVE.fullmatch(normalize_name(name))]
        fields = [Field.of(table, column) for column in columns if column not in used]
    else:
        names = [given] if table.has(given) or "{" in given else given.split(",")
        fields = [Field.find(table, "negative", given=name) for name in names]
    parts = tuple(part for field in fields for part in field.parts)
    return Several(",".join(field.name for field in fields), parts, tuple(fields)) if fields else None


def _refuse_unnamed_scores(table: Table, used: set[int]) -> None:
    """Refuse an unused column of verdicts or scores, whatever its name.

    Without it, every pair would count as a match.
    """
    flag = table.column_flag("label")
    for column, name in enumerate(table.columns):
        if column not in used and not _OF_IDS.search(normalize_name(name)) and (row := _first_doubt(table, column)):
            raise UsageError(
                f"{row.where}: the column {name!r} looks like a verdict on each pair. If it is one, add {flag} "
                f"{name!r}. If every pair belongs together, add {flag} none."
            )


def _first_doubt(table: Table, column: int) -> Row | None:
    """Return the first row that this column may be speaking against, if it holds verdicts or scores at all."""
    is_named = bool(_OF_SCORES.search(normalize_name(table.columns[column])))

    def fits(cell: str) -> bool:
        if (value := parse_number(cell)) is None:
            return verdict(cell) is not None or normalize_name(cell) in _MAYBE_FOR | _MAYBE_AGAINST
        return is_named or -1 <= value <= 5

    def doubts(cell: str) -> bool:
        if (value := parse_number(cell)) is None:
            return verdict(cell) is False or normalize_name(cell) in _MAYBE_AGAINST
        return value != 1 and (is_named or value not in (2, 3, 4, 5))

    cells = [cell for row in table.sample if normalize_name(cell := as_text(row.values[column])) not in _MISSING]
    if not cells or not all(map(fits, cells)):
        return None
    with Table.quietly():
        return next((row for row in table.rows() if doubts(as_text(row.values[column]))), None)
