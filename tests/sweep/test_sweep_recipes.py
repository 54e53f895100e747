"""No built-in recipe carries anything over from one trial to the next, though they share its reading."""

from functools import partial

import pytest
from device import built_in
from harness import assert_identical, exported, flags, result_of
from PIL import Image
from test_sweep import record_of
from tiny_models import save_decoder, save_encoder, write_jsonl
from transformers import ResNetConfig, ResNetForImageClassification, ViTImageProcessorPil

from acctrain.cli import main
from acctrain.recipes import GRPO, Embedding, ImageClassification, Preference, TokenClassification

OTHERS = {
    "embedding": (Embedding, save_encoder, lambda n: {"query": f"{n}+1", "passage": f"is {n + 1}"}),
    "entities": (TokenClassification, save_encoder, lambda n: {"tokens": ["a", f"{n}"], "tags": ["O", "B-N"]}),
    "preference": (Preference, save_decoder, lambda n: {"prompt": f"{n}+1", "chosen": f"{n + 1}", "rejected": "no"}),
    "grpo": (GRPO, save_decoder, lambda n: {"prompt": f"{n}+1"}),
}


def prepare(name, folder):
    if name in built_in.NAMES:
        return built_in.prepare(name, folder, dropout=0.1)
    folder.mkdir()
    if name == "pictures":
        ResNetForImageClassification(ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])).save_pretrained(
            folder
        )
        ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
        for number in range(30):
            (kind := folder / f"pictures/{number % 2}").mkdir(parents=True, exist_ok=True)
            Image.effect_noise((32, 32), 20 + 60 * (number % 2)).save(kind / f"{number}.png")
        return partial(ImageClassification, model=folder, train=folder / "pictures")
    recipe, save, row = OTHERS[name]
    own = {"reward": "device.built_in:letters", "max_new_tokens": 4} if name == "grpo" else {}
    file = write_jsonl(folder / "rows.jsonl", map(row, range(40)))
    return partial(recipe, model=save(folder / "base"), train=file, **own)


@pytest.mark.parametrize("name", [*built_in.NAMES[2:], *OTHERS, "pictures"])
def test_each_trial_is_the_run_that_train_gives(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    make = prepare(name, tmp_path / "files")
    fields = {f"recipe__{field}": value for field, value in make.keywords.items()}
    words = [make.func.command_name, *flags(steps=4, batch_size=4, **fields)]
    folder = tmp_path / "sweep"
    assert main(["sweep", *words, "--try=lr=1e-3,3e-3", "--max-restarts=0", f"--output-dir={folder}"]) == 0
    rate = record_of(folder)["best"]["settings"]["lr"]
    assert main(["train", *words, f"--lr={rate}", f"--output-dir={tmp_path / 'alone'}"]) == 0
    assert_identical(exported(folder), exported(tmp_path / "alone"))
    assert result_of(folder / "trials/2")["baseline"] == result_of(tmp_path / "alone")["baseline"]
