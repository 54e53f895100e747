"""The `text-classification` recipe."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForSequenceClassification

from acctrain import Gather, Mean, TrainConfig, UsageError
from acctrain.files import Table
from acctrain.recipes.text.base import TextRecipe
from acctrain.recipes.text.batches import Collator
from acctrain.recipes.text.cache import Notes, Record
from acctrain.recipes.text.columns import CLASSIFYING, Columns, for_classifying, known_names
from acctrain.recipes.text.labelled import classifier_collator, encode_labelled
from acctrain.recipes.text.labels import number_classes
from acctrain.recipes.text.models import load_for_training, quietly
from acctrain.recipes.text.passes import class_logits, fp32_for_evaluation, packs_for_classifying
from acctrain.recipes.text.scores import summarize_classes


@dataclass(kw_only=True)
class TextClassification(TextRecipe):
    """Fine-tune a Hugging Face model to label texts, or pairs of texts."""

    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A Hugging Face model's name, or a folder."""
    text_column: str | int | None = None
    """The column with the text, by name or by position from 1."""
    pair_column: str | int | None = None
    """The column with the second text of a pair."""
    label_column: str | int | None = None
    """The column with the label."""
    merge_labels: bool = True
    """Whether labels that differ only in case or spaces are one class."""

    _TASK = "text-classification"
    _KNOWN_COLUMNS = known_names(CLASSIFYING)
    _USUAL_LENGTH = 512
    _USUAL_HELD_OUT = 500

    @property
    def defaults(self) -> Mapping[str, Any]:  # type: ignore[override]
        defaults = {"precision": "auto", "schedule": "linear", "warmup": 0.06, "weight_decay": 0.01}
        if not hasattr(self, "_train"):
            return defaults
        # Small files get smaller batches and more epochs, since a new head needs a few hundred updates.
        batch_size = 16 if len(self._train) < 1000 else 32 if len(self._train) < 4000 else 64
        updates = math.ceil(len(self._train) / batch_size)
        epochs = min(20, max(3, math.ceil(600 / updates)))
        # 3e-4 suits the default model's 6 layers of width 384. Larger models need less: 7.5e-5 for BERT-base.
        size = getattr(self._config, "num_hidden_layers", 12) * getattr(self._config, "hidden_size", 768)
        lr = 3e-4 * min(1, 6 * 384 / size) * math.sqrt(batch_size / 64)
        return {**defaults, "batch_size": batch_size, "epochs": epochs, "lr": float(f"{lr:.2g}")}

    def build_model(self) -> nn.Module:
        names = self._classes.names[: self._classes.trained]
        return load_for_training(
            AutoModelForSequenceClassification,
            self.model,
            packed=packs_for_classifying(self._config),
            id2label=dict(enumerate(names)),
            label2id={name: number for number, name in enumerate(names)},
            problem_type="single_label_classification",
            pad_token_id=self._tokenizer.pad_token_id,
            ignore_mismatched_sizes=True,
        )

    def build_optimizer(self, model: Any, config: TrainConfig) -> torch.optim.Optimizer:
        """The output layer starts from noise, and at the rate that suits the rest it holds up a short run."""
        optimizer = super().build_optimizer(model, config)
        added = set(model.parameters()) - set(model.base_model.parameters())
        outputs = {parameter for parameter in added if len(parameter) == self._classes.trained}
        lr = max(config.lr, min(30 * config.lr, 1e-2))
        for group in list(optimizer.param_groups):
            if moved := [parameter for parameter in group["params"] if parameter in outputs]:
                group["params"] = [parameter for parameter in group["params"] if parameter not in outputs]
                optimizer.add_param_group({**group, "params": moved, "lr": lr})
        return optimizer

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        with fp32_for_evaluation(model, batch):
            logits = class_logits(model, batch).float()
        labels = batch["labels"]
        known = labels < self._classes.trained
        confidence, predicted = logits.detach().softmax(1).max(1)
        scores: dict[str, Any] = {
            "loss": Mean(F.cross_entropy(logits, labels.where(known, -100), reduction="sum"), known.sum()),
            "accuracy": Mean((predicted == labels).sum(), len(labels)),
        }
        if not model.training:
            scores |= {"predicted": Gather(predicted), "confidence": Gather(confidence)}
        return scores

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        assert self._eval is not None
        predicted, confidence = (metrics[name].cpu().numpy() for name in ("predicted", "confidence"))
        return summarize_classes(self._eval, predicted, confidence, self._classes.names)

    def export(self, model: Any, path: Path) -> None:
        with quietly():
            model.save_pretrained(path)
        self._tokenizer.model_max_length = self._max_length  # So that `truncation=True` cuts where training did.
        self._export_tokenizer(path)

    def describe(self) -> Mapping[str, Any]:
        names, example = self._classes.names, self._train[0]
        return {
            "labels": dict(zip(names, np.bincount(self._train.labels).tolist(), strict=False)),
            **({"labels_only_in_eval": unseen} if (unseen := names[self._classes.trained :]) else {}),
            **super().describe(),
            "example": f"{self._tokenizer.decode(example.ids.tolist())} -> [[{names[example.label]}]]",
        }

    def _find_columns(self, table: Table) -> Columns:
        return for_classifying(table, {"text": self.text_column, "pair": self.pair_column, "label": self.label_column})

    def _check_columns(self, columns: list[Columns]) -> None:
        if columns[0].keys() != columns[-1].keys():
            raise UsageError(
                f"Only one of {self.train} and {self.eval} holds pairs of texts. Give both the same columns."
            )

    def _encode(self, table: Table, columns: Columns, notes: Notes) -> Iterable[list[Record]]:
        return encode_labelled(table, columns, notes, self._tokenizer, self._max_length)

    def _number_labels(self) -> list[np.ndarray]:
        self._classes, labels = number_classes(self._files, self.merge_labels)
        return labels

    def _collator(self) -> Collator:
        return classifier_collator(self._config, self._tokenizer)

    def _max_tokens(self) -> int:
        return 16384 if torch.accelerator.is_available() else 2048
