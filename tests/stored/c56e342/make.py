"""What wrote the run folders beside this file. It leaves those that exist alone.

    ACCELERATE_USE_CPU=true PYTHONPATH=tests python tests/stored/COMMIT/make.py

Each run is made twice, inside its folder so that no path is absolute. One is paused at step 5 and kept as NAME/. The
other is unbroken, and gives NAME-finished.safetensors. NAME.json has the command, the unbroken run's metrics, and
what `evaluate` and `predict` made of the paused one.
"""

import io
import json
import os
import runpy
import shutil
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from harness import launcher, rows_of, run
from PIL import Image
from tiny_models import _SIZES, _SPECIFIC, save_decoder, save_encoder, write_csv, write_jsonl
from toys import StopAt

from acctrain import Trainer
from acctrain.cli import main

HERE = Path(__file__).resolve().parent
TIMINGS = ("elapsed", "examples_per_second")
# Whatever a later release may give another default is spelt out.
SETTINGS = (
    "--output-dir . --steps 12 --batch-size 5 --lr 0.01 --schedule linear --warmup 0.1 --weight-decay 0.01 "
    "--max-grad-norm 1 --precision fp32 --log-every 1 --eval-every 2"
)
BEST = "--ema-decay 0.5 --ema-warmup true --best-metric min:eval/loss"

ANIMALS, COLOURS, NAMES = ["cat", "dog", "owl", "bee"], ["red", "blue", "pink"], ["Ada", "Bo", "Cy", "Di", "Eve"]
THINGS = [(NAMES[index % 5], COLOURS[index % 3], ANIMALS[index % 4]) for index in range(24)]


def encoder():
    save_encoder(Path("base"))


def single_label():
    encoder()
    write_csv(Path("train.csv"), [("text", "label"), *((f"{who}: {hue} {pet}", hue) for who, hue, pet in THINGS)])


def multi_label():
    """With enough rows for some to be held out to choose the thresholds."""
    encoder()
    rows = [(f"{hue} {pet} {number}", f"{hue}|{pet}") for number, (_, hue, pet) in enumerate(THINGS * 12)]
    write_csv(Path("train.csv"), [("text", "label"), *rows])


def regression():
    encoder()
    rows = [(f"{who}: {hue} {pet}", 10 * len(hue) + number / 8) for number, (who, hue, pet) in enumerate(THINGS)]
    write_csv(Path("train.csv"), [("text", "score"), *rows])


def entities():
    encoder()
    sentences = (f"{who[0]} B-PER\n: O\n{len(hue)} B-PET\n{pet} I-PET\n" for who, hue, pet in THINGS)
    Path("train.conll").write_text("\n".join(sentences))


def pictures():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained("base")
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained("base")
    for number in range(16):
        pixels = np.full((32, 32, 3), 5 * number, np.uint8)
        pixels[number : number + 12, 4:, number % 2] = 255
        (folder := Path("pictures", ["red", "green"][number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")


def pairs():
    encoder()
    rows = [(f"{who} {hue} {pet}?", f"{pet} of {who}, {hue}", f"no {pet} for {who}") for who, hue, pet in THINGS]
    write_csv(Path("train.csv"), [("anchor", "positive", "negative"), *rows])


def preferences():
    save_decoder(Path("base"))
    rows = [{"prompt": f"{who} {pet}?", "chosen": f"a {hue} {pet}", "rejected": "a rock"} for who, hue, pet in THINGS]
    write_jsonl(Path("train.jsonl"), rows)


def chats(kind="llama"):
    """With what 1.0 read otherwise: a system column, and a control token in a text."""
    save_decoder(Path("base"), kind)
    rows = [{"system": who, "prompt": f"{pet}?", "response": f"a {hue} {pet}"} for who, hue, pet in THINGS]
    write_jsonl(Path("train.jsonl"), [*rows, {"system": "Bo", "prompt": "<end>?", "response": "a tag"}])


def own():
    shutil.copy(HERE / "recipe.py", ".")


def command_of(recipe, more):
    words = f"{SETTINGS} {more}".split()
    flags = dict(zip(words[::2], words[1::2], strict=True))
    return " ".join(["acctrain train", recipe, *map(" ".join, flags.items())])


def built_in(recipe, file, more=""):
    fields = f"--recipe.model base --recipe.train {file} --recipe.eval_fraction 0.25"
    return command_of(f"{recipe} {fields}", more)


def of(recipe, more=""):
    return command_of(f"recipe.py:{recipe}", more)


RUNS = {
    "single-label": (single_label, built_in("text-classification", "train.csv", BEST)),
    "multi-label": (multi_label, built_in("text-classification", "train.csv", "--recipe.label_separator |")),
    "regression": (regression, built_in("text-classification", "train.csv")),
    "token-classification": (entities, built_in("token-classification", "train.conll", "--lr 0.05")),
    "image-classification": (pictures, built_in("image-classification", "pictures", "--recipe.augment false")),
    "embedding": (pairs, built_in("embedding", "train.csv")),
    "embedding-labels": (single_label, built_in("embedding", "train.csv")),
    "preference": (preferences, built_in("preference", "train.jsonl")),
    "preference-lora": (preferences, built_in("preference", "train.jsonl", "--recipe.lora_rank 2")),
    "lora": (chats, built_in("causal-lm", "train.jsonl", "--recipe.lora_rank 2")),
    "lora-nf4": (chats, built_in("causal-lm", "train.jsonl", "--recipe.lora_rank 2 --recipe.frozen_dtype nf4")),
    "experts": (partial(chats, "mixtral"), built_in("causal-lm", "train.jsonl")),
    "optimizers": (own, of("Optimizers", BEST)),
    "sharded": (own, of("Optimizers", BEST)),
    "plateau": (own, of("Plateau", "--best-metric min:eval/loss")),
    "turns": (own, of("Turns")),
    "schedule-free": (own, of("ScheduleFree", "--schedule constant")),
    "stream": (own, of("Stream")),
    "seekable-stream": (own, of("SeekableStream")),
    "shuffled-stream": (own, of("ShuffledStream")),
    "callback": (own, "python recipe.py"),
}


def carry_out(command):
    program, *words = command.split()
    if program == "python":
        runpy.run_path(words[0], run_name="__main__")
    else:
        assert main(words) == 0


def pause(command):
    def init(self, *arguments, callbacks=(), plain=Trainer.__init__):
        plain(self, *arguments, callbacks=[*callbacks, StopAt(5)])

    with patch.object(Trainer, "__init__", init):
        carry_out(command)


def make(name, scratch):
    prepare, command = RUNS[name]
    expected = {"command": command}
    (paused := scratch / name).mkdir()
    with chdir(paused):
        prepare()
        unbroken = shutil.copytree(paused, scratch / f"{name}-unbroken")
        if name == "sharded":
            run(*launcher("fsdp"), HERE / "make.py", command, cwd=paused)
        else:
            pause(command)
        with redirect_stdout(printed := io.StringIO()):
            carry_out("acctrain evaluate . --json")
        expected["evaluate"] = json.loads(printed.getvalue())
        if prepare is not own:
            file = command.partition("--recipe.train ")[2].split()[0]
            expected["predict"] = f"acctrain predict . {file} --max-new-tokens 3 --output predicted.jsonl"
            carry_out(expected["predict"])
            expected["predicted"] = [*map(json.loads, Path("predicted.jsonl").read_text().splitlines()[:4])]
            Path("predicted.jsonl").unlink()
    with chdir(unbroken):
        carry_out(command)
    expected["metrics"] = [{key: row[key] for key in row if key not in TIMINGS} for row in rows_of(unbroken)]
    shutil.copytree(paused, HERE / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(unbroken / "model/model.safetensors", HERE / f"{name}-finished.safetensors")
    (HERE / f"{name}.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    if "RANK" in os.environ:
        with patch("socket.gethostname", lambda: "localhost"):  # run.json names the launcher's machine
            pause(sys.argv[1])
    else:
        _SIZES.update(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=64)
        for kind in ("bert", "llama", "mixtral"):
            _SPECIFIC.setdefault(kind, {})["intermediate_size"] = 8
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["HF_HOME"] = scratch
            for name in RUNS:
                if not (HERE / name).exists():
                    make(name, Path(scratch))
