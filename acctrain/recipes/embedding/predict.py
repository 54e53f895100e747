"""Compute an exported model's vector for each row of a file."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from accelerate.utils import send_to_device

from acctrain import UsageError
from acctrain.files import CLASSIFICATION_SCHEMA, Example, Field, Request, Row, Table
from acctrain.hf import TextModel
from acctrain.recipes.common.aliases import Answerer
from acctrain.recipes.common.lists import texts_in
from acctrain.recipes.common.pairs import usual_names
from acctrain.recipes.embedding.columns import KNOWN
from acctrain.recipes.embedding.encoder import add_pooler, auto_class, embed, lower_case
from acctrain.recipes.embedding.examples import for_pooling
from acctrain.recipes.embedding.prompts import unpooled_tokens
from acctrain.recipes.embedding.sentence_config import read_sentence_config

log = logging.getLogger(__name__)

_ROLES = ("text", "anchor", "positive")


def predict(request: Request) -> None:
    table = request.open(KNOWN, labelled=request.header, documents=True)
    role, field = _find_column(request, table)
    request.refuse_other_input(table, {role: field})
    TextModel.refuse_unspelt_input(request, table, {role: field})
    request.write_vectors(table, partial(_answerer, request, role, field))


def _find_column(request: Request, table: Table) -> tuple[str, Field]:
    """Return the column of a flag, or else one of training, or else one with a usual name.

    Its role picks the prompt.
    """
    trained = request.as_trained(table, _ROLES)
    if len(request.given) > 1:
        raise UsageError(
            f"Give only one of {' and '.join(map(table.column_flag, request.given))}: a row gets one vector."
        )
    names: dict[str, str | None] = {**(request.given or trained)}
    if not names and "text" not in request.trained_columns and not table.has("text"):
        names = {role: None for role in _ROLES[1:] if table.matching(usual_names(table, role))}
    role, name = next(iter(names.items()), ("text", None))
    usual = CLASSIFICATION_SCHEMA.usual["text"] if role == "text" else usual_names(table, role)
    field = Field.find(table, role, ["text"] if role == "text" and table.has("text") else usual, name)
    if len(names) > 1:
        log.warning("%s holds pairs, and %r is embedded. For the other, add --positive-column.", table.name, field.name)
    return role, field


def _text(role: str, field: Field, row: Row) -> str:
    """Return a row's one text. A positive may be in a list, as in training."""
    if role != "positive":
        return field.text(row)
    texts = texts_in(field, row)
    if len(texts) > 1:
        raise UsageError(
            f"{row.where}, column {field.name!r}: found a list of {len(texts)} texts, and a row gets one vector. "
            f"Give each a row of its own, or take the first with --positive-column '{field.name}.0'."
        )
    return "".join(texts)


def _answerer(request: Request, role: str, field: Field) -> Answerer:
    folder = str(request.model_dir)
    max_length = request.facts["max_length"]
    text = replace(TextModel.open(folder, purpose="embedding"), max_length=max_length)
    tokenizer = text.tokenizer
    collate = text.collator
    sentence_config = read_sentence_config(folder, text.config)
    if sentence_config.lowers_case:
        lower_case(tokenizer)
    model = text.load_for_prediction(auto_class(folder, text.config))
    add_pooler(model, sentence_config).to(model.device).eval()
    prompts = {
        "anchor": sentence_config.prompts.get("query", ""),
        "positive": sentence_config.prompts.get("document", ""),
    }
    prompt = prompts.get(role, sentence_config.default_prompt)
    if role == "text" and "anchor" in request.facts["columns"] and {*prompts.values()} != {prompt}:
        log.warning(
            "The model was trained with prompts for queries and documents, and %r is embedded as neither. "
            "Name it with --anchor-column for a query, or with --positive-column for a document.",
            field.name,
        )
    skipped = unpooled_tokens(sentence_config, tokenizer, prompt)

    @torch.inference_mode()
    def answer(rows: list[Row]) -> list[list[np.ndarray | None]]:
        texts = {index: (prompt + own,) for index, row in enumerate(rows) if (own := _text(role, field, row)).strip()}
        encoded = dict(zip(texts, text.tokenize(list(texts.values())), strict=True))
        Request.warn_of_rows(
            [row for index, row in enumerate(rows) if index not in texts], "blank, so left without a vector"
        )
        Request.warn_of_rows(
            [rows[index] for index in encoded if encoded[index].is_truncated], f"cut to the first {max_length} tokens"
        )
        vectors: dict[int, np.ndarray] = {}
        for batch in Request.batch_by_length({index: len(ids) for index, (ids, _, _) in encoded.items()}):
            examples = [Example(np.array(encoded[index][0]), np.array(encoded[index][1])) for index in batch]
            part = send_to_device(for_pooling(collate, examples, [skipped] * len(batch)), model.device)
            vectors.update(zip(batch, embed(model, part).cpu().numpy(), strict=True))
        return [[vectors.get(index)] for index in range(len(rows))]

    return answer
