"""This module writes an unmerged adapter in peft's format, and finds its base model again."""

import json
import os
import re
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from acctrain import UsageError
from acctrain.errors import require
from acctrain.folder.layout import RunFolder
from acctrain.hf.lora.adapters import ADAPTER, PREFIX
from acctrain.hf.lora.token_rows import rows_of, tables_of
from acctrain.weights import for_safetensors, plain_name

CONFIG_FILE = "adapter_config.json"
ROWS_KEY = "token_adapter.trainable_tokens_delta"  # Despite its name, it holds the rows themselves.

_HUB_SNAPSHOT = re.compile(r"models--([^/]+)/snapshots/([0-9a-f]{40})$")


def save_adapter(adapted: Any, base: str, path: Path) -> None:
    """Write the adapters and the token rows of a model in peft's wrapper. `base` is the base model's name or folder."""
    model = adapted.get_base_model()
    config = deepcopy(adapted.active_peft_config)
    tensors = require("peft", "lora").get_peft_model_state_dict(adapted, save_embedding_layers=False)
    names = {module: name for name, module in model.named_modules()}
    trained = {names[table]: rows for table in tables_of(model) if (rows := rows_of(table))}
    tensors |= {f"{PREFIX}{name}.{ROWS_KEY}": rows.values().detach() for name, rows in trained.items()}
    config.trainable_token_indices = {name: rows.ids.tolist() for name, rows in trained.items()} or None
    _write(config, tensors, base, path)
    model.generation_config.save_pretrained(path)


def save_classifier_adapter(model: Any, base: str, path: Path, replacing: Mapping[Tensor, Tensor]) -> None:
    """Write the adapters that are in a classifier's layers, with the whole of each other layer that was trained.

    `replacing` maps some of the model's tensors to other values for the export.
    """
    config = deepcopy(model.peft_config[ADAPTER])
    trained = {plain_name(name): weight for name, weight in model.named_parameters() if weight.requires_grad}
    config.modules_to_save = sorted({name.rpartition(".")[0] for name in trained if ".lora_" not in name})
    tensors = {
        PREFIX + name.replace(f".{ADAPTER}.", "."): replacing.get(weight, weight).detach()
        for name, weight in trained.items()
    }
    _write(config, tensors, base, path)


def _write(config: Any, tensors: dict[str, Tensor], base: str, path: Path) -> None:
    config.base_model_name_or_path, config.revision = _public_name(base)
    config.inference_mode = True
    config.save_pretrained(path)
    save_file(for_safetensors(tensors), path / "adapter_model.safetensors", metadata={"format": "pt"})


def find_base(folder: Path) -> str:
    """Return the name or the folder of an exported adapter's base model, whatever the working folder is."""
    config = json.loads((folder / CONFIG_FILE).read_text())
    name = config["base_model_name_or_path"]
    is_relative = name.startswith(".")
    if not (is_relative or config.get("revision")):
        return name
    folder = folder.absolute()
    settings = RunFolder(folder.parent).read_config() if folder.name == "model" else None
    recorded = [Path(settings["recipe"]["model"])] if settings else []
    for place in [*recorded, Path(name), *(parent / name for parent in folder.parents)]:
        if (place / "config.json").is_file():
            return str(place)
    if not is_relative:  # It was a snapshot in the Hub's cache, on another machine.
        return name
    raise UsageError(
        f"The base model of the adapter in {folder} is not at {name}. Give the run's folder, run the command where "
        f"that path holds, or correct base_model_name_or_path in its {CONFIG_FILE}."
    )


def _public_name(base: str) -> tuple[str, str | None]:
    """Return a name and a revision for the base that transformers can load, and that say little about this machine.

    transformers takes a relative path from the working folder. Its leading dot keeps it from being a name on the Hub.
    Where the two folders have only the root in common, it would spell the whole path out, so only the name is kept.
    """
    folder = Path(os.path.abspath(os.path.expanduser(base)))
    if not folder.is_dir():
        return base, None
    if found := _HUB_SNAPSHOT.search(folder.as_posix()):
        return found[1].replace("--", "/"), found[2]
    if Path(os.path.commonpath([folder, Path.cwd()])) == Path(folder.anchor):
        return f"./{folder.name}", None
    relative = os.path.relpath(folder)
    return relative if relative.startswith("..") else f"./{relative}", None
