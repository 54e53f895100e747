"""Peak memory and speed of a contrastive step on MiniLM, by batch and micro-batch. Each row is a new process."""

import argparse
import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

import acctrain

MODEL, TOKENS, STEPS = "sentence-transformers/all-MiniLM-L6-v2", 32, 3
SIZES = [(32, 32), (1024, 32), (256, 256), (256, 32)]


def info_nce(left: Tensor, right: Tensor) -> Tensor:
    return F.cross_entropy(20 * left @ right.T, torch.arange(len(left)))


class SimCse(acctrain.Recipe):
    """Each text is matched with itself under other dropout."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def build_data(self) -> acctrain.Data:
        with self.path.open(encoding="utf-8", newline="") as file:
            texts = [row["text"] for row in csv.DictReader(file)]
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        options = {"padding": "max_length", "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
        return acctrain.Data(texts, collate=lambda texts: dict(tokenizer(texts, **options)))

    def build_model(self) -> nn.Module:
        return AutoModel.from_pretrained(MODEL)

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> acctrain.WholeBatch:
        def embed() -> Tensor:
            return F.normalize((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))

        return acctrain.WholeBatch(info_nce, embed(), embed())


class Timer(acctrain.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step(self, trainer: Any, metrics: dict[str, float]) -> None:
        self.times.append(time.monotonic())
        self.peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(path: Path, batch: int, micro: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"steps": STEPS, "batch_size": batch, "micro_batch_size": micro}
        config = acctrain.TrainConfig(output_dir=folder, lr=2e-5, save_every="never", **sizes)
        acctrain.Trainer(SimCse(path), config, callbacks=[timer := Timer()]).fit()
    print(json.dumps([timer.peak / 1e9, batch * (STEPS - 1) / (timer.times[-1] - timer.times[0])]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder that holds banking77/train.csv")
    parser.add_argument("--one", type=int, nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        return measure(args.data / "banking77/train.csv", *args.one)
    for batch, micro in SIZES:
        command = [sys.executable, __file__, "--data", str(args.data), "--one", str(batch), str(micro)]
        peak, speed = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        print(f"batch {batch}, micro-batch {micro}: {peak:.2f} GB, {speed:.0f} examples a second", flush=True)


if __name__ == "__main__":
    main()
