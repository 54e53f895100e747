"""Time and peak memory of real commands on files of extreme sizes and shapes, each under a cap on memory.

python benchmarks/extremes.py --data FOLDER [CASE ...]    # FOLDER holds the folder banking77

Each case has a cache of its own. The peak is the proportional memory of all a job's processes, sampled every 250 ms.
"""

import argparse
import csv
import gzip
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from huggingface_hub import constants

CAP = 6e9  # bytes
MILLION = 1_000_000
ONE_STEP = ("--steps=1", "--eval-at-start=false")


def job(folder: Path, name: str, recipe: str, train: Path, *flags: str, command: str = "train") -> int:
    """Run a job, print its figures and its last line, and return its exit code."""
    words = [sys.executable, "-m", "acctrain", command, recipe, f"--recipe.train={train}", *flags]
    env = os.environ | {"HF_HOME": str(folder), "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    with tempfile.TemporaryFile("w+") as log:
        start, peak = time.monotonic(), 0
        process = psutil.Popen(words, stdout=log, stderr=log, env=env, cwd=folder)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                peak = max(peak, sum(held(one) for one in (process, *process.children(recursive=True))))
            if peak > CAP:
                process.kill()
            time.sleep(0.25)
        seconds = time.monotonic() - start
        log.seek(0)
        last = log.read().replace(f"{folder}/", "").splitlines()[-1]
    print(f"{name}: {seconds:.1f} s, {peak / 1e9:.2f} GB, exit {process.returncode}. {last[:170]}", flush=True)
    return process.returncode


def held(process: psutil.Process) -> int:
    """Return a process's share of the memory that cannot be dropped, as mapped files can."""
    lines = dict(line.split(":") for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:])
    return 1024 * int(lines.get("Pss_Anon", "0").split()[0])


def table(path: Path, header: tuple[str, ...], rows: Iterable[tuple[object, ...]]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def numbered(messages: list[list[str]], count: int) -> Iterator[tuple[int, str, str]]:
    """Yield the messages over and over, each time with another number, so that no row equals another."""
    for number in range(count):
        text, label = messages[number % len(messages)]
        yield number, f"{text} {number}", label


def short_jobs(folder: Path, messages: list[list[str]]) -> None:
    train = table(folder / "a.csv", ("text", "label"), (row[1:] for row in numbered(messages, MILLION)))
    for number in range(1, 11):
        job(folder, f"1,000,000 rows, job {number} of 25 s", "text-classification", train, "--time-limit=25s")
        if any(folder.glob("runs/*/checkpoints/step-*")):
            return


def pairs(folder: Path, messages: list[list[str]]) -> None:
    train = table(folder / "a.csv", ("text", "label"), (row[1:] for row in numbered(messages, MILLION)))
    job(folder, "1,000,000 labelled rows", "text-classification", train, *ONE_STEP, "--recipe.eval_fraction=0.001")
    rows = ((text, f"{label.replace('_', ' ')} {number}") for number, text, label in numbered(messages, MILLION))
    train = table(folder / "b.csv", ("query", "passage"), rows)
    job(folder, "1,000,000 pairs", "embedding", train, *ONE_STEP, "--recipe.eval_fraction=0.001")


def labels(folder: Path, messages: list[list[str]]) -> None:
    draw = random.Random(0)
    rows = (
        (text, f"L{number % 20_000}|L{draw.randrange(20_000)}|L{draw.randrange(200)}")
        for number, text, _ in numbered(messages, 60_000)
    )
    train = table(folder / "a.csv", ("text", "labels"), rows)
    job(folder, "20,000 labels", "text-classification", train, *ONE_STEP, "--recipe.label_separator=|")


def long_text(folder: Path, messages: list[list[str]]) -> None:
    long = " ".join(text for _, text, _ in numbered(messages, 90_000))[:5_000_000]
    for name, text in {"short": "A short text.", "5 MB": long}.items():
        rows = [(text, "x"), *(row[1:] for row in numbered(messages[::500], 100))]
        forms = {
            "text-classification": table(folder / "a.csv", ("text", "label"), rows),
            "embedding": table(folder / "b.csv", ("query", "passage"), rows),
            "causal-lm": table(folder / "c.csv", ("prompt", "response"), rows),
        }
        for recipe, train in forms.items():
            job(folder, f"{recipe}, one text is {name}", recipe, train, *ONE_STEP, f"--output-dir={recipe} {name}")


def long_chats(folder: Path, messages: list[list[str]]) -> None:
    from acctrain.recipes import CausalLM

    os.environ["HF_HOME"] = str(folder)
    for count in (2, 250, 500, 1000, 10_000):  # The first loads what all of them need.
        texts = [text for _, text, _ in numbered(messages, count)]
        turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
        (train := folder / "a.jsonl").write_text(json.dumps({"messages": turns}))
        start = time.monotonic()
        tokens = len(CausalLM(train=str(train), eval_fraction=0).build_data().train[0].ids)
        print(f"A chat of {count} turns: {time.monotonic() - start:.1f} s to read, {tokens} tokens", flush=True)


def gigabyte(folder: Path, messages: list[list[str]]) -> None:
    records = [{"text": " ".join(text for text, _ in messages[start : start + 40])} for start in range(0, 4000, 40)]
    listed, prose = json.dumps(records)[1:-1], "\n".join(record["text"] for record in records)
    forms = {"object.json": ('{"data": [', listed, ",", "]}"), "list.json": ("[", listed, ",", "]")}
    for name, (start, block, between, end) in (forms | {"prose.txt": ("", prose, "\n", "")}).items():
        with gzip.open(train := folder / f"{name}.gz", "wt", compresslevel=1, encoding="utf-8") as file:
            file.write(start + block)
            file.writelines(between + block for _ in range(10**9 // len(block)))
            file.write(end)
        job(folder, f"1 GB as {name}.gz, for 60 s", "causal-lm", train, "--time-limit=60s", f"--output-dir={name}")


CASES = {case.__name__: case for case in (short_jobs, pairs, labels, long_text, long_chats, gigabyte)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    args = parser.parse_args()
    with (args.data / "banking77/train.csv").open(newline="", encoding="utf-8") as file:
        messages = list(csv.reader(file))[1:]
    for name in args.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](Path(folder), messages)


if __name__ == "__main__":
    main()
