"""Fine-tune a model to classify pictures."""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import nn
from transformers import AutoModelForImageClassification

from acctrain import Origin, RunFailed, TrainConfig, UsageError, hf
from acctrain.files import ImageDecoding, ImageTable, Record, Request, Split, Table
from acctrain.recipes.base import FileRecipe, PlainScoring, Reading
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.auditing import likely_mislabelled
from acctrain.recipes.common.classifiers import (
    check_labels,
    class_scoring,
    read_task,
    single_label_for_scoring,
    with_a_faster_head,
)
from acctrain.recipes.common.conversion import export_onnx
from acctrain.recipes.common.default_models import Candidate, DefaultModels
from acctrain.recipes.common.examples import held_out_rows
from acctrain.recipes.common.sources import Sources, given_columns, open_source
from acctrain.recipes.common.tasks.calibration import calibration_facts
from acctrain.recipes.common.tasks.cells import BadLabel
from acctrain.recipes.common.tasks.choice import choose_quietly
from acctrain.recipes.common.tasks.single_label import SingleLabel
from acctrain.recipes.common.tasks.task import Task
from acctrain.recipes.image_classification.batches import ImageCollator, Pictures, count_patches, pixel_values
from acctrain.recipes.image_classification.fields import ImageClassificationFields
from acctrain.recipes.image_classification.predict import predict_pictures

logger = logging.getLogger(__name__)

_USUAL_HELD_OUT = 500


@dataclass(frozen=True, kw_only=True)
class LabelledPictures(Reading):
    """This is the reading of `image-classification`."""

    vision: hf.VisionModel
    task: Task
    exported_labels: list[str]
    """These are the labels of the export's outputs, in its order."""


@dataclass(kw_only=True)
class ImageClassification(ImageClassificationFields, FileRecipe[LabelledPictures]):
    """Fine-tune a Hugging Face model to give each picture a label."""

    calibration: Mapping[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The next export notes this of its held-out confidences."""

    command_name = "image-classification"
    export_formats = ("onnx",)
    trusted_loss = True
    usual_settings: ClassVar[Mapping[str, Any]] = {"warmup": 0.1, "weight_decay": 0.05}
    default_models = DefaultModels(
        "microsoft/resnet-50",
        candidates=(
            Candidate("microsoft/resnet-18", 12e6, cost=57e6),
            Candidate("microsoft/resnet-50", 26e6, cost=135e6),
        ),
    )
    kept_fields = ("merge_labels", "bit_depth", "heic")

    def before_init_from(self, origin: Origin) -> None:
        """Go on with the source's scale. The full 16 bits are chosen anew, since earlier releases knew no other."""
        super().before_init_from(origin)
        depth = (origin.fields or Request.read_facts(origin.export_folder())).get("bit_depth")
        if depth != 16:
            self.bit_depth = self.bit_depth or depth

    # The data

    def open_file(self, source: str, split: str) -> Table:
        table = open_source(self, source, split, ImageTable.KNOWN, ImageTable.open, labelled=True)
        ImageTable.refuse_table_in_bucket(source, table)
        return table

    def find_columns(self, table: Table) -> Columns:
        return ImageTable.find_columns(table, given_columns(self, ["image", "label"]))

    def read(self) -> LabelledPictures:
        sources = Sources.open(self, partial(ImageTable.has_validation, of_tables=self.hold_out == "auto"))
        files = [ImageTable(*file) for file in sources.files]
        names_columns = self.scored.given if self.scored else (self.image_column, self.label_column) != (None, None)
        if names_columns and all(file.is_folder for file in files):
            raise UsageError(f"{self.train} is no table, and its folders are its labels. Leave the column flags out.")
        train = files[0]
        if len(files) > 1 and files[1].is_folder:
            files[1].name_classes(train.labels())
        self.choose_model()
        vision = hf.VisionModel.open(self.model)
        if self.scored:
            train.name_classes(vision.config.id2label.values())
        for file in files:
            file.stamp()
        if not self.scored:
            vision = vision.resized(self.image_size, 0 if self.image_size else train.usual_side(heic=self.heic))
        self.bit_depth = self.bit_depth or train.usual_bit_depth()
        decoding = ImageDecoding(vision.size, self.bit_depth, self.heic)
        records = sources.encode(lambda *file: ImageTable(*file).encoder(decoding), decoding.cache_key())
        task: Task
        if self.scored:
            task, labels = single_label_for_scoring(vision.config, records[0].label_counts())
            codes = [records[0].label_codes(task.codes)]
        else:
            task, codes = read_task(sources, records, partial(self._make_task, sources))
            labels = task.outputs
        held_out = partial(held_out_rows, self, usual=_USUAL_HELD_OUT)
        examples = sources.split(records, held_out, codes, group=ImageTable.group_copies)
        task.fit(examples.train.labels, self.class_weights)

        def as_pictures(split: Split) -> Pictures:
            trains = split is examples.train
            return Pictures(split, decoding, trains and self.augment, trains and self.mirror)

        # The fingerprint is by content, so that the pictures can be moved or zipped. The table's own has their times.
        rows = examples.train
        content = hashlib.sha256(rows.digests.tobytes() + rows.labels.tobytes()).hexdigest()
        data = sources.as_data(
            examples,
            as_pictures,
            collate=ImageCollator(vision.mean, vision.std),
            fingerprint=f"{Record.digest_of(content, vision.size, sources.meaning(examples, task.outputs)):016x}",
            example=f"{rows.records.text(rows.rows[0])} -> [[{task.show(rows.labels[0])}]]",
            length=count_patches,
            packed=True,
            max_tokens=vision.patch_cap(),
        )
        base_files = hf.BaseFiles.of(self.model, preprocessors=False)
        return LabelledPictures(
            examples=examples, data=data, base_files=base_files, vision=vision, task=task, exported_labels=labels
        )

    def fitted_settings(self) -> dict[str, Any]:
        count = len(self.reading.examples.train)
        batch_size = 16 if count < 1000 else 32 if count < 20_000 else 64
        epochs = min(20, max(3, math.ceil(600 / math.ceil(count / batch_size))))
        lr = self.reading.vision.usual_rate * math.sqrt(batch_size / 32)
        return {"batch_size": batch_size, "epochs": epochs, "lr": lr, "best_metric": self.reading.task.best_metric}

    def describe(self) -> Mapping[str, Any]:
        labels = self.reading.task.describe(self.reading.examples.train.labels)
        return {**labels, "image_size": self.reading.vision.size, **super().describe()}

    def with_eval_file(self, file: str, **reading: Any) -> Self:
        if "image_column" not in reading and file not in (self.train, self.eval):
            ImageTable.refuse_path_template(str(self.image_column), file)
        return super().with_eval_file(file, **reading)

    def _make_task(self, sources: Sources, counts: list[Counter[str]]) -> Task:
        from_folders = sources.train.table.has_documents
        try:
            task = SingleLabel(counts, self.merge_labels, as_typed=from_folders, from_folders=from_folders)
        except BadLabel as bad:
            raise BadLabel(bad.cell, "is not one label. Give each picture one") from None
        likely = choose_quietly(counts[0], "auto", None, sources.column_names["label"])
        if likely != task.name and not from_folders:
            logger.warning("The labels look like %s data, but each different cell is trained as one class.", likely)
        return task

    # The model

    def load_model(self) -> nn.Module:
        vision = self.reading.vision
        task = self.reading.task
        model = vision.load_lazily(labels=task.outputs, problem_type=task.problem_type)
        for layer in hf.output_layers(model).values():
            # With random weights there, the first updates would only teach the rest to hide their noise.
            for parameter in hf.StoredWeights(layer).load().parameters():
                nn.init.zeros_(parameter)
        self._head().start_from_base(model, self.model, vision.config, tell=self.starts_from_base)
        return model

    def fit_initial_weights(self, model: Any, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
        return self._head().fit_initial(model, tensors, origin)

    def build_optimizer(self, model: Any, config: TrainConfig) -> torch.optim.Optimizer:
        return with_a_faster_head(super().build_optimizer(model, config), model, config.lr)

    def _head(self) -> hf.Head:
        names = self.reading.task.outputs
        return hf.Head(AutoModelForImageClassification, names, lambda trained: trained.same_names(names))

    # Training and use

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        return self.reading.task.loss(_logits(model, batch).float(), batch["labels"], training=model.training)

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        rows = self.reading.examples.eval
        decoding = ImageDecoding(self.reading.vision.size)
        assert rows is not None

        def cells(index: int) -> dict[str, Any]:
            row = rows.rows[index]
            return {"picture": decoding.thumbnail(rows.records.extra(row)), "file": rows.records.text(row)}

        return self.reading.task.summarize(metrics, rows.labels, cells)

    def before_export(self, tables: Mapping[str, list[dict[str, Any]]]) -> None:
        self.calibration = calibration_facts(tables)

    def export(self, model: Any, path: Path) -> None:
        hf.save_model(model, path)
        self.reading.vision.save_processor(path)
        self.finish_export(path, bit_depth=self.bit_depth, **self.calibration)

    def export_as(self, model: Any, path: Path, format: str, quantize: str | None) -> None:
        export_onnx(self, model, path, quantize, lambda batch: {"pixel_values": pixel_values(batch)})

    def load_export(self, path: Path) -> Any:
        return hf.load_export(AutoModelForImageClassification, path)

    def check_inputs(self, model: Any, path: Path) -> None:
        own, theirs = ([one.size, *one.mean, *one.std] for one in (self.reading.vision, hf.VisionModel.open(str(path))))
        if not all(map(partial(math.isclose, abs_tol=1e-4), own, theirs)):
            raise RunFailed("The export disagrees with the run: its processor gives other pixels.")
        check_labels(path, self.reading.task.outputs)

    def plain_scoring(self, *, of_export: bool) -> PlainScoring:
        reading = self.reading
        loss = class_scoring(reading.task, _logits, reading.exported_labels if of_export else None)
        return PlainScoring(ImageCollator(reading.vision.mean, reading.vision.std), loss)

    def audit(self) -> list[dict[str, Any]]:
        train = self.reading.examples.train
        unchanged = replace(self.reading.data.train, augment=False, mirror=False)
        suspects = likely_mislabelled(self, _logits, unchanged, self.reading.task.outputs)
        return [{"where": train.records.text(train.rows[place]), **verdict} for place, verdict in suspects]

    @classmethod
    def predict_file(cls, request: Request) -> None:
        predict_pictures(request)

    @classmethod
    def facts_for(cls, model_dir: Path) -> Mapping[str, Any] | None:
        return {"columns": {}} if "ForImageClassification" in hf.architecture_of(model_dir) else None


def _logits(model: Any, batch: dict[str, Any]) -> torch.Tensor:
    return model(pixel_values=pixel_values(batch)).logits
