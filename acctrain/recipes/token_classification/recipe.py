"""The `token-classification` recipe."""

import json
import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForTokenClassification

from acctrain import Gather, Mean, UsageError
from acctrain.files import Table
from acctrain.recipe import Origin
from acctrain.files.prepared.encoding import Encoder
from acctrain.hf.heads import Head, Row, Trained, output_layers, same_names
from acctrain.hf.loading import fp32_for_evaluation, head_for, is_quantized
from acctrain.files.predicting import read_task_file
from acctrain.hf.exporting.saving import save_state
from acctrain.files.prepared.splits import Split
from acctrain.hf.stored import fill
from acctrain.recipes.token_classification.columns import USUAL, find_columns
from acctrain.recipes.token_classification.examples import UNSCORED, TagCollator, Windows, encode, labels_in, text_of, words_of
from acctrain.recipes.token_classification.predict import predict_entities
from acctrain.recipes.token_classification.reading import annotated_reader, find_scheme, warn_of_lone_tokens
from acctrain.recipes.token_classification.scores import Answer, likeliest, read_entities, score_entities, token_logits
from acctrain.recipes.token_classification.splitting import splitting_words, start_words_with_a_space
from acctrain.recipes.token_classification.tags import Entity, look_alikes, tag_names
from acctrain.recipes.text.base import TextRecipe
from acctrain.hf.packing.batches import Collator
from acctrain.files.roles.columns import Columns, known_names
from acctrain.hf.packing.families import packs_for_classifying
from acctrain.hf.labelled import classifier_collator
from acctrain.hf.text_model import layers_times_width, load_for_training
from acctrain.hf.packing.token_cap import token_cap

log = logging.getLogger(__name__)

_MOST_LABELS = 1000
_CHARACTERS_SHOWN = 500


@dataclass(kw_only=True)
class TokenClassification(TextRecipe):
    """Fine-tune a Hugging Face model to find entities in texts, or to tag each word."""

    model: str = "auto"
    """A Hugging Face model's name, or a folder. auto is roberta-base for English, and else xlm-roberta-base."""
    max_length: int | None = None
    """The most tokens in a window. A longer text goes in several, which overlap."""
    tokens_column: str | int | None = None
    """The column with the list of tokens: a name, a position from 1, or a path such as data.words."""
    tags_column: str | int | None = None
    """The column with a tag for each token."""
    text_column: str | int | None = None
    """The column with the text that the spans lie in."""
    spans_column: str | int | None = None
    """The column with the entities, each as a start, an end and a label."""
    split_words: bool = True
    """Whether the tokenizer, also the exported one, reads punctuation as if it stood between spaces, as BERT's does."""

    command_name = "token-classification"
    trusted_loss = True
    _TASK = "token-classification"
    _KNOWN_COLUMNS = known_names(USUAL)
    _USUAL_SETTINGS: ClassVar[Mapping[str, Any]] = {"warmup": 0.06, "weight_decay": 0.01}
    _USUAL_LENGTH = 512
    _USUAL_HELD_OUT = 500
    _DEFAULT_MODELS = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"
    _KEPT_FIELDS = (*TextRecipe._KEPT_FIELDS, "split_words")

    def _stored_model(self) -> nn.Module:
        model = load_for_training(
            AutoModelForTokenClassification,
            self.model,
            packed=packs_for_classifying(self._config),
            lazily=not is_quantized(self._config),
            pad_token_id=self._tokenizer.pad_token_id,
            **head_for(self._outputs),
        )
        for head in output_layers(model).values():
            fill(head)
            nn.init.normal_(head.weight, std=0.02)
            if head.bias is not None:
                # Most words are outside entities. Having to learn that first would wear the encoder down.
                nn.init.zeros_(head.bias).data[0] = 0 if self._per_word else math.log(5 * (len(self._outputs) - 1))
        self._start_head(model, self._config)
        return model

    def before_init_from(self, origin: Origin) -> None:
        """Go on with the tokens that a tagger was trained on."""
        super().before_init_from(origin)
        began_with = origin.fields or read_task_file(origin.export_folder())
        if began_with.get("split_words") is False and ("spans_column" in began_with or "per_word" in began_with):
            self.split_words = False

    def _output_head(self) -> Head:
        return Head(AutoModelForTokenClassification, self._outputs, self._match_outputs)

    def _match_outputs(self, trained: Trained) -> dict[int, Row]:
        """Return the rows of the tags that stay. O alone is not kept, since there it also covered today's entities."""
        rows = same_names(trained.names, self._outputs)
        return rows if rows.keys() - {0} else {}

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        with fp32_for_evaluation(batch["starts"].device, training=model.training):
            logits = token_logits(model, batch)
        total = F.cross_entropy(logits, batch["targets"], ignore_index=UNSCORED, reduction="sum")
        scores: dict[str, Any] = {"loss": Mean(total, (batch["targets"] != UNSCORED).sum())}
        if not model.training:
            scores["confidence"], scores["predicted"] = map(Gather, likeliest(logits, batch))
        return scores

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        examples = self._eval
        assert examples is not None
        records, rows = examples.records, examples.rows

        def answer(index: int) -> Answer:
            return Answer(
                words_of(records, rows[index]), *(metrics[key][index].numpy() for key in ("predicted", "confidence"))
            )

        def texts() -> Iterator[tuple[str, list[Entity], dict[Entity, float]]]:
            for first, last in pairwise([*np.flatnonzero(~records.follows[rows]), len(rows)]):
                answers = [answer(index) for index in range(first, last)]
                yield *text_of(records, rows[first]), read_entities(answers, self._outputs, per_word=self._per_word)

        return score_entities(texts())

    def export(self, model: Any, path: Path) -> None:
        save_state(model, model.state_dict(keep_vars=True), path)
        self._tokenizer.model_max_length = self._max_length  # The pipeline's `stride` makes windows of this length.
        self._export_tokenizer(path, {"per_word": self._per_word, "split_words": self.split_words})

    def describe(self) -> Mapping[str, Any]:
        counts = Counter(entity.label for _, entities in self._training_texts() for entity in entities)
        facts: dict[str, Any] = {"labels": {label: counts[label] for label in self._labels}}
        if self._only_in_eval:
            facts["labels_only_in_eval"] = self._only_in_eval
        texts = self._train.digests[~self._train.records.follows[self._train.rows]]
        return {**facts, "texts": len(texts), **super().describe(), "duplicates": len(texts) - len(np.unique(texts))}

    _predict = staticmethod(predict_entities)

    def _training_texts(self) -> Iterator[tuple[str, list[Entity]]]:
        records, rows = self._train.records, self._train.rows
        return (text_of(records, row) for row in rows[~records.follows[rows]])

    def _fitted_settings(self) -> dict[str, Any]:
        # An update sees about as many tokens whether the texts are sentences or pages.
        length = self._lengths().mean()
        tokens = 512 if length * len(self._train) < 500_000 else 1024
        batch_size = min(max(2 ** round(math.log2(tokens / length)), 4), 32)
        epochs = min(20, max(3, math.ceil(400 / math.ceil(len(self._train) / batch_size))))
        lr = 2e-4 * min(1, 6 * 384 / layers_times_width(self._config))
        return {"batch_size": batch_size, "epochs": epochs, "lr": lr, "best_metric": "max:eval/f1"}

    def _shown_example(self) -> str:
        text, entities = next((one for one in self._training_texts() if one[1]), None) or next(self._training_texts())
        shown, at = "", max(entities[0].start - _CHARACTERS_SHOWN // 2, 0) if entities else 0
        limit = at + _CHARACTERS_SHOWN
        for start, end, label in entities:
            if at <= start < limit:
                shown, at = f"{shown}{text[at:start]}[[{text[start:end]}]]({label})", end
        return shown + text[at:limit]

    def _open(self, source: str, split: str, **options: Any) -> Table:
        return super()._open(source, split, tagged=True)

    def _load_preprocessor(self, files: list[tuple[Table, Columns]]) -> tuple[list[Any], list[Any]]:
        self._scheme = find_scheme(*files[0])
        self._per_word = self._scheme == "per word"  # for the evaluation's tags too
        for table, found in files:
            if "tokens" in found:
                warn_of_lone_tokens(table, found["tokens"])
        return super()._load_preprocessor(files)

    def _fit_length(self, files: list[tuple[Table, Columns]]) -> None:
        """Long texts go in windows, and lose nothing."""

    def _find_columns(self, table: Table) -> Columns:
        return find_columns(table, {role: getattr(self, f"{role}_column") for role in USUAL})

    def _check_unused(self, files: list[tuple[Table, Columns]]) -> None:
        """Offsets count in one column, so no other could be joined to it."""

    def _load_tokenizer(self) -> None:
        super()._load_tokenizer()
        start_words_with_a_space(self._tokenizer)
        if self.split_words:
            line_breaks = "spans" in self._columns  # A list of tokens has none to learn from.
            self._tokenizer = splitting_words(self._tokenizer, self._config.model_type, line_breaks=line_breaks)

    def _reading_options(self) -> list[Any]:
        return [self._per_word]

    def _encoder(self, table: Table, columns: Columns) -> Encoder:
        read = annotated_reader(table, columns, per_word=self._per_word)
        return Encoder(lambda rows, notes: encode(read(rows, notes), notes, self._tokenizer, self._max_length))

    def _number_labels(self, tables: list[Table], columns: list[Columns]) -> list[np.ndarray]:
        """A text's code is its rarest label, so that the held-out texts have every label in proportion."""
        numbers = {label: number for number, label in enumerate(labels_in(self._files[0]))}
        self._labels = sorted(numbers)
        if not self._labels:
            raise UsageError(
                f"{tables[0].name} has no entity in {[*columns[0].values()][1].name!r}. Check that column."
            )
        if len(self._labels) > _MOST_LABELS:
            raise UsageError(
                f"{tables[0].name} has {len(self._labels):,} labels, such as {self._labels[-1]!r:.40}, and the most is "
                f"{_MOST_LABELS:,}. Check that {[*columns[0].values()][1].name!r} is the right column."
            )
        if alike := "; ".join(" and ".join(map(repr, group)) for group in look_alikes(self._labels)[:10]):
            log.warning(
                "%s has labels that differ only in spelling, and each is learnt apart: %s.", tables[0].name, alike
            )
        self._outputs = tag_names(self._labels)
        self._only_in_eval = sorted({*labels_in(self._files[-1])} - {*self._labels})
        if self._only_in_eval:
            unseen = ", ".join(self._only_in_eval[:10])
            log.warning(
                "%s has labels that training lacks, so their entities count as missed: %s.", tables[-1].name, unseen
            )
        if self._scheme != "prefixed":
            how = "each word has its own" if self._per_word else "neighbours with the same tag are one entity"
            log.info("The tags have no B- or I-, so %s.", how)
        cells, rows = self._files[0].labels()
        sets, counts = [sorted(numbers[label] for label in json.loads(cell)) for cell in cells], Counter[int]()
        for labels, count in zip(sets, np.bincount(rows).tolist(), strict=True):
            counts.update(dict.fromkeys(labels, count))
        rarest = np.array([min(labels, key=counts.__getitem__, default=-1) + 1 for labels in sets])
        return [rarest[rows], *(np.zeros(len(file), np.int64) for file in self._files[1:])]

    def _prepare(self) -> list[Any]:
        return [self._outputs]

    def _dataset(self, split: Split) -> Windows:
        return Windows(split, {name: number for number, name in enumerate(self._outputs)})

    def _collator(self) -> Collator:
        return classifier_collator(self._config, self._tokenizer)

    def _batching(self) -> dict[str, Any]:
        return super()._batching() | {"collate": TagCollator(self._collator())}

    def _max_tokens(self) -> int:
        return token_cap(self._config, usual=2048)
