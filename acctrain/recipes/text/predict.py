"""Adds a trained model's answers to the rows of a file."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from acctrain import UsageError
from acctrain.errors import require
from acctrain.files import Field, Row, Table, find_field, names_in, open_table, write_table
from acctrain.recipes.text.base import TASK_FILE
from acctrain.recipes.text.batches import Example
from acctrain.recipes.text.cache import in_chunks
from acctrain.recipes.text.chat import Chat, TemplateRefuses, stop_ids
from acctrain.recipes.text.columns import (
    BESIDES,
    CLASSIFYING,
    GENERATING,
    Columns,
    for_classifying,
    for_generating,
    known_names,
)
from acctrain.recipes.text.control import ControlTokens
from acctrain.recipes.text.conversation import read_conversation
from acctrain.recipes.text.labelled import classifier_collator, texts_of, tokenize
from acctrain.recipes.text.models import context_length, fit_out, load, quietly
from acctrain.recipes.text.passes import class_logits
from acctrain.recipes.text.scoring import Scorer
from acctrain.recipes.text.sequences import escaped, prepared_document, speakers_of
from acctrain.recipes.text.unused import warn_of_unused

log = logging.getLogger(__name__)

Answerer = Callable[[list[Row]], list[list[Any]]]
"""From some rows to the values to add to each."""
_FLAG = "--{}-column"
_ADDED = {
    "single_label_classification": ("predicted_label", "confidence"),
    "multi_label_classification": ("predicted_labels", "confidence"),
    "regression": ("predicted_score",),
}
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
    given = {name.removesuffix("_column"): value for name, value in named_columns.items() if value is not None}
    known = [*known_names(CLASSIFYING if classifying else GENERATING)]
    known += [
        name for field in (*task["columns"].values(), *given.values()) for name in names_in(field) if not name.isdigit()
    ]
    forms = {"labelled": classifying and header and "reading" in task, "documents": task.get("documents", False)}
    table = open_table(source, encoding=encoding, header=header, split="test", known=known, flag_prefix="--", **forms)
    if output is not None and output.exists() and any(map(output.samefile, table.files)):
        raise UsageError(f"{output} is the input. Give --output another name.")
    columns = _find_columns(table, task, given)

    def rows() -> Iterator[list[Any]]:
        answer = (
            _classifier(model_dir, columns, task)
            if classifying
            else _generator(model_dir, columns, task, max_new_tokens)
        )
        for chunk in in_chunks(table.rows(blank=True), lambda row: sum(len(str(value)) for value in row.values)):
            yield from (row.values + added for row, added in zip(chunk, answer(chunk), strict=True))

    names = list(table.columns)
    for name in _ADDED[load(AutoConfig, str(model_dir)).problem_type] if classifying else ("generated_response",):
        while name in names:
            name += "_"
        names.append(name)
    write_table(output, names, rows())


def _find_columns(table: Table, task: dict[str, Any], given: dict[str, str]) -> Columns:
    """A column comes from its flag, or else has the name that it had in training, or else a usual one."""
    trained, classifying = task["columns"], task["task"] == "text-classification"
    besides = list(BESIDES) if "reading" in task and not classifying else []
    roles = [role for role in trained if role != "label"] if classifying else ["messages", "prompt", "text", *besides]
    if extra := given.keys() - roles:
        raise UsageError(f"This model has no use for {_FLAG.format(min(extra))}. Leave it out.")
    as_trained = {
        role: name
        for role, name in trained.items()
        if role in roles and _has(table, name) and (classifying or role in besides or given.keys() <= {*besides})
    }
    if not classifying and not (given | as_trained).keys() & {"prompt"}:  # they go with the form that was trained on
        as_trained = {role: name for role, name in as_trained.items() if role not in ("context", "history")}
    as_trained |= dict.fromkeys(task.get("left_out", ()), "none")
    names = {role: given.get(role, as_trained.get(role)) for role in roles}
    if classifying:
        columns = for_classifying(table, names, _FLAG, pairs="pair" in roles)
    else:
        columns = for_generating(table, names, _FLAG)
        if "text" in columns and "text" not in trained:  # it is asked a question even by a line of a text file
            columns = {"prompt": columns["text"]}
    for role, name in trained.items():
        if "{" in name and role in columns and role not in given and columns[role].name != name:
            log.warning(
                "The model was trained on the %s %r, and gets the column %r alone.", role, name, columns[role].name
            )
    for role in ("system", "context", "tools") if "prompt" in columns else ("tools",):
        if role in trained and role not in columns and role not in given:
            log.warning(
                "The model was trained with a %s column, and %s has none. See %s.", role, table.name, _FLAG.format(role)
            )
    answers = {
        role: Field.of(table, table.find_named(name, ""))
        for role in ("response", "label")
        if table.has(name := trained.get(role, ""))
    }
    warn_of_unused(table, columns | answers, _FLAG, left_out=task.get("left_out", ()), known=True)
    return columns


def _has(table: Table, name: str) -> bool:
    """Whether the table has the column, path or template of that name."""
    with suppress(UsageError):
        return name in table.columns or (bool(re.search(r"[{.\[]", name)) and bool(find_field(table, "", (), name, "")))
    return False


def _load(kind: Any, model_dir: Path) -> tuple[Any, Any]:
    if (model_dir / "adapter_config.json").is_file():
        require("peft", "lora")
    model = load(kind, str(model_dir), dtype=torch.float32)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return model.to(device).eval(), load(AutoTokenizer, str(model_dir))


def _classifier(model_dir: Path, columns: Columns, task: dict[str, Any]) -> Answerer:
    model, tokenizer = _load(AutoModelForSequenceClassification, model_dir)
    collate = classifier_collator(model.config, tokenizer)
    fit_out(model, packed=collate.packed)
    max_length, problem, names = task["max_length"], model.config.problem_type, model.config.id2label

    def read_off(logits: torch.Tensor) -> list[Any]:
        if problem == "regression":
            return [float(f"{logits.item():.6g}")]
        if problem == "single_label_classification":
            confidence, label = logits.softmax(0).max(0)
            return [names[label.item()], round(confidence.item(), 4)]
        scores = logits.sigmoid()
        chosen = (scores > torch.tensor(task.get("thresholds", 0.5))).nonzero()[:, 0].tolist()
        chosen.sort(key=lambda label: -scores[label])
        labels = [names[label] for label in chosen]
        return [
            task["separator"].join(labels) if task["separator"] else labels,
            [round(scores[n].item(), 4) for n in chosen],
        ]

    @torch.inference_mode()
    def answer(rows: list[Row]) -> list[list[Any]]:
        answers: list[list[Any]] = [[None] * len(_ADDED[problem]) for _ in rows]
        texts = {index: found for index, row in enumerate(rows) if (found := texts_of(row, columns))}
        encoded = dict(zip(texts, tokenize(tokenizer, list(texts.values()), max_length), strict=True))
        _warn([row for index, row in enumerate(rows) if index not in texts], "blank, so left without a label")
        _warn([rows[index] for index in encoded if encoded[index][2]], f"judged on the first {max_length} tokens")
        for batch in _similar_lengths({index: ids for index, (ids, _, _) in encoded.items()}, _CLASSIFIED_AT_ONCE):
            examples = [Example(np.array(encoded[index][0]), np.array(encoded[index][1])) for index in batch]
            logits = class_logits(model, send_to_device(collate(examples), model.device)).cpu()
            for index, own in zip(batch, logits, strict=True):
                answers[index] = read_off(own)
        return answers

    return answer


def _generator(model_dir: Path, columns: Columns, task: dict[str, Any], max_new_tokens: int) -> Answerer:
    model, tokenizer = _load(AutoModelForCausalLM, model_dir)
    limit = context_length(model.config, tokenizer)
    ends = stop_ids(model, tokenizer, chatting="text" not in columns)
    chat = None if "text" in columns else Chat(tokenizer)
    control, control_tokens = chat.control if chat else ControlTokens(tokenizer), task.get("control_tokens", True)
    opening = Scorer(chat).opening() if chat and "reading" in task else ""
    opening_ids = control.encode([opening])[0][0] if opening.strip() else []

    def prompt_of(row: Row) -> list[int]:
        if chat is None:
            text, _ = prepared_document(columns["text"].text(row), control, control_tokens)
            return control.encode([text], add_special_tokens=True)[0][0] if text.strip() else []
        conversation = chat.adapted(read_conversation(row, columns))
        while conversation.turns and conversation.turns[-1].role == "assistant":  # The answer to be compared with.
            conversation = conversation.before(-1)
        if not speakers_of(conversation):
            return []
        try:
            text = chat.render(conversation if control_tokens else escaped(conversation, control), prompt=True)
        except TemplateRefuses as error:
            raise UsageError(f"{row.where}: {error}.") from None
        return control.encode([text])[0][0]

    def generate(prompts: list[list[int]], room: int) -> Iterator[tuple[str, bool]]:
        """Each response, and whether it ended by itself."""
        inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(model.device)
        with quietly():
            outputs = model.generate(
                **inputs, max_new_tokens=room, do_sample=False, eos_token_id=ends, pad_token_id=tokenizer.pad_token_id
            )
        for output in outputs[:, inputs["input_ids"].shape[1] :].tolist():
            said = output[len(opening_ids) :] if output[: len(opening_ids)] == opening_ids else output
            text = tokenizer.decode(list(takewhile(lambda token: token not in ends, said)), skip_special_tokens=True)
            text = text.strip().removesuffix(chat.ending(False).closing).strip() if chat else text
            yield text, any(token in ends for token in output)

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
