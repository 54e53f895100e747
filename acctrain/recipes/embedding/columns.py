"""Find which columns hold pairs, or else texts and their labels."""

from acctrain import UsageError
from acctrain.files import CLASSIFICATION_SCHEMA, Table
from acctrain.recipes.common import pairs
from acctrain.recipes.common.aliases import Columns, Given
from acctrain.recipes.common.pairs import find_pairs, usual_names

KNOWN = (*pairs.KNOWN, *CLASSIFICATION_SCHEMA.names)


def find_columns(table: Table, given: Given) -> Columns:
    """Find the columns of pairs if a flag or the columns' names say so, and else those of labelled texts."""
    of_pairs = [role for role in ("anchor", "positive", "negative") if given[role] is not None]
    if of_pairs and given["text"] is not None:
        raise UsageError(f"Give either {table.column_flag(of_pairs[0])} or {table.column_flag('text')}, not both.")
    if given["text"] is None and given["anchor"] is None and table.has("text") and table.has("text_pair"):
        return find_pairs(table, {**given, "anchor": "text"})
    anchors, positives = (table.matching(usual_names(table, role)) for role in ("anchor", "positive"))
    if of_pairs or (given["text"] is None and anchors and positives):
        return find_pairs(table, given)
    try:
        return CLASSIFICATION_SCHEMA.find(table, {"text": given["text"], "label": given["label"]})
    except UsageError as error:
        advice = f" For pairs, use {table.column_flag('anchor')} and {table.column_flag('positive')}."
        raise UsageError(f"{error}{advice if given['text'] is None else ''}") from None
