"""Write an exported reranker's score for each row's passage, or a list of scores for a list of passages."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from transformers import AutoModelForSequenceClassification

from acctrain import UsageError, hf
from acctrain.files import Example, Request, Row, parse_literal
from acctrain.recipes.common.aliases import Answerer, Columns
from acctrain.recipes.common.lists import items_in
from acctrain.recipes.common.pairs import KNOWN
from acctrain.recipes.reranker.reading import SIDES, find_columns


def predict(request: Request) -> None:
    if request.top_k:
        raise UsageError("--top-k lists a classifier's labels. A reranker gives each passage a score, to sort by.")
    table = request.open(KNOWN)
    given = dict.fromkeys(SIDES) | request.as_trained(table, SIDES) | request.given
    columns = find_columns(table, given | {"negative": "none", "label": "none"})
    request.refuse_other_input(table, columns)
    hf.TextModel.refuse_unspelt_input(request, table, columns)
    request.write(table, ["predicted_score"], partial(_answerer, request, columns))


def _answerer(request: Request, columns: Columns) -> Answerer:
    text = hf.TextModel.open(request.model_dir, purpose="classification")
    text = replace(text, max_length=request.facts["max_length"])
    model = text.load_for_prediction(AutoModelForSequenceClassification)

    @torch.inference_mode()
    def answer(rows: list[Row]) -> list[list[Any]]:
        lists = [[(columns["query"].text(row), one) for one in items_in(columns["passage"], row)] for row in rows]
        pairs = list({pair: None for own in lists for pair in own if all(map(str.strip, pair))})
        tokens = text.tokenize(pairs)
        scores: dict[tuple[str, str], float] = {}
        for batch in Request.batch_by_length({place: len(one.ids) for place, one in enumerate(tokens)}):
            examples = [Example(np.array(tokens[place].ids), np.array(tokens[place].types)) for place in batch]
            logits = hf.class_logits(model, send_to_device(text.collator(examples), model.device))
            scores.update(zip((pairs[place] for place in batch), logits[:, 0].tolist(), strict=True))
        cut = {pair for pair, one in zip(pairs, tokens, strict=True) if one.is_truncated}
        listed = list(zip(rows, lists, strict=True))
        Request.warn_of_rows([row for row, own in listed if cut.intersection(own)], f"cut to {text.max_length} tokens")
        Request.warn_of_rows([row for row, own in listed if set(own) - scores.keys()], "blank, so left without a score")
        answers = []
        for row, own in listed:
            found = [round(scores[pair], 6) if pair in scores else None for pair in own]
            is_list = len(found) != 1 or isinstance(parse_literal(columns["passage"].value(row)), list)
            answers.append([found if is_list else found[0]])
        return answers

    return answer
