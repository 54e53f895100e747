"""Fine-tune a cross-encoder to score passages for a query."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from acctrain import Gather, Mean, UsageError, hf
from acctrain.files import Encoder, Request, Split, Table
from acctrain.recipes.base import FileRecipe, PlainScoring, Reading
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.conversion import export_onnx
from acctrain.recipes.common.default_models import Candidate, DefaultModels
from acctrain.recipes.common.examples import held_out_by_digest, leading_rows
from acctrain.recipes.common.pairs import KNOWN
from acctrain.recipes.common.sources import Sources, given_columns, open_source
from acctrain.recipes.common.text import (
    check_unused_columns,
    describe_lengths,
    export_facts,
    open_text_model,
    plain_facts,
    tokenize,
)
from acctrain.recipes.reranker.fields import RerankerFields
from acctrain.recipes.reranker.pairs import Pairs, RankedPairs, Scale
from acctrain.recipes.reranker.predict import predict
from acctrain.recipes.reranker.reading import SIDES, encode, find_columns, query_groups

logger = logging.getLogger(__name__)

_MODELS = DefaultModels(
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1",
    (
        Candidate("cross-encoder/ms-marco-MiniLM-L6-v2", 23e6, cost=85e6),
        Candidate("cross-encoder/ms-marco-MiniLM-L12-v2", 33e6, cost=185e6),
    ),
)
_USUAL_HELD_OUT = 200  # queries
_MINED_FOR_EVALUATION = 10
# CrossEncoder would otherwise apply a sigmoid, under which high scores tie.
_RAW_SCORES = {"activation_fn": "torch.nn.modules.linear.Identity"}


@dataclass(frozen=True, kw_only=True)
class JudgedPassages(Reading):
    """This is the reading of `reranker`. Its `examples` are the queries, and its `data` are their pairs."""

    text: hf.TextModel
    scale: Scale


@dataclass(kw_only=True)
class Reranker(RerankerFields, FileRecipe[JudgedPassages]):
    """Fine-tune a Hugging Face model to read a query and a passage together, and to score how well it answers."""

    command_name = "reranker"
    export_formats = ("onnx",)
    trusted_loss = True
    usual_settings: ClassVar[Mapping[str, Any]] = {"warmup": 0.1, "weight_decay": 0.01, "batch_size": 32}
    default_models = _MODELS
    kept_fields = ("max_length",)

    @property
    def tokenizer(self) -> Any:
        return self.reading.text.tokenizer

    # The data

    def open_file(self, source: str, split: str) -> Table:
        return open_source(self, source, split, KNOWN)

    def find_columns(self, table: Table) -> Columns:
        return find_columns(table, given_columns(self, [*SIDES, "negative", "label"]))

    def read(self) -> JudgedPassages:
        sources = Sources.open(self)
        check_unused_columns(sources)
        self.choose_model(sources.files)
        text = open_text_model(sources, "classification", self.max_length)
        if self.max_length is None:
            text = text.with_longest_length()
            self.max_length = text.max_length
        records, preprocessing = tokenize(
            sources, text, lambda _, columns: Encoder(partial(encode, columns=columns, model=text))
        )
        held_out = partial(held_out_by_digest, self, usual=_USUAL_HELD_OUT)
        examples = sources.split(records, held_out, group=query_groups, select=leading_rows)
        scale = Scale.of(examples.train)

        def as_pairs(queries: Split) -> Pairs:
            if queries is examples.train:
                return self._training_pairs(queries, scale, text)
            pairs = RankedPairs(queries, scale if queries.records is records[0] else Scale.of(queries), text)
            if not pairs.has_rankings:
                pairs.mine(_MINED_FOR_EVALUATION)
            return pairs

        query, passage = (records[0].text(examples.train.rows[0] + place)[:300] for place in (0, 1))
        data = sources.as_data(
            examples,
            as_pairs,
            collate=text.collator,
            length=text.token_count,
            packed=text.packed,
            max_tokens=text.token_cap(),
            fingerprint=sources.fingerprint(examples, preprocessing, self.mined_negatives),
            example=f"{query} | {passage}",
        )
        return JudgedPassages(
            examples=examples, data=data, base_files=hf.BaseFiles.of(self.model), text=text, scale=scale
        )

    def fitted_settings(self) -> dict[str, Any]:
        data = self.reading.data
        epochs = min(10, max(2, math.ceil(300 * 32 / len(data.train))))
        lr = 5e-5 * min(1, math.sqrt(6 * 384 / self.reading.text.size))
        # Where each query has one judged passage, the loss covers the wrong ones, and a ranking does not.
        is_ranked = data.eval and (data.eval.has_rankings or (data.eval.mined and not data.eval.has_wrong_passages))
        return {"epochs": epochs, "lr": lr, "best_metric": "max:eval/ndcg_at_10" if is_ranked else "min:eval/loss"}

    def describe(self) -> Mapping[str, Any]:
        reading = self.reading
        pairs = reading.data.train
        sample = np.linspace(0, len(pairs) - 1, min(len(pairs), 1000)).astype(int)
        lengths = describe_lengths(np.array([len(pairs[place].ids) for place in sample]), reading.text.max_length)
        facts = {"queries": pairs.query_count, "mined_negatives": pairs.mined, "grades": list(reading.scale)}
        return {**facts, **lengths, **super().describe(), "duplicates": pairs.duplicates}

    def _training_pairs(self, queries: Split, scale: Scale, text: hf.TextModel) -> Pairs:
        pairs = Pairs(queries, scale, text)
        if self.scored:
            return pairs
        if not pairs.relevance.any():
            raise UsageError(f"{self.train} has no right passage to train on. Check --recipe.label_column.")
        if pairs.has_wrong_passages:
            return pairs
        pairs.mine(self.mined_negatives)
        if not pairs.mined and pairs.relevance.min() == 1:
            raise UsageError(f"{self.train} pairs every query with every passage, so none is wrong. Add wrong ones.")
        logger.info("%s lacks wrong passages, so %s are mined from its others.", self.train, f"{pairs.mined:,}")
        return pairs

    # The model

    def load_model(self) -> nn.Module:
        text = self.reading.text
        has_score = text.config.num_labels == 1  # Its output layer is then loaded, and any other starts anew.
        model = text.load_lazily(
            AutoModelForSequenceClassification, labels=[text.config.id2label[0] if has_score else "LABEL_0"]
        )
        model.config.problem_type = None
        model.config.sentence_transformers = getattr(model.config, "sentence_transformers", {}) | _RAW_SCORES
        return model

    def sparse_embedding(self, model: Any) -> nn.Embedding | None:
        return self.reading.text.token_table(model)

    # Training and use

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        return _scores(hf.class_logits(model, batch), batch, training=model.training)

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        return self.reading.data.eval.summarize(metrics["scores"].numpy())

    def export(self, model: Any, path: Path) -> None:
        text = self.reading.text
        text.save(model, path)
        self.finish_export(path, **export_facts(text, "cut"))

    def export_as(self, model: Any, path: Path, format: str, quantize: str | None) -> None:
        export_onnx(self, model, path, quantize)

    def load_export(self, path: Path) -> Any:
        return hf.load_export(AutoModelForSequenceClassification, path)

    def check_inputs(self, model: Any, path: Path) -> None:
        self.reading.text.check_tokenizer(path)

    def plain_scoring(self, *, of_export: bool) -> PlainScoring:
        def loss(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
            return _scores(model(**batch["inputs"]).logits, batch, training=False)

        return PlainScoring(self.reading.text.padded().collator, loss)

    @classmethod
    def predict_file(cls, request: Request) -> None:
        predict(request)

    @classmethod
    def facts_for(cls, model_dir: Path) -> Mapping[str, Any] | None:
        if not hf.architecture_of(model_dir).endswith("ForSequenceClassification"):
            return None
        config = hf.TextModel.open(model_dir).config
        is_cross_encoder = vars(config).keys() & {"sentence_transformers", "sbert_ce_default_activation_function"}
        return plain_facts(model_dir) if is_cross_encoder and config.num_labels == 1 else None


def _scores(logits: Tensor, batch: dict[str, Any], *, training: bool) -> dict[str, Any]:
    scores = logits[:, 0].float()
    losses = F.binary_cross_entropy_with_logits(scores, batch["labels"], reduction="none")
    return {"loss": Mean.of(losses)} if training else {"loss": Mean.of(losses), "scores": Gather(scores)}
