"""Write a recipe's model for ONNX Runtime, with all that has to go with it."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from acctrain import hf
from acctrain.files import Request, fixed_permutation
from acctrain.recipes.base import FileRecipe

_BATCHES = 8
_BATCH_SIZE = 8
# These would make another library take the folder for a model of its own.
_LEFT_OUT = ("modules.json", "sentence_bert_config.json")


def export_onnx(
    recipe: FileRecipe[Any],
    model: Any,
    path: Path,
    quantize: str | None,
    inputs_of: Callable[[Any], Mapping[str, Tensor]] = lambda batch: batch["inputs"],
    output: str = "logits",
) -> None:
    """Convert the recipe's ordinary export, and keep its tokenizer or processor, its labels and its thresholds."""
    train = recipe.reading.data.train
    places = fixed_permutation(len(train))[: _BATCHES * _BATCH_SIZE].tolist()
    collate = recipe.plain_scoring(of_export=True).collate
    chunks = (places[start : start + _BATCH_SIZE] for start in range(0, len(places), _BATCH_SIZE))
    batches = [inputs_of(collate([train[place] for place in chunk])) for chunk in chunks]
    with TemporaryDirectory(dir=path) as name:
        ordinary = Path(name)
        recipe.export(model, ordinary)
        hf.save_onnx(recipe.load_export(ordinary), batches, path, output=output, int8=bool(quantize))
        for file in ordinary.iterdir():
            if file.is_file() and file.suffix != ".safetensors" and file.name not in _LEFT_OUT:
                shutil.copy(file, path)
    Request.write_facts(path, Request.read_facts(path) | {"format": "onnx"})
