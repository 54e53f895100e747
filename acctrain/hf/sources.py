"""Find a model that acctrain has not exported: download it, and tell what it is for."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from transformers.utils import cached_file

from acctrain.errors import RunFailed, UsageError, first_line
from acctrain.hf.loading import quietly
from acctrain.hf.lora.adapter_files import CONFIG_FILE

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.spm"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", "checkpoint-*", "consolidated*"]


def download_model(name: str) -> Path:
    """Return the folder of a model on the Hub, with the weights in one format and without other runtimes' files."""
    try:
        for weights in ("*.safetensors", "*pytorch_model*.bin"):
            wanted = [*_SMALL_FILES, weights]
            folder = Path(
                huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=_OTHER_RUNTIMES)
            )
            if any(folder.glob(weights)):
                break
    except (OSError, ValueError) as error:
        raise UsageError(f"{name} is no folder, and the Hub gave no model of that name: {first_line(error)}") from None
    return folder


def can_fetch_weights(name: str) -> bool:
    """Download the `model.safetensors` of a model on the Hub, unless it is cached. Return whether it is at hand."""
    try:
        with quietly():
            return cached_file(name, "model.safetensors") is not None
    except RunFailed:  # The watchdog raises these.
        raise
    except Exception:  # A broken download raises its HTTP library's own errors.
        return False


def architecture_of(folder: Path) -> str:
    """Return the name of a model's class, such as BertForTokenClassification, or "" if the folder holds no model."""
    if (folder / CONFIG_FILE).is_file():
        return "AdapterForCausalLM" if _read(folder / CONFIG_FILE).get("task_type") == "CAUSAL_LM" else ""
    return next(iter(_read(folder / "config.json").get("architectures") or ()), "")


def _read(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
