"""Fine-tune a causal language model with supervision."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from acctrain import Estimate, UsageError, hf
from acctrain.files import CHAT_SCHEMA, Request, Split, Table
from acctrain.recipes.base import FileRecipe, PlainScoring
from acctrain.recipes.causal_lm.fields import CausalLMFields
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.examples import held_out_rows
from acctrain.recipes.common.language_models import (
    LANGUAGE_MODELS,
    USUAL_HELD_OUT,
    LanguageModelMixin,
    LanguageModelReading,
    language_model_facts,
    open_language_model,
    tokenize_for_language_model,
)
from acctrain.recipes.common.sources import Sources, given_columns, open_source

_TOKENS_A_PASS = 512  # on a CPU


@dataclass(kw_only=True)
class CausalLM(CausalLMFields, LanguageModelMixin[LanguageModelReading], FileRecipe[LanguageModelReading]):
    """Fine-tune a Hugging Face language model on chats, on prompts and responses, or on plain text."""

    command_name = "causal-lm"
    trusted_loss = True
    usual_settings: ClassVar[Mapping[str, Any]] = {"warmup": 0.05, "weight_decay": 0.0, "batch_size": 8}
    default_models = LANGUAGE_MODELS
    kept_fields = (*hf.LanguageModelFields.kept_fields, "label_column")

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

    def score_basis(self, metric: str) -> Mapping[str, Any]:
        if metric == "eval/exact_match":
            return super().score_basis(metric)
        vocabulary = self.reading.language_model.text.tokenizer.get_vocab()  # The other metrics are means over tokens.
        return {**super().score_basis(metric), "vocabulary": vocabulary}

    # Training and use

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        return self.reading.language_model.scores(model, batch)

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        loss = metrics["loss"]
        if not isinstance(loss, Estimate):
            return {"perplexity": _exp(loss)}
        return {"perplexity": Estimate(_exp(loss), _exp(loss.low), _exp(loss.high))}

    def sample_answers(self, model: Any) -> list[dict[str, Any]]:
        return self.reading.language_model.sample_answers(model, self.reading.examples.eval or ())

    @classmethod
    def predict_file(cls, request: Request) -> None:
        hf.predict_responses(request)

    @classmethod
    def facts_for(cls, model_dir: Path) -> Mapping[str, Any] | None:
        is_causal = hf.architecture_of(model_dir).endswith(("ForCausalLM", "LMHeadModel"))
        if not is_causal or (model_dir / "modules.json").is_file():
            return None
        return {"columns": {}, "control_tokens": None, "long_texts": "fit"}

    def answered_examples(self, model: Any) -> Any:
        return self.reading.examples.eval or self.reading.examples.train

    def plain_scoring(self, *, of_export: bool) -> PlainScoring:
        language_model = self.reading.language_model
        return PlainScoring(language_model.text.padded().collator, language_model.scores)


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))  # Beyond that, exp overflows.


def _first_row(train: Split, text: hf.TextModel) -> str:
    """Return the first row as the model sees it. It is several examples where its conversation has been split."""
    starts = np.flatnonzero(~train.follows)
    count = starts[1] if len(starts) > 1 else len(train)
    return "\n\n".join(text.show_scored(train[index]) for index in range(count))
