"""Fine-tune a causal language model by direct preference optimization."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from acctrain import UsageError, hf
from acctrain.files import CHAT_SCHEMA, PREFERENCE_SCHEMA, Example, Request, Split, Table
from acctrain.recipes.base import FileRecipe, PlainScoring
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.dropout import train_as_evaluated
from acctrain.recipes.common.examples import held_out_rows
from acctrain.recipes.common.language_models import (
    USUAL_HELD_OUT,
    LanguageModelMixin,
    LanguageModelReading,
    goes_without_template,
    language_model_facts,
    open_language_model,
    tokenize_for_language_model,
)
from acctrain.recipes.common.sources import Sources, given_columns, open_source
from acctrain.recipes.common.tasks.task import ROWS_SHOWN
from acctrain.recipes.common.text import describe_lengths
from acctrain.recipes.preference.fields import PreferenceFields
from acctrain.recipes.preference.loss import (
    log_probabilities,
    preference_loss,
    scores_without_reference,
)

_TOKENS_A_PASS = 1024  # on a CPU
_SHOWN_CHARACTERS = 300


class PairsOnTheStoredBase(hf.PairSplit):
    """These evaluation pairs are scored on the base as its files have it, where training holds it rounded."""

    @property
    def fingerprint(self) -> str:
        return f"{super().fingerprint} on the stored base"


@dataclass(frozen=True)
class ChosenAnswers:
    """This dataset has each pair's prompt with its chosen answer."""

    pairs: hf.PairSplit

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Example:
        return self.pairs.sides(index)[0]


@dataclass(kw_only=True)
class Preference(PreferenceFields, LanguageModelMixin[LanguageModelReading], FileRecipe[LanguageModelReading]):
    """Teach a Hugging Face language model to prefer the chosen answer of each pair to the rejected one, with DPO."""

    command_name = "preference"
    trusted_loss = True
    usual_settings: ClassVar[Mapping[str, Any]] = {"warmup": 0.1, "weight_decay": 0.0, "batch_size": 8}

    # The data

    def open_file(self, source: str, split: str) -> Table:
        known = [*PREFERENCE_SCHEMA.names, *CHAT_SCHEMA.usual["prompt"], *CHAT_SCHEMA.usual["messages"]]
        return open_source(self, source, split, known)

    def find_columns(self, table: Table) -> Columns:
        given = given_columns(self, ["prompt", *PREFERENCE_SCHEMA.usual, *self.extra_roles])
        return PREFERENCE_SCHEMA.find(table, given, plain=goes_without_template(self, self.chat_template))

    def read(self) -> LanguageModelReading:
        sources = Sources.open(self)
        reads_chats = sources.train.columns["chosen"].holds_messages
        if reads_chats != sources.last.columns["chosen"].holds_messages:
            raise UsageError(
                f"Only one of {self.train} and {sources.eval_reader.eval} is plain text without a prompt column. Give "
                "both the same columns, or add --recipe.chat_template none."
            )
        template = None if goes_without_template(self, self.chat_template) else self.chat_template
        if template and not reads_chats:
            raise UsageError(
                f"{self.train} has plain texts and no prompt column, so a chat template cannot be applied. Leave out "
                "--recipe.chat_template, or give --recipe.prompt_column."
            )
        model = open_language_model(sources, self, is_chat=reads_chats, template=template)
        records, preprocessing = tokenize_for_language_model(
            sources, model, hf.LanguageModel.pair_encoder, [reads_chats]
        )
        examples = sources.split(records, self._held_out)
        model = model.fitted_to(examples.train, self.origin)

        def as_pairs(split: Split) -> hf.PairSplit:
            is_on_stored_base = split is examples.eval and self.exports_adapter and self.frozen_dtype in ("bf16", "nf4")
            kind = PairsOnTheStoredBase if is_on_stored_base else hf.PairSplit
            return kind(split.records, split.rows, split.labels)

        chosen, rejected = map(model.text.show_scored, as_pairs(examples.train).sides(0))
        data = sources.as_data(
            examples,
            as_pairs,
            **model.pair_batching(),
            max_tokens=model.token_cap(_TOKENS_A_PASS),
            fingerprint=sources.fingerprint(examples, preprocessing),
            example=f"chosen: {chosen}\nrejected: {rejected}",
        )
        return LanguageModelReading(
            examples=examples,
            data=data,
            base_files=hf.BaseFiles.of(self.model),
            language_model=model,
            facts=language_model_facts(sources, model) | {"chat": reads_chats},
        )

    def fitted_settings(self) -> dict[str, Any]:
        lr = 5e-5 if self.lora_rank else 1e-5
        lr *= min(1, 576 / self.reading.language_model.width)
        return {"epochs": 3 if len(self.reading.examples.train) < 500 else 1, "lr": lr}

    def score_basis(self, metric: str) -> Mapping[str, Any]:
        has_no_scale = metric in ("eval/accuracy", "eval/chosen_log_prob")
        return {**super().score_basis(metric), "beta": None if has_no_scale else self.beta}

    def describe(self) -> Mapping[str, Any]:
        pairs = self.reading.data.train.facts
        lengths = describe_lengths(pairs["length"], self.reading.language_model.text.max_length)
        return {**super().describe(), **lengths, "duplicates": len(pairs) - len(np.unique(pairs["digest"]))}

    def _held_out(self, whole: Split, groups: np.ndarray) -> np.ndarray:
        if self.hold_out == "rows":  # Even so, neighbours with one prompt stay together.
            whole = hf.PairSplit(whole.records, whole.rows, whole.labels)
        return held_out_rows(self, whole, groups, usual=USUAL_HELD_OUT)

    # The model

    def load_model(self) -> nn.Module:
        model = super().load_model()
        train_as_evaluated(hf.LanguageModel.unwrap(model))
        return model

    # Training and use

    def loss(self, model: Any, batch: dict[str, Any]) -> Any:
        return preference_loss(model, batch, self.beta)

    def reference_scores(self, model: Any, batch: dict[str, Any], *, training: bool) -> Tensor:
        with nullcontext() if training else hf.as_exported(model, rounded=False):
            return log_probabilities(hf.TokenLosses.of(model, batch)).ratios

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        if "chosen_is_likelier" in metrics:  # A model that is scored plainly has no reference to have margins over.
            return {}
        margins = metrics["margins"].numpy()
        worst = [index for index in np.argsort(margins, kind="stable")[:ROWS_SHOWN] if margins[index] <= 0]
        rows = [self._shown_pair(index) | {"margin": float(margins[index])} for index in worst]
        return {"Most wrongly ranked pairs": rows}

    def sample_answers(self, model: Any) -> list[dict[str, Any]]:
        pairs = self.reading.data.eval
        return self.reading.language_model.sample_answers(model, ChosenAnswers(pairs) if pairs else ())

    @classmethod
    def predict_file(cls, request: Request) -> None:
        hf.predict_responses(request)

    def answered_examples(self, model: Any) -> Any:
        return ChosenAnswers(self.reading.data.eval or self.reading.data.train)

    def plain_scoring(self, *, of_export: bool) -> PlainScoring:
        language_model = self.reading.language_model
        padded = replace(language_model, text=language_model.text.padded())
        return PlainScoring(padded.pair_batching()["collate"], scores_without_reference)

    def _shown_pair(self, index: int) -> dict[str, Any]:
        def answer(side: Example) -> str:
            text = self.tokenizer.decode(side.ids[side.marks.argmax() :].tolist(), skip_special_tokens=True)
            return text.strip()[:_SHOWN_CHARACTERS]

        pairs = self.reading.data.eval
        chosen, rejected = pairs.sides(index)
        return {"prompt": pairs.records.text(pairs.rows[index]), "chosen": answer(chosen), "rejected": answer(rejected)}
