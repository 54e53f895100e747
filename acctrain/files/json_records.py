"""Read the records of a JSON file. JSON Lines and plain lists are streamed, and other documents are read whole."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from acctrain.errors import UsageError
from acctrain.files.json_values import decode, read_document, stream_list
from acctrain.files.retrieval import nested_pairs
from acctrain.files.rows import MAX_ROW_CHARACTERS, Blank, Options, Part, as_text
from acctrain.files.splits import choose
from acctrain.files.text import open_text, read_head, read_lines

Records = Iterator[tuple[int, Any]]

BARE_LINE: dict[str, Any] = {}
_ANOTHER_LIST = re.compile(r"\]\s*\n\[")  # with no comma between them, as where each line is a list
_SAMPLE_ROWS = 200


def read_json(path: Path, options: Options) -> Part:
    """Read a file as JSON Lines or as one document. Its content decides, since both are commonly named `.json`."""
    head = read_head(path, options)
    unit = "record"
    has_validation = False
    source: Callable[[], Records]
    if head.lstrip().startswith("{") and _has_a_record_a_line(path, options):
        unit = "line"
        source = partial(_read_lines, path, options)
    elif head.lstrip().startswith("[") and not _ANOTHER_LIST.search(head):
        source = lambda: _as_objects(stream_list(path, options), options)  # noqa: E731
    else:
        found, has_validation = _read_document(path, options)
        source = partial(_as_objects, found, options)

    # A key may first appear in the last record, so naming the columns takes a pass of its own.
    keys: dict[str, Any] = {}
    for position, record in source():
        if not isinstance(record, dict):
            raise UsageError(f'{path}, {unit} {position}: expected an object such as {{"text": "..."}}.')
        keys.update(record)
    if not keys:
        raise UsageError(f"{path} holds no records.")

    def records() -> Iterator[tuple[int, list[Any]]]:
        for position, record in source():
            values = [] if record is BARE_LINE else [record.get(key) for key in keys]
            yield position, values if record else Blank(values)

    return Part(str(path), unit, [key.strip() for key in keys], records, has_validation=has_validation)


def _has_a_record_a_line(path: Path, options: Options) -> bool:
    with open_text(path, options) as file:
        lines = filter(str.strip, iter(partial(file.readline, MAX_ROW_CHARACTERS + 2), ""))
        first, second = next(lines), next(lines, "")
    return first.endswith("\n") and first.rstrip().endswith("}") and second[:1] not in ("", ",")


def _read_lines(path: Path, options: Options) -> Records:
    for number, line in enumerate(read_lines(path, options), 1):
        for record in [BARE_LINE] if line.isspace() else decode(line.rstrip(), path, number):
            yield number, record


def _read_document(path: Path, options: Options) -> tuple[list[Any], bool]:
    """Return the records that are asked for, and whether the document has a validation split."""
    values = read_document(path, options)
    if len(values) > 1:
        return values, False
    (document,) = values
    if isinstance(document, dict) and options.all_parts:
        lists = [key for key, value in document.items() if isinstance(value, list) and value]
        forms = {key: _form(document[key][0]) for key in lists}
        if chosen := choose(str(path), lists, options.split, lambda one, other: forms[one] == forms[other]):
            return [record for key in chosen.names for record in document[key]], chosen.has_validation
        if pairs := nested_pairs(document, path):
            return pairs, False
    return _unwrap(document, path, options), False


def _form(record: Any) -> object:
    return record.keys() if isinstance(record, dict) else type(record)


def _as_objects(records: Iterable[Any], options: Options) -> Records:
    records = iter(records)
    first = list(islice(records, _SAMPLE_ROWS))
    names = _name_items(first, options)
    has_header = first[:1] == [names]
    for position, record in islice(enumerate(chain(first, records), 1), has_header, None):
        match record:
            case str():
                yield position, {"text": record}
            case [str(text), {"entities": entities}] if options.count_known(["entities"]):  # as spaCy has them
                yield position, {"text": text, "entities": entities}
            case list() if names and len(record) == len(names):
                yield position, dict(zip(names, record, strict=True))
            case _:
                yield position, record


def _name_items(records: list[Any], options: Options) -> list[str]:
    """Name the columns of records that are lists of single values. Of a text and its label, the text is the longer."""
    if not records or not all(_is_column(record) and len(record) == len(records[0]) for record in records):
        return []
    if all(isinstance(item, str) for item in records[0]) and options.count_known(records[0]) > 1:
        return records[0]
    lengths = [sum(len(as_text(item)) for item in column) for column in zip(*records, strict=True)]
    if options.labelled and len(lengths) == 2:
        return ["text", "label"] if lengths[0] >= lengths[1] else ["label", "text"]
    return [f"column{position}" for position in range(1, len(lengths) + 1)]


def _unwrap(document: Any, path: Path, options: Options) -> list[Any]:
    """Find the records in a document: a list, a list under some key, a table by columns, or one record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if document.keys() == {"classes", "annotations"} and options.count_known(["entities"]):  # spaCy's pairs, wrapped
        return [record for record in document["annotations"] or () if record]
    lists = [key for key, value in document.items() if _is_record_list(value)]
    if options.split in lists:
        return document[options.split]
    familiar = [key for key in lists if options.count_known(document[key][0])]
    if not familiar and not options.count_known(document):  # or else the lists are details of one record
        familiar = lists
    if len(familiar) > 1:
        raise UsageError(f"{path} holds several lists of records ({', '.join(familiar)}). Give each its own file.")
    if familiar:
        return document[familiar[0]]
    values = list(document.values())
    if len(values) == 1 and isinstance(values[0], dict) and not options.count_known(document):
        return _unwrap(values[0], path, options)
    if values and all(isinstance(value, dict) for value in values):
        if not options.count_known(document):  # records by their id
            return values
        index = {key: None for column in values for key in column}  # what pandas writes by default
        return [{name: column.get(key) for name, column in document.items()} for key in index]
    if len(values) > 1 and all(_is_column(value) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return [document]


def _is_column(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, dict) for item in value)


def _is_record_list(value: Any) -> bool:
    """Return whether a value is a list of records. A chat's turns are objects too, but belong to one record."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    keys = {str(key).lower() for key in value[0]}
    return not (keys >= {"role", "content"} or keys >= {"from", "value"} or keys >= {"type", "function"})
