"""What each of the CPU's special paths gains alone, on a built-in recipe with its real model and data.

python benchmarks/specials.py --data FOLDER  # holds banking77/, gsm8k/ and omniglot/
"""

import argparse
import json
import logging
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

import acctrain
from acctrain import recipes
from acctrain.hf.packing import plain_attention


def never(*_: Any, **__: Any) -> None:
    return None


def masked_rows(query: Any, key: Any, value: Any, stream: Any, scale: float, dropout: float) -> Any:
    """Attend as `plain_attention` does where it has no special path."""
    rows = (tensor.index_select(0, stream.tokens).unflatten(0, stream.owners.shape) for tensor in (query, key, value))
    same_example = stream.owners[:, None, :, None] == stream.owners[:, None, None, :]
    weighting = plain_attention.Weighting(scale, dropout)
    mixed = plain_attention.attend(*rows, same_example, stream.causal, stream.reach, weighting)
    return mixed.flatten(0, 1).index_select(0, stream.slots)


WITHOUT: dict[str, dict[str, Any]] = {
    "The sparse embedding": {"acctrain.hf.TextModel.token_table": never},
    "The direct AdamW call": {"acctrain.update.optimizer.suits_the_kernel": never},
    "Short attention": {"acctrain.hf.packing.plain_attention.short_attention": masked_rows},
    "Cheap dropout": {
        f"acctrain.hf.packing.{name}": torch.nn.functional.dropout
        for name in ("dropout.dropout", "plain_attention.cheap_dropout", "short_attention.dropout")
    },
    "One cast after each norm": {"acctrain.hf.packing.fitting._cast_once": never},
    "The rewritten layers": {"acctrain.hf.vision.passes._rewrite": never},
}


class Workload(NamedTuple):
    make: Callable[[Path], acctrain.Recipe]
    steps: int
    specials: list[str]


def omniglot(model: str) -> Callable[[Path], acctrain.Recipe]:
    source = "omniglot/images_background_small1.zip"
    return lambda data: recipes.ImageClassification(model=model, train=str(data / source), eval_fraction=0)


WORKLOADS = {
    "digits": Workload(lambda data: recipes.Digits(), 1200, ["The direct AdamW call"]),
    "Banking77": Workload(
        lambda data: recipes.TextClassification(train=str(data / "banking77/train.csv"), eval_fraction=0),
        16,
        ["The sparse embedding", "The direct AdamW call", "Short attention", "Cheap dropout"],
    ),
    "GSM8K": Workload(
        lambda data: recipes.CausalLM(train=str(data / "gsm8k/train.jsonl"), eval_fraction=0),
        3,
        ["One cast after each norm"],
    ),
    "Omniglot, ResNet-50": Workload(omniglot("microsoft/resnet-50"), 6, ["The rewritten layers"]),
    "Omniglot, DINOv2": Workload(omniglot("facebook/dinov2-small"), 6, ["The rewritten layers"]),
}


def seconds(workload: Workload, data: Path, precision: str, patches: dict[str, Any]) -> list[float]:
    """Return the seconds an example in each stretch of a short run, but the first. Every run has the same batches."""
    stretch = max(workload.steps // 24, 1)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name, plain in patches.items():
            stack.enter_context(patch(name, plain))
        settings: dict[str, Any] = {"eval_at_start": False, "eval_every": "never", "best_metric": "none"}
        config = acctrain.TrainConfig(
            output_dir=folder, steps=workload.steps, log_every=stretch, precision=precision, **settings
        )
        acctrain.train(workload.make(data), config)
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [1 / row["examples_per_second"] for row in rows[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Special | Recipe | Gain |\n|---|---|---|")
    for name in args.workloads:
        workload = WORKLOADS[name]
        ways = {"": {}} | {special: WITHOUT[special] for special in workload.specials}
        rounds = [
            {way: seconds(workload, args.data, args.precision, patches) for way, patches in ways.items()}
            for _ in range(args.rounds)
        ]
        # Other programs only ever slow a stretch down, so each counts with its fastest round.
        totals = {way: sum(map(min, zip(*(one[way] for one in rounds), strict=True))) for way in ways}
        for special in workload.specials:
            print(f"| {special} | {name} | {totals[special] / totals[''] - 1:.0%} |", flush=True)


if __name__ == "__main__":
    main()
