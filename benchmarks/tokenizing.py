"""Time and peak memory from a CSV file to the token cache of text-classification, as the file grows.

python benchmarks/tokenizing.py --data FOLDER    # holds Banking77's train.csv, whose rows are numbered and repeated
"""

import argparse
import csv
import multiprocessing
import os
import resource
import tempfile
import time
from itertools import chain, cycle, islice
from pathlib import Path


def prepare(path: Path) -> tuple[float, float, float]:
    """Seconds with an empty cache, seconds with a full one, and the peak megabytes."""
    from huggingface_hub import snapshot_download

    from acctrain.recipes import TextClassification
    from acctrain.recipes.common.text import SENTENCE_ENCODERS

    model = snapshot_download(SENTENCE_ENCODERS.usual, allow_patterns=["*.json", "*.txt"])
    os.environ["HF_HOME"] = str(path.parent)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        TextClassification(model=model, train=str(path)).build_data()
        seconds.append(time.perf_counter() - start)
    return seconds[0], seconds[1], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    args = parser.parse_args()
    with (args.data / "train.csv").open(newline="", encoding="utf-8") as file:
        header, *source = csv.reader(file)
    print("| Rows | File | First run | From the cache | Peak memory | Cache file |\n|---|---|---|---|---|---|")
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as fresh:
            path = Path(folder, "rows.csv")
            with path.open("w", newline="", encoding="utf-8") as file:
                numbered = ((f"{text} {n}", label) for n, (text, label) in enumerate(islice(cycle(source), rows)))
                csv.writer(file).writerows(chain([header], numbered))
            first, again, peak = fresh.apply(prepare, (path,))
            sizes = [file.stat().st_size / 1e6 for file in (path, *Path(folder).glob("acctrain/*.arrow"))]
        print(f"| {rows:,} | {sizes[0]:.0f} MB | {first:.1f} s | {again:.1f} s | {peak:.0f} MB | {sizes[1]:.0f} MB |")


if __name__ == "__main__":
    main()
