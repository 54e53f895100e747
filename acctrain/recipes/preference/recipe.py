"""The `preference` recipe."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from acctrain import UsageError
from acctrain.files import Field, Table
from acctrain.files.prepared.encoding import Encoder
from acctrain.files.predicting import Request
from acctrain.files.prepared.splits import Example, Split
from acctrain.recipes.preference.batches import PairCollator
from acctrain.recipes.preference.columns import ANSWERS, Messages, find_columns, is_chat, is_whole
from acctrain.recipes.preference.loss import log_probabilities, preference_loss, train_as_evaluated
from acctrain.recipes.preference.pairs import (
    SHOWN_CHARACTERS,
    Pairs,
    PairsOnTheStoredBase,
    encode_pairs,
    padded_size,
    sides_of,
)
from acctrain.recipes.preference.reading import ChatReader, PlainReader
from acctrain.recipes.common.tasks.task import ROWS_SHOWN
from acctrain.files.roles.columns import BESIDES, GENERATING, Columns, known_names
from acctrain.hf.packing.families import packs_for_generating
from acctrain.hf.language_model import LanguageModelRecipe
from acctrain.hf.predicting import predict_responses
from acctrain.hf.chat.sequences import show_scored


@dataclass(kw_only=True)
class Preference(LanguageModelRecipe):
    """Teach a Hugging Face language model to prefer the chosen answer of each pair to the rejected one, with DPO."""

    prompt_column: str | int | None = None
    """The column with the prompt, or a template of several. With none, the prompt is what both answers begin with."""
    chosen_column: str | int | None = None
    """The column with the better answer: a text, or messages."""
    rejected_column: str | int | None = None
    """The column with the worse answer."""
    chat_template: str | None = None
    """In place of the model's: a Jinja file, a model that has one, a template, or none to join texts as they are."""
    beta: float = 0.1
    """How strongly the model is held to the one that it started from."""

    _USUAL_CAP = 1024
    command_name = "preference"
    trusted_loss = True
    _TASK = "preference"
    _KNOWN_COLUMNS = (*known_names(ANSWERS), *GENERATING["prompt"], *GENERATING["messages"])
    _USUAL_SETTINGS: ClassVar[Mapping[str, Any]] = {"warmup": 0.1, "weight_decay": 0.0, "batch_size": 8}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.beta < math.inf:
            raise UsageError(f"--recipe.beta is {self.beta}. Give a number above 0, such as 0.1.")

    def loss(self, model: Any, batch: dict[str, Any]) -> Any:
        with self._computing(model, batch, training=model.training):
            return preference_loss(self._stock(model), batch, self.beta)

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        margins = metrics["margins"].numpy()
        worst = [index for index in np.argsort(margins, kind="stable")[:ROWS_SHOWN] if margins[index] <= 0]
        return {"Most wrongly ranked pairs": [self._row(index) | {"margin": float(margins[index])} for index in worst]}

    def describe(self) -> Mapping[str, Any]:
        digests = self._dataset(self._train).facts["digest"]
        return {**super().describe(), "duplicates": len(digests) - len(np.unique(digests))}

    @staticmethod
    def _predict(request: Request) -> None:
        def adapt(table: Table, columns: Columns) -> Columns:
            if request.task["chat"] and "prompt" in columns.keys() - given.keys() and table.has(trained["chosen"]):
                chosen = Messages.within(Field.of(table, table.find_named(trained["chosen"], "")))
                if all(is_whole(chosen, row) for row in table.sample):  # the prompt may be just one of its turns
                    return {"messages": chosen} | {role: columns[role] for role in columns.keys() & {"system", "tools"}}
            if request.task["chat"]:
                return columns | {role: Messages.within(columns[role]) for role in columns.keys() & {*GENERATING}}
            if "prompt" not in columns:
                raise UsageError("This model was trained on plain text, and takes no messages. Give --prompt-column.")
            return {"text": columns["prompt"]}

        # A chosen conversation holds its prompt, and its last answer is not shown to the model.
        trained, given = dict(request.task["columns"]), dict(request.given)
        if request.task["chat"] and "prompt" not in trained:
            trained["messages"] = trained["chosen"]
        if request.task["chat"] and "chosen" in given:
            given["messages"] = given.pop("chosen")
        predict_responses(replace(request, task=request.task | {"columns": trained}, given=given), adapt)

    def reference_scores(self, model: Any, batch: dict[str, Any], *, training: bool) -> Tensor:
        with self._computing(model, batch, training=training, rounded=False):
            return log_probabilities(self._stock(model), batch).ratios

    def _stored_model(self) -> nn.Module:
        train_as_evaluated(self._stock(model := super()._stored_model()))
        return model

    def _row(self, index: int) -> dict[str, Any]:
        def answer(side: Example) -> str:
            text = self._tokenizer.decode(side.ids[side.marks.argmax() :].tolist(), skip_special_tokens=True)
            return text.strip()[:SHOWN_CHARACTERS]

        assert self._eval is not None
        chosen, rejected, _ = sides_of(self._eval[index])
        prompt = self._eval.records.text(self._eval.rows[index])
        return {"prompt": prompt, "chosen": answer(chosen), "rejected": answer(rejected)}

    def _fitted_settings(self) -> dict[str, Any]:
        lr = 5e-5 if self.lora_rank else 1e-5
        lr *= min(1, 576 / getattr(self._config.get_text_config(), "hidden_size", 4096))
        return {"epochs": 3 if len(self._train) < 500 else 1, "lr": lr}

    def _shown_example(self) -> str:
        chosen, rejected, _ = sides_of(self._train[0])
        return f"chosen: {show_scored(chosen, self._tokenizer)}\nrejected: {show_scored(rejected, self._tokenizer)}"

    def _find_columns(self, table: Table) -> Columns:
        given = {role: getattr(self, f"{role}_column") for role in ("prompt", *ANSWERS, *BESIDES)}
        columns = find_columns(table, given, plain=self._given_template != self.chat_template)
        vars(self).setdefault("_reads_chats", is_chat(columns))  # the training file comes first
        return columns

    def _check_columns(self, columns: list[Columns]) -> None:
        if is_chat(columns[0]) != is_chat(columns[-1]):
            raise UsageError(
                f"Only one of {self.train} and {self.eval} is plain text without a prompt column. Give both the same "
                "columns, or add --recipe.chat_template none."
            )

    @property
    def _is_chat(self) -> bool:
        return vars(self)["_reads_chats"]

    @property
    def _given_template(self) -> str | None:
        return None if str(self.chat_template).lower() == "none" else self.chat_template

    def _load_tokenizer(self) -> None:
        if self._given_template and not self._is_chat:
            raise UsageError(
                f"{self.train} has plain texts and no prompt column, so a chat template cannot be applied. Leave out "
                "--recipe.chat_template, or give --recipe.prompt_column."
            )
        super()._load_tokenizer()

    def _reading_options(self) -> list[Any]:
        return [*super()._reading_options(), self._is_chat]

    def _exported_facts(self) -> dict[str, Any]:
        return super()._exported_facts() | {"chat": self._is_chat}

    def _encoder(self, table: Table, columns: Columns) -> Encoder:
        tokenizer, control = self._tokenizer, self.control_tokens
        reader = ChatReader(tokenizer, control, self.date) if self._is_chat else PlainReader(tokenizer, control)
        lengths: dict[str, Any] = {"max_length": self._max_length, "whole_answers": self.long_texts == "fit"}
        return Encoder(partial(encode_pairs, columns=columns, reader=reader, end_id=tokenizer.eos_token_id, **lengths))

    def _split(self, whole: Split) -> tuple[Split, Split | None]:
        if self.hold_out == "rows":  # Even so, neighbours with one prompt stay together.
            whole = Pairs(whole.records, whole.rows, whole.labels)
        return super()._split(whole)

    def _dataset(self, split: Split) -> Pairs:
        is_on_stored_base = split is self._eval and self._exports_adapter and self.frozen_dtype in ("bf16", "nf4")
        return (PairsOnTheStoredBase if is_on_stored_base else Pairs)(split.records, split.rows, split.labels)

    def _lengths(self) -> np.ndarray:
        return self._dataset(self._train).facts["length"]

    def _batching(self) -> dict[str, Any]:
        batching = super()._batching()
        return batching if batching["packed"] else batching | {"length": padded_size}

    def _collator(self) -> PairCollator:
        return PairCollator(packed=packs_for_generating(self._config), pad_id=self._tokenizer.pad_token_id)
