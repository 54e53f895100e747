"""Labelling Banking77's 3,080 test messages: `acctrain predict` against transformers' pipeline, at each batch size.

python benchmarks/predict.py --data FOLDER    # holds train.csv and test.csv

Imports are left out. acctrain's time includes loading the model and reading and writing the files; the peer's does not.
"""

import argparse
import csv
import tempfile
import time
from functools import partial
from pathlib import Path

from figures import spread
from transformers import pipeline

import acctrain
from acctrain.cli import main as command
from acctrain.recipes import TextClassification


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[4, 8, 16, 32])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with (test := args.data / "test.csv").open(newline="", encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    with tempfile.TemporaryDirectory() as run:
        recipe = TextClassification(train=str(args.data / "train.csv"), eval_fraction=0)
        acctrain.train(recipe, acctrain.TrainConfig(output_dir=run, steps=1))
        peer = pipeline("text-classification", f"{run}/model")
        contenders = {
            f"pipeline, batches of {size}": partial(peer, texts, batch_size=size) for size in args.batch_sizes
        }
        contenders["acctrain"] = partial(command, ["predict", run, str(test), "--output", f"{run}/labelled.csv"])
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for name in [*contenders] * args.repeats:
            start = time.perf_counter()
            contenders[name]()
            seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        print(f"| {name} | {spread(times, '.1f')} s |")


if __name__ == "__main__":
    main()
