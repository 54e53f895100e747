"""A recipe class with its optional methods, trained on new processes, under Hogwild and with parallel branches."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn

from acctrain import (
    Data,
    Gather,
    HogwildConfig,
    ParallelBranches,
    Recipe,
    Result,
    RunFailed,
    TrainConfig,
    launch,
    train,
)
from acctrain.recipes.digits import Digits


@dataclass
class Sums(Recipe):
    width: int = 4

    defaults: ClassVar = {"steps": 60, "batch_size": 6, "lr": 0.05}

    def build_data(self):
        rows = list(torch.linspace(-1, 1, 24).view(12, 2))
        return Data(rows, eval=rows, collate=torch.stack, length=len, packed=True, max_tokens=8)

    def build_model(self):
        return ParallelBranches(modules=[nn.Linear(2, self.width) for _ in range(2)], workers=1)

    def build_optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), lr=config.lr)

    def loss(self, model, batch):
        errors = (sum(model(batch)).sum(1) - batch.sum(1)).square()
        return {"loss": errors.mean(), "errors": Gather(errors)}

    def summarize(self, metrics):
        return {"worst": metrics["errors"].max()}

    def export(self, model, path):
        model.close()
        torch.save(model.state_dict(), path / "weights.pt")


class Broken(Sums):
    def loss(self, model, batch):
        return super().loss(model, batch)["loss"] * torch.nan


class Bandit(Sums):
    def build_data(self):
        return Data(None)

    def rollouts(self, model, seed):
        while True:
            yield torch.rand(3, 2)


result = launch(recipe=Sums(), config=TrainConfig(output_dir="two"), processes=2)
assert isinstance(result, Result)
assert (result.step, result.num_processes, result.rank) == (60, 2, None)
assert result.metrics["eval/worst"] < 0.01
assert Path("two/model/weights.pt").exists()

assert train(recipe=Bandit(), config=TrainConfig(hogwild=HogwildConfig(workers=2, lock=True))).step == 60
assert Path("runs/bandit/result.json").exists()
assert train(Digits(width=32, dropout=0.0), TrainConfig(steps=100)).metrics["eval/accuracy"] > 0.7
try:
    train(Broken())
except RunFailed as error:
    assert error.reason == "non_finite"
else:
    raise AssertionError("a loss that is never finite was trained on")
