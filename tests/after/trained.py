"""A small finished run of each built-in recipe, made once for all the tests of what comes after training."""

import json
import random
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import transformers
from PIL import Image
from tiny_models import save_decoder, save_encoder, write_jsonl

from acctrain.cli import main

WORDS = {"a": "apple", "b": "berry", "c": "citrus"}


class Trained(NamedTuple):
    run: Path
    train: str
    eval: str
    base: str

    @property
    def result(self):
        return json.loads((self.run / "result.json").read_text())


def row_of(name, number):
    draw = random.Random(number)
    label = "abc"[number % 3]
    text = f"{WORDS[label if number % 7 else 'a']} {draw.randrange(1000)}" + "!" * (number % 4)
    if name in ("causal-lm", "lora", "preference"):
        answers = {"chosen": f"is {label}", "rejected": "no"} if name == "preference" else {"response": f"is {label}"}
        return {"prompt": text, **answers}
    return {
        "multi-label": {"text": text, "labels": [label, "x"][: 1 + number % 2]},
        "regression": {"text": text, "score": 100 + 10 * (number % 3) + draw.random()},
        "token-classification": {"tokens": ["an", WORDS[label], str(number)], "tags": ["O", f"B-{label}", "O"]},
        "embedding": {"anchor": text, "positive": f"{number} {text[::-1]}"},
    }.get(name, {"text": text, "label": label})


def save_pictures(folder, numbers):
    for number in numbers:
        (folder / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 160, (32, 32, 3), dtype=np.uint8)
        pixels[..., number % 3] += 90
        Image.fromarray(pixels).save(folder / "abc"[number % 3] / f"{number}.png")
    return str(folder)


def save_resnet(folder):
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1])
    transformers.set_seed(0)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    return str(folder)


RECIPES = {
    "single-label": ["text-classification"],
    "multi-label": ["text-classification"],
    "regression": ["text-classification", "--recipe.lora_rank=2"],
    "token-classification": ["token-classification"],
    "image-classification": ["image-classification", "--recipe.augment=false"],
    "embedding": ["embedding"],
    "causal-lm": ["causal-lm"],
    "lora": ["causal-lm", "--recipe.lora_rank=2"],
    "preference": ["preference", "--recipe.lora_rank=2"],
}


@cache
def trained(root, name):
    (folder := root / name).mkdir()
    numbers = {"train": range(240 if name == "multi-label" else 60), "eval": range(300, 360)}
    if name == "image-classification":
        base = save_resnet(folder / "base")
        files = [save_pictures(folder / split, own) for split, own in numbers.items()]
    else:
        base = (save_decoder if name in ("causal-lm", "lora", "preference") else save_encoder)(folder / "base")
        files = [
            write_jsonl(folder / f"{split}.jsonl", [row_of(name, n) for n in own]) for split, own in numbers.items()
        ]
    words = [f"--recipe.train={files[0]}", f"--recipe.eval={files[1]}", f"--recipe.model={base}", "--precision=fp32"]
    words += [
        f"--steps={60 if name in ('causal-lm', 'token-classification') else 20}",
        "--lr=0.01",
        "--eval-every=never",
    ]
    assert main(["train", *RECIPES[name], *words, f"--output-dir={folder / 'run'}"]) == 0
    return Trained(folder / "run", *files, base)
