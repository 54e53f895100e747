"""Rows become texts with entities."""

import logging
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, islice
from typing import Literal, NamedTuple

from acctrain import UsageError
from acctrain.files import Field, Notes, Row, Table, as_text, parse_literal
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.token_classification.offsets import COUNTINGS, MAY_DIFFER, Counting
from acctrain.recipes.token_classification.spans import REFUSALS, countings_that_fit, read_spans
from acctrain.recipes.token_classification.tags import OUTSIDE, Entity, Tag, chunks, flaw_of, parse_tag

log = logging.getLogger(__name__)

Scheme = Literal["prefixed", "bare", "per word"]
_IOB = ("B-", "I-")  # Other prefixes may be part of a bare name, as in E-MAIL.
_TAGS_SAMPLED = 5000
_MOST_MISFITS = 0.05  # of the spans that tell the ways of counting apart
_STUDIO = ("annotations", "completions")


class Text(NamedTuple):
    """This is a text to find entities in."""

    text: str
    words: list[tuple[int, int]] | None = None
    """This says where each of the user's tokens lies, for a text that came as a list of them."""

    @staticmethod
    def joining(tokens: list[str]) -> "Text":
        ends = accumulate(len(token) + 1 for token in tokens)
        return Text(" ".join(tokens), [(end - 1 - len(one), end - 1) for one, end in zip(tokens, ends, strict=True)])


class Annotated(NamedTuple):
    """This is a text with its entities, and the row that they came from."""

    text: Text
    entities: list[Entity]
    row: Row


def tokens_in(row: Row, field: Field) -> list[str]:
    """Return a row's tokens or tags, from a list, a cell that spells one, or a text with spaces between them."""
    value = parse_literal(field.value(row))
    if not isinstance(value, list):
        return row.spell(value, field.name).split()
    if odd := [item for item in value if isinstance(item, list | dict | bytes)]:
        raise UsageError(f"{row.where}, column {field.name!r}: expected a list of texts, but one is {odd[0]!r:.80}.")
    return [text.strip() or text for text in map(as_text, value)]  # a token may be all space


def warn_of_lone_tokens(table: Table, field: Field) -> None:
    if len(table.sample) > 1 and all(len(tokens_in(row, field)) == 1 for row in table.sample):
        log.warning(
            "%s: each text in %r is one token, so the model sees no word beside another. If there is a row for each "
            "token, name their column word, and number the sentences in a column sentence_id.",
            table.name,
            field.name,
        )


def find_scheme(table: Table, columns: Columns) -> Scheme:
    """Return the tags' scheme.

    Bare tags such as PER mark runs of words, unless there is no O among them, as with parts of speech.
    """
    if "tags" not in columns:
        return "prefixed"
    seen: dict[str, Tag] = {}

    def prefixes_inside() -> Iterator[str]:
        for tag in chain.from_iterable(tokens_in(row, columns["tags"]) for row in table.rows()):
            seen[tag] = parsed = parse_tag(tag)
            if parsed.prefix != OUTSIDE:
                yield parsed.prefix

    with Table.quietly():
        inside = list(islice(prefixes_inside(), _TAGS_SAMPLED))
    # Beside B-PER, a bare name other than PER is a mistake however common it is, as when Other is written for O.
    if 2 * inside.count("") <= len(inside) or any(tag.startswith(_IOB) and seen[tag].label not in seen for tag in seen):
        return "prefixed"
    return "bare" if any(tag.prefix == OUTSIDE for tag in seen.values()) else "per word"


def annotated_reader(
    table: Table, columns: Columns, *, per_word: bool
) -> Callable[[list[Row], Notes], list[Annotated]]:
    """Look the whole table over for its conventions, and return the function that reads its rows by them."""
    scheme = "per word" if per_word else find_scheme(table, columns)
    scheme = "bare" if scheme == "per word" and not per_word else scheme
    counting = _find_counting(table, columns) if "spans" in columns else Counting()
    answer = next(iter(table.matching(["answer"])), None)

    def read(row: Row, notes: Notes) -> Annotated | None:
        if answer is not None and row.values[answer] in REFUSALS:
            notes.leave_out("that Prodigy marks as rejected or ignored", row.where)
            return None
        return _tagged(row, columns, notes, scheme) if "tags" in columns else _spanned(row, columns, notes, counting)

    return lambda rows, notes: [found for row in rows if (found := read(row, notes))]


def _find_counting(table: Table, columns: Columns) -> Counting:
    """Return the way of counting under which the spans lie on whole words. All the file has to agree on it."""
    misfits: dict[Counting, list[str]] = {counting: [] for counting in COUNTINGS}
    telling = 0
    with Table.quietly():
        for row in table.rows():
            text = columns["text"].text(row)
            value = columns["spans"].value(row)
            for fitting in countings_that_fit(value, text, row.where) if MAY_DIFFER.search(text) and value else ():
                if 0 < len(fitting) < len(COUNTINGS):
                    telling += 1
                    for counting in misfits.keys() - fitting:
                        misfits[counting].append(row.where)
    best = min(COUNTINGS, key=lambda counting: len(misfits[counting]))
    if len(misfits[best]) > _MOST_MISFITS * telling:
        raise UsageError(
            f"{table.name}: its spans do not count line endings or emoji in one way. Most count {best}, but those of "
            f"{misfits[best][0]} then miss their words. Export them again from one tool, or with each span's text."
        )
    if any(best):
        log.warning("%s: the offsets count %s, as the words that they lie on show.", table.name, best)
    return best


def _tagged(row: Row, columns: Columns, notes: Notes, scheme: Scheme) -> Annotated | None:
    tokens = tokens_in(row, columns["tokens"])
    tags = [tag.strip() for tag in tokens_in(row, columns["tags"])]
    if not "".join(tokens).strip() or not any(tags):
        notes.lose("without tags" if "".join(tokens).strip() else "without tokens", row.where)
        return None
    if len(tokens) != len(tags):
        raise UsageError(
            f"{row.where} has {len(tokens)} in {columns['tokens'].name!r}, but {len(tags)} in "
            f"{columns['tags'].name!r}. Give each token one tag."
        )
    parsed = [_parse(tag, scheme) for tag in tags]
    for index, tag in enumerate(tags):
        if not tag or flaw_of(tag) or (scheme == "prefixed" and not parsed[index].prefix):
            raise _bad_tag(columns["tags"].where_token(row, index), tokens[index], tag)
    text = Text.joining(tokens)
    assert text.words is not None
    entities = [Entity(text.words[first][0], text.words[last - 1][1], label) for first, last, label in chunks(parsed)]
    return Annotated(text, entities, row)


def _parse(tag: str, scheme: Scheme) -> Tag:
    if scheme == "per word":
        return Tag("S", tag)
    parsed = parse_tag(tag)
    return parsed if scheme == "prefixed" or parsed.prefix == OUTSIDE or tag.startswith(_IOB) else Tag("", tag)


def _bad_tag(where: str, token: str, tag: str) -> UsageError:
    advice = flaw_of(tag) or "Give it O, or a tag such as B-PER or I-PER."
    return UsageError(f"{where}: {token!r:.40} has {f'the tag {tag!r:.40}' if tag else 'no tag'}. {advice}")


def _spanned(row: Row, columns: Columns, notes: Notes, counting: Counting) -> Annotated | None:
    text = columns["text"].text(row)
    value = columns["spans"].value(row)
    remarks: list[str] = []
    if not text.strip():
        notes.lose("with a blank text", row.where)
        return None
    if not as_text(value).strip():  # the tools leave the key out for a text without entities
        value = []
        remarks.append(f"with nothing in {columns['spans'].name!r}, taken to have no entities")
    entities = read_spans(value, text, row.where, remarks.append, counting)
    # Label Studio exports the tasks that nobody has opened too. A text without entities has an empty result.
    is_task = columns["text"].name.startswith("data.") and columns["spans"].name.startswith(_STUDIO)
    if entities is None or (is_task and not parse_literal(value)):
        notes.leave_out("without an annotation", row.where)
        return None
    for remark in dict.fromkeys(remarks):
        notes.add("found", remark, row.where)
    return Annotated(Text(text), entities, row)
