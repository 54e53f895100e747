"""Multi-label quality on GoEmotions: the real command under a time budget, then the test file, once.

python benchmarks/goemotions.py --data FOLDER    # holds train.tsv and test.tsv: text, label numbers, id
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer
from transformers import pipeline

ACCTRAIN = [sys.executable, "-m", "acctrain"]
COLUMNS = ["--recipe.header", "false", "--recipe.text_column", "1", "--recipe.label_column", "2"]


def pipeline_scores(model: Path, file: Path) -> dict[str, float]:
    """From the export alone: a label applies where transformers scores it above a half."""
    with file.open(newline="", encoding="utf-8") as opened:
        texts, cells, _ = zip(*csv.reader(opened, delimiter="\t"), strict=True)
    answers = pipeline("text-classification", str(model), top_k=None, truncation=True, batch_size=16)(list(texts))
    chosen = [[label["label"] for label in answer if label["score"] > 0.5] for answer in answers]
    true = (binarizer := MultiLabelBinarizer()).fit_transform(cell.split(",") for cell in cells)
    return {kind: f1_score(true, binarizer.transform(chosen), average=kind) for kind in ("macro", "micro")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--time-budget", default="10m")
    parser.add_argument("--seed", default="0")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as run:
        words = ["--recipe.train", args.data / "train.tsv", *COLUMNS, "--time-budget", args.time_budget]
        start = time.monotonic()
        subprocess.run(
            [*ACCTRAIN, "train", "text-classification", *words, "--seed", args.seed, "--output-dir", run], check=True
        )
        seconds, steps = time.monotonic() - start, json.loads(Path(run, "result.json").read_text())["step"]
        print(f"exited after {seconds:.0f} s and {steps} steps")
        metrics = json.loads(subprocess.check_output([*ACCTRAIN, "evaluate", run, args.data / "test.tsv", "--json"]))
        for kind, score in pipeline_scores(Path(run, "model"), args.data / "test.tsv").items():
            print(f"{kind} F1: {metrics[f'eval/{kind}_f1']:.4f} by acctrain evaluate, {score:.4f} by the pipeline")


if __name__ == "__main__":
    main()
