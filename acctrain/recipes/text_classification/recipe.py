"""Fine-tune a model to classify or to score texts."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from acctrain import Origin, TrainConfig, UsageError, hf
from acctrain.files import CLASSIFICATION_SCHEMA, DataFile, Records, Request, Split, Table
from acctrain.recipes.base import FileRecipe, PlainScoring, Reading
from acctrain.recipes.common.adapters import with_adapted_names
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.auditing import likely_mislabelled
from acctrain.recipes.common.classifiers import check_labels, class_scoring, read_task, with_a_faster_head
from acctrain.recipes.common.conversion import export_onnx
from acctrain.recipes.common.examples import held_out_rows
from acctrain.recipes.common.sources import Sources, given_columns, open_source
from acctrain.recipes.common.tasks.calibration import calibration_facts
from acctrain.recipes.common.tasks.choice import are_amounts, choose, choose_quietly
from acctrain.recipes.common.tasks.multi_label import MultiLabel
from acctrain.recipes.common.tasks.regression import Regression
from acctrain.recipes.common.tasks.scorers import rows_from_score
from acctrain.recipes.common.tasks.single_label import SingleLabel
from acctrain.recipes.common.tasks.task import Task
from acctrain.recipes.common.text import (
    SENTENCE_ENCODERS,
    check_unused_columns,
    describe_lengths,
    export_facts,
    open_text_model,
    plain_facts,
    tokenize,
)
from acctrain.recipes.text_classification.fields import TextClassificationFields
from acctrain.recipes.text_classification.scoring import task_for_scoring
from acctrain.recipes.text_classification.thresholds import (
    can_export_thresholds,
    choose_thresholds,
    hold_out_for_thresholds,
)

_USUAL_HELD_OUT = 500


@dataclass(frozen=True, kw_only=True)
class LabelledTexts(Reading):
    """This is the reading of `text-classification`."""

    text: hf.TextModel
    task: Task
    tuning: Split | None
    """Thresholds are chosen on these rows."""
    file: DataFile
    """This is the training data."""
    exported_labels: list[str]
    """These are the labels of the export's outputs, in its order."""


@dataclass(kw_only=True)
class TextClassification(TextClassificationFields, FileRecipe[LabelledTexts]):
    """Fine-tune a Hugging Face model to give texts, or pairs of texts, a label, several labels or a score."""

    calibration: Mapping[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The next export notes this of its held-out confidences."""

    command_name = "text-classification"
    export_formats = ("onnx", "adapter")
    trusted_loss = True
    usual_settings: ClassVar[Mapping[str, Any]] = {"warmup": 0.06, "weight_decay": 0.01}
    default_models = SENTENCE_ENCODERS
    kept_fields = ("max_length", "long_texts", "task", "tune_thresholds", "merge_labels")

    @property
    def tokenizer(self) -> Any:
        return self.reading.text.tokenizer

    # The data

    def open_file(self, source: str, split: str) -> Table:
        documents = None if self.header else False
        return open_source(self, source, split, CLASSIFICATION_SCHEMA.names, labelled=self.header, documents=documents)

    def find_columns(self, table: Table) -> Columns:
        return CLASSIFICATION_SCHEMA.find(table, given_columns(self, ["text", "pair", "label"]))

    def read(self) -> LabelledTexts:
        sources = Sources.open(self)
        if sources.train.columns.keys() != sources.last.columns.keys():
            raise UsageError(
                f"Only one of {self.train} and {sources.eval_reader.eval} holds pairs of texts. Give both the same "
                "columns."
            )
        check_unused_columns(sources)
        self.choose_model(sources.files)
        text = open_text_model(sources, "classification", self.max_length)
        if self.max_length is None and self.long_texts == "fit":
            text = text.with_longest_length()
            self.max_length = text.max_length
        records, preprocessing = tokenize(
            sources,
            text,
            partial(text.labelled_encoder, both_ends=self.long_texts == "fit"),
            cache_key=[self.long_texts],
            has_classes=self._has_classes,
        )
        if self.scored:
            task, labels = task_for_scoring(text.config, self.scored.facts, records[0].label_counts())
            codes = [records[0].label_codes(task.codes)]
        else:
            task, codes = read_task(sources, records, partial(self._make_task, sources))
            labels = task.outputs

        def held_out(whole: Split, groups: Any) -> Any:
            return held_out_rows(self, whole, groups, usual=_USUAL_HELD_OUT, strata=task.strata(whole.labels))

        examples = sources.split(records, held_out, codes)
        tuning = None
        if isinstance(task, MultiLabel) and not self.scored:
            wanted = can_export_thresholds(text) if self.tune_thresholds is None else self.tune_thresholds
            examples, tuning = hold_out_for_thresholds(examples, task, wanted=wanted and self.eval_fraction != 0)
        weights = isinstance(task, MultiLabel) if self.class_weights is None else self.class_weights
        if not self.scored:
            task.fit(examples.train.labels, weights)
        first = examples.train[0]
        data = sources.as_data(
            examples,
            collate=text.collator,
            length=text.token_count,
            packed=text.packed,
            max_tokens=text.token_cap(),
            fingerprint=sources.fingerprint(examples, preprocessing, task.name, task.separator, task.outputs),
            example=f"{text.tokenizer.decode(first.ids.tolist())} -> [[{task.show(first.label)}]]",
        )
        return LabelledTexts(
            examples=examples,
            data=data,
            base_files=hf.BaseFiles.of(self.model),
            extra_evaluated=len(tuning or ()),
            text=text,
            task=task,
            tuning=tuning,
            file=sources.train,
            exported_labels=labels,
        )

    def fitted_settings(self) -> dict[str, Any]:
        # Small files get smaller batches and more epochs, since a new head needs a few hundred updates.
        count = len(self.reading.examples.train)
        batch_size = 16 if count < 1000 else 32 if count < 4000 else 64
        epochs = min(20, max(3, math.ceil(600 / math.ceil(count / batch_size))))
        # 3e-4 suits the default model's 6 layers of width 384. Larger models need less: 7.5e-5 for BERT-base.
        lr = 1e-3 if self.lora_rank else 3e-4 * min(1, 6 * 384 / self.reading.text.size)
        lr *= math.sqrt(batch_size / 64)
        return {"batch_size": batch_size, "epochs": epochs, "lr": lr, "best_metric": self.reading.task.best_metric}

    def describe(self) -> Mapping[str, Any]:
        task = self.reading.task
        examples = self.reading.examples
        lengths = describe_lengths(examples.lengths, self.reading.text.max_length)
        return {"task": task.name, **task.describe(examples.train.labels), **lengths, **super().describe()}

    def score_basis(self, metric: str) -> Mapping[str, Any]:
        return {**super().score_basis(metric), "classes": self.reading.task.outputs}

    def _has_classes(self, records: Records) -> bool:
        return choose_quietly(records.label_counts(), self.task, self.label_separator) == "single-label"

    def _make_task(self, sources: Sources, counts: list[Counter[str]]) -> Task:
        column = sources.column_names["label"]
        from_folders = sources.train.table.has_documents
        is_undecided = self.task == "auto" and self.began_with is None and not (from_folders or self.label_separator)
        if is_undecided and are_amounts(counts[0], column):
            self.task = "regression"
        name, separator = choose(counts[0], self.task, self.label_separator, column)
        if name == "multi-label":
            return MultiLabel(counts, self.merge_labels, separator)
        if name == "regression":
            return Regression(counts, column)
        return SingleLabel(counts, self.merge_labels, as_typed=self.task != "auto", from_folders=from_folders)

    # The model

    def load_model(self) -> nn.Module:
        text = self.reading.text
        task = self.reading.task
        kind = AutoModelForSequenceClassification
        model = text.load_lazily(kind, labels=task.outputs, problem_type=task.problem_type)
        text.reset_output_layer(model)
        if not isinstance(task, SingleLabel):
            task.initialize(self._output_layer(model))
        self._head().start_from_base(model, self.model, text.config, tell=self.starts_from_base)
        if self.lora_rank:
            hf.add_lora(model, self.lora_rank)  # The adapters are in the model's own layers, so it needs no wrapper.
        return model

    def fit_initial_weights(self, model: Any, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
        return with_adapted_names(model, self._head().fit_initial(model, tensors, origin), origin)

    def build_optimizer(self, model: Any, config: TrainConfig) -> torch.optim.Optimizer:
        return with_a_faster_head(super().build_optimizer(model, config), model, config.lr)

    def sparse_embedding(self, model: Any) -> nn.Embedding | None:
        return self.reading.text.token_table(model)

    def _head(self) -> hf.Head:
        return hf.Head(AutoModelForSequenceClassification, self.reading.task.outputs, self._match_outputs)

    def _match_outputs(self, trained: hf.Trained) -> dict[int, hf.HeadRow]:
        reading = self.reading
        if len(trained.names) == 1:
            has_pairs = "pair" in reading.examples.columns
            has_types = reading.text.collator.token_types
            return rows_from_score(trained, reading.task, reading.examples.train, pairs=has_pairs, types=has_types)
        if isinstance(reading.task, Regression) or trained.config.problem_type == "regression":
            return {}
        return trained.same_names(reading.task.outputs)

    def _output_layer(self, model: Any) -> nn.Linear:
        if layers := hf.output_layers(model):
            return next(iter(layers.values()))
        raise UsageError(f"The classifier of {self.model} does not end in a linear layer. Choose another model.")

    # Training and use

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        if not model.training:
            self._choose_thresholds(model)
        logits = hf.class_logits(model, batch).float()
        return self.reading.task.loss(logits, batch["labels"], training=model.training)

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        rows = self.reading.data.eval
        return self.reading.task.summarize(metrics, rows.labels, lambda index: rows.records.text(rows.rows[index]))

    def before_export(self, tables: Mapping[str, list[dict[str, Any]]]) -> None:
        self.calibration = calibration_facts(tables)

    def export(self, model: Any, path: Path) -> None:
        changed = self._exported_head(model)
        hf.save_model(model, path, replacing=changed)
        self._finish_export(path, folded=bool(changed))

    def export_as(self, model: Any, path: Path, format: str, quantize: str | None) -> None:
        if format == "onnx":
            export_onnx(self, model, path, quantize)
            return
        if not self.lora_rank:
            raise UsageError("This run trained all weights, so it has no adapter. Use --format transformers.")
        changed = self._exported_head(model)
        hf.save_classifier_adapter(model, self.model, path, changed)
        options = {name: getattr(model.config, name) for name in ("id2label", "problem_type", "pad_token_id")}
        self._finish_export(path, folded=bool(changed), format="adapter", classifier=options)

    def load_export(self, path: Path) -> Any:
        return hf.load_export(AutoModelForSequenceClassification, path, base=self.model)

    def check_inputs(self, model: Any, path: Path) -> None:
        self.reading.text.check_tokenizer(path)
        check_labels(path, self.reading.task.outputs)

    def plain_scoring(self, *, of_export: bool) -> PlainScoring:
        reading = self.reading
        labels = reading.exported_labels if of_export else None
        folded = not self.scored and can_export_thresholds(reading.text)
        loss = class_scoring(reading.task, lambda model, batch: model(**batch["inputs"]).logits, labels, folded=folded)
        return PlainScoring(reading.text.padded().collator, loss)

    def audit(self) -> list[dict[str, Any]]:
        reading = self.reading
        if not isinstance(reading.task, SingleLabel):
            raise UsageError(f"The audit is for rows with one label each, and this run's task is {reading.task.name}.")
        train = reading.examples.train
        suspects = likely_mislabelled(self, hf.class_logits, train, reading.task.outputs)
        places = reading.file.places(reading.text.labelled_encoder)
        return [
            {"where": places[train.rows[place]], "text": train.records.text(train.rows[place]), **verdict}
            for place, verdict in suspects
        ]

    @classmethod
    def predict_file(cls, request: Request) -> None:
        hf.predict_labels(request)

    @classmethod
    def facts_for(cls, model_dir: Path) -> Mapping[str, Any] | None:
        if not hf.architecture_of(model_dir).endswith("ForSequenceClassification"):
            return None
        return plain_facts(model_dir) | {"separator": None}

    def _exported_head(self, model: Any) -> dict[Tensor, Tensor]:
        """Return the output layer's tensors that the export has other values for."""
        task = self.reading.task
        self._choose_thresholds(model)
        return {} if isinstance(task, SingleLabel) else task.exported(self._output_layer(model))

    def _finish_export(self, path: Path, *, folded: bool, **more: Any) -> None:
        reading = self.reading
        reading.text.save_tokenizer(path)
        facts = export_facts(reading.text, self.long_texts)
        facts |= {"documents": reading.file.table.has_documents, "separator": reading.task.separator}
        if isinstance(reading.task, MultiLabel) and not folded:
            facts["thresholds"] = reading.task.thresholds.sigmoid().tolist()
        if isinstance(reading.task, Regression):
            facts["scale"] = reading.task.scale  # The loss is in these units.
        self.finish_export(path, **facts, **self.calibration, **more)

    def _choose_thresholds(self, model: Any) -> None:
        reading = self.reading
        if reading.tuning is not None and isinstance(reading.task, MultiLabel):
            choose_thresholds(model, self._output_layer(model), reading.task, reading.tuning, reading.text)
