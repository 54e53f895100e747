"""Whether the model that a recipe chooses for a time budget scores as well as the others that it could have chosen.

python benchmarks/default_models.py entities --data FOLDER --budgets 2m 5m 20m --models NAME NAME

FOLDER holds wnut17/, omniglot/, banking77/, gsm8k/, scitldr/ and fsdd/. Each model is trained by the real command with
the recipe's defaults, and scored on the rows that the run holds out. No test file is read.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gains
import speech
import torch
import yaml

from acctrain.job.budget import layer_speed
from acctrain.launching.cpu import reusing_memory
from acctrain.update.precision import choose_precision

JOBS = {
    "entities": ("token-classification", "wnut17/wnut17train.conll"),
    "pictures": ("image-classification", "omniglot/images_background_small1.zip"),
    "labels": ("text-classification", "banking77/train.csv"),
    "embeddings": ("embedding", "banking77/train.csv"),
    "rankings": ("reranker", "banking77"),
    "answers": ("causal-lm", "gsm8k/train.jsonl"),
    "summaries": ("seq2seq", "scitldr/train.jsonl.gz"),
    "speech": ("speech-recognition", "fsdd"),
}


def training_file(job: str, data: Path, folder: Path) -> Path:
    path = data / JOBS[job][1]
    if job == "speech":
        return speech.write(folder / "train.csv", speech.recordings(path, folder))
    if job == "rankings":
        return gains.write(folder / "train.jsonl", gains.ranked_messages(path))
    return path


def train(recipe: str, file: Path, budget: str, model: str, run: Path) -> str:
    """Return a row of the table."""
    words = [recipe, f"--recipe.train={file}", f"--recipe.model={model}", f"--time-budget={budget}"]
    subprocess.run([sys.executable, "-m", "acctrain", "train", *words, f"--output-dir={run}"], check=True)
    result = json.loads((run / "result.json").read_text())
    settings = yaml.safe_load((run / "config.yaml").read_text())
    metric = settings["best_metric"].partition(":")[2]
    low, high = result["intervals"].get(metric, [float("nan")] * 2)
    score = f"{metric} {result['metrics'].get(metric, float('nan')):.4g} ({low:.4g} to {high:.4g})"
    return f"| {budget} | {settings['recipe']['model']} | {result['elapsed']:.0f} | {result['step']} | {score} |"


@reusing_memory()  # as a job does
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--budgets", nargs="+", default=["2m", "5m", "20m"])
    parser.add_argument("--models", nargs="+", default=["auto"], help="auto is the recipe's own choice")
    parser.add_argument("--output", type=Path, help="keep the runs in this folder")
    args = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    print("| Budget | Model | Seconds | Steps | Score | The machine's GFLOP/s |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        file = training_file(args.job, args.data, Path(scratch))
        for budget in args.budgets:
            for model in args.models:
                speed = layer_speed(device, choose_precision("auto", "no", device))
                run = Path(args.output or scratch, f"{args.job}-{budget}-{Path(model).name}")
                print(train(JOBS[args.job][0], file, budget, model, run), f"{speed / 1e9:.0f} |", flush=True)


if __name__ == "__main__":
    main()
