"""Run `acctrain predict` for a model that labels pictures."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device

from acctrain import hf
from acctrain.files import ImageDecoding, ImageTable, Request, Row
from acctrain.recipes.common.aliases import Answerer
from acctrain.recipes.image_classification.batches import ImageCollator, ImageExample, pixel_values


def predict_pictures(request: Request) -> None:
    vision = hf.VisionModel.open(str(request.model_dir))
    table = request.open(ImageTable.KNOWN, ImageTable.open)
    given = request.as_trained(table, ["image"]) | request.given
    pictures = ImageTable(table, ImageTable.find_columns(table, {"image": given.get("image")}))
    pictures.name_classes(vision.config.id2label.values())
    if "image" not in request.given:
        ImageTable.refuse_path_template(pictures.columns["image"].name, table.name)
    decoding = ImageDecoding(vision.size, request.facts["bit_depth"])
    read_off = hf.ReadOff(vision.config, request)
    request.write(table, read_off.columns, partial(_answerer, vision, pictures, decoding, read_off))


def _answerer(vision: hf.VisionModel, pictures: ImageTable, decoding: ImageDecoding, read_off: hf.ReadOff) -> Answerer:
    model = vision.load_for_prediction()
    collate = ImageCollator(vision.mean, vision.std)

    @torch.inference_mode()
    def labels_of(examples: list[ImageExample]) -> list[list[Any]]:
        if not examples:
            return []
        logits = model(pixel_values=pixel_values(send_to_device(collate(examples), model.device))).logits
        return read_off(logits.cpu())

    def answer(rows: list[Row]) -> list[list[Any]]:
        answers: list[list[Any]] = []
        unreadable = defaultdict[str, list[Row]](list)
        for chunk in pictures.decode(rows, decoding):
            found = iter(labels_of([ImageExample(pixels) for _, pixels in chunk if not isinstance(pixels, str)]))
            for row, pixels in chunk:
                if isinstance(pixels, str):
                    unreadable[pixels].append(row)
                answers.append([None] * len(read_off.columns) if isinstance(pixels, str) else next(found))
        for reason, some in unreadable.items():
            Request.warn_of_rows(some, f"no label for a row {reason}")
        return answers

    return answer
