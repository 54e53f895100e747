"""Runs of earlier releases open through `upgrade`, go on with today's reading, and keep their own settings."""

import json
import shutil

import pytest
import torch
import yaml
from harness import ROOT, assert_same_model, exported, result_of, rows_of
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from acctrain.checkpoint.format import Checkpoint
from acctrain.checkpoint.upgrade import upgrade
from acctrain.cli import main

STORED = ROOT / "tests/stored"


@pytest.fixture
def opened(tmp_path, monkeypatch):
    def copy(name):
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.chdir(folder := shutil.copytree(STORED / name, tmp_path / "run"))
        return folder

    return copy


def resume(*flags):
    return main(["train", "--config", "config.yaml", *flags])


def loss_of_last_answers(folder, conversations):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    losses = []
    for messages in conversations:
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
        answer = tokenizer(messages[-1]["content"] + "<end>", add_special_tokens=False)["input_ids"]
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none"))
    return torch.cat(losses).mean().item()


def test_a_chat_run_of_1_0_stops_learning_turns_of_weight_0(opened):
    folder = opened("166c5db/turn-weight")
    conversations = [json.loads(line)["messages"] for line in (folder / "train.jsonl").read_text().splitlines()]
    expected = loss_of_last_answers(folder / "model", [one for one in conversations if one[-1]["weight"]])
    assert resume() == 0
    assert rows_of(folder)[5]["train/loss"] == pytest.approx(expected, rel=1e-5)
    assert [row["step"] for row in rows_of(folder)] == list(range(1, 13))
    assert resume("--steps", "13") == 0


@pytest.mark.parametrize("name", ["turn-weight", "system-column", "text-classification"])
def test_a_run_of_1_0_still_knows_its_file(opened, capsys, name):
    file = next(opened(f"166c5db/{name}").glob("train.*"))
    original = file.read_bytes()
    file.write_bytes(original.replace(b"1", b"2", 1))
    assert resume() == 2
    assert "training data has changed" in capsys.readouterr().err
    file.write_bytes(original)
    assert resume() == main(["evaluate", ".", file.name]) == 0


def test_a_classifier_of_1_0_keeps_a_class_for_each_cell_in_all_later_jobs(opened):
    folder = opened("166c5db/joined-labels")
    first_config = (folder / "config.yaml").read_text()
    assert main(["predict", ".", "train.csv"]) == resume() == 0
    assert_same_model(exported(folder), load_file(STORED / "166c5db/joined-labels-finished.safetensors"))
    (folder / "config.yaml").write_text(first_config)
    assert resume("--steps", "14") == main(["evaluate", "."]) == 0


def test_today_s_defaults_do_not_reach_a_paused_run_of_1_1(opened):
    folder = opened("c56e342/experts")
    assert resume() == 0
    settings, result = yaml.safe_load((folder / "config.yaml").read_text()), result_of(folder)
    assert (settings["best_metric"], settings["eval_at_start"]) == ("unset", "unset")
    assert (result["model_step"], result["baseline"]) == (result["step"], {})


@pytest.mark.parametrize("name", ["format-1", "format-2", "166c5db/sharded", "c56e342/shuffled-stream"])
def test_an_upgraded_checkpoint_has_every_entry_of_today_s(name):
    old, new = (Checkpoint(next((STORED / run / "checkpoints").iterdir()), trusted=True) for run in (name, "format-3"))
    assert set(old) >= set(new)
    assert old["identity"].keys() == new["identity"].keys()


def test_a_user_s_files_in_an_earlier_export_outlast_the_next_job(opened):
    folder = opened("166c5db/sharded")
    for name in ("config.json", "tokenizer.json"):
        (folder / "model" / name).write_text("{}")
    assert resume() == 0
    assert [(folder / "model" / name).read_text() for name in ("config.json", "tokenizer.json")] == ["{}"] * 2


def test_a_user_s_recipe_that_looks_like_a_built_in_one_keeps_its_fingerprint():
    entries = dict(Checkpoint(next((STORED / "format-2/checkpoints").iterdir()), trusted=True))
    identity = entries["identity"] | {"data fingerprint": "0123456789abcdef"}
    settings = entries["settings"] | {"recipe": {"train": "a.csv", "model": "bert", "max_length": 8}}
    upgraded = upgrade({"identity": identity, "settings": settings}, 2)["identity"]
    assert (upgraded["data fingerprint"], upgraded["data size"]) == ("0123456789abcdef", 14)
