"""How long training stands still for a checkpoint of about 1 GB: in the background, against blocking saves."""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from figures import spread
from torch import nn

import acctrain


class Saves(acctrain.Callback):
    """After each step, times the three kinds of save on the trainer's own state."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def on_step(self, trainer: Any, metrics: dict[str, float]) -> None:
        job = trainer._job
        if trainer.step == 1:
            return
        job.writer.wait()  # for the warm-up, which a real run finishes long before its first save

        def plain() -> None:
            with (self.folder / f"plain-{trainer.step}.pt").open("wb") as file:
                torch.save([trainer.model.state_dict(), job.state.optimizers.all[0].inner.state_dict()], file)
                os.fsync(file.fileno())

        saves = {
            "acctrain, in the background": lambda: job.save(background=True),
            "acctrain, blocking": lambda: job.save(background=False),
            "torch.save and fsync": plain,
        }
        for name, save in saves.items():
            start = time.perf_counter()
            save()
            self.seconds[name].append(time.perf_counter() - start)
            job.writer.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    args = parser.parse_args()
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(20)))  # with Adam's moments, 1.007 GB
    recipe = acctrain.Recipe.from_parts(
        model=model, data=acctrain.Data([torch.ones(2048)]), loss=lambda model, x: model(x).square().mean()
    )
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        config = acctrain.TrainConfig(output_dir=Path(folder, "run"), steps=args.repeats + 1, save_every=1000)
        acctrain.Trainer(recipe, config, callbacks=[saves := Saves(Path(folder))]).fit()
    for name, seconds in saves.seconds.items():
        print(f"| {name} | {spread(seconds, '.2f')} s | the first: {seconds[0]:.2f} s |")


if __name__ == "__main__":
    main()
