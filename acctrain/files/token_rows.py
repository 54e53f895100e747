"""Turn a table with a row for each token into one with a row of lists for each sentence."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from acctrain.errors import silenced
from acctrain.files.conll import are_numbers, are_tags, sentence_columns, sentences
from acctrain.files.literals import parse_literal
from acctrain.files.rows import Blank, Part, as_text, normalize_name

_TOKEN = re.compile(r"(word|token)s?")
_TEXT = re.compile(r"text|sentence|content|document|body")
_IDENTIFIER = re.compile(r"(?!.*(tag|label)).*(id|idx|#)")
_SAMPLE_ROWS = 500


def by_sentence(part: Part) -> Part:
    """Group a table of tokens by sentence, and return any other table as it is.

    A sentence ends where its number changes or, without one, at a blank row.
    """
    names = [normalize_name(name) for name in part.columns]
    with silenced(__package__):
        sample = [values for _, values in islice(part.records(), _SAMPLE_ROWS)]
    rows = [[as_text(value).strip() for value in values] for values in sample if not isinstance(values, Blank)]
    columns = [*zip(*rows, strict=True)]
    if part.plain_text or not rows or not _has_a_row_for_each_token(names, columns):
        return part
    keys = [column for column in sentence_columns(names) if any(columns[column])]
    ends_at_blanks = all("doc" in names[column] for column in keys)
    if ends_at_blanks and not any(isinstance(values, Blank) for values in sample[: len(rows)]):
        keys += [key for key, name in enumerate(names) if _IDENTIFIER.fullmatch(name) and _come_in_runs(columns[key])]

    def tokens() -> Iterator[tuple[int, list[Any] | None]]:
        for position, values in part.records():
            if ends_at_blanks or not isinstance(values, Blank):
                yield position, None if isinstance(values, Blank) else values

    return Part(part.name, part.unit, part.columns, lambda: sentences(tokens(), f"{part.name}, {part.unit}", keys))


def _has_a_row_for_each_token(names: list[str], columns: list[tuple[str, ...]]) -> bool:
    """Return whether a table has a row for each token. Tags decide it, whatever the columns' names.

    Beside each row's own text, `words` may be a count and `token` a key.
    """
    if any(are_tags(cells) and _are_single_words(cells) for cells in columns):
        return True
    named = [*zip(names, columns, strict=True)]
    texts = [cells for name, cells in named if _TEXT.fullmatch(name) and not _are_single_words(cells)]
    if any(2 * len({*cells}) > len(cells) for cells in texts):
        return False
    return any(_TOKEN.fullmatch(name) and _are_single_words(cells) and not are_numbers(cells) for name, cells in named)


def _are_single_words(cells: Sequence[str]) -> bool:
    return 4 * sum(" " in cell or isinstance(parse_literal(cell), list) for cell in cells) < len(cells)


def _come_in_runs(cells: Sequence[str]) -> bool:
    """Return whether equal cells come in runs, as the identifiers of sentences do and those of tokens do not."""
    runs = [cell for cell, _ in groupby(filter(None, cells))]
    return len(runs) == len({*runs}) < len(cells) / 2
