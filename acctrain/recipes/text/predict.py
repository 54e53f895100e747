"""Adds a trained model's answers to the rows of a file."""

import json
import logging
from collections.abc import Callable, Iterator
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from acctrain import UsageError
from acctrain.errors import require
from acctrain.files import Row, Table, open_table, write_table
from acctrain.recipes.text.base import TASK_FILE
from acctrain.recipes.text.batches import Example
from acctrain.recipes.text.cache import in_chunks
from acctrain.recipes.text.chat import messages_of, render, says_something, stop_tokens
from acctrain.recipes.text.columns import CLASSIFYING, GENERATING, Columns, for_classifying, for_generating, known_names
from acctrain.recipes.text.labelled import classifier_collator, texts_of, tokenize
from acctrain.recipes.text.models import context_length, fit_out, load, quietly
from acctrain.recipes.text.passes import class_logits

log = logging.getLogger(__name__)

Answerer = Callable[[list[Row]], list[list[Any]]]
"""From some rows to the values to add to each."""
_FLAG = "--{}-column"
_CLASSIFIED_AT_ONCE, _GENERATED_AT_ONCE = 32, 8


def predict(
    model_dir: Path,
    source: str,
    output: Path | None,
    *,
    encoding: str | None = None,
    header: bool = True,
    max_new_tokens: int = 256,
    **named_columns: str | None,
) -> None:
    """Write `source` with its answers to `output`, or to standard output. Columns are named as `text_column=...`."""
    if not (model_dir / TASK_FILE).is_file():
        raise UsageError(
            f"{model_dir} holds no model from text-classification or causal-lm. Give a run folder or its model/. "
            "If the run was killed before it wrote one, use `acctrain export` first."
        )
    task = json.loads((model_dir / TASK_FILE).read_text())
    classifying = task["task"] == "text-classification"
    known = (*known_names(CLASSIFYING if classifying else GENERATING), *task["columns"].values())
    known += tuple(name for name in named_columns.values() if name and not name.isdigit())
    table = open_table(source, encoding=encoding, header=header, split="test", known=known, flag_prefix="--")
    if output is not None and output.exists() and any(map(output.samefile, table.files)):
        raise UsageError(f"{output} is the input. Give --output another name.")
    given = {name.removesuffix("_column"): value for name, value in named_columns.items() if value is not None}
    columns = _find_columns(table, task["columns"], given, classifying)

    def rows() -> Iterator[list[Any]]:
        if classifying:
            answer = _classifier(model_dir, columns, task["max_length"])
        else:
            answer = _generator(model_dir, columns, max_new_tokens)
        for chunk in in_chunks(table.rows(blank=True), lambda row: sum(len(str(value)) for value in row.values)):
            yield from (row.values + added for row, added in zip(chunk, answer(chunk), strict=True))

    names = list(table.columns)
    for name in ("predicted_label", "confidence") if classifying else ("generated_response",):
        while name in names:
            name += "_"
        names.append(name)
    write_table(output, names, rows())


def _find_columns(table: Table, trained: dict[str, str], given: dict[str, str], classifying: bool) -> Columns:
    """A column comes from its flag, or else has the name that it had in training, or else a usual one."""
    roles = [role for role in trained if role != "label"] if classifying else ["messages", "prompt", "text"]
    if extra := given.keys() - roles:
        raise UsageError(f"This model has no use for {_FLAG.format(min(extra))}. Leave it out.")
    as_trained = {role: name for role, name in trained.items() if name in table.columns and (classifying or not given)}
    names = {role: given.get(role, as_trained.get(role)) for role in roles}
    if classifying:
        return for_classifying(table, names, _FLAG, pairs="pair" in roles)
    columns = for_generating(table, names, _FLAG)
    # A model trained on responses is asked a question even by a bare text, such as a line of a text file.
    return {"prompt": columns["text"]} if "text" in columns and "text" not in trained else columns


def _load(kind: Any, model_dir: Path) -> tuple[Any, Any]:
    if (model_dir / "adapter_config.json").is_file():
        require("peft", "lora")
    model = load(kind, str(model_dir), dtype=torch.float32)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return model.to(device).eval(), load(AutoTokenizer, str(model_dir))


def _classifier(model_dir: Path, columns: Columns, max_length: int) -> Answerer:
    model, tokenizer = _load(AutoModelForSequenceClassification, model_dir)
    collate = classifier_collator(model.config, tokenizer)
    fit_out(model, packed=collate.packed)

    @torch.inference_mode()
    def answer(rows: list[Row]) -> list[list[Any]]:
        answers: list[list[Any]] = [[None, None] for _ in rows]
        texts = {index: found for index, row in enumerate(rows) if (found := texts_of(row, columns))}
        encoded = dict(zip(texts, tokenize(tokenizer, list(texts.values()), max_length), strict=True))
        _warn([row for index, row in enumerate(rows) if index not in texts], "blank, so left without a label")
        _warn([rows[index] for index in encoded if encoded[index][2]], f"judged on the first {max_length} tokens")
        for batch in _similar_lengths({index: ids for index, (ids, _, _) in encoded.items()}, _CLASSIFIED_AT_ONCE):
            examples = [Example(np.array(encoded[index][0]), np.array(encoded[index][1])) for index in batch]
            best = class_logits(model, send_to_device(collate(examples), model.device)).softmax(1).max(1)
            for index, confidence, label in zip(batch, best.values.tolist(), best.indices.tolist(), strict=True):
                answers[index] = [model.config.id2label[label], round(confidence, 4)]
        return answers

    return answer


def _generator(model_dir: Path, columns: Columns, max_new_tokens: int) -> Answerer:
    model, tokenizer = _load(AutoModelForCausalLM, model_dir)
    limit = context_length(model.config, tokenizer)
    ends = stop_tokens(model, tokenizer, chatting="text" not in columns)

    def prompt_of(row: Row) -> list[int]:
        if "text" in columns:
            text = row.text(columns["text"])
            return tokenizer(text, verbose=False)["input_ids"] if text.strip() else []
        messages = messages_of(row, columns)
        while messages and messages[-1]["role"] == "assistant":  # The answer to be compared with.
            messages.pop()
        if not any(map(says_something, messages)):
            return []
        text = render(tokenizer, messages, row.where, prompt=True)
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def generate(prompts: list[list[int]], room: int) -> Iterator[tuple[str, bool]]:
        """Each response, and whether it ended by itself."""
        inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(model.device)
        with quietly():
            outputs = model.generate(
                **inputs, max_new_tokens=room, do_sample=False, eos_token_id=ends, pad_token_id=tokenizer.pad_token_id
            )
        for output in outputs[:, inputs["input_ids"].shape[1] :].tolist():
            text = tokenizer.decode(list(takewhile(lambda token: token not in ends, output)), skip_special_tokens=True)
            yield text if "text" in columns else text.strip(), any(token in ends for token in output)

    def answer(rows: list[Row]) -> list[list[Any]]:
        answers: list[list[Any]] = [[None] for _ in rows]
        prompts = {index: ids for index, row in enumerate(rows) if 0 < len(ids := prompt_of(row)) < limit}
        unanswered = [row for index, row in enumerate(rows) if index not in prompts]
        _warn(unanswered, f"blank or beyond the model's {limit} tokens, so left without a response")
        cut_off: list[Row] = []
        for batch in _similar_lengths(prompts, _GENERATED_AT_ONCE):
            # A prompt near the model's limit has less room to answer in, and must not shorten its neighbours.
            for room, group in groupby(batch, lambda index: min(max_new_tokens, limit - len(prompts[index]))):
                indices = list(group)
                for index, (text, ended) in zip(
                    indices, generate([prompts[index] for index in indices], room), strict=True
                ):
                    answers[index] = [text]
                    cut_off += [] if ended else [rows[index]]
        _warn(cut_off, "the response was cut off by --max-new-tokens or the model's limit")
        return answers

    return answer


def _similar_lengths(sequences: dict[int, list[int]], size: int) -> list[list[int]]:
    order = sorted(sequences, key=lambda index: len(sequences[index]))
    return [order[start : start + size] for start in range(0, len(order), size)]


def _warn(rows: list[Row], problem: str) -> None:
    if rows:
        log.warning("%s%s: %s.", rows[0].where, f" and {len(rows) - 1} more" if len(rows) > 1 else "", problem)
