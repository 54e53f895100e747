"""Fine-tune a causal language model with supervision."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import nn

from acctrain import Origin, UsageError, hf
from acctrain.files import CHAT_SCHEMA, Request, Split, Table
from acctrain.recipes.base import FileRecipe
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.examples import held_out_rows
from acctrain.recipes.common.language_models import (
    USUAL_HELD_OUT,
    LanguageModelReading,
    language_model_facts,
    open_language_model,
    tokenize_for_language_model,
)
from acctrain.recipes.common.sources import Sources, given_columns, open_source
from acctrain.recipes.common.text import check_max_length, describe_lengths

_TOKENS_A_PASS = 512  # on a CPU


@dataclass(kw_only=True)
class CausalLM(hf.LanguageModelFields, FileRecipe[LanguageModelReading]):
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
    usual_settings: ClassVar[Mapping[str, Any]] = {"warmup": 0.05, "weight_decay": 0.0, "batch_size": 8}
    kept_fields = (*hf.LanguageModelFields.kept_fields, "label_column")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_max_length(self.max_length)
        self.check_fields()

    @property
    def tokenizer(self) -> Any:
        return self.reading.language_model.text.tokenizer

    # The data

    def open_file(self, source: str, split: str) -> Table:
        return open_source(self, source, split, CHAT_SCHEMA.names)

    def find_columns(self, table: Table) -> Columns:
        roles = [*CHAT_SCHEMA.usual, *self.extra_roles, "label"]
        return CHAT_SCHEMA.find(table, given_columns(self, roles))

    def read(self) -> LanguageModelReading:
        sources = Sources.open(self)
        is_chat = "text" not in sources.train.columns
        if is_chat != ("text" not in sources.last.columns):
            raise UsageError(
                f"Only one of {self.train} and {sources.eval_reader.eval} is plain text. Give both the same columns."
            )
        # Plain text goes in windows, so it loses nothing at any length.
        model = open_language_model(sources, self, is_chat=is_chat, template=self.chat_template, fits_length=is_chat)
        records, preprocessing = tokenize_for_language_model(sources, model, hf.LanguageModel.encoder)
        examples = sources.split(records, lambda *rows: held_out_rows(self, *rows, usual=USUAL_HELD_OUT))
        model = model.fitted_to(examples.train, self.origin)
        data = sources.as_data(
            examples,
            collate=model.text.collator,
            length=model.text.token_count,
            packed=model.text.packed,
            max_tokens=model.token_cap(_TOKENS_A_PASS),
            fingerprint=sources.fingerprint(examples, preprocessing),
            example=_first_row(examples.train, model.text),
        )
        return LanguageModelReading(
            examples=examples,
            data=data,
            base_files=hf.BaseFiles.of(self.model),
            language_model=model,
            facts=language_model_facts(sources, model),
        )

    def fitted_settings(self) -> dict[str, Any]:
        # Wider models need lower rates: 1e-4 for the default model, 1.4e-5 at a width of 4,096.
        lr = 3e-4 if self.lora_rank else 1e-4 * min(1, 576 / self.reading.language_model.width)
        return {"epochs": 3 if len(self.reading.examples.train) < 2000 else 1, "lr": lr}

    def describe(self) -> Mapping[str, Any]:
        lengths = describe_lengths(self.reading.examples.lengths, self.reading.language_model.text)
        return {**lengths, **super().describe()}

    # The model

    def load_model(self) -> nn.Module:
        return self.reading.language_model.load_lazily()

    def fit_initial_weights(self, model: Any, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
        return self.reading.language_model.fit_initial_weights(model, tensors, origin)

    def checkpoints_frozen_weights(self) -> bool:
        return not self.lora_rank

    def narrowed_parameters(self, model: Any) -> set[nn.Parameter]:
        return hf.LanguageModel.narrowed_parameters(model)

    def sparse_embedding(self, model: Any) -> nn.Embedding | None:
        return self.reading.language_model.text.token_table(model)

    def memory_savers(self) -> list[dict[str, Any]]:
        return self.reading.language_model.memory_savers()

    # Training and use

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        return hf.language_model_loss(model, batch)

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        return {"perplexity": math.exp(min(metrics["loss"], 700))}  # Beyond that, exp overflows.

    def export(self, model: Any, path: Path) -> None:
        self.reading.language_model.save(model, path)
        self.finish_export(path, **self.reading.facts)

    @classmethod
    def predict_file(cls, request: Request) -> None:
        hf.predict_responses(request)


def _first_row(train: Split, text: hf.TextModel) -> str:
    """Return the first row as the model sees it. It is several examples where its conversation has been split."""
    starts = np.flatnonzero(~train.follows)
    count = starts[1] if len(starts) > 1 else len(train)
    return "\n\n".join(text.show_scored(train[index]) for index in range(count))
