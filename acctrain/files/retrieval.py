"""Read questions and the passages that answer them, as BEIR, LlamaIndex and SQuAD keep them, as a row for each pair."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from acctrain.errors import UsageError
from acctrain.files.rows import Blank, Options, Part, as_text, normalize_name
from acctrain.files.splits import VALIDATION, preferred

Record = dict[str, Any]
Judgment = tuple[str, str, bool]
"""A judgment holds a query's id, a passage's id, and whether the passage is relevant."""


def nested_pairs(document: Any, path: Path) -> list[Record] | None:
    """Return the pairs of a JSON document in LlamaIndex's or SQuAD's form, or None for any other."""
    try:
        match document:
            case {"queries": dict(queries), "corpus": dict(corpus), "relevant_docs": dict(relevant)}:
                return _pairs(queries, corpus, _judgments(relevant))
            case {"data": [{"paragraphs": [{"context": _, "qas": _}, *_]}, *_]}:
                return _labelled_if_needed([*_questions(document["data"])])
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(
            f"{path} begins like a file of SQuAD or LlamaIndex, but a part of it has another form ({error!r}). "
            "Mend it, or give a table with the columns query and passage."
        ) from None
    return None


def is_beir(path: Path) -> bool:
    """Return whether a path is a dataset's folder in BEIR's layout, or one of the files in its `qrels`."""
    folder = path.parent.parent if path.parent.name == "qrels" and path.is_file() else path
    return (folder / "qrels").is_dir() and any(folder.glob("corpus.*")) and any(folder.glob("queries.*"))


def read_beir(path: Path, options: Options, read: Callable[[Path, Options], Part]) -> tuple[Part, list[Path]]:
    """Return the judged pairs, and the three files that they come from. Only judged passages are held in memory."""

    def records(file: Path, *names: str) -> Iterator[Record]:
        part = read(file, options)
        columns = [normalize_name(name) for name in part.columns]
        if missing := [name for name in names if normalize_name(name) not in columns]:
            raise UsageError(f"{file} lacks the column {missing[0]}. In BEIR's layout it has {', '.join(names)}.")
        return (dict(zip(columns, row, strict=True)) for _, row in part.records() if not isinstance(row, Blank))

    folder = path if path.is_dir() else path.parent.parent
    splits = {file.name.partition(".")[0].lower(): file for file in sorted((folder / "qrels").iterdir())}
    qrels: Path | None = path
    if path.is_dir():
        qrels = next((splits[name] for name in preferred(options.split) if name in splits), None)
    if qrels is None:
        raise UsageError(f"{folder} has no split {options.split!r}. Name one of the files in {folder / 'qrels'}.")
    files = [qrels, min(folder.glob("queries.*")), min(folder.glob("corpus.*"))]
    judgments = [_judgment(row, qrels) for row in records(qrels, "query-id", "corpus-id", "score")]
    judged = {passage for _, passage, _ in judgments}
    queries = {as_text(row["id"]): row["text"] for row in records(files[1], "_id", "text")}
    corpus = {key: row for row in records(files[2], "_id", "text") if (key := as_text(row["id"])) in judged}
    if not (pairs := _pairs(queries, corpus, judgments)):
        raise UsageError(f"{qrels} holds no records.")
    has_validation = path.is_dir() and not splits.keys().isdisjoint(VALIDATION)
    rows = [[*pair.values()] for pair in pairs]
    return Part(str(qrels), "pair", [*pairs[0]], lambda: enumerate(rows, 1), has_validation=has_validation), files


def _judgment(row: Record, qrels: Path) -> Judgment:
    query, passage, score = (as_text(row[name]).strip() for name in ("queryid", "corpusid", "score"))
    if not re.fullmatch(r"-?\d+(\.\d*)?", score):
        raise UsageError(f"{qrels}: {query!r} and {passage!r} have the score {score!r:.40}. Give a number, such as 1.")
    return query, passage, float(score) > 0


def _judgments(relevant: Mapping[str, Any]) -> Iterator[Judgment]:
    for query, passages in relevant.items():
        if not isinstance(passages, dict):
            passages = dict.fromkeys(passages if isinstance(passages, list) else [passages], 1)
        yield from ((query, as_text(passage), score > 0) for passage, score in passages.items())


def _pairs(queries: Mapping[str, Any], corpus: Mapping[str, Any], judgments: Iterable[Judgment]) -> list[Record]:
    """Return a record for each judgment. An unknown id gives a blank text, so that its row counts as lost."""
    pairs = [
        {"query": queries.get(query), "passage": _passage(corpus.get(passage)), "label": int(is_relevant)}
        for query, passage, is_relevant in judgments
    ]
    return _labelled_if_needed(pairs)


def _passage(entry: Any) -> Any:
    """Join a title and a text with a space, as BEIR's own evaluation does."""
    if not isinstance(entry, dict):
        return entry
    return f"{as_text(entry.get('title'))} {as_text(entry.get('text'))}".strip()


def _questions(articles: list[Record]) -> Iterator[Record]:
    for article in articles:
        for paragraph in article["paragraphs"]:
            for question in paragraph["qas"]:
                yield {
                    "id": question.get("id"),
                    "article": article.get("title"),
                    "question": question["question"],
                    "context": paragraph["context"],
                    "answers": {"text": [answer["text"] for answer in question.get("answers", ())]},
                    "label": int(not question.get("is_impossible")),
                }


def _labelled_if_needed(pairs: list[Record]) -> list[Record]:
    if all(pair["label"] for pair in pairs):
        for pair in pairs:
            del pair["label"]
    return pairs
