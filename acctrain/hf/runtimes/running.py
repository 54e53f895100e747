"""Load an export as its users will, with none of our fast paths, and compare its scores with those of the run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig

from acctrain.errors import RunFailed, require
from acctrain.files.predicting import Request
from acctrain.folder.result import format_value
from acctrain.hf.loading import load_exported, quietly
from acctrain.hf.lora.adapter_files import CONFIG_FILE, find_base
from acctrain.hf.runtimes.onnx_files import ONNX_FILE, OnnxModel
from acctrain.launching.cpu import reusing_memory
from acctrain.metrics import read_scores
from acctrain.update.tally import Tally, values_of

_TOKENS_AT_ONCE = 2048
_EXAMPLES_AT_ONCE = 32
# Scores may differ by these shares: rounding in fp32, and weights or sums in 8 or 16 bits.
_EXACT = 1e-3
_LOSSY = 0.1
_LOSSY_POINTS = 0.02
_LOSSY_OUTPUTS = 0.25


def load_export(kind: Any, path: Path, base: str | None = None, **options: Any) -> Any:
    """Return the model of an export in transformers' format, of an adapter on its `base`, or of an ONNX file.

    `options` go to `from_pretrained`.
    """
    if (path / ONNX_FILE).is_file():
        return OnnxModel(path)
    if not (path / CONFIG_FILE).is_file():
        return load_exported(kind, path, **options)
    peft = require("peft", "lora")
    folder = Path(base or find_base(path))
    with quietly():
        if kind is not AutoModelForCausalLM:
            options |= Request.read_facts(path)["classifier"]
            model = load_exported(kind, folder, **options, ignore_mismatched_sizes=True)
            return peft.PeftModel.from_pretrained(model, str(path)).eval()
        model = load_exported(kind, folder, **options)
        model.load_adapter(str(path))
        if (path / "generation_config.json").is_file():
            model.generation_config = GenerationConfig.from_pretrained(path)
    return model


@torch.no_grad()
@reusing_memory()
def score_examples(
    model: Any,
    examples: Sequence[Any],
    collate: Callable[[list[Any]], Any],
    loss: Callable[[Any, Any], Any],
    length: Callable[[Any], int],
    batch_size: int | None = None,
) -> dict[str, Any]:
    """Return the values that `summarize` would get from an evaluation with this `loss`, made in this process alone.

    Without a `batch_size`, each batch has a bounded number of tokens.
    """
    tally = Tally()
    for places in _batches([length(examples[place]) for place in range(len(examples))], batch_size):
        batch = send_to_device(collate([examples[place] for place in places]), model.device)
        tally.add(read_scores(loss(model, batch), len(places)), places)
    return values_of([tally])


def compare_scores(run: Mapping[str, Any], export: Mapping[str, Any], examples: int, *, lossy: bool) -> None:
    """Raise `RunFailed` if two results of `score_examples` disagree. A `lossy` export has rounded weights."""
    problems = []
    for name, own in run.items():
        theirs = export[name]
        if isinstance(own, float) and not abs(own - theirs) <= _tolerance(name, own, examples, lossy):
            problems.append(f"{name} is {format_value(theirs)} where the run has {format_value(own)}")
        elif isinstance(own, Tensor) and own.is_floating_point() and not (lossy and "loss" in run):
            error = float((theirs - own).norm() / own.norm().clamp(min=1e-6))
            if not error <= (_LOSSY_OUTPUTS if lossy else _EXACT):
                problems.append(f"its {name} values are off by {error:.1%}")
    if problems:
        raise RunFailed(f"The export disagrees with the run on {examples:,} examples: {', and '.join(problems)}.")


def _tolerance(name: str, value: float, examples: int, lossy: bool) -> float:
    """Return how far a score may move. One that counts examples may also lose a near-tie."""
    if name != "loss" and 0 <= value <= 1:
        return (_LOSSY_POINTS if lossy else _EXACT) + (2 if lossy else 1) / examples
    return (_LOSSY if lossy else _EXACT) * max(abs(value), 0.2)


def _batches(lengths: list[int], batch_size: int | None) -> Iterator[list[int]]:
    """Yield the places of examples of like lengths."""
    order = sorted(range(len(lengths)), key=lambda place: -lengths[place])
    start = 0
    while start < len(order):
        size = batch_size or min(max(_TOKENS_AT_ONCE // max(lengths[order[start]], 1), 1), _EXAMPLES_AT_ONCE)
        yield order[start : start + size]
        start += size
