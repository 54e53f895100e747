"""Compute an exported model's answers to rows: labels, scores or responses."""

from collections.abc import Iterator
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

from acctrain import UsageError
from acctrain.errors import require
from acctrain.files.predicting import Answerer, Request
from acctrain.files.prepared.splits import Example
from acctrain.files.roles.columns import Columns
from acctrain.files.roles.conversation import read_conversation
from acctrain.files.rows import Row
from acctrain.hf.chat.control import ControlTokens
from acctrain.hf.chat.documents import prepared_document
from acctrain.hf.chat.scoring import Scorer
from acctrain.hf.chat.sequences import escaped, speakers_of
from acctrain.hf.chat.template import Chat, TemplateRefuses, stop_ids
from acctrain.hf.labelled import classifier_collator, texts_of, tokenize
from acctrain.hf.lengths import CHARACTERS_A_TOKEN, context_length
from acctrain.hf.loading import load, load_exported, quietly
from acctrain.hf.lora.adapter_files import CONFIG_FILE, find_base
from acctrain.hf.losses.passes import class_logits
from acctrain.hf.packing.fitting import fit_out
from acctrain.launching.cpu import reusing_memory

ADDED = {
    "single_label_classification": ("predicted_label", "confidence"),
    "multi_label_classification": ("predicted_labels", "confidence"),
    "regression": ("predicted_score",),
}
_GENERATED_AT_ONCE = 8


def classifier(model_dir: Path, columns: Columns, facts: dict[str, Any]) -> Answerer:
    """Load an exported classifier, and return the function that gives rows their labels or scores."""
    model = load_exported(AutoModelForSequenceClassification, model_dir)
    tokenizer = load(AutoTokenizer, str(model_dir))
    collate = classifier_collator(model.config, tokenizer)
    fit_out(model, packed=collate.packed)
    max_length = facts["max_length"]
    problem = model.config.problem_type
    names = model.config.id2label
    both_ends = facts["long_texts"] == "fit"

    def read_off(logits: torch.Tensor) -> list[list[Any]]:
        if problem == "regression":
            return [[float(f"{score:.6g}")] for (score,) in logits.tolist()]
        if problem == "single_label_classification":
            confidences, labels = (column.tolist() for column in logits.softmax(1).max(1))
            return [[names[label], round(confidence, 4)] for label, confidence in zip(labels, confidences, strict=True)]
        return [labels_of(scores) for scores in logits.sigmoid()]

    def labels_of(scores: torch.Tensor) -> list[Any]:
        chosen = (scores > torch.tensor(facts.get("thresholds", 0.5))).nonzero()[:, 0].tolist()
        chosen.sort(key=lambda label: -scores[label])
        labels = [names[label] for label in chosen]
        return [
            facts["separator"].join(labels) if facts["separator"] else labels,
            [round(scores[n].item(), 4) for n in chosen],
        ]

    @torch.inference_mode()
    @reusing_memory()
    def answer(rows: list[Row]) -> list[list[Any]]:
        answers: list[list[Any]] = [[None] * len(ADDED[problem]) for _ in rows]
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


def generator(model_dir: Path, columns: Columns, facts: dict[str, Any], max_new_tokens: int) -> Answerer:
    """Load an exported language model, and return the function that gives rows their responses."""
    model = _load_language_model(model_dir)
    tokenizer = load(AutoTokenizer, str(model_dir))
    limit = context_length(model.config, tokenizer)
    chat = None if "text" in columns else Chat(tokenizer)
    ends = stop_ids(model, tokenizer, chat)
    # transformers takes whatever a call leaves unset from the model's own settings, such as a repetition penalty.
    model.generation_config = GenerationConfig(eos_token_id=ends, pad_token_id=tokenizer.pad_token_id)
    control = chat.control if chat else ControlTokens(tokenizer)
    control_tokens = facts["control_tokens"]
    opening = Scorer(chat).opening() if chat else ""
    opening_ids = control.encode([opening])[0][0] if opening.strip() else []

    def ids_of(text: str, **options: bool) -> list[int]:
        return [] if len(text) > CHARACTERS_A_TOKEN * limit else control.encode([text], **options)[0][0]

    def prompt_of(row: Row) -> list[int]:
        if chat is None:
            text, _ = prepared_document(columns["text"].text(row), control, control_tokens)
            return ids_of(text, add_special_tokens=True) if text.strip() else []
        conversation = chat.adapted(read_conversation(row, columns))
        while conversation.turns and conversation.turns[-1].role == "assistant":  # The answer to be compared with.
            conversation = conversation.before(-1)
        if not speakers_of(conversation):
            return []
        try:
            text = chat.render(conversation if control_tokens else escaped(conversation, control), prompt=True)
        except TemplateRefuses as error:
            raise UsageError(f"{row.where}: {error}.") from None
        return ids_of(text)

    def generate(prompts: list[list[int]], room: int) -> Iterator[tuple[str, bool]]:
        """Yield each response, and whether it ended by itself."""
        inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(model.device)
        with quietly():
            outputs = model.generate(**inputs, max_new_tokens=room, do_sample=False)
        for output in outputs[:, inputs["input_ids"].shape[1] :].tolist():
            said = output[len(opening_ids) :] if output[: len(opening_ids)] == opening_ids else output
            text = tokenizer.decode(list(takewhile(lambda token: token not in ends, said)), skip_special_tokens=True)
            text = text.strip().removesuffix(chat.ending(False).closing).strip() if chat else text
            yield text, any(token in ends for token in output)

    def answer(rows: list[Row]) -> list[list[Any]]:
        answers: list[list[Any]] = [[None] for _ in rows]
        prompts = {index: ids for index, row in enumerate(rows) if 0 < len(ids := prompt_of(row)) < limit}
        unanswered = [row for index, row in enumerate(rows) if index not in prompts]
        Request.warn_of_rows(unanswered, f"blank or beyond the model's {limit} tokens, so left without a response")
        cut_off: list[Row] = []
        for batch in _similar_lengths(prompts):
            # A prompt near the model's limit has less room to answer in, and must not shorten its neighbours.
            for room, group in groupby(batch, lambda index: min(max_new_tokens, limit - len(prompts[index]))):
                indices = list(group)
                for index, (text, ended) in zip(
                    indices, generate([prompts[index] for index in indices], room), strict=True
                ):
                    answers[index] = [text]
                    cut_off += [] if ended else [rows[index]]
        Request.warn_of_rows(cut_off, "the response was cut off by --max-new-tokens or the model's limit")
        return answers

    return answer


def _load_language_model(model_dir: Path) -> Any:
    if not (model_dir / CONFIG_FILE).is_file():
        return load_exported(AutoModelForCausalLM, model_dir)
    require("peft", "lora")
    model = load_exported(AutoModelForCausalLM, Path(find_base(model_dir)))
    with quietly():
        model.load_adapter(str(model_dir))
    return model


def _similar_lengths(prompts: dict[int, list[int]]) -> list[list[int]]:
    order = sorted(prompts, key=lambda index: len(prompts[index]))
    return [order[start : start + _GENERATED_AT_ONCE] for start in range(0, len(order), _GENERATED_AT_ONCE)]
