"""Compute an exported model's answers to rows: labels, scores or responses."""

from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from acctrain import UsageError
from acctrain.files.predicting import Answerer, Request
from acctrain.files.prepared.splits import Example
from acctrain.files.roles.columns import Columns
from acctrain.files.roles.conversation import read_conversation
from acctrain.files.rows import Row
from acctrain.hf.chat.sequences import speakers_of
from acctrain.hf.chat.template import TemplateRefuses
from acctrain.hf.generation.decoding import USUAL_NEW_TOKENS, Prompt, complete
from acctrain.hf.generation.responder import Responder
from acctrain.hf.generation.sampling import Sampling
from acctrain.hf.labelled import classifier_collator, texts_of, tokenize
from acctrain.hf.loading import load, load_exported
from acctrain.hf.losses.passes import class_logits
from acctrain.hf.packing.families import packs_for_generating
from acctrain.hf.packing.fitting import fit_out
from acctrain.hf.read_off import ReadOff
from acctrain.hf.runtimes.running import load_export


def classifier(request: Request, columns: Columns, read_off: ReadOff) -> Answerer:
    """Load an exported classifier, and return the function that gives rows their labels or scores."""
    model_dir = request.model_dir
    facts = request.facts
    model = load_exported(AutoModelForSequenceClassification, model_dir)
    tokenizer = load(AutoTokenizer, str(model_dir))
    collate = classifier_collator(model.config, tokenizer)
    fit_out(model, packed=collate.packed)
    max_length = facts["max_length"]
    both_ends = facts["long_texts"] == "fit"

    @torch.inference_mode()
    def answer(rows: list[Row]) -> list[list[Any]]:
        answers: list[list[Any]] = [[None] * len(read_off.columns) for _ in rows]
        texts = {index: found for index, row in enumerate(rows) if (found := texts_of(row, columns))}
        encoded = dict(
            zip(texts, tokenize(tokenizer, list(texts.values()), max_length, both_ends=both_ends), strict=True)
        )
        Request.warn_of_rows(
            [row for index, row in enumerate(rows) if index not in texts], "blank, so left without a label"
        )
        cut = [rows[index] for index in encoded if encoded[index].is_truncated]
        Request.warn_of_rows(cut, f"judged on {max_length} tokens from {'both ends' if both_ends else 'the start'}")
        for batch in Request.batch_by_length({index: len(ids) for index, (ids, _, _) in encoded.items()}):
            examples = [Example(np.array(encoded[index][0]), np.array(encoded[index][1])) for index in batch]
            logits = class_logits(model, send_to_device(collate(examples), model.device)).cpu()
            for index, own in zip(batch, read_off(logits), strict=True):
                answers[index] = own
        return answers

    return answer


def generator(request: Request, columns: Columns) -> Answerer:
    """Load an exported language model, and return the function that gives rows their responses."""
    sampling = Sampling(request.temperature, request.top_p, request.seed)
    model, responder = load_responder(request.model_dir, request.facts, is_chat="text" not in columns)
    numbers = count()

    def prompt_of(row: Row) -> list[int]:
        if responder.chat is None:
            return responder.encode_text(columns["text"].text(row))
        conversation = read_conversation(row, columns)
        while conversation.turns and conversation.turns[-1].role == "assistant":  # The answer to be compared with.
            conversation = conversation.before(-1)
        try:
            return responder.encode_chat(conversation) if speakers_of(conversation) else []
        except TemplateRefuses as error:
            raise UsageError(f"{row.where}: {error}.") from None

    def answer(rows: list[Row]) -> list[list[Any]]:
        prompts = [
            Prompt(ids, responder.room(ids, request.max_new_tokens or USUAL_NEW_TOKENS) if ids else 0, next(numbers))
            for ids in map(prompt_of, rows)
        ]
        unanswered = [row for row, prompt in zip(rows, prompts, strict=True) if prompt.room < 1]
        problem = f"blank or beyond the model's {responder.limit} tokens, so left without a response"
        Request.warn_of_rows(unanswered, problem)
        generated = complete(model, prompts, responder.ends, sampling)
        cut_off = [
            row for row, tokens in zip(rows, generated, strict=True) if tokens and not responder.has_ended(tokens)
        ]
        Request.warn_of_rows(cut_off, "the response was cut off by --max-new-tokens or the model's limit")
        return [[responder.answer_in(tokens) if tokens else None] for tokens in generated]

    return answer


def load_responder(model_dir: Path, facts: dict[str, Any], *, is_chat: bool) -> tuple[Any, Responder]:
    """Load an exported language model for generation."""
    model = load_export(AutoModelForCausalLM, model_dir)
    fit_out(model, packed=packs_for_generating(model.config))
    tokenizer = load(AutoTokenizer, str(model_dir))
    return model, Responder(model, tokenizer, is_chat=is_chat, control_tokens=facts["control_tokens"])
