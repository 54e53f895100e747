"""The `image-classification` recipe."""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForImageClassification

from acctrain import TrainConfig, UsageError
from acctrain.errors import silenced
from acctrain.files import Table
from acctrain.files.class_folders import has_held_out_folder
from acctrain.files.pictures import PictureFolder, open_pictures, stamp_of
from acctrain.recipe import Origin
from acctrain.recipes.common.base import FileRecipe
from acctrain.recipes.common.classifiers import read_task, with_a_faster_head
from acctrain.files.prepared.encoding import Encoder
from acctrain.files.prepared.groups import find_groups
from acctrain.hf.heads import Head, output_layers, same_names
from acctrain.hf.loading import fp32_for_evaluation, head_for, is_quantized, load_pretrained
from acctrain.files.predicting import read_task_file
from acctrain.files.prepared.records import Records, digest_of
from acctrain.files.prepared.remote import is_url
from acctrain.hf.exporting.saving import save_state
from acctrain.files.prepared.splits import Split
from acctrain.hf.stored import fill
from acctrain.recipes.image_classification.batches import Collator, Pictures, pixel_values, sizing
from acctrain.files.pixels.copies import find_copies
from acctrain.files.pixels.decoding import (
    AT_ONCE,
    Decoding,
    as_array,
    pillow,
    thumbnail,
    usual_bit_depth,
    usual_side,
)
from acctrain.hf.vision.models import (
    Inputs,
    choose_size,
    fit_to_size,
    freeze_batch_norm,
    load_config,
    usual_rate,
)
from acctrain.hf.vision.passes import speed_up
from acctrain.recipes.image_classification.predict import predict_pictures
from acctrain.files.pixels.reading import KNOWN, encode_pictures, find_columns, refuse_path_template
from acctrain.files.roles.cells import BadLabel
from acctrain.recipes.common.tasks.choice import choose
from acctrain.files.roles.classes import Merge
from acctrain.recipes.common.tasks.single_label import SingleLabel
from acctrain.recipes.common.tasks.task import Task, Weights
from acctrain.files.roles.columns import COLUMN_FLAG, Columns
from acctrain.hf.labelled import label_of

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class ImageClassification(FileRecipe):
    """Fine-tune a Hugging Face model to give each picture a label."""

    train: str
    """A folder or zip with a folder for each class, a table of paths and labels, or a Hugging Face dataset."""
    model: str = "microsoft/resnet-50"
    """A Hugging Face model's name, or a folder."""
    image_column: str | int | None = None
    """A table's column with the picture or its path: a name, a position from 1, or a template such as 'a/{id}.jpg'."""
    label_column: str | int | None = None
    """A table's column with the label."""
    merge_labels: Merge = "auto"
    """auto makes one class of Card and card, and of 1 and 1.0. true merges only the first, and numbers also 01."""
    class_weights: Weights = False
    """For lopsided data: balanced, or weights such as {cracked: 5}."""
    image_size: int | None = None
    """The side of the square that pictures are resized to. Unset, the model's own, or less for small pictures."""
    bit_depth: int | None = None
    """How many of their 16 bits the pictures use, such as 12. Unset, as many as the brightest of a sample needs."""
    heic: bool = True
    """Whether HEIC photos are read, which takes pillow-heif."""
    augment: bool = True
    """Whether training pictures are shifted, zoomed, turned and lit a little differently each time."""
    mirror: bool = False
    """Whether half of the training pictures are mirrored left to right. It suits most photos, and no writing."""

    command_name = "image-classification"
    trusted_loss = True
    _TASK = "image-classification"
    _KNOWN_COLUMNS = KNOWN
    _USUAL_SETTINGS: ClassVar[Mapping[str, Any]] = {"warmup": 0.1, "weight_decay": 0.05}
    _USUAL_HELD_OUT = 500
    _KEPT_FIELDS = (*FileRecipe._KEPT_FIELDS, "merge_labels", "bit_depth", "heic")
    _task = cast(Task, None)  # annotated, it would be a field

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bit_depth is not None and not 8 <= self.bit_depth <= 16:
            raise UsageError(f"--recipe.bit_depth is {self.bit_depth}. Give a number from 8 to 16.")

    def before_init_from(self, origin: Origin) -> None:
        """Go on with the source's scale. The full 16 bits are chosen anew, since earlier releases knew no other."""
        super().before_init_from(origin)
        if (depth := (origin.fields or read_task_file(origin.export_folder())).get("bit_depth")) != 16:
            self.bit_depth = self.bit_depth or depth

    def _stored_model(self) -> nn.Module:
        model = load_pretrained(
            AutoModelForImageClassification,
            self.model,
            lazily=not is_quantized(self._config),
            problem_type=self._task.problem_type,
            **head_for(self._task.outputs),
        )
        fit_to_size(model, self._inputs.size)
        freeze_batch_norm(model)
        for layer in output_layers(model).values():
            # With random weights there, the first updates would only teach the rest to hide their noise.
            fill(layer)
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)
        self._start_head(model, self._config)
        return speed_up(model)

    def _output_head(self) -> Head:
        names = self._task.outputs
        return Head(AutoModelForImageClassification, names, lambda trained: same_names(trained.names, names))

    def build_optimizer(self, model: Any, config: TrainConfig) -> torch.optim.Optimizer:
        return with_a_faster_head(super().build_optimizer(model, config), model, self._task, config.lr)

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        with fp32_for_evaluation(batch["labels"].device, training=model.training):
            logits = model(pixel_values=pixel_values(batch)).logits.float()
        return self._task.loss(logits, batch["labels"], training=model.training)

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        examples = self._eval
        assert examples is not None

        def cells(index: int) -> dict[str, Any]:
            records, row = examples.records, examples.rows[index]
            return {"picture": thumbnail(as_array(records.extra(row), self._inputs.size)), "file": records.text(row)}

        return self._task.summarize(metrics, examples.labels, cells)

    def export(self, model: Any, path: Path) -> None:
        save_state(model, model.state_dict(keep_vars=True), path)
        self._inputs.save(path)
        self._export_task(path, {"bit_depth": self.bit_depth})

    def describe(self) -> Mapping[str, Any]:
        return {**self._task.describe(self._train.labels), **super().describe()}

    _predict = staticmethod(predict_pictures)

    def _fitted_settings(self) -> dict[str, Any]:
        batch_size = 16 if len(self._train) < 1000 else 32 if len(self._train) < 20_000 else 64
        epochs = min(20, max(3, math.ceil(600 / math.ceil(len(self._train) / batch_size))))
        lr = usual_rate(self._config) * math.sqrt(batch_size / 32)
        return {"batch_size": batch_size, "epochs": epochs, "lr": lr, "best_metric": self._task.best_metric}

    def _shown_example(self) -> str:
        return f"{self._train.records.text(self._train.rows[0])} -> [[{self._task.show(self._train.labels[0])}]]"

    def _sizes(self) -> dict[str, Any]:
        return {"image_size": self._inputs.size}

    def _has_validation(self, train: Table) -> bool:
        if isinstance(train, PictureFolder):
            return has_held_out_folder(train.album.pictures)
        return super()._has_validation(train)

    def with_eval_file(self, source: str, **reading: Any) -> Any:
        if "image_column" not in reading and source not in (self.train, self.eval):
            refuse_path_template(str(self.image_column), source)
        return super().with_eval_file(source, **reading)

    def _open(self, source: str, split: str, **options: Any) -> Table:
        pillow()
        table = super()._open(source, split, opener=open_pictures, labelled=True)
        if is_url(source) and table.name.lower().endswith((".csv", ".tsv", ".json", ".jsonl", ".xlsx")):
            raise UsageError(
                f"{source} is a table, and the pictures that it names are not fetched from the bucket. Give the URL of "
                "a folder or a zip with a folder for each class, or of a Parquet file that holds the pictures."
            )
        return table

    def _find_columns(self, table: Table) -> Columns:
        return find_columns(table, {"image": self.image_column, "label": self.label_column}, COLUMN_FLAG)

    def _load_preprocessor(self, files: list[tuple[Table, Columns]]) -> tuple[list[Any], list[Any]]:
        tables, columns = [table for table, _ in files], [found for _, found in files]
        folders = [table for table in tables if isinstance(table, PictureFolder)]
        if folders == tables and (self.image_column, self.label_column) != (None, None):
            raise UsageError(f"{self.train} is no table, and its folders are its labels. Leave the column flags out.")
        with silenced("acctrain.files"):
            if len(tables) > 1 and isinstance(tables[1], PictureFolder):
                tables[1].name_classes({label_of(row, columns[0]) for row in tables[0].rows()})
            for table, found in zip(tables, columns, strict=True):
                table.fingerprint += stamp_of(table, found["image"])
        side = 0 if self.image_size else usual_side(tables[0], columns[0]["image"], heic=self.heic)
        self.bit_depth = self.bit_depth or usual_bit_depth(tables[0], columns[0]["image"])  # The run keeps it.
        self._config, own = load_config(self.model), Inputs.of(self.model)
        self._inputs = replace(own, size=choose_size(self._config, own.size, self.image_size, side))
        return [self._TASK, self._inputs.size], [pillow().__version__, self.bit_depth, self.heic]

    def _encoder(self, table: Table, columns: Columns) -> Encoder:
        decoding = Decoding(self._inputs.size, self.bit_depth, self.heic)
        encode = partial(encode_pictures, table=table, columns=columns, decoding=decoding)
        return Encoder(encode, block_rows=AT_ONCE, bytes_a_character=500, has_threads=True)

    def _find_groups(self, records: Records) -> np.ndarray:
        copies = find_copies(records.all_marks(), records.keys("copy"), records.labels()[1])
        return find_groups(records, copies, are_copies=True)

    def _number_labels(self, tables: list[Table], columns: list[Columns]) -> list[np.ndarray]:
        self._task, codes = read_task(self._files, tables, columns, partial(self._make_task, tables[0].has_documents))
        return codes

    def _make_task(self, from_folders: bool, counts: list[Counter[str]]) -> Task:
        try:
            task = SingleLabel(counts, self.merge_labels, as_typed=from_folders, from_folders=from_folders)
        except BadLabel as bad:
            raise BadLabel(bad.cell, "is not one label. Give each picture one") from None
        with silenced("acctrain.recipes.tasks"):
            suited = choose(counts[0], "auto", None, self._columns["label"]).task
        if suited != task.name and not from_folders:
            log.warning("The labels look like %s data, but each different cell is trained as one class.", suited)
        return task

    def _prepare(self) -> list[Any]:
        self._task.fit(self._train.labels, self.class_weights)
        return [self._task.outputs]

    def _dataset(self, split: Split) -> Pictures:
        training = split is self._train
        return Pictures(split, self._inputs.size, training and self.augment, training and self.mirror)

    def _fingerprint(self, reading: list[Any], sizes: list[int]) -> str:
        """By content, so that the pictures can be moved or zipped. The table's own has their times."""
        content = hashlib.sha256(self._train.digests.tobytes() + self._train.labels.tobytes()).hexdigest()
        return f"{digest_of(content, self._inputs.size, self._meaning):016x}"

    def _batching(self) -> dict[str, Any]:
        return {"collate": Collator(self._inputs.mean, self._inputs.std), **sizing(self._config)}
