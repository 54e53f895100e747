"""What a time budget buys with each recipe's defaults: the real command, then its export in the usual library.

python benchmarks/quality.py entities --data FOLDER      # WNUT-17
python benchmarks/quality.py pictures --data FOLDER      # Omniglot
python benchmarks/quality.py embeddings --data FOLDER    # Banking77
python benchmarks/quality.py labels --data FOLDER        # Banking77
python benchmarks/quality.py best_labels --data FOLDER   # Banking77, with the best weights by part of its training file
python benchmarks/quality.py answers --data FOLDER       # GSM8K, with LoRA

The data behind each score is scored once, at the end, and chooses nothing.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gsm8k
import numpy as np
import omniglot
import torch
import wnut17
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

PICTURE_MODEL = "microsoft/resnet-50"
LOSS_TOLERANCE = 1e-4


def train(run: Path, seed: int, recipe: str, budget: str, metric: str, *, best: bool = False, **fields: Any) -> None:
    """Unless the evaluation data is to choose the `best` weights, the last ones are scored and exported."""
    words = [recipe, f"--output-dir={run}", f"--seed={seed}", f"--time-budget={budget}"]
    words += [] if best else ["--best-metric=none", "--eval-at-start=false", "--eval-every=never"]
    words += [f"--recipe.{name}={value}" for name, value in fields.items()]
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "acctrain", "train", *words], check=True)
    seconds, result = time.monotonic() - start, json.loads((run / "result.json").read_text())
    print(f"Seed {seed}: {seconds:.0f} s, {result['step']} steps, {metric} {result['metrics'][metric]:.4f}")


def entities(data: Path, run: Path, seed: int) -> float:
    from seqeval.metrics import f1_score

    test = data / "emerging.test.annotated"
    train(run, seed, "token-classification", "10m", "eval/f1", model=wnut17.MODEL, train=data / wnut17.FILE, eval=test)
    find = pipeline("token-classification", str(run / "model"), aggregation_strategy="first")
    true, found = [], []
    for sentence in wnut17.sentences(test):
        words, tags = zip(*sentence, strict=True)
        ends, marks = np.cumsum([len(word) + 1 for word in words]) - 1, ["O"] * len(words)
        for entity in find(" ".join(words)):
            first, last = np.searchsorted(ends, [entity["start"] + 1, entity["end"]])
            marks[first : last + 1] = [f"B-{entity['entity_group']}"] + [f"I-{entity['entity_group']}"] * (last - first)
        true.append(list(tags))
        found.append(marks)
    return f1_score(true, found)


def pictures(data: Path, run: Path, seed: int) -> float:
    from acctrain.recipes import ImageClassification

    train(run, seed, "image-classification", "10m", "eval/accuracy", model=PICTURE_MODEL, train=data / omniglot.ARCHIVE)
    (recipe := ImageClassification(train=str(data / omniglot.ARCHIVE))).build_data()
    held_out, drawings = (
        [recipe.reading.examples.eval.records.text(row) for row in recipe.reading.examples.eval.rows],
        omniglot.drawings(data),
    )
    predictions = pipeline("image-classification", str(run / "model"))([drawings[name] for name in held_out])
    return np.mean([f"/{best['label']}/" in name for name, (best, *_) in zip(held_out, predictions, strict=True)])


def messages(file: Path) -> tuple[list[str], np.ndarray]:
    with file.open(newline="", encoding="utf-8") as opened:
        rows = list(csv.DictReader(opened))
    return [row["text"] for row in rows], np.array([row["category"] for row in rows])


def embeddings(data: Path, run: Path, seed: int) -> float:
    from sentence_transformers import SentenceTransformer

    train(run, seed, "embedding", "5m", "eval/recall_at_1", train=data / "train.csv", eval=data / "test.csv")
    model = SentenceTransformer(str(run / "model"))
    (known, intents), (asked, true) = messages(data / "train.csv"), messages(data / "test.csv")
    nearest = model.similarity(model.encode(asked), model.encode(known)).argmax(1).cpu().numpy()
    return np.mean(intents[nearest] == true)


def labels(data: Path, run: Path, seed: int) -> float:
    train(run, seed, "text-classification", "5m", "eval/accuracy", train=data / "train.csv", eval=data / "test.csv")
    return accuracy_on_test_file(data, run)


def best_labels(data: Path, run: Path, seed: int) -> float:
    train(run, seed, "text-classification", "5m", "eval/accuracy", best=True, train=data / "train.csv")
    return accuracy_on_test_file(data, run)


def accuracy_on_test_file(data: Path, run: Path) -> float:
    texts, true = messages(data / "test.csv")
    predictions = pipeline("text-classification", str(run / "model"), batch_size=16)(texts)
    return np.mean(true == [prediction["label"] for prediction in predictions])


def answers(data: Path, run: Path, seed: int) -> float:
    test = run.with_name("first-100.jsonl")
    test.parent.mkdir(parents=True, exist_ok=True)
    test.write_bytes(b"".join((data / "test.jsonl").read_bytes().splitlines(keepends=True)[:100]))
    train(
        run,
        seed,
        "causal-lm",
        "10m",
        "eval/loss",
        train=data / "train.jsonl",
        eval=test,
        model=gsm8k.MODEL,
        lora_rank=16,
    )
    print(f"The base model scores {loss_on_answers(gsm8k.MODEL, test):.4f}")
    loss = loss_on_answers(str(run / "model"), test)
    reported = json.loads((run / "result.json").read_text())["metrics"]["eval/loss"]
    if abs(loss - reported) > LOSS_TOLERANCE:
        sys.exit(f"The export's loss is {loss:.6f}, but the run reported {reported:.6f}.")
    return loss


@torch.inference_mode()
def loss_on_answers(name: str, file: Path) -> float:
    """Return the mean loss over every answer's tokens and its end token, one unpadded example at a time."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    total = count = 0
    for row in gsm8k.conversations(file):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        whole = tokenizer.apply_chat_template(row["prompt"] + row["completion"], return_dict=False)
        answer = whole[len(prompt) : whole.index(tokenizer.eos_token_id, len(prompt)) + 1]
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, count = total + loss.item() * len(answer), count + len(answer)
    return total / count


def main() -> None:
    jobs = {job.__name__: job for job in (entities, pictures, embeddings, labels, best_labels, answers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the publisher's files")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in")
    args = parser.parse_args()
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as folder:
            score = jobs[args.job](args.data, Path(args.keep or folder, f"{args.job}-{seed}"), seed)
        print(f"Seed {seed}: the export scores {score:.4f} in the usual library", flush=True)


if __name__ == "__main__":
    main()
