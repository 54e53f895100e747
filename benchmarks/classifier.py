"""A classifier after training, on Banking77 with 5% of its training labels flipped at random.

python benchmarks/classifier.py --data FOLDER --output FOLDER    # the first holds train.csv and test.csv

It trains with the defaults, and then measures the audit against the flips, and the calibration and the ONNX exports on
the test messages, which chose nothing. For the calibration, 5% of their labels are flipped too.
The exports are run without acctrain.
"""

import argparse
import csv
import json
import random
from pathlib import Path

import numpy as np
import onnxruntime
from transformers import AutoTokenizer

from acctrain.cli import main as command

FLIPPED = 0.05


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_flipped(rows: list[dict[str, str]], path: Path) -> set[int]:
    """Write the rows as JSON Lines, and return the lines whose label is now another class's."""
    draw = random.Random(0)
    labels = sorted({row["category"] for row in rows})
    flipped = set(draw.sample(range(len(rows)), round(FLIPPED * len(rows))))
    for number in sorted(flipped):
        rows[number]["category"] = draw.choice([label for label in labels if label != rows[number]["category"]])
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {number + 1 for number in flipped}


def calibration_error(confidence: np.ndarray, is_right: np.ndarray) -> float:
    """Return the mean gap between confidence and accuracy, over ten bins of equal size."""
    bins = np.array_split(confidence.argsort(), 10)
    return float(np.mean([abs(confidence[rows].mean() - is_right[rows].mean()) for rows in bins]))


def onnx_accuracy(folder: Path, rows: list[dict[str, str]]) -> float:
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    names = json.loads((folder / "config.json").read_text())["id2label"]
    guesses = []
    for start in range(0, len(rows), 16):
        inputs = tokenizer([row["text"] for row in rows[start : start + 16]], padding=True, return_tensors="np")
        guesses += session.run(None, dict(inputs))[0].argmax(1).tolist()
    return float(np.mean([names[str(guess)] == row["category"] for guess, row in zip(guesses, rows, strict=True)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    args, flags = parser.parse_known_args()
    folder = args.output
    folder.mkdir(parents=True, exist_ok=True)
    run = str(folder / "run")
    flipped = write_flipped(read(args.data / "train.csv"), folder / "train.jsonl")
    command(["train", "text-classification", f"--recipe.train={folder / 'train.jsonl'}", f"--output-dir={run}", *flags])

    command(["audit", run, "-o", str(folder / "audit.csv")])
    listed = {int(row["where"].rpartition(" ")[2]) for row in read(folder / "audit.csv")}
    print(f"| Audit | {len(listed)} listed, {len(flipped)} flipped, {len(listed & flipped)} both |")

    command(["predict", run, str(args.data / "test.csv"), "-o", str(folder / "test.csv")])
    rows = read(folder / "test.csv")
    is_right = np.array([row["category"] == row["predicted_label"] for row in rows])
    print(f"| predict | accuracy {is_right.mean():.2%} |")
    write_flipped(noisy := [dict(row) for row in rows], folder / "test.jsonl")
    is_right = np.array([row["category"] == row["predicted_label"] for row in noisy])
    for column in ("confidence", "calibrated_confidence"):
        confidence = np.array([float(row[column]) for row in rows])
        print(f"| {column} | calibration error {calibration_error(confidence, is_right):.1%} |")
    for line in json.loads((folder / "run/model/acctrain.json").read_text())["coverage"]:
        kept = confidence >= line["calibrated confidence from"]
        promised = f"{line['coverage']:.1%} at {line['accuracy']:.1%}"
        found = f"{kept.mean():.1%} at {is_right[kept].mean():.1%}"
        print(f"| from {line['calibrated confidence from']} | {promised} | {found} |")

    for name, words in (("fp32", []), ("int8", ["--quantize=int8"])):
        command(["export", run, "--format=onnx", f"--output={folder / name}", *words])
        size = (folder / name / "model.onnx").stat().st_size
        print(f"| ONNX, {name} | accuracy {onnx_accuracy(folder / name, rows):.2%} | {size / 1e6:.0f} MB |")


if __name__ == "__main__":
    main()
