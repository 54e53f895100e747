"""Find which columns hold the tokens and their tags, or the text and its spans."""

from contextlib import suppress

from acctrain import UsageError
from acctrain.files import Field, Schema, Table, parse_literal
from acctrain.recipes.common.aliases import Columns, Given
from acctrain.recipes.token_classification.spans import holds_spans

USUAL = {
    "tokens": ("tokens", "words", "token", "word"),
    "tags": ("ner_tags", "ner_tag", "ner", "tags", "tag", "labels", "label"),
    "text": ("text", "sentence", "content", "document", "body"),
    "spans": ("spans", "entities", "ents", "annotations", "annotation", "labels", "label"),
}


def find_columns(table: Table, given: Given) -> Columns:
    """Find the columns of tokens and tags, or else a text and spans."""
    named = [role for role in USUAL if given[role] is not None]
    if {"tokens", "tags"}.intersection(named) and "spans" in named:
        other = named[-2].replace("text", "tags")
        raise UsageError(f"Give either {table.column_flag(other)} or {table.column_flag('spans')}.")
    with_spans = [column for column in table.matching(USUAL["spans"]) if _holds_spans(table, column)]
    has_text = given["text"] is not None or table.matching([*USUAL["text"], "data"])
    tags = [column for column in table.matching(USUAL["tags"]) if _holds_tags(table, column)]
    if {"tokens", "tags"}.intersection(named):
        is_tagged = True
    elif "spans" in named:
        is_tagged = False
    else:  # of a file that has both, the spans, as they lie in the text that a model will be given
        is_tagged = not (with_spans and has_text) and bool(tags or (table.matching(USUAL["tokens"]) and not has_text))
    try:
        if is_tagged:
            # Tokens may be a text with spaces between them.
            words = "text" if given["tokens"] is None and ("text" in named or _has_only_text(table)) else "tokens"
            found = {"tokens": _find(table, words, given), "tags": _find(table, "tags", given, tags)}
        else:
            found = {"text": find_text(table, given), "spans": _find(table, "spans", given, with_spans)}
    except UsageError as error:
        advice = "" if named else " This recipe reads CoNLL files, lists of tokens and tags, or texts with spans."
        raise UsageError(f"{error}{advice}") from None
    (role, first), (other, second) = found.items()
    if first.parts == second.parts:
        raise table.role_conflict(first.name, role, other)
    return found


def find_text(table: Table, given: Given) -> Field:
    """Find the text's column. Label Studio keeps it in `data.text`, and early versions of doccano in `data`."""
    if given["text"] is None and not table.matching(USUAL["text"]) and table.has("data"):
        with suppress(UsageError):
            return _find(table, "text", {"text": "data.text"})
        return _find(table, "text", {"text": "data"})
    if given["text"] is None and not table.matching(USUAL["tokens"]):
        given = {"text": table.only_text_column(USUAL["text"], table.matching(USUAL["spans"]))}
    return _find(table, "text", given)


def find_tokens(table: Table, given: Given) -> Field:
    return _find(table, "tokens", given)


def _find(table: Table, role: str, given: Given, likely: list[int] | None = None) -> Field:
    """Find a role's column. If the values of some columns with usual names fit the role, only those are `likely`."""
    usual = [table.columns[column] for column in likely] if likely else USUAL[role]
    return Field.find(table, role, usual, given[role])


def _has_only_text(table: Table) -> bool:
    return bool(table.matching(USUAL["text"])) and not table.matching(USUAL["tokens"])


def _holds_spans(table: Table, column: int) -> bool:
    return any(holds_spans(row.values[column]) for row in table.sample)


def _holds_tags(table: Table, column: int) -> bool:
    """Return whether a column holds tags. A class for the whole text, in a column named `label`, is one word."""
    values = [parse_literal(row.values[column]) for row in table.sample]
    several = any((isinstance(value, list) and value) or " " in str(value).strip() for value in values)
    return several and not _holds_spans(table, column)


SCHEMA = Schema(USUAL, find_columns)
