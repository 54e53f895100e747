"""An exported model's labels for pictures."""

from collections import defaultdict
from typing import Any

import torch
from accelerate.utils import send_to_device
from transformers import AutoModelForImageClassification

from acctrain.files import Row
from acctrain.files.pictures import PictureFolder, Unreadable, open_pictures, without_bytes
from acctrain.files.predicting import FLAG, Answerer, Request, load_exported, warn_of_rows
from acctrain.recipes.image_classification.batches import Collator, Example, pixel_values
from acctrain.files.pixels.decoding import Decoding, as_array, decode_rows
from acctrain.hf.vision.models import Inputs, load_config
from acctrain.files.pixels.reading import KNOWN, find_columns, refuse_path_template


def predict_pictures(request: Request) -> None:
    inputs, table = Inputs.of(str(request.model_dir)), request.open(KNOWN, open_pictures)
    names = load_config(str(request.model_dir)).id2label
    if isinstance(table, PictureFolder):
        table.name_classes(names.values())
    given = request.as_trained(table, ["image"]) | request.given
    field = find_columns(table, {"image": given.get("image")}, FLAG)["image"]
    if "image" not in request.given:
        refuse_path_template(field.name, table.name)
    decoding = Decoding(inputs.size, request.task["bit_depth"])

    def answerer() -> Answerer:
        model = load_exported(AutoModelForImageClassification, request.model_dir)
        collate = Collator(inputs.mean, inputs.std)

        @torch.inference_mode()
        def labels_of(examples: list[Example]) -> list[list[Any]]:
            if not examples:
                return []
            logits = model(pixel_values=pixel_values(send_to_device(collate(examples), model.device))).logits
            confidences, labels = (values.tolist() for values in logits.softmax(1).max(1))
            return [[names[label], round(value, 4)] for label, value in zip(labels, confidences, strict=True)]

        def answer(rows: list[Row]) -> list[list[Any]]:
            answers: list[list[Any]] = []
            doubts = defaultdict[str, list[Row]](list)
            for chunk in decode_rows(table, rows, field, decoding):
                read = [picture for _, picture in chunk if not isinstance(picture, Unreadable)]
                found = iter(labels_of([Example(as_array(picture.pixels, inputs.size)) for picture in read]))
                for row, picture in chunk:
                    row.values[:] = map(without_bytes, row.values)
                    answers.append([None, None] if isinstance(picture, Unreadable) else next(found))
                    if isinstance(picture, Unreadable):
                        doubts[f"no label for a row {picture}"].append(row)
            for doubt, some in doubts.items():
                warn_of_rows(some, doubt)
            return answers

        return answer

    request.write(table, ("predicted_label", "confidence"), answerer)
