"""A run keeps the settings that it began with, and refuses those that could have no effect."""

import shutil
from contextlib import chdir
from dataclasses import dataclass

import pytest
import torch
from harness import assert_identical, contents, exported
from tiny_models import save_encoder, write_csv
from toys import StopAt, Toy, fit, told
from transformers import AutoModel

from acctrain.cli import main
from acctrain.recipes import TextClassification


def with_defaults(**defaults):
    return type("Tuned", (Toy,), {"defaults": defaults})()


def test_a_new_default_does_not_reach_a_paused_run(tmp_path):
    first = with_defaults(steps=6, lr=0.05)
    later = with_defaults(steps=6, lr=0.5, ema_decay=0.5, best_metric="max:eval/loss", eval_every=1)
    fit(first, tmp_path / "whole")
    fit(first, tmp_path / "paused", StopAt(3))
    assert "keeps the lr that it began with, 0.05. For the recipe's new default, give --lr 0.5" in told(
        later, tmp_path / "paused"
    )
    assert_identical(exported(tmp_path / "paused"), exported(tmp_path / "whole"))


def test_a_setting_stays_until_a_job_gives_another_or_unsets_it(tmp_path):
    fit(Toy(), tmp_path / "whole", steps=6, lr=0.05, ema_decay=0.5)
    for folder in ("kept", "unset"):
        fit(Toy(), tmp_path / folder, StopAt(3), steps=6, lr=0.05, ema_decay=0.5)
    assert told(Toy(), tmp_path / "kept") == ""
    assert_identical(exported(tmp_path / "kept"), exported(tmp_path / "whole"))
    trainer = fit(Toy(), tmp_path / "unset", ema_decay="unset")
    assert_identical(exported(tmp_path / "unset"), trainer.model.state_dict())


def test_a_finished_run_follows_a_longer_default_and_refuses_another_rate(tmp_path):
    fit(with_defaults(steps=2, lr=0.05), tmp_path)
    assert fit(with_defaults(steps=4, lr=0.05), tmp_path).step == 4
    assert "Refusal" in (said := told(with_defaults(steps=4, lr=0.5), tmp_path))
    assert "--lr (0.05 before, 0.5 now)" in said


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_a_finished_run_refuses_other_settings_and_names_the_way_on(tmp_path, has_checkpoints):
    first = fit(Toy(), tmp_path, steps=4, lr=0.1).result
    if not has_checkpoints:
        shutil.rmtree(tmp_path / "checkpoints")
    before = contents(tmp_path)
    same = fit(Toy(), tmp_path, steps=4, lr=0.1, log_every=1).result
    assert (first.reused, same.reused, same) == (False, True, first)
    said = told(Toy(dropout=0.5), tmp_path, steps=2, lr=0.2)
    for part in ("Refusal", "--lr (0.1 before, 0.2 now)", "--steps", "--recipe.dropout", "--init-from", "output_dir"):
        assert part in said
    assert {path: held for path, held in contents(tmp_path).items() if path.name != ".lock"}.items() <= before.items()


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Two models of one shape, and two files of one size."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    other = AutoModel.from_pretrained(shutil.copytree(save_encoder(tmp_path / "base"), tmp_path / "other"))
    other.embeddings.word_embeddings.weight.data = other.embeddings.word_embeddings.weight.data.flip(0)
    other.save_pretrained(tmp_path / "other")
    for name in ("first", "second"):
        write_csv(tmp_path / f"{name}.csv", [("text", "label"), *((f"{name} {n}", n % 2) for n in range(24))])


def train(*flags):
    words = "--recipe.model base --recipe.train first.csv --steps 4 --output-dir run"
    return main(["train", "text-classification", *words.split(), *flags])


@pytest.mark.usefixtures("files")
def test_a_finished_run_refuses_another_rate_model_or_file(capsys):
    assert train() == train() == 0
    for flags in (["--lr", "0.1"], ["--recipe.model", "other"], ["--recipe.train", "second.csv"]):
        capsys.readouterr()
        assert train(*flags) == 2
        error = capsys.readouterr().err
        assert flags[0] in error
        assert "--init-from run" in error


@pytest.mark.usefixtures("files")
def test_a_resume_refuses_another_model_and_takes_the_same_one_under_another_name(tmp_path, capsys):
    fit(TextClassification(model="base", train="first.csv"), "run", StopAt(2), steps=4)
    assert train("--recipe.model", "other") == 2
    assert "began with other weights" in capsys.readouterr().err
    shutil.copytree(tmp_path / "other", tmp_path / "elsewhere/base")
    with chdir(tmp_path / "elsewhere"):
        assert train("--recipe.train", "../first.csv", "--output-dir", "../run") == 2
    shutil.copytree(tmp_path / "base", tmp_path / "copy")
    assert train("--recipe.model", "copy") == 0


@dataclass
class Pretrained(Toy):
    source: str = ""

    def build_model(self):
        torch.manual_seed(len(self.source))
        return super().build_model()


def test_so_does_a_recipe_of_one_s_own_and_another_init_from(tmp_path):
    fit(Pretrained(source="a"), tmp_path / "run", StopAt(2), steps=4)
    assert "other weights, and would go on with those: --recipe.source" in told(
        Pretrained(source="bb"), tmp_path / "run"
    )
    fit(Toy(), tmp_path / "earlier", steps=1)
    assert "those: --init-from" in told(Pretrained(source="a"), tmp_path / "run", init_from=tmp_path / "earlier")
    assert fit(Pretrained(source="b"), tmp_path / "run").step == 4
