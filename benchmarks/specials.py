"""What each of the CPU's special paths gains alone, on a built-in recipe with its real model and data.

python benchmarks/specials.py --data FOLDER  # holds banking77/, gsm8k/ and omniglot/

A machine's speed drifts by more than these gains. So a run has the special path in every other step, and a second run
on the same batches has it in the other steps. Neither the drift nor the batches' sizes remain in the ratio.
"""

import argparse
import contextlib
import logging
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from transformers import AttentionInterface

import acctrain
from acctrain import recipes
from acctrain.update.step import TrainStep

WARM_UP = 2  # steps


def never(*_: Any, **__: Any) -> None:
    return None


def without(special: str, step: TrainStep) -> list[Any]:
    """Return the patches that turn a special path off."""
    dropouts = ("dropout.dropout", "plain_attention.cheap_dropout")
    return {
        "The sparse embedding": [patch.object(step, "_sparse_embedding", None)],
        "The direct AdamW call": [patch("acctrain.update.optimizer.step_directly", never)],
        "Cheap dropout": [patch(f"acctrain.hf.packing.{name}", torch.nn.functional.dropout) for name in dropouts],
        "One cast after each norm": [
            patch("acctrain.hf.packing.fitting.torch", SimpleNamespace(is_autocast_enabled=never))
        ],
        "oneDNN's products": [patch("acctrain.hf.packing.linear._suits_onednn", never)],
        "Plain attention": [
            patch.dict(AttentionInterface._global_mapping, acctrain_pictures=AttentionInterface()["sdpa"])
        ],
    }[special]


class Workload(NamedTuple):
    recipe: Callable[..., acctrain.Recipe]
    file: str | None
    model: str | None
    steps: int
    specials: list[str]
    precision: str | None = None

    def build(self, data: Path) -> acctrain.Recipe:
        return (
            self.recipe(train=str(data / self.file), model=self.model, eval_fraction=0) if self.file else self.recipe()
        )


BANKING77 = recipes.TextClassification, "banking77/train.csv"
WORKLOADS = {
    "digits": Workload(recipes.Digits, None, None, 2000, ["The direct AdamW call"]),
    "Banking77": Workload(*BANKING77, "auto", 32, ["The sparse embedding", "Cheap dropout"]),
    "Banking77 in fp32": Workload(*BANKING77, "auto", 22, ["oneDNN's products"], "fp32"),
    "Banking77, multilingual": Workload(
        *BANKING77, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 22, ["The sparse embedding"]
    ),
    "GSM8K": Workload(recipes.CausalLM, "gsm8k/train.jsonl", "auto", 8, ["One cast after each norm"]),
    "Omniglot, DINOv2": Workload(
        recipes.ImageClassification,
        "omniglot/images_background_small1.zip",
        "facebook/dinov2-small",
        18,
        ["Plain attention"],
    ),
}


def slowdown(workload: Workload, data: Path, precision: str, special: str, parity: int) -> float:
    """Return how much longer the steps of one parity take, without the special path, than the others take with it."""
    seconds: dict[bool, list[float]] = {True: [], False: []}
    train_step = TrainStep.train_step

    def timed(self: TrainStep, step: int, decision: Any) -> Any:
        is_off = step % 2 == parity
        with contextlib.ExitStack() as stack:
            for one in without(special, self) if is_off else []:
                stack.enter_context(one)
            start = time.perf_counter()
            update = train_step(self, step, decision)
            if step >= WARM_UP:
                seconds[is_off].append(time.perf_counter() - start)
        return update

    with tempfile.TemporaryDirectory() as folder, patch.object(TrainStep, "train_step", timed):
        settings: dict[str, Any] = {"eval_at_start": False, "eval_every": "never", "best_metric": "none"}
        config = acctrain.TrainConfig(output_dir=folder, steps=workload.steps, precision=precision, **settings)
        with contextlib.redirect_stdout(sys.stderr):
            acctrain.train(workload.build(data), config)
    return statistics.geometric_mean(seconds[True]) / statistics.geometric_mean(seconds[False])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Special | Recipe | Gain |\n|---|---|---|")
    for name in args.workloads:
        workload = WORKLOADS[name]
        for special in workload.specials:
            precision = workload.precision or args.precision
            ratios = [slowdown(workload, args.data, precision, special, parity) for parity in (0, 1)]
            print(f"| {special} | {name} | {math.sqrt(math.prod(ratios)) - 1:.0%} |", flush=True)


if __name__ == "__main__":
    main()
