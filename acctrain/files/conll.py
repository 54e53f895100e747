"""Read files with a line for each token and a blank line after each sentence, as a row of lists for each sentence."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from acctrain.errors import UsageError
from acctrain.files.rows import (
    MAX_ROW_CHARACTERS,
    Options,
    Part,
    as_text,
    list_columns,
    normalize_name,
    refuse_long_row,
)
from acctrain.files.text import HEAD_CHARACTERS, read_head, read_lines

log = logging.getLogger(__name__)

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_CONLLU = ["id", "tokens", "lemma", "tags", "xpos", "feats", "head", "deprel", "deps", "misc"]
_LONGEST_SENTENCE = 500
_TAG = re.compile(r"[OBI]|[BIESLUM][-_].+|.+[-_][BI]")
_NUMBER = re.compile(r"\d+([-.]\d+)?")
_SENTENCE = re.compile(r"(sent|sentence|doc|document|text)(#|id|idx|index|no|num|number)|sent|sentence|doc|document")
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_SPACES = re.compile(r"[ \t]+")  # str.split would also split at a no-break space, which can be a token
_METADATA = re.compile(r"# ?[\w. -]*\w ?= ?\S|# id \S+\s\S")
_REMARK = re.compile(r"#+\s+\S|#\w+[ =]\S+ ")

Tokens = Iterable[tuple[int, list[Any] | None]]


class TokenCells(list[Any]):
    """This list holds one column of a sentence, and knows the line of each value."""

    def __init__(self, values: Iterable[Any], place: str, positions: Sequence[int]) -> None:
        super().__init__(values)
        self._place = place
        self._positions = positions

    def where(self, index: int) -> str:
        return f"{self._place} {self._positions[index]}"


class _Layout(NamedTuple):
    """A layout describes the columns of a CoNLL file, as its first lines show them."""

    tabs: bool
    width: int
    header: list[str]
    rows: list[list[str]]  # the first tokens' lines that have the usual width
    regular: bool
    sentences: int

    def split(self, line: str) -> list[str]:
        cells = _split(line, self.tabs)
        return cells if len(cells) == self.width or "\t" in line.strip() else _split(line, False)

    def cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows]

    def identifies(self, column: int) -> bool:
        """Return whether a column numbers the tokens, or names their sentence or document."""
        cells = self.cells(column)
        return are_numbers(cells) or 2 * sum(a == b for a, b in pairwise(cells)) > len(cells)

    @property
    def quoted(self) -> bool:
        """Return whether cells are quoted as Excel and pandas write a comma or a quote.

        Any other file with quotes has some that stand alone.
        """
        found = [_QUOTED.fullmatch(cell) for row in self.rows for cell in row if '"' in cell]
        return self.tabs and all(found) and any(one and one[1] in ('""', ",") for one in found)

    @property
    def numbered(self) -> bool:
        return self.width > 2 and are_numbers(self.cells(0))

    @property
    def tag_columns(self) -> list[int]:
        """Return the columns that hold tags. Bare I and B do not count, since I is also a word, and B a grade."""
        columns = [column for column in range(self.width) if _share(self.cells(column), _TAG) > 0.7]
        return [column for column in columns if any(row[column] not in ("B", "I") for row in self.rows)]


def are_numbers(cells: Sequence[str]) -> bool:
    return _share(cells, _NUMBER) > 0.9


def has_iob_prefix(tag: str) -> bool:
    """Return whether a tag starts with B- or I-. Other prefixes may be part of a bare name, as in E-MAIL."""
    return tag.startswith(("B-", "I-"))


def are_tags(cells: Sequence[str]) -> bool:
    """Return whether the cells are tags beyond doubt: some are O, and some start with B- or I-."""
    return "O" in cells and any(map(has_iob_prefix, cells)) and _share(cells, _TAG) > 0.7


def sentence_columns(names: Sequence[str]) -> list[int]:
    """Return the columns whose names say that they tell one sentence or document from the next."""
    return [column for column, name in enumerate(names) if _SENTENCE.fullmatch(normalize_name(name))]


def looks_like_conll(path: Path, encoding: str | None = None) -> bool:
    """Return whether a file's suffix or first lines are CoNLL's. A file that cannot be read gives False."""
    try:
        return is_conll(path, Options(encoding, True, "train", frozenset(), "--recipe."))
    except (UsageError, OSError):
        return False


def is_conll(path: Path, options: Options) -> bool:
    if _has_conll_suffix(path):
        return True
    layout = _find_layout(path, options)
    if not layout.regular or layout.width < 2 or (".csv" in path.name.lower() and not layout.tabs):
        return False
    words = [row[layout.numbered] for row in layout.rows]
    if 4 * sum(" " in word for word in words) > len(words) or (layout.header and layout.sentences < 2):
        return False
    if layout.tag_columns or 5 * sum(row[-1] == "O" for row in layout.rows) > len(words):
        return True
    # Tags of any other kind, such as parts of speech, show only in that they recur.
    tags = {row[3 if layout.numbered and layout.width == len(_CONLLU) else -1] for row in layout.rows}
    return 1 < layout.sentences < len(words) / 2 and len(tags) <= max(20, len(words) / 4)


def read_conll(path: Path, options: Options) -> Part:
    layout = _find_layout(path, options)
    columns = layout.header or _name_columns(path, layout)
    numbered = layout.numbered
    quoted = layout.quoted and not _has_conll_suffix(path)
    keys = sentence_columns(layout.header)

    def lines() -> Iterator[tuple[int, list[str] | None]]:
        """Yield each token's line number and cells, with None for the cells where a sentence ends."""
        within = False
        for number, line in enumerate(read_lines(path, options), 1):
            line = line.lstrip("\ufeff")  # of files that were joined end to end
            cells = layout.split(line)
            if _ends_sentence(line) or cells == layout.header:
                within = False
                yield number, None
            elif line.startswith("#") and (numbered or (not within and _is_comment(line, cells, layout))):
                continue
            elif len(cells) != layout.width:
                noun = "fields" if len(cells) > 1 else "field"
                raise UsageError(
                    f"{path}, line {number} has {len(cells)} {noun} ({list_columns(cells)}), "
                    f"but the other lines have {layout.width}. Give each token a line with its tag, and leave a "
                    "blank line between sentences."
                )
            elif not (columns is _CONLLU and not cells[0].isdecimal()):  # 1-2 and 1.1 repeat or add to the words
                within = True
                yield number, [*map(_unquoted, cells)] if quoted else cells

    return Part(str(path), "line", list(columns), lambda: sentences(lines(), f"{path}, line", keys))


def sentences(tokens: Tokens, place: str, keys: Sequence[int]) -> Iterator[tuple[int, list[Any]]]:
    """Group rows of tokens into a row for each sentence, which ends at a None or where a column of `keys` changes."""
    rows: list[list[Any]] = []
    positions: list[int] = []
    size = 0
    is_first = True
    for position, values in _ending_at_changes(tokens, keys):
        if values is not None:
            rows.append(values)
            positions.append(position)
            size += sum(len(str(value)) + 1 for value in values)
            if size > MAX_ROW_CHARACTERS:
                refuse_long_row(f"{place} {positions[0]}")
        elif rows:
            yield positions[0], [TokenCells(column, place, positions) for column in zip(*rows, strict=True)]
            rows = []
            positions = []
            size = 0
            is_first = False
    if is_first and len(rows) > _LONGEST_SENTENCE:
        log.warning("%s %d: no blank line ends this sentence, so the whole file is one text.", place, positions[0])
    if rows:
        yield positions[0], [TokenCells(column, place, positions) for column in zip(*rows, strict=True)]


def _ending_at_changes(tokens: Tokens, keys: Sequence[int]) -> Tokens:
    current = [""] * len(keys)
    for position, values in tokens:
        if keys and values is not None:
            # Some tables give the number only beside a sentence's first token.
            key = [as_text(values[column]).strip() or before for column, before in zip(keys, current, strict=True)]
            if key != current:
                current = key
                yield position, None
        yield position, values


def _has_conll_suffix(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(CONLL_SUFFIXES)


def _share(cells: Sequence[str], pattern: re.Pattern[str]) -> float:
    return sum(bool(pattern.fullmatch(cell)) for cell in cells) / max(len(cells), 1)


def _unquoted(cell: str) -> str:
    return found[1].replace('""', '"') if (found := _QUOTED.fullmatch(cell)) else cell


def _split(line: str, tabs: bool) -> list[str]:
    line = line.rstrip(" \t\n")
    return [cell.strip(" ") for cell in line.split("\t")] if tabs else _SPACES.split(line.lstrip(" \t"))


def _ends_sentence(line: str) -> bool:
    return not line.strip() or line.startswith("-DOCSTART-")


def _is_comment(line: str, cells: list[str], layout: _Layout) -> bool:
    """Return whether a line that starts with `#` is a comment. `#` is also a token, and so is a hashtag."""
    fits = len(cells) == layout.width
    if fits and _TAG.fullmatch(cells[-1]):
        return False
    return bool(_METADATA.match(line) or (not fits and _REMARK.match(line)))


def _find_layout(path: Path, options: Options) -> _Layout:
    head = read_head(path, options)
    lines = head.split("\n")
    if len(head) == HEAD_CHARACTERS:
        lines.pop()  # It may have been cut short.
    lines = list(dropwhile(_ends_sentence, lines))[:2000]
    lines = [line for line in lines if not line.startswith("#")]
    filled = [line for line in lines if not _ends_sentence(line)]
    tabs = 2 * sum("\t" in line.strip() for line in filled) > len(filled)
    rows = [_split(line, tabs) for line in filled]
    # Of two equally common widths the greater wins, since a line is likelier to lack its tag than to have two.
    widths = Counter(map(len, rows))
    width = max(widths, key=lambda width: (widths[width], width), default=2)
    fitting = [row for row in rows if len(row) == width]
    named = options.header and fitting[:1] == rows[:1] and rows and options.count_known(rows[0]) >= min(2, width)
    header = fitting.pop(0) if named else []
    starts = sum(_ends_sentence(a) and not _ends_sentence(b) for a, b in zip(["", *lines], lines, strict=False))
    return _Layout(tabs, width, header, fitting, len(fitting) > 0.6 * len(rows), starts)


def _name_columns(path: Path, layout: _Layout) -> list[str]:
    """Name the columns of a file without a header.

    The tokens come first, but for identifiers. Of several columns of tags, CoNLL-2003 has the entities last.
    """
    tagged = layout.tag_columns
    if layout.width == 1:
        return ["tokens"]
    if layout.numbered and layout.width == len(_CONLLU) and not tagged:
        return _CONLLU
    if not tagged:
        tags = layout.width - 1
    elif layout.numbered:
        tags = tagged[0]
    else:
        tags = tagged[-1]
    others = [column for column in range(layout.numbered, layout.width) if column != tags]
    tokens = next((column for column in others if not layout.identifies(column)), others[0])
    if len(tagged) > 1 and (layout.numbered or (layout.width, tagged) != (4, [2, 3])):
        log.warning(
            "%s: the columns %s all hold tags. Column %d is named tags; --recipe.tags_column NUMBER chooses another.",
            path,
            ", ".join(str(column + 1) for column in tagged),
            tags + 1,
        )
    names = {tokens: "tokens", tags: "tags"}
    return [names.get(column, f"column{column + 1}") for column in range(layout.width)]
