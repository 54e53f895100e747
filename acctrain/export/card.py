"""This module writes the model card of a Hugging Face export."""

import glob
import logging
import os
import re
from pathlib import Path
from typing import Any

import yaml

from acctrain.config.recording import DEFAULT
from acctrain.folder.atomic import write_text
from acctrain.folder.comparison import caption_of, changes_of
from acctrain.folder.ownership import CARD, LocalFiles, may_replace_card, with_checksum
from acctrain.folder.result import Result, format_value
from acctrain.redaction import SECRET, printable, redacted_settings

logger = logging.getLogger(__name__)

_SETTINGS = (
    "epochs",
    "steps",
    "time_budget",
    "batch_size",
    "lr",
    "schedule",
    "warmup",
    "weight_decay",
    "ema_decay",
    "seed",
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FOLDERS = re.compile(r"(file:/*|(?<![\w:/.>*-])(~|\.\.?)?/)([^/\s,]+/)*(?=[^/\s,])")
_MAX_CHARACTERS = 300


def write_card(
    model: Path,
    settings: dict[str, Any],
    examples: int | None,
    step: int,
    result: Result,
    *,
    overwrite: bool = False,
) -> None:
    """Write `README.md`, unless the user has written or edited it. It names no secret and no folder of this machine."""
    if not any((model / name).exists() for name in ("config.json", "adapter_config.json", "model.gguf")):
        return
    if not (overwrite or may_replace_card(LocalFiles(model))):
        logger.info("%s is your own, so it stays as it is, and no model card is written.", model / CARD)
        return
    fields = redacted_settings(settings["recipe"])
    recipe = {name: _without_folders(value) for name, value in fields.items() if value not in (SECRET, DEFAULT)}
    header = {"library_name": _library_name(model), "tags": ["acctrain"]}
    base = fields.get("model")
    if isinstance(base, str) and _HUB_NAME.fullmatch(base) and not os.path.exists(base):
        header["base_model"] = base
    sections = {
        "Recipe and data": recipe | {"training examples": examples},
        "Settings": {name: settings[name] for name in _SETTINGS},
    }
    changes = changes_of(result)
    if not changes:
        sections["Metrics"] = {name: value for name, value in result.metrics.items() if name.startswith("eval/")}
    lines = [
        "---",
        yaml.safe_dump(header).strip(),
        "---",
        "",
        f"Trained with acctrain. These are the weights of step {step}.",
    ]
    if header["library_name"] == "peft":
        lines += [
            "",
            'The metrics are those of this adapter on its base model in fp32: load it with `dtype="float32"`.',
        ]
    for title, values in sections.items():
        rows = [f"| {_cell(name)} | {_cell(value)} |" for name, value in values.items() if value is not None]
        if rows:
            lines += ["", f"## {title}", "", "| | |", "|---|---|", *rows]
    if changes:
        lines += ["", "## Metrics", "", f"These were measured {caption_of(result)}.", ""]
        lines += ["| | Trained | Interval | Before training | Interval |", "|---|---|---|---|---|"]
        for metric, before, before_interval, after, after_interval in changes:
            lines.append(f"| {' | '.join(map(_cell, (metric, after, after_interval, before, before_interval)))} |")
    write_text(model / CARD, with_checksum("\n".join(lines) + "\n"))


def _library_name(model: Path) -> str:
    if (model / "adapter_config.json").exists():
        return "peft"
    for runtime in ("gguf", "onnx"):
        if (model / f"model.{runtime}").exists():
            return runtime
    if (model / "modules.json").exists():
        return "sentence-transformers"
    return "transformers"


def _without_folders(value: Any) -> Any:
    """Return nested settings with each local path reduced to its last part."""
    if isinstance(value, dict):
        return {_without_folders(name): _without_folders(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.startswith(("/", "~/", "./", "../")) or ("/" in value and any(glob.iglob(value.partition(":")[0]))):
        return Path(value).name
    return _FOLDERS.sub("", value)


def _cell(value: Any) -> str:
    """Format a value for a table cell, with Markdown and HTML escaped."""
    text = printable(" ".join(format_value(value).split()))
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[:_MAX_CHARACTERS]} ..."
    return re.sub(r"([\\`*\[\]<>|&!#~])", r"\\\1", text)
