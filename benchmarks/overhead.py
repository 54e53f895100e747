"""The trainer's cost a step: a 64-128-10 network, batch 32, one thread, against two bare PyTorch loops."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch
from figures import spread
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import acctrain

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
DATA = TensorDataset(torch.randn(32_000, 64), torch.randint(10, (32_000,)))
WARM_UP = 100


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0].to(DEVICE)), batch[1].to(DEVICE))


def bare(batches: Callable[[], Any], steps: int, *, fused: bool, clip: bool) -> float:
    model = network().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused or None)
    endless: Iterator[Any] = itertools.chain.from_iterable(batches() for _ in itertools.count())
    for step in range(WARM_UP + steps):
        if step == WARM_UP:
            start = time.perf_counter()
        optimizer.zero_grad()
        (value := loss(model, next(endless))).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    value.item()
    return (time.perf_counter() - start) / steps


def indexed() -> Iterator[list[Tensor]]:
    return ([tensor.index_select(0, rows) for tensor in DATA.tensors] for rows in torch.randperm(len(DATA)).split(32))


def with_acctrain(steps: int) -> float:
    times = {}

    class Timer(acctrain.Callback):
        def on_step(self, trainer: acctrain.Trainer, metrics: dict[str, float]) -> None:
            times[trainer.step] = time.perf_counter()

    with tempfile.TemporaryDirectory() as folder:
        recipe = acctrain.Recipe.from_parts(model=network(), data=acctrain.Data(DATA), loss=loss)
        config = acctrain.TrainConfig(output_dir=folder, steps=WARM_UP + steps, time_limit="1h")
        acctrain.Trainer(recipe, config, callbacks=[Timer()]).fit()
    return (times[WARM_UP + steps] - times[WARM_UP]) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    contestants = {
        "bare: DataLoader, AdamW's defaults, no clipping": lambda: bare(
            lambda: DataLoader(DATA, 32, shuffle=True), args.steps, fused=False, clip=False
        ),
        "bare, tuned: indexed tensors, fused AdamW, clipping": lambda: bare(indexed, args.steps, fused=True, clip=True),
        "bare, tuned, no clipping": lambda: bare(indexed, args.steps, fused=True, clip=False),
        "acctrain": lambda: with_acctrain(args.steps),
    }
    rounds = [{name: 1e6 * run() for name, run in contestants.items()} for _ in range(args.repeats)]
    ours = median(times["acctrain"] for times in rounds)
    for name in contestants:
        values = [times[name] for times in rounds]
        print(f"| {name} | {spread(values)} microseconds | acctrain takes {ours / median(values):.2f} times as long |")


if __name__ == "__main__":
    main()
