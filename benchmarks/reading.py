"""Time and peak memory of reading a table, at two sizes, to show that neither grows faster than the data.

python benchmarks/reading.py
"""

import argparse
import csv
import json
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from acctrain.files import open_table, write_table

COLUMNS = ["id", "text", "label"]


def write_sample(path: Path, rows: int) -> None:
    rng = random.Random(0)
    words = ["card", "refund,", "lost", "café", "my", "the", "payment", '"declined"', "why", "transfer"]
    texts = [" ".join(rng.choices(words, k=12)) for _ in range(1000)]
    write_table(path, COLUMNS, ([row, f"{texts[row % 1000]} {row}", f"class {row % 77}"] for row in range(rows)))


def read(path: Path) -> tuple[float, float]:
    """Seconds and peak MB for what a recipe does: open, fingerprint, and take two values from every row."""
    start = time.perf_counter()
    table = open_table(path, known=COLUMNS)
    assert table.fingerprint
    for row in table.rows():
        row.text(1), row.text(2)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def parse_only(path: Path) -> float:
    """The floor: one pass of the standard library's parser, with no checks."""
    start = time.perf_counter()
    with path.open(encoding="utf-8", newline="") as file:
        for _ in csv.reader(file) if path.suffix == ".csv" else map(json.loads, file):
            pass
    return time.perf_counter() - start


def in_new_process(function: Any, *arguments: Any) -> Any:
    """A process's peak memory never falls, so each measurement gets its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["csv", "jsonl", "parquet"])
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print("| Format | Rows | File, MB | Seconds, median (range) | Bare parser, seconds | Peak memory, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for suffix in args.formats:
            for rows in args.rows:
                path = Path(folder, f"sample.{suffix}")
                in_new_process(write_sample, path, rows)
                seconds, memory = zip(*(in_new_process(read, path) for _ in range(args.repeats)), strict=True)
                floor = f"{parse_only(path):.2f}" if suffix in ("csv", "jsonl") else ""
                spread = f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
                size = path.stat().st_size / 2**20
                print(f"| {suffix} | {rows:,} | {size:.0f} | {spread} | {floor} | {max(memory):.0f} |", flush=True)


if __name__ == "__main__":
    main()
