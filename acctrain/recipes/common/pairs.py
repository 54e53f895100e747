"""Find which columns hold pairs of texts, their negatives, and their verdicts or grades."""

import re
from collections.abc import Sequence
from itertools import chain

from acctrain import UsageError
from acctrain.files import (
    Field,
    Row,
    Table,
    as_text,
    normalize_name,
    parse_bool,
    parse_list,
    parse_literal,
    parse_number,
)
from acctrain.recipes.common.aliases import Columns, Given
from acctrain.recipes.common.lists import Several, refuse_shared_columns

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
        ("passages", "documents", "docs"),
        ("text", "sentence"),
    ),
    "label": (
        ("label", "labels"),
        ("score", "similarity", "relevance", "relevant", "is_duplicate", "duplicate", "match", "rating", "gold_label"),
        ("scores", "grade", "similarity_score", "relatedness_score"),
    ),
}
KNOWN = (*chain(*USUAL["anchor"], *USUAL["positive"], *USUAL["label"]), "negative")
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
_HIGHEST_GRADE = 10
_STRAY_SHARE = 0.01
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?"}


def verdict(cell: str) -> bool | None:
    """Return whether a pair belongs together, or None if the cell does not say."""
    return parse_bool(cell, yes=_MATCHING, no=_NOT_MATCHING)


def grade(cell: str) -> float | None:
    """Return how well a pair belongs together: its number, or 1 or 0 for a verdict. Any other cell gives None."""
    said = verdict(cell)
    return parse_number(cell) if said is None else float(said)


def usual_names(table: Table, role: str) -> Sequence[str]:
    return next((names for names in USUAL[role] if table.matching(names)), (*chain(*USUAL[role]),))


def find_pairs(table: Table, given: Given, sides: tuple[str, str] = ("anchor", "positive")) -> Columns:
    """Find a pair's two texts, whose roles a recipe calls its `sides`, and any `negative` and `label`."""
    found: Columns = {}
    for role, kind in zip((*sides, "negative", "label"), ("anchor", "positive", "negative", "label"), strict=True):
        name = None if given[role] is None else str(given[role])
        used = _used_columns(found)
        if role not in sides and name is not None and name.lower() == "none" and not table.has(name):
            continue
        field: Field | None
        if role == "negative":
            field = Several.find_all(table, role, _NEGATIVE, name, used)
        else:
            free = [usual for usual in usual_names(table, kind) if not used & {*table.matching([usual])}]
            find = Field.find_optional if role == "label" else Field.find
            field = find(table, role, free, name)
        found |= {role: field} if field else {}
    refuse_shared_columns(table, found)
    if given["label"] is None and "label" in found:
        _refuse_doubtful_grades(table, found["label"])
    elif given["label"] is None:
        _refuse_unnamed_scores(table, _used_columns(found))
        _refuse_scores_beside(table, found[sides[1]])
    return found


def _used_columns(found: Columns) -> set[int]:
    return {column for field in found.values() for column in field.columns}


def _refuse_doubtful_grades(table: Table, field: Field) -> None:
    """Refuse numbers that are unlikely to say how well a pair belongs together, unless the user names their column."""
    cells = (field.label(row) for row in table.survey.rows)
    grades = [value for cell in cells for one in parse_list(cell) or [cell] if (value := grade(one)) is not None]
    others = [value for value in grades if value not in (0, 1)]
    if table.has("hypothesis") and {*others} <= {-1, 2}:
        doubt = "the classes of an inference task, in which 0 may be the best"
    elif max(grades, default=0) > _HIGHEST_GRADE:
        doubt = "counts, such as votes"
    elif len(others) <= _STRAY_SHARE * len(grades):
        doubt = "1s and 0s with a few slips"
    else:
        return
    if others:
        raise UsageError(
            f"{table.name}: the column {field.name!r} has numbers such as {max(others):g}, and seems to hold {doubt}. "
            f"Turn them into 1 and 0. If a higher number does mean a closer pair, add {table.column_flag('label')} "
            f"{field.name!r}. If every pair belongs together, give that flag none."
        )


def _refuse_scores_beside(table: Table, texts: Field) -> None:
    """Refuse a list of texts within an object that also has a number for each, as MS MARCO's has `is_selected`."""
    parent, _, _ = texts.name.rpartition(".")
    for column in table.matching([parent]) if parent and not texts.is_template else ():
        cells = [cell for row in table.sample if isinstance(cell := parse_literal(row.values[column]), dict)]
        for key, values in (item for cell in cells for item in cell.items()):
            are_numbers = isinstance(values, list) and values and all(isinstance(one, int | float) for one in values)
            if are_numbers and not _OF_IDS.search(normalize_name(key)):
                flag = table.column_flag("label")
                raise UsageError(
                    f"{table.name}: {parent}.{key} looks like a verdict on each text. If it is one, add {flag} "
                    f"{parent}.{key}. If every pair belongs together, add {flag} none."
                )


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
