"""Fine-tune a model to find entities, or to tag words."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForTokenClassification

from acctrain import Gather, Mean, Origin, hf
from acctrain.files import Encoder, Request, Split, Table
from acctrain.recipes.base import FileRecipe, PlainScoring, Reading
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.classifiers import check_labels
from acctrain.recipes.common.conversion import export_onnx
from acctrain.recipes.common.default_models import Candidate, DefaultModels
from acctrain.recipes.common.examples import held_out_rows
from acctrain.recipes.common.sources import Sources, given_columns, open_source
from acctrain.recipes.common.text import (
    describe_lengths,
    open_text_model,
    plain_facts,
    tokenize,
)
from acctrain.recipes.token_classification.columns import SCHEMA
from acctrain.recipes.token_classification.examples import UNSCORED, TagCollator, Windows, encode, text_of, words_of
from acctrain.recipes.token_classification.fields import TokenClassificationFields
from acctrain.recipes.token_classification.labels import Labels, find_labels, labels_of_model, rarest_labels
from acctrain.recipes.token_classification.predict import predict_entities
from acctrain.recipes.token_classification.reading import annotated_reader, find_scheme, warn_of_lone_tokens
from acctrain.recipes.token_classification.scores import Answer, likeliest, read_entities, score_entities, token_logits
from acctrain.recipes.token_classification.splitting import splitting_words, start_words_with_a_space
from acctrain.recipes.token_classification.tags import Entity

logger = logging.getLogger(__name__)

_MODELS = DefaultModels(
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    (
        Candidate("distilbert/distilroberta-base", 82e6, cost=260e6),
        Candidate("FacebookAI/roberta-base", 124e6, cost=520e6, updates=500),
        Candidate("FacebookAI/roberta-large", 354e6, cost=2800e6),
    ),
)
_USUAL_HELD_OUT = 500
_CHARACTERS_SHOWN = 500


@dataclass(frozen=True, kw_only=True)
class TaggedTexts(Reading):
    """This is the reading of `token-classification`."""

    text: hf.TextModel
    labels: Labels
    per_word: bool
    """Each word has a tag of its own, as parts of speech do, and neighbours never form one entity."""


@dataclass(kw_only=True)
class TokenClassification(TokenClassificationFields, FileRecipe[TaggedTexts]):
    """Fine-tune a Hugging Face model to find entities in texts, or to tag each word."""

    command_name = "token-classification"
    export_formats = ("onnx",)
    trusted_loss = True
    usual_settings: ClassVar[Mapping[str, Any]] = {"warmup": 0.06, "weight_decay": 0.01}
    default_models = _MODELS
    kept_fields = ("max_length", "split_words")

    @property
    def tokenizer(self) -> Any:
        return self.reading.text.tokenizer

    def before_init_from(self, origin: Origin) -> None:
        """Go on with the tokens that a tagger was trained on."""
        super().before_init_from(origin)
        theirs = origin.fields or Request.read_facts(origin.export_folder())
        if theirs.get("split_words") is False and ("spans_column" in theirs or "per_word" in theirs):
            self.split_words = False

    # The data

    def open_file(self, source: str, split: str) -> Table:
        return open_source(self, source, split, SCHEMA.names, tagged=True)

    def find_columns(self, table: Table) -> Columns:
        return SCHEMA.find(table, given_columns(self, SCHEMA.usual))

    def read(self) -> TaggedTexts:
        sources = Sources.open(self)
        scheme = find_scheme(*sources.train)
        per_word = scheme == "per word"  # for the evaluation's tags too
        if self.scored:  # The model's tokenizer is as it was trained.
            per_word = self.scored.facts["per_word"]
            self.split_words = False
        for table, columns in sources.files:
            if "tokens" in columns:
                warn_of_lone_tokens(table, columns["tokens"])
        self.choose_model(sources.files)
        text = open_text_model(sources, "classification", self.max_length)
        start_words_with_a_space(text.tokenizer)
        if self.split_words:
            line_breaks = "spans" in sources.train.columns  # A list of tokens has none to learn from.
            tokenizer = splitting_words(text.tokenizer, text.config.model_type, line_breaks=line_breaks)
            text = replace(text, tokenizer=tokenizer)
        encoder = partial(_encoder, text, per_word)
        records, preprocessing = tokenize(sources, text, encoder, options=[per_word])
        labels = labels_of_model(text.config, sources, records[0]) if self.scored else find_labels(sources, records)
        if scheme != "prefixed":
            how = "each word has its own" if per_word else "neighbours with the same tag are one entity"
            logger.info("The tags have no B- or I-, so %s.", how)
        codes = [rarest_labels(records[0]), *(np.zeros(len(file), np.int64) for file in records[1:])]
        examples = sources.split(records, lambda *rows: held_out_rows(self, *rows, usual=_USUAL_HELD_OUT), codes)
        numbers = {tag: number for number, tag in enumerate(labels.tags)}
        data = sources.as_data(
            examples,
            lambda split: Windows(split, numbers),
            collate=TagCollator(text.collator),
            length=text.token_count,
            packed=text.packed,
            max_tokens=text.token_cap(),
            fingerprint=sources.fingerprint(examples, preprocessing, labels.tags),
            example=_first_entities(examples.train),
        )
        base_files = hf.BaseFiles.of(self.model)
        return TaggedTexts(
            examples=examples, data=data, base_files=base_files, text=text, labels=labels, per_word=per_word
        )

    def fitted_settings(self) -> dict[str, Any]:
        # An update sees about as many tokens whether the texts are sentences or pages.
        count = len(self.reading.examples.train)
        length = self.reading.examples.lengths.mean()
        tokens = 512 if length * count < 500_000 else 1024
        batch_size = min(max(2 ** round(math.log2(tokens / length)), 4), 32)
        epochs = min(20, max(3, math.ceil(400 / math.ceil(count / batch_size))))
        lr = 2e-4 * min(1, 6 * 384 / self.reading.text.size)
        return {"batch_size": batch_size, "epochs": epochs, "lr": lr, "best_metric": "max:eval/f1"}

    def describe(self) -> Mapping[str, Any]:
        examples = self.reading.examples
        labels = self.reading.labels
        counts = Counter(entity.label for _, entities in texts_of(examples.train) for entity in entities)
        facts: dict[str, Any] = {"labels": {label: counts[label] for label in labels.names}}
        if labels.only_in_eval:
            facts["labels_only_in_eval"] = labels.only_in_eval
        texts = examples.train.digests[~examples.train.follows]
        facts |= {
            "texts": len(texts),
            **describe_lengths(examples.lengths, self.reading.text.max_length),
            **super().describe(),
        }
        return facts | {"duplicates": len(texts) - len(np.unique(texts))}

    # The model

    def load_model(self) -> nn.Module:
        text = self.reading.text
        tags = self.reading.labels.tags
        model = text.load_lazily(AutoModelForTokenClassification, labels=tags)
        for layer in hf.output_layers(model).values():
            hf.StoredWeights(layer).load()
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                # Most words are outside entities. Having to learn that first would wear the encoder down.
                nn.init.zeros_(layer.bias).data[0] = 0 if self.reading.per_word else math.log(5 * (len(tags) - 1))
        self._head().start_from_base(model, self.model, text.config, tell=self.starts_from_base)
        return model

    def fit_initial_weights(self, model: Any, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
        return self._head().fit_initial(model, tensors, origin)

    def sparse_embedding(self, model: Any) -> nn.Embedding | None:
        return self.reading.text.token_table(model)

    def _head(self) -> hf.Head:
        return hf.Head(AutoModelForTokenClassification, self.reading.labels.tags, self._match_outputs)

    def _match_outputs(self, trained: hf.Trained) -> dict[int, hf.HeadRow]:
        """Return the rows of the tags that stay. O alone is not kept, since there it also covered today's entities."""
        rows = trained.same_names(self.reading.labels.tags)
        return rows if rows.keys() - {0} else {}

    # Training and use

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        if not model.training:
            return _evaluation_scores(model, batch)
        total = F.cross_entropy(token_logits(model, batch), batch["targets"], ignore_index=UNSCORED, reduction="sum")
        return {"loss": Mean(total, (batch["targets"] != UNSCORED).sum())}

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        reading = self.reading
        assert reading.examples.eval is not None
        records = reading.examples.eval.records
        rows = reading.examples.eval.rows

        def answer(index: int) -> Answer:
            words = words_of(records, rows[index])
            return Answer(words, metrics["predicted"][index].numpy(), metrics["confidence"][index].numpy())

        def texts() -> Iterator[tuple[str, list[Entity], dict[Entity, float]]]:
            for first, last in pairwise([*np.flatnonzero(~records.follows[rows]), len(rows)]):
                answers = [answer(index) for index in range(first, last)]
                found = read_entities(answers, reading.labels.tags, per_word=reading.per_word)
                yield *text_of(records, rows[first]), found

        return score_entities(texts())

    def export(self, model: Any, path: Path) -> None:
        text = self.reading.text
        text.save(model, path)  # The pipeline's `stride` makes windows of the tokenizer's length.
        self.finish_export(
            path, max_length=text.max_length, per_word=self.reading.per_word, split_words=self.split_words
        )

    @classmethod
    def predict_file(cls, request: Request) -> None:
        predict_entities(request)

    def export_as(self, model: Any, path: Path, format: str, quantize: str | None) -> None:
        export_onnx(self, model, path, quantize)

    def load_export(self, path: Path) -> Any:
        return hf.load_export(AutoModelForTokenClassification, path)

    def check_inputs(self, model: Any, path: Path) -> None:
        self.reading.text.check_tokenizer(path)
        check_labels(path, self.reading.labels.tags)

    def plain_scoring(self, *, of_export: bool) -> PlainScoring:
        return PlainScoring(TagCollator(self.reading.text.padded().collator), _evaluation_scores)

    @classmethod
    def facts_for(cls, model_dir: Path) -> Mapping[str, Any] | None:
        if not hf.architecture_of(model_dir).endswith("ForTokenClassification"):
            return None
        tags = hf.TextModel.open(model_dir).config.id2label.values()
        return plain_facts(model_dir) | {"per_word": not any(tag.startswith(("B-", "I-")) for tag in tags)}


def _evaluation_scores(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    logits = token_logits(model, batch)
    losses = F.cross_entropy(logits, batch["targets"], ignore_index=UNSCORED, reduction="none")
    places = batch["places"]
    is_own = F.pad(places.diff() > 0, (1, 0), value=True)  # A shorter example's row repeats its last place.
    is_scored = is_own & (batch["targets"][places] != UNSCORED)
    confidence, predicted = likeliest(logits, batch)
    return {
        "loss": Mean.of((losses[places] * is_own).sum(1), is_scored.sum(1)),
        "confidence": Gather(confidence),
        "predicted": Gather(predicted),
    }


def texts_of(split: Split) -> Iterator[tuple[str, list[Entity]]]:
    """Yield each text with its entities, however many windows it has."""
    return (text_of(split.records, row) for row in split.rows[~split.follows])


def _encoder(text: hf.TextModel, per_word: bool, table: Table, columns: Columns) -> Encoder:
    read = annotated_reader(table, columns, per_word=per_word)
    return Encoder(lambda rows, notes: encode(read(rows, notes), notes, text.tokenizer, text.max_length))


def _first_entities(train: Split) -> str:
    """Return the first text that has entities, with those between double brackets."""
    text, entities = next((one for one in texts_of(train) if one[1]), None) or next(texts_of(train))
    shown = ""
    place = max(entities[0].start - _CHARACTERS_SHOWN // 2, 0) if entities else 0
    limit = place + _CHARACTERS_SHOWN
    for start, end, label in entities:
        if place <= start < limit:
            shown += f"{text[place:start]}[[{text[start:end]}]]({label})"
            place = end
    return shown + text[place:limit]
