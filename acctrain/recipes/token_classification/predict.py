"""Run `acctrain predict` for a model that finds entities."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from transformers import AutoModelForTokenClassification

from acctrain import UsageError
from acctrain.files import Field, Request, Row, Table, normalize_name, parse_literal
from acctrain.hf import TextModel
from acctrain.recipes.common.aliases import Answerer, Columns
from acctrain.recipes.token_classification.columns import SCHEMA, USUAL, find_text, find_tokens
from acctrain.recipes.token_classification.examples import TagCollator
from acctrain.recipes.token_classification.reading import Text, tokens_in, warn_of_lone_tokens
from acctrain.recipes.token_classification.scores import Answer, likeliest, read_entities, token_logits
from acctrain.recipes.token_classification.tags import OUTSIDE, Entity
from acctrain.recipes.token_classification.windows import tokenize, windows_of

Finder = Callable[[Sequence[Text]], list[dict[Entity, float]]]


def predict_entities(request: Request) -> None:
    table = request.open(SCHEMA.names, tagged=True)
    columns = _find_columns(request, table)
    if "tokens" in columns:
        warn_of_lone_tokens(table, columns["tokens"])
    request.refuse_other_input(table, columns)
    TextModel.refuse_unspelt_input(request, table, columns)
    added = ["predicted_entities", "predicted_tags"] if "tokens" in columns else ["predicted_entities"]
    request.write(table, added, partial(_answerer, request, columns))


def _find_columns(request: Request, table: Table) -> Columns:
    """Find the tokens if the model was trained on tokens or there is nothing else, and the text that they are of."""
    names = dict.fromkeys(("text", "tokens")) | request.as_trained(table, ("text", "tokens")) | request.given
    if len(request.given) > 1:
        raise UsageError(f"Give either {table.column_flag('text')} or {table.column_flag('tokens')}, not both.")
    texts = [column for column in table.matching(USUAL["text"]) if _holds_text(table, column)]
    has_tokens = bool(table.matching(USUAL["tokens"]))
    if texts and not request.given and not any(_holds_tokens(table, one) for one in table.matching(USUAL["tokens"])):
        has_tokens = False
        if normalize_name(names["tokens"] or "") in USUAL["tokens"]:
            names["tokens"] = None
    # A column of text that was trained on as tokens with spaces between them holds ordinary text now.
    if names["tokens"] in [table.columns[column] for column in texts] and not request.given:
        names = {"text": names["tokens"], "tokens": None}
    wants_tokens = has_tokens and ("tokens" in request.facts["columns"] or not (texts or names["text"]))
    if "text" in request.given or not (names["tokens"] or wants_tokens):
        return {"text": find_text(table, names)}
    tokens = find_tokens(table, names)
    beside = [column for column in texts if column not in tokens.columns]
    return {"tokens": tokens} | ({"text": Field.of(table, beside[0])} if beside else {})


def _holds_text(table: Table, column: int) -> bool:
    return any(isinstance(row.values[column], str) for row in table.sample)


def _holds_tokens(table: Table, column: int) -> bool:
    """Return whether a column holds tokens, and not their count or the objects that Prodigy and spaCy write."""
    values = [parse_literal(row.values[column]) for row in table.sample]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return any(isinstance(item, str) and item.strip(" .0123456789") for item in items)


def _answerer(request: Request, columns: Columns) -> Answerer:
    find = _finder(request)
    per_word = request.facts["per_word"]

    def answer(rows: list[Row]) -> list[list[Any]]:
        texts = [
            Text.joining(tokens_in(row, columns["tokens"])) if "tokens" in columns else Text(columns["text"].text(row))
            for row in rows
        ]
        answers: list[list[Any]] = []
        unplaced: list[Row] = []
        for row, text, entities in zip(rows, texts, find(texts), strict=True):
            if text.words is None:
                answers.append([_spans(text.text, entities)])
                continue
            tags = _tags(text.words, entities, per_word)
            spans = _spans(text.text, entities)
            if "text" in columns:
                original = columns["text"].text(row)
                placed = _placed(text, entities, original)
                if placed is None:
                    unplaced.append(row)
                else:
                    spans = _spans(original, placed)
            answers.append([spans, tags])
        Request.warn_of_rows(
            unplaced, "the tokens are not in the text, so offsets count in the tokens joined by spaces"
        )
        return answers

    return answer


def _finder(request: Request) -> Finder:
    text = TextModel.open(request.model_dir, purpose="classification")
    model = text.load_for_prediction(AutoModelForTokenClassification)
    tokenizer = text.tokenizer
    collate = TagCollator(text.collator)
    names = [model.config.id2label[output] for output in range(model.config.num_labels)]

    @torch.inference_mode()
    def find(texts: Sequence[Text]) -> list[dict[Entity, float]]:
        by_text = [list(windows_of(tokens, request.facts["max_length"])) for tokens in tokenize(tokenizer, texts)]
        windows = [window for own in by_text for window in own]
        answers: dict[int, Answer] = {}
        for taken in Request.batch_by_length({index: len(window.example.ids) for index, window in enumerate(windows)}):
            batch = send_to_device(collate([windows[index].example for index in taken]), model.device)
            confidence, outputs = likeliest(token_logits(model, batch), batch)
            for index, *own in zip(taken, outputs.cpu().numpy(), confidence.cpu().numpy(), strict=True):
                answers[index] = Answer(windows[index].words, *own)
        in_order = (answers[index] for index in range(len(windows)))
        per_word = request.facts["per_word"]
        return [read_entities([next(in_order) for _ in own], names, per_word=per_word) for own in by_text]

    return find


def _spans(text: str, entities: dict[Entity, float]) -> list[dict[str, Any]]:
    return [
        {"start": start, "end": end, "label": label, "text": text[start:end], "score": round(score, 4)}
        for (start, end, label), score in entities.items()
    ]


def _tags(words: list[tuple[int, int]], entities: dict[Entity, float], per_word: bool) -> list[str]:
    tags = [OUTSIDE] * len(words)
    for start, end, label in entities:
        first = bisect_left(words, (start,))
        last = bisect_left(words, (end,))
        tags[first:last] = [label] if per_word else [f"B-{label}", *[f"I-{label}"] * (last - first - 1)]
    return tags


def _placed(joined: Text, entities: dict[Entity, float], text: str) -> dict[Entity, float] | None:
    """Return the entities with offsets in the text that the tokens were cut from, if it has them all in order."""
    starts = {}
    ends = {}
    at = 0
    for start, end in joined.words or ():
        if (found := text.find(joined.text[start:end], at)) < 0:
            return None
        starts[start] = found
        at = found + end - start
        ends[end] = at
    return {Entity(starts[start], ends[end], label): score for (start, end, label), score in entities.items()}
