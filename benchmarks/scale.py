"""Time and peak memory of whole jobs of one step, on each recipe's benchmark data and on ten times as much.

python benchmarks/scale.py --data FOLDER    # holds the folders wnut17, omniglot, banking77 and gsm8k

Each job's file is new to the cache, so it reads, prepares, trains, evaluates and exports. No copy equals another.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import embedding
import omniglot
import preference
import wnut17


def conll(data: Path, folder: Path, times: int) -> Path:
    lines = [
        "".join(f"{word}\t{tag}\n" for word, tag in [*sentence, (copy, "O")])
        for sentence in wnut17.sentences(data / "wnut17" / wnut17.FILE)
        for copy in range(times)
    ]
    (path := folder / "train.conll").write_text("\n".join(lines), encoding="utf-8")
    return path


def drawings(data: Path, folder: Path, times: int) -> Path:
    with zipfile.ZipFile(path := folder / "train.zip", "x") as archive:
        for name, image in omniglot.drawings(data / "omniglot").items():
            for turn in range(times):
                image.rotate(2 * turn, fillcolor=1).save(file := io.BytesIO(), "PNG")
                archive.writestr(f"{name.removesuffix('.png')}_{turn}.png", file.getvalue())
    return path


def labelled(data: Path, folder: Path, times: int) -> str:
    intents = embedding.messages(data / "banking77").items()
    rows = ((f"{text} {copy}", intent) for intent, texts in intents for text in texts for copy in range(times))
    return embedding.write(folder / "train.csv", ("text", "label"), rows)


def ranked(data: Path, folder: Path, times: int) -> str:
    return preference.write(folder / "train.jsonl", preference.pairs(data / "gsm8k", times))


JOBS = {
    "token-classification": (conll, []),
    "image-classification": (drawings, []),
    "embedding": (labelled, []),
    "preference": (ranked, ["--recipe.eval_fraction=0"]),  # scoring would take longer than all the rest
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()
    for recipe in args.only:
        for times in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                write, flags = JOBS[recipe]
                words = [recipe, f"--recipe.train={write(args.data, Path(folder), times)}", *flags]
                words += ["--steps=1", "--batch-size=4", "--eval-at-start=false", f"--output-dir={folder}/run"]
                start = time.monotonic()
                job = subprocess.Popen([sys.executable, "-m", "acctrain", "train", *words])
                _, status, usage = os.wait4(job.pid, 0)
                if status:
                    sys.exit(f"{recipe} failed.")
                seconds, peak = time.monotonic() - start, usage.ru_maxrss * 1024 / 1e9
                print(f"| {recipe} | {times} | {seconds:.0f} s | {peak:.2f} GB |", flush=True)


if __name__ == "__main__":
    main()
