"""Each built-in recipe from its files to its predictions, on whichever device the process has."""

import json
import math
from functools import partial
from typing import NamedTuple

import pytest
import torch
from harness import exported, rows_of
from tiny_models import save_decoder, save_encoder, save_t5, save_whisper, write_jsonl, write_tone
from toys import StopAt, fit

from acctrain import Callback
from acctrain.cli.predict import predict
from acctrain.recipes import GRPO, CausalLM, Digits, Reranker, Seq2Seq, SpeechRecognition, TextClassification

NAMES = ["digits", "single-label", "multi-label", "regression", "causal-lm", "lora", "seq2seq", "speech", "reranker"]
SETTINGS = {
    "steps": 6,
    "batch_size": 6,
    "micro_batch_size": 2,
    "lr": 1e-3,
    "ema_decay": 0.5,
    "eval_every": 3,
    "schedule": "constant",
    "best_metric": "min:eval/loss",
}


def _row(name, number):
    text = f"{number % 7}+{number % 5}" + "?" * (number % 4)
    if name in ("causal-lm", "lora"):
        return {"question": text, "answer": f"is {number % 7 + number % 5}"}
    if name == "seq2seq":
        return {"source": f"{text} {number}", "target": f"is {number % 7 + number % 5}"}
    if name == "reranker":
        return {"query": f"{text} {number}", "passage": f"is {number}" + "!" * (number % 3)}
    if name == "speech":
        return {"audio": f"{number}.wav", "text": ["low", "mid", "very high"][number % 3]}
    labels = {"single-label": "abc"[number % 3], "multi-label": ["x", *"ab"[: number % 3]][number % 2 :] or ["b"]}
    return {"text": f"{text} {number}", "label": labels.get(name, number % 7 / 2)}


def prepare(name, folder, dropout=0.0):
    """Write the recipe's model and files. Returns a function that makes the recipe."""
    folder.mkdir(parents=True)
    if name == "digits":
        return partial(Digits, width=16, dropout=dropout)
    rows = [_row(name, number) for number in range(206 if name == "multi-label" else 30)]  # enough to tune thresholds
    files = {
        "train": write_jsonl(folder / "train.jsonl", rows[6:]),
        "eval": write_jsonl(folder / "eval.jsonl", rows[:6]),
    }
    if name in ("causal-lm", "lora"):
        model = save_decoder(folder / "base", dropout=dropout, tie_word_embeddings=True)
        return partial(CausalLM, model=model, lora_rank=2 * (name == "lora"), **files)
    if name == "seq2seq":
        return partial(Seq2Seq, model=save_t5(folder / "base", dropout), **files)
    if name == "reranker":
        return partial(Reranker, model=save_encoder(folder / "base", dropout=dropout), mined_negatives=2, **files)
    if name == "speech":
        for number in range(len(rows)):
            write_tone(folder / f"{number}.wav", 200 * (1 + number % 3) + number, 0.2 + number % 5 / 10)
        return partial(SpeechRecognition, model=save_whisper(folder / "base", dropout), language="en", **files)
    weights = {"class_weights": "balanced"} if name == "single-label" else {}
    return partial(
        TextClassification, model=save_encoder(folder / "base", dropout=dropout), task=name, **files, **weights
    )


class Waits(Callback):
    """Sorts a growing list of waits by update. Those of the start, an evaluation or a checkpoint are left out."""

    def __init__(self, waits):
        self._waits, self._seen = waits, None
        self.by_step = {}

    def on_step(self, trainer, metrics):
        if self._seen is not None:
            self.by_step[trainer.step] = [*map(str, self._waits[self._seen :])]
        self._seen = len(self._waits) if trainer.step > 1 else None

    def on_eval(self, trainer, metrics):
        self._seen = None


def _fit(make, folder, *callbacks, precision):
    sizes = {"batch_size": 120, "micro_batch_size": 40} if make.func is Digits else {}
    return fit(make(), folder, *callbacks, precision=precision, **SETTINGS | sizes)


class Run(NamedTuple):
    name: str
    precision: str
    device: str
    metrics: dict
    weights: dict
    predictions: list
    waits: dict

    @staticmethod
    def of(name, precision, folder, waits=()):
        """Train, evaluate, export and predict. `waits` is a list that grows whenever the host waits for the device."""
        make, counter, predictions = prepare(name, folder / "files"), Waits(waits), []
        trainer = _fit(make, folder / "run", counter, precision=precision)
        if name != "digits":
            predict(folder / "run/model", make.keywords["eval"], folder / "answers.jsonl", max_new_tokens=3)
            predictions = [*map(json.loads, (folder / "answers.jsonl").read_text().splitlines())]
        device = next(trainer.model.parameters()).device.type
        return Run(
            name, precision, device, trainer.result.metrics, exported(folder / "run"), predictions, counter.by_step
        )

    def assert_like(self, on_cpu):
        """That run is in fp32. Adam makes whole steps of gradients that are only rounding, so a few weights stray."""
        assert on_cpu.device == "cpu"
        assert self.metrics.keys() == on_cpu.metrics.keys()
        assert self.weights.keys() == on_cpu.weights.keys()
        assert [*map(list, self.predictions)] == [*map(list, on_cpu.predictions)]
        errors = torch.cat([(self.weights[name] - value).abs().flatten() for name, value in on_cpu.weights.items()])
        if self.precision == "fp32":
            assert self.metrics == pytest.approx(on_cpu.metrics, rel=1e-4, abs=1e-4)
            assert errors.quantile(0.99) < SETTINGS["lr"] / 100
            for row, expected in zip(self.predictions, on_cpu.predictions, strict=True):
                assert row == {column: pytest.approx(value, abs=2e-4) for column, value in expected.items()}
        else:
            for name in ("train/loss", "train/grad_norm", "eval/loss"):
                assert self.metrics[name] == pytest.approx(on_cpu.metrics[name], rel=0.03)
            assert self.metrics["train/loss"] != on_cpu.metrics["train/loss"], "autocast did nothing"
            assert errors.mean() < SETTINGS["lr"] / 10

    def assert_one_wait_an_update(self):
        assert {step: len(waits) for step, waits in self.waits.items()} == {3: 1, 5: 1, 6: 1}, self.waits


def whole_and_resumed(name, precision, folder):
    """The exports of a run in one job, and of the same in two. Dropout draws from the device's generator."""
    make = prepare(name, folder / "files", dropout=0.2)
    _fit(make, folder / "whole", precision=precision)
    assert _fit(make, folder / "broken", StopAt(4), precision=precision).result.step == 4
    _fit(make, folder / "broken", precision=precision)
    return exported(folder / "whole"), exported(folder / "broken")


def letters(completion_ids):
    return [sum(15 <= token < 41 for token in ids) / len(ids) for ids in completion_ids]


def rounds_of_grpo(precision, folder):
    """The device, and the lines of metrics of a run that is paused within its first round of two."""
    files = prepare("causal-lm", folder / "files").keywords
    settings = {"steps": 4, "batch_size": 3, "lr": 1e-3, "log_every": 1, "precision": precision}
    for callbacks in ([StopAt(1)], []):
        recipe = GRPO(**files, reward=letters, samples=4, max_new_tokens=40, updates=2, beta=0.1)
        trainer = fit(recipe, folder / "run", *callbacks, **settings)
    lines = [row for row in rows_of(folder / "run") if "train/loss" in row or not row["step"]]
    timed = ("elapsed", "examples_per_second")
    lines = [{name: value for name, value in row.items() if name not in timed} for row in lines]
    return next(trainer.model.parameters()).device.type, precision, lines


def assert_rounds_like_the_cpu_s(precision, lines, folder):
    """In fp32 the first round has the same samples. In 16 bits, rounding changes some."""
    expected = rounds_of_grpo("fp32", folder)[2]
    assert [row.keys() for row in lines] == [row.keys() for row in expected]
    assert all(0 < row["train/grad_norm"] < math.inf for row in lines[1:])
    for row, on_cpu in list(zip(lines, expected, strict=True))[: 3 if precision == "fp32" else 1]:
        assert row == pytest.approx(on_cpu, rel=1e-2, abs=1e-4)
