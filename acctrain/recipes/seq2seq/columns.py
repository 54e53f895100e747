"""Find the sources and their targets, by the names of the columns or by their languages."""

import re
from itertools import chain

from acctrain import UsageError
from acctrain.files import Field, Row, Table, parse_literal
from acctrain.recipes.common.aliases import Columns, Given
from acctrain.recipes.common.lists import Several, refuse_shared_columns, texts_in

# Of each role's lists, the first with a name that the table has counts.
USUAL = {
    "source": (
        ("source", "src", "source_text", "input_text", "inputs"),
        ("article", "document", "dialogue", "original"),
        ("text", "input", "prompt", "question", "instruction", "sentence", "body"),
    ),
    "target": (
        ("target", "targets", "tgt", "target_text", "output_text"),
        ("summary", "summaries", "highlights", "tldr", "translation", "reference", "references"),
        ("output", "response", "completion", "answer"),
    ),
}
KNOWN = tuple(chain(*USUAL["source"], *USUAL["target"]))

_NUMBERED = re.compile(r"(target|tgt|reference|ref|summary|translation)\d+")

Languages = dict[str, str | None]
"""This maps the source and the target to the code of its language."""


def languages_in(table: Table) -> list[str]:
    """Return the keys of a table's `translation` objects, if it has those."""
    cells = (parse_literal(row.values[column]) for column in table.matching(["translation"]) for row in table.sample)
    return list(dict.fromkeys(key for cell in cells if isinstance(cell, dict) for key in cell))


def find_columns(table: Table, given: Given, languages: Languages) -> Columns:
    """Find the roles that are keys of `given`: by those names, or else by their languages, or else by usual names."""
    names = _by_language(table, languages) if None in given.values() else {}
    names |= {role: str(name) for role, name in given.items() if name is not None}
    usual = {role: next(filter(table.matching, lists), [*chain(*lists)]) for role, lists in USUAL.items()}
    if table.has("source") and _names_origins(table):
        usual["source"] = next(filter(table.matching, USUAL["source"][1:]), usual["source"])
    found = {"source": Field.find(table, "source", usual["source"], names.get("source"))}
    if "target" in given:
        name = names.get("target")
        is_usual = name is None and table.matching(usual["target"])
        several = None if is_usual else Several.find_all(table, "target", _NUMBERED, name, found["source"].columns)
        found["target"] = several or Field.find(table, "target", usual["target"])
    refuse_shared_columns(table, found)
    return found


def _names_origins(table: Table) -> bool:
    """Return whether the column `source` only says where each row is from, as a newspaper's name or a link does."""
    cells = [str(row.values[column]) for column in table.matching(["source"]) for row in table.sample]
    return 4 * len(set(cells)) <= len(cells) or all("://" in cell and " " not in cell.strip() for cell in cells)


def _by_language(table: Table, languages: Languages) -> dict[str, str]:
    """Return the columns that are named after the languages, or their paths in `translation` objects."""
    keys = languages_in(table)
    found = {}
    for role, language in languages.items():
        spellings = [language.lower(), re.split("[_-]", language.lower())[0]] if language else []
        # Beside a column such as `target`, one such as `id` is no language's.
        columns = [] if table.matching(USUAL[role][0]) else table.columns
        among = {name.lower(): name for name in keys or columns}
        if name := next((among[spelling] for spelling in spellings if spelling in among), None):
            found[role] = name
    if not keys:
        return found
    if len(found) == 1 and len(keys) == 2 and None in languages.values():
        found |= {role: key for role in languages.keys() - found for key in {*keys} - {*found.values()}}
    if len(found) < 2:
        raise UsageError(
            f"{table.name} has translations in {', '.join(keys)}. Say which way to translate, as in "
            f"--recipe.source_language {keys[0]} --recipe.target_language {keys[-1]}. Where a model's codes differ, "
            f"add {table.column_flag('source')} translation.{keys[0]} and {table.column_flag('target')} too."
        )
    return {role: f"translation.{key}" for role, key in found.items()}


def source_of(field: Field, row: Row) -> str:
    """Return a row's source. A list is its sentences."""
    return " ".join(text.strip() for text in texts_in(field, row))
