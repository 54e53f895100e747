"""The `text-classification` recipe."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

from acctrain import TrainConfig, UsageError
from acctrain.errors import silenced
from acctrain.files import Table
from acctrain.launching.cpu import release_freed_pages
from acctrain.recipes.common.classifiers import read_task, with_a_faster_head
from acctrain.files.prepared.encoding import Encoder
from acctrain.hf.heads import Head, Row, Trained, clear_loaded, output_layers, same_names
from acctrain.hf.loading import fp32_for_evaluation, head_for, is_quantized, quietly
from acctrain.files.prepared.records import Records
from acctrain.hf.exporting.saving import save_state
from acctrain.files.prepared.splits import Split, hold_out
from acctrain.recipes.common.tasks.choice import are_amounts, choose
from acctrain.files.roles.classes import Merge
from acctrain.recipes.common.tasks.multi_label import MultiLabel
from acctrain.recipes.common.tasks.regression import Regression
from acctrain.recipes.common.tasks.scorers import rows_from_score
from acctrain.recipes.common.tasks.single_label import SingleLabel
from acctrain.recipes.common.tasks.task import Task, Weights
from acctrain.recipes.text.base import TextRecipe
from acctrain.hf.packing.batches import Collator
from acctrain.files.roles.columns import CLASSIFYING, Columns, for_classifying, known_names
from acctrain.hf.packing.families import packs_for_classifying
from acctrain.hf.labelled import classifier_collator, encode_labelled
from acctrain.hf.text_model import SENTENCE_ENCODERS, layers_times_width, load_for_training
from acctrain.hf.losses.passes import class_logits
from acctrain.hf.predicting import predict_labels
from acctrain.hf.packing.token_cap import token_cap

log = logging.getLogger(__name__)

_FEWEST_TO_TUNE, _MOST_TUNED_ON, _TUNED_AT_ONCE = 200, 2000, 32
_TUNED: WeakKeyDictionary[nn.Module, tuple[torch.Tensor, torch.Tensor]] = WeakKeyDictionary()
"""For each model: its output layer's weight when its thresholds were last chosen, and those."""


@dataclass(kw_only=True)
class TextClassification(TextRecipe):
    """Fine-tune a Hugging Face model to give texts, or pairs of texts, a label, several labels or a score."""

    model: str = "auto"
    """A Hugging Face model's name, or a folder. auto is all-MiniLM-L6-v2 for English, and else a multilingual one."""
    text_column: str | int | None = None
    """The column with the text: a name, a position from 1, a path such as post.body, or '{title}: {body}'."""
    pair_column: str | int | None = None
    """The column with the second text of a pair."""
    label_column: str | int | None = None
    """The column with the label. With a column of 0s and 1s for each label, their names joined by commas."""
    merge_labels: Merge = "auto"
    """auto makes one class of Card and card, and of 1 and 1.0. true merges only the first, and numbers also 01."""
    task: Literal["auto", "single-label", "multi-label", "regression"] = "auto"
    """auto, single-label, multi-label or regression. auto is single-label unless the labels are clearly not."""
    label_separator: str | None = None
    """What joins several labels in one cell, such as a comma."""
    class_weights: Weights | None = None
    """For lopsided data: balanced, false, or weights such as {spam: 5}. Only multi-label is balanced by default."""
    tune_thresholds: bool | None = None
    """Whether multi-label chooses each label's threshold. Unset, it does if the model has a bias to export them in."""

    command_name = "text-classification"
    trusted_loss = True
    _TASK = "text-classification"
    _KNOWN_COLUMNS = known_names(CLASSIFYING)
    _USUAL_SETTINGS: ClassVar[Mapping[str, Any]] = {"warmup": 0.06, "weight_decay": 0.01}
    _USUAL_LENGTH = 512
    _USUAL_HELD_OUT = 500
    _DEFAULT_MODELS = SENTENCE_ENCODERS
    _KEPT_FIELDS = (*TextRecipe._KEPT_FIELDS, "task", "tune_thresholds", "merge_labels")
    _task = cast(Task, None)
    _tuning = cast(Split | None, None)  # the rows that thresholds are chosen on

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task not in ("auto", "single-label", "multi-label", "regression"):
            raise UsageError(f"--recipe.task is {self.task!r}. Give auto, single-label, multi-label or regression.")
        if self.label_separator is not None and (
            self.task in ("single-label", "regression") or not self.label_separator
        ):
            raise UsageError(
                "--recipe.label_separator splits cells for the task multi-label. Give one, or leave it out."
            )

    def _stored_model(self) -> nn.Module:
        model = load_for_training(
            AutoModelForSequenceClassification,
            self.model,
            packed=packs_for_classifying(self._config),
            lazily=not is_quantized(self._config),
            problem_type=self._task.problem_type,
            pad_token_id=self._tokenizer.pad_token_id,
            **head_for(self._task.outputs),
        )
        for layer in output_layers(model).values():
            clear_loaded(layer, self._config)
        if not isinstance(self._task, SingleLabel):
            self._task.initialize(self._head(model))
        self._start_head(model, self._config)
        return model

    def build_optimizer(self, model: Any, config: TrainConfig) -> torch.optim.Optimizer:
        return with_a_faster_head(super().build_optimizer(model, config), model, self._task, config.lr)

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        with fp32_for_evaluation(batch["starts"].device, training=model.training):
            if not model.training:
                self._choose_thresholds(model)
            logits = class_logits(model, batch).float()
        return self._task.loss(logits, batch["labels"], training=model.training)

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        examples = self._eval
        assert examples is not None
        return self._task.summarize(metrics, examples.labels, lambda index: examples.records.text(examples.rows[index]))

    def export(self, model: Any, path: Path) -> None:
        self._choose_thresholds(model)
        other = {} if isinstance(self._task, SingleLabel) else self._task.exported(self._head(model))
        save_state(model, {name: other.get(one, one) for name, one in model.state_dict(keep_vars=True).items()}, path)
        self._tokenizer.model_max_length = self._max_length  # So that `truncation=True` cuts where training did.
        facts: dict[str, Any] = {"documents": self._has_documents, "separator": self._separator}
        if isinstance(self._task, MultiLabel) and not other:
            facts["thresholds"] = self._task.thresholds.sigmoid().tolist()
        self._export_tokenizer(path, facts)

    def describe(self) -> Mapping[str, Any]:
        return {"task": self._task.name, **self._task.describe(self._train.labels), **super().describe()}

    _predict = staticmethod(predict_labels)

    def _fitted_settings(self) -> dict[str, Any]:
        # Small files get smaller batches and more epochs, since a new head needs a few hundred updates.
        batch_size = 16 if len(self._train) < 1000 else 32 if len(self._train) < 4000 else 64
        updates = math.ceil(len(self._train) / batch_size)
        epochs = min(20, max(3, math.ceil(600 / updates)))
        # 3e-4 suits the default model's 6 layers of width 384. Larger models need less: 7.5e-5 for BERT-base.
        lr = 3e-4 * min(1, 6 * 384 / layers_times_width(self._config)) * math.sqrt(batch_size / 64)
        return {"batch_size": batch_size, "epochs": epochs, "lr": lr, "best_metric": self._task.best_metric}

    def _shown_example(self) -> str:
        example = self._train[0]
        return f"{self._tokenizer.decode(example.ids.tolist())} -> [[{self._task.show(example.label)}]]"

    def _output_head(self) -> Head:
        return Head(AutoModelForSequenceClassification, self._task.outputs, self._match_outputs)

    def _match_outputs(self, trained: Trained) -> dict[int, Row]:
        if len(trained.names) == 1:
            inputs = {"pairs": "pair" in self._columns, "types": self._collator().token_types}
            return rows_from_score(trained, self._task, self._train, **inputs)
        if isinstance(self._task, Regression) or trained.config.problem_type == "regression":
            return {}
        return same_names(trained.names, self._task.outputs)

    def _head(self, model: Any) -> nn.Linear:
        if layers := output_layers(model):
            return next(iter(layers.values()))
        raise UsageError(f"The classifier of {self.model} does not end in a linear layer. Choose another model.")

    def _choose_thresholds(self, model: Any) -> None:
        """Once for each state of a model's weights, so that an export and its evaluation share the work.

        A sharded run exports another model, on one rank, so that all ranks still make the same passes.
        """
        if self._tuning is None or not isinstance(self._task, MultiLabel):
            return
        weight = self._head(model).weight.detach().to("cpu", copy=True)
        if model not in _TUNED or not torch.equal(weight, _TUNED[model][0]):
            order, collate = np.argsort(self._tuning.records.lengths[self._tuning.rows]), self._collator()
            parts = np.array_split(order, math.ceil(len(order) / _TUNED_AT_ONCE))
            batches = (send_to_device(collate([self._tuning[index] for index in part]), model.device) for part in parts)
            scored = ((class_logits(model, batch).detach().float(), batch["labels"]) for batch in batches)
            _TUNED[model] = weight, self._task.tune(scored)
            release_freed_pages()  # With many labels, these passes leave the heap full of holes.
        self._task.thresholds = _TUNED[model][1]

    def _open(self, source: str, split: str, **options: Any) -> Table:
        return super()._open(source, split, labelled=self.header, documents=None if self.header else False)

    def _find_columns(self, table: Table) -> Columns:
        return for_classifying(table, {"text": self.text_column, "pair": self.pair_column, "label": self.label_column})

    def _check_columns(self, columns: list[Columns]) -> None:
        if columns[0].keys() != columns[-1].keys():
            raise UsageError(
                f"Only one of {self.train} and {self.eval} holds pairs of texts. Give both the same columns."
            )

    def _encoder(self, table: Table, columns: Columns) -> Encoder:
        lengths: dict[str, Any] = {"max_length": self._max_length, "both_ends": self.long_texts == "fit"}
        return Encoder(partial(encode_labelled, columns=columns, tokenizer=self._tokenizer, **lengths))

    def _has_classes(self, records: Records) -> bool:
        with silenced("acctrain.recipes.tasks"):
            return choose(records.label_counts(), self.task, self.label_separator).task == "single-label"

    def _number_labels(self, tables: list[Table], columns: list[Columns]) -> list[np.ndarray]:
        self._has_documents = tables[0].has_documents
        self._task, codes = read_task(self._files, tables, columns, self._make_task)
        return codes

    def _make_task(self, counts: list[Counter[str]]) -> Task:
        column, is_open = self._columns["label"], self.task == "auto" and not (self._is_resumed or self._has_documents)
        if is_open and not self.label_separator and are_amounts(counts[0], column):
            self.task = "regression"  # The run keeps it.
        name, self._separator = choose(counts[0], self.task, self.label_separator, column)
        if name == "multi-label":
            return MultiLabel(counts, self.merge_labels, self._separator)
        if name == "regression":
            return Regression(counts, self._columns["label"])
        return SingleLabel(counts, self.merge_labels, as_typed=self.task != "auto", from_folders=self._has_documents)

    def _strata(self, examples: Split) -> np.ndarray:
        return self._task.strata(examples.labels)

    def _prepare(self) -> list[Any]:
        self._tuning = None
        if isinstance(self._task, MultiLabel):
            if len(self._train) >= _FEWEST_TO_TUNE and self.eval_fraction != 0 and self._wants_thresholds():
                size = min(len(self._train) // 10, _MOST_TUNED_ON)
                if (held := hold_out(self._train, self._strata(self._train), size, self._groups)).any():
                    self._train, self._tuning = self._train.where(~held), self._train.where(held)
            if self._tuning is not None:
                log.info("%d training rows are held out to choose each label's threshold.", len(self._tuning))
            else:
                log.info("No rows are held out to choose thresholds, so a label applies from a score of 0.5.")
        weights = isinstance(self._task, MultiLabel) if self.class_weights is None else self.class_weights
        self._task.fit(self._train.labels, weights)
        return [self._task.name, self._separator, self._task.outputs]

    def _wants_thresholds(self) -> bool:
        """Return whether to choose thresholds. A decoder's output layer has no bias, so a pipeline would miss them."""
        if self.tune_thresholds is not None or type(self._config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            return bool(self.tune_thresholds)
        with torch.device("meta"), quietly():
            empty = AutoModelForSequenceClassification.from_config(deepcopy(self._config))
        return all(layer.bias is not None for layer in output_layers(empty).values())

    def _evaluation_size(self, dataset: Any) -> int:
        return len(dataset) + len(self._tuning or ())

    def _collator(self) -> Collator:
        return classifier_collator(self._config, self._tokenizer)

    def _max_tokens(self) -> int:
        return token_cap(self._config, usual=2048)
