"""Hogwild against synchronous training on two cores: updates a second, and time to a fixed training loss."""

import argparse
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from figures import spread
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import acctrain
from acctrain.recipes import Digits


@dataclass
class Bags(acctrain.Recipe):
    """Synthetic text: 50 words out of 200,000, by a power law, labelled by a hidden linear rule."""

    def build_data(self) -> acctrain.Data:
        torch.manual_seed(0)  # the same task whatever the run's seed
        words = (200_000 ** torch.rand(200_000, 50)).long() - 1
        rule = torch.randn(200_000, 10)
        return acctrain.Data(TensorDataset(words, F.embedding_bag(words, rule).argmax(1)))

    def build_model(self) -> nn.Module:
        table = nn.EmbeddingBag(200_000, 32, sparse=True)
        nn.init.normal_(table.weight, std=0.1)
        return nn.Sequential(table, nn.Linear(32, 10))

    def build_optimizer(self, model: nn.Module, config: acctrain.TrainConfig) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), lr=config.lr)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])


# A recipe, its settings, and the training loss to reach, as a mean over 100 updates.
MODELS: dict[str, tuple[acctrain.Recipe, dict[str, Any], float]] = {
    "sparse": (Bags(), {"steps": 4000, "lr": 1.0, "batch_size": 64}, 1.55),
    "dense": (Digits(), {"steps": 2000, "lr": 2e-4, "batch_size": 64}, 0.06),
}
WAYS: dict[str, dict[str, Any]] = {
    "1 worker": {"workers": 1},
    "2 workers, no lock": {"workers": 2},
    "2 workers, lock": {"workers": 2, "lock": True},
    "2 processes, synchronous": {},
}


def measure(model: str, hogwild: dict[str, Any], seed: int) -> tuple[float, float, float]:
    recipe, settings, goal = MODELS[model]
    with tempfile.TemporaryDirectory() as folder:
        settings = settings | {"best_metric": "none", "eval_at_start": False, "eval_every": "never"}
        config = acctrain.TrainConfig(
            output_dir=folder, seed=seed, schedule="constant", log_every=100, hogwild=hogwild, **settings
        )  # type: ignore[arg-type]
        acctrain.train(recipe, config) if hogwild else acctrain.launch(recipe, config, processes=2)
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        startup = json.loads(Path(folder, "run.json").read_text())["seconds"]["startup"]
    reached = next((row["elapsed"] - startup for row in rows if row["train/loss"] <= goal), float("inf"))
    return rows[-2]["step"] / (rows[-2]["elapsed"] - startup), reached, rows[-1].get("train/staleness", 0.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true"}
    torch.set_num_threads(1)
    for model in MODELS:
        rounds = [{way: measure(model, hogwild, seed) for way, hogwild in WAYS.items()} for seed in range(args.repeats)]
        for way in WAYS:
            rates, seconds, staleness = zip(*(measured[way] for measured in rounds), strict=True)
            print(
                f"| {model} | {way} | {spread(rates)} | {spread(seconds, '.2f')} | {spread(staleness, '.1f')} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
