"""What grpo learns in 20 minutes with its defaults: the real command, then its export in plain transformers.

python benchmarks/rewards.py numbers --data DATA/gsm8k    # the task of json_numbers.py
python benchmarks/rewards.py svamp --data DATA/svamp      # holds SVAMP.json

The run holds out a tenth of its own prompts, which choose the best weights. The test prompts choose nothing.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import json_numbers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEST_PROMPTS, BATCH_SIZE = 200, 50


class Task(NamedTuple):
    fields: dict[str, Any]
    test_prompts: list[str]
    score: Callable[[list[str]], dict[str, float]]


def numbers(data: Path, folder: Path) -> Task:
    json_numbers.write(data, folder, prompts=600)
    rows = list(json_numbers.rows(data / "test.jsonl"))[:TEST_PROMPTS]

    def score(answers: list[str]) -> dict[str, float]:
        form = fmean(json_numbers.has_the_form(answers))
        right = fmean(json_numbers.is_right(answers, [row["numbers"] for row in rows]))
        return {"reward": (form + right) / 2, "has the form": form, "is right": right}

    reward = f"{json_numbers.__file__}:has_the_form,{json_numbers.__file__}:is_right"
    fields = {"train": folder / "train.jsonl", "reward": reward, "reward_weights": "0.5,0.5"}
    return Task(fields, [row["prompt"] for row in rows], score)


def svamp(data: Path, folder: Path) -> Task:
    """SVAMP has no training split, and asks several questions about a story. No test story is trained on."""
    rows = json.loads((data / "SVAMP.json").read_text())
    random.Random(0).shuffle(rows)
    test = rows[:TEST_PROMPTS]
    stories = {row["Body"] for row in test}
    (folder / "train.json").write_text(json.dumps([row for row in rows if row["Body"] not in stories]))

    def score(answers: list[str]) -> dict[str, float]:
        last = [(json_numbers.NUMBER.findall(answer) or ["nan"])[-1].replace(",", "") for answer in answers]
        return {"reward": fmean(float(own) == row["Answer"] for own, row in zip(last, test, strict=True))}

    return Task({"train": folder / "train.json"}, [f"{row['Body']}\n{row['Question']}" for row in test], score)


def greedy_answers(source: str | Path, prompts: list[str]) -> list[str]:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    answers = []
    for start in range(0, len(prompts), BATCH_SIZE):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts[start : start + BATCH_SIZE]]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=256, do_sample=False)
        answers += tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return answers


def show_scores(name: str, source: str | Path, task: Task) -> None:
    answers = greedy_answers(source, task.test_prompts)
    scores = ", ".join(f"{metric} {value:.3f}" for metric, value in task.score(answers).items())
    print(f"{name}, on {len(answers)} test prompts: {scores}. Its first answers: {answers[:3]}", flush=True)


def train(run: Path, seed: int, task: Task) -> None:
    words = ["grpo", f"--output-dir={run}", f"--seed={seed}", "--time-budget=20m"]
    words += [f"--recipe.{name}={value}" for name, value in task.fields.items()]
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "acctrain", "train", *words], check=True)
    seconds = time.monotonic() - start
    result = json.loads((run / "result.json").read_text())
    rewards = [result[when].get("eval/reward") for when in ("baseline", "metrics")]
    print(f"Seed {seed}: {seconds:.0f} s, {result['step']} steps, eval/reward from {rewards[0]} to {rewards[1]}")


def main() -> None:
    tasks = {"numbers": numbers, "svamp": svamp}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the publisher's files")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(args.keep or scratch, args.task)
        folder.mkdir(parents=True, exist_ok=True)
        task = tasks[args.task](args.data, folder)
        for seed in args.seeds:
            train(folder / f"seed-{seed}", seed, task)
            show_scores(f"Seed {seed}", folder / f"seed-{seed}" / "model", task)
        show_scores("The base model", MODEL, task)


if __name__ == "__main__":
    main()
