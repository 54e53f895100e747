"""The `causal-lm` recipe."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from acctrain import UsageError
from acctrain.files import Table
from acctrain.files.prepared.encoding import Encoder
from acctrain.hf.packing.batches import Collator
from acctrain.hf.chat.template import Chat
from acctrain.files.roles.columns import BESIDES, GENERATING, Columns, for_generating, known_names
from acctrain.hf.chat.documents import document_encoder
from acctrain.hf.packing.families import packs_for_generating
from acctrain.hf.language_model import LanguageModelRecipe
from acctrain.hf.losses.passes import language_model_loss
from acctrain.hf.predicting import predict_responses
from acctrain.hf.chat.sequences import ChatEncoder, show_scored
from acctrain.files.roles.verdicts import find_verdicts


@dataclass(kw_only=True)
class CausalLM(LanguageModelRecipe):
    """Fine-tune a Hugging Face language model on chats, on prompts and responses, or on plain text."""

    messages_column: str | int | None = None
    """The column with lists of messages: a name, a position from 1, or a path such as data.turns."""
    prompt_column: str | int | None = None
    """The column with the prompt, or a template of several, such as '{title}: {body}'."""
    response_column: str | int | None = None
    """The column with the response."""
    text_column: str | int | None = None
    """The column with plain text, all of which is scored."""
    label_column: str | int | None = None
    """The column that says whether an answer is good. Rows with false are left out. none trains on every row."""

    command_name = "causal-lm"
    trusted_loss = True
    _TASK = "causal-lm"
    _KEPT_FIELDS = (*LanguageModelRecipe._KEPT_FIELDS, "label_column")
    _KNOWN_COLUMNS = known_names(GENERATING)
    _USUAL_SETTINGS: ClassVar[Mapping[str, Any]] = {"warmup": 0.05, "weight_decay": 0.0, "batch_size": 8}

    def loss(self, model: Any, batch: dict[str, Any]) -> Any:
        with self._computing(model, batch, training=model.training):
            return language_model_loss(self._stock(model), batch)

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        return {"perplexity": math.exp(min(metrics["loss"], 700))}  # Beyond that, exp overflows.

    _predict = staticmethod(predict_responses)

    def _fitted_settings(self) -> dict[str, Any]:
        # Wider models need lower rates: 1e-4 for the default model, 1.4e-5 at a width of 4,096.
        width = getattr(self._config.get_text_config(), "hidden_size", 4096)
        lr = 3e-4 if self.lora_rank else 1e-4 * min(1, 576 / width)
        return {"epochs": 3 if len(self._train) < 2000 else 1, "lr": lr}

    def _shown_example(self) -> str:
        """The first row's: several examples, where its conversation is split."""
        starts = np.flatnonzero(~self._train.records.follows[self._train.rows])
        count = starts[1] if len(starts) > 1 else len(self._train)
        return "\n\n".join(show_scored(self._train[index], self._tokenizer) for index in range(count))

    def _find_columns(self, table: Table) -> Columns:
        roles = [*GENERATING, *BESIDES]
        columns = for_generating(table, {role: getattr(self, f"{role}_column") for role in roles})
        return columns | find_verdicts(table, columns, self.label_column)

    @property
    def _is_chat(self) -> bool:
        return "text" not in self._columns

    def _check_columns(self, columns: list[Columns]) -> None:
        if ("text" in columns[0]) != ("text" in columns[-1]):
            raise UsageError(f"Only one of {self.train} and {self.eval} is plain text. Give both the same columns.")

    def _fit_length(self, files: list[tuple[Table, Columns]]) -> None:
        if self._is_chat:  # Plain text goes in windows, and loses nothing.
            super()._fit_length(files)

    def _encoder(self, table: Table, columns: Columns) -> Encoder:
        tokenizer, length, control = self._tokenizer, self._max_length, self.control_tokens
        if "text" in columns:
            return document_encoder(table, columns, tokenizer, length, control_tokens=control)
        chat, whole_answers = Chat(tokenizer, self.date), self.long_texts == "fit"
        return Encoder(ChatEncoder(columns, chat, length, whole_answers=whole_answers, control_tokens=bool(control)))

    def _collator(self) -> Collator:
        return Collator(packed=packs_for_generating(self._config), pad_id=self._tokenizer.pad_token_id, causal=True)
