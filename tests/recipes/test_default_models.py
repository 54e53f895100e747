"""Under a time budget, a recipe without a model takes the largest that the machine can train, and keeps it."""

import json
import logging
import os
import shutil
from functools import partial

import pytest
from device import built_in
from harness import assert_identical, exported, on_ranks
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_image_classification import save_base
from tiny_models import save_encoder, write_jsonl
from toys import StopAt, fit

from acctrain import Budget, hf, recipes
from acctrain.cli import main
from acctrain.job import budget
from acctrain.recipes import Embedding, ImageClassification, Preference, TextClassification, TokenClassification
from acctrain.recipes.common.default_models import Candidate, DefaultModels, Means, Work

BUDGET = {"time_budget": "1h", "max_epochs": 1, "precision": "fp32"}
SLOW, USUAL, FAST = 1e-3, 1e6, 1e15  # FLOP/s


def ladder(small, usual, large):
    steps = Candidate(small, 1e4, cost=1), Candidate(usual, 1e4, cost=1e3), Candidate(large, 1e4, cost=1e9)
    return DefaultModels(usual, candidates=steps)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Three models of different families, so that one's weights do not load into another."""
    kinds = {"small": "distilbert", "usual": "bert", "large": "roberta"}
    return [save_encoder(tmp_path_factory.mktemp(name), kind) for name, kind in kinds.items()]


@pytest.fixture
def machine(monkeypatch):
    return lambda speed: monkeypatch.setattr(budget, "layer_speed", lambda device, precision: speed)


@pytest.fixture
def make(models, tmp_path, monkeypatch):
    monkeypatch.setattr(TextClassification, "default_models", ladder(*models))
    rows = [{"text": f"number {number}", "label": "ab"[number % 2]} for number in range(40)]
    return partial(TextClassification, train=write_jsonl(tmp_path / "a.jsonl", [*rows, {"text": "", "label": "a"}]))


@pytest.mark.parametrize(("speed", "place"), [(SLOW, 0), (USUAL, 1), (FAST, 2)])
def test_the_run_is_that_of_the_model_which_the_speed_allows(make, models, machine, tmp_path, caplog, speed, place):
    machine(speed)
    caplog.set_level(logging.INFO)
    fit(recipe := make(), tmp_path / "chosen", **BUDGET)
    assert recipe.model == models[place] and caplog.text.count(f"The model is {models[place]}") == 1
    assert len(caplog.messages) == len(set(caplog.messages)) and "blank" in caplog.text
    fit(make(model=models[place]), tmp_path / "named", **BUDGET)
    assert_identical(exported(tmp_path / "chosen"), exported(tmp_path / "named"))


def test_a_run_keeps_its_choice_on_another_machine_and_hands_it_on(make, models, machine, tmp_path):
    machine(FAST)
    assert fit(make(), tmp_path / "run", StopAt(1), **BUDGET).result.status == "paused"
    machine(SLOW)
    assert fit(resumed := make(), tmp_path / "run", **BUDGET).result.status == "finished"
    assert fit(make(), tmp_path / "run", **BUDGET).result.reused and resumed.model == models[2]
    for start in ("run", "run/model"):
        fit(later := make(), tmp_path / f"{len(start)}", init_from=tmp_path / start, **BUDGET)
        assert later.model == models[2]


@pytest.mark.parametrize("settings", [{"epochs": 1}, BUDGET | {"lr": 1e-3}, BUDGET | {"batch_size": 9}], ids=str)
def test_a_rate_or_a_length_keeps_the_usual_model_and_nothing_is_timed(make, models, monkeypatch, tmp_path, settings):
    monkeypatch.delattr(budget, "layer_speed")
    fit(recipe := make(), tmp_path / "run", **settings)
    assert recipe.model == models[1]


def test_a_named_model_stays_out_of_the_export(make, encoder, monkeypatch, tmp_path):
    monkeypatch.delattr(budget, "layer_speed")
    fit(make(model=encoder), tmp_path / "run", **BUDGET)
    assert "model" not in json.loads((tmp_path / "run/model/acctrain.json").read_text())


def test_check_tries_the_chosen_model_and_a_sweep_chooses_for_itself(make, models, machine, capsys):
    machine(SLOW)
    words = ["text-classification", "--recipe.train", make.keywords["train"], "--time-budget", "1h"]
    assert main(["check", *words]) == 0
    assert f"The model is {models[0]}" in capsys.readouterr().err
    assert main(["sweep", *words, "--try", "weight_decay=0,0.1", "--max-epochs", "1", "--max-restarts", "0"]) == 0
    assert "suits this time budget" not in capsys.readouterr().err


def test_a_model_that_cannot_be_had_gives_way_to_the_next(make, models, machine, monkeypatch, tmp_path, caplog):
    machine(FAST)
    caplog.set_level(logging.INFO)
    shutil.copytree(models[2], bare := tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(TextClassification, "default_models", ladder(*models[:2], str(bare)))
    fit(recipe := make(), tmp_path / "run", **BUDGET)
    assert recipe.model == models[1] and "cannot be downloaded" in caplog.text


def choose_on_unlike_machines(make, models, folder):
    TextClassification.default_models = ladder(*models)
    measure = budget.layer_speed
    budget.layer_speed = lambda *given: FAST if os.environ["RANK"] == "0" else min(measure(*given), SLOW)
    fit(recipe := make(), folder, **BUDGET)
    return recipe.model


def test_all_processes_take_the_choice_of_the_slowest(make, models, tmp_path):
    assert on_ranks(2, choose_on_unlike_machines, make, models, tmp_path / "run") == [models[0]] * 2


def other_files(name, folder):
    if name in built_in.NAMES:
        return built_in.prepare(name, folder)
    folder.mkdir()
    if name == "pictures":
        for number in range(8):
            (folder / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.new("L", (8, 8), 30 * number).save(folder / "data" / "ab"[number % 2] / f"{number}.png")
        return partial(ImageClassification, model=save_base(folder / "base"), train=str(folder / "data"))
    kind, row = {
        "entities": (TokenClassification, lambda number: {"text": f"Ann is {number}", "spans": [[0, 3, "X"]]}),
        "pairs": (Embedding, lambda number: {"query": f"Is it {number}?", "passage": f"It is {number}."}),
    }[name]
    return partial(kind, model=save_encoder(folder / "base"), train=write_jsonl(folder / "a.jsonl", map(row, range(9))))


@pytest.mark.parametrize("name", ["causal-lm", "seq2seq", "speech", "reranker", "pictures", "entities", "pairs"])
def test_each_recipe_reads_its_files_for_the_chosen_model(tmp_path, monkeypatch, name):
    make = other_files(name, tmp_path / "files")
    usual = make.keywords["model"]
    large = str(shutil.copytree(usual, tmp_path / "large"))
    monkeypatch.setattr(make.func, "default_models", ladder(usual + "/absent", usual, large))
    recipe = make(model="auto")
    recipe.before_budget(Budget(3600, 2**40, frozenset(), lambda: FAST))
    named = make(model=large)
    assert recipe.build_data().fingerprint == named.build_data().fingerprint and recipe == named


def test_preferences_go_on_with_the_larger_model_that_causal_lm_chose():
    assert all(one.name in Preference.default_models for one in recipes.CausalLM.default_models.candidates)


@pytest.mark.parametrize("name", [name for name in recipes.__all__ if name != "Digits"])
@given(seconds=st.floats(1, 1e6), more=st.floats(1, 100), updates=st.integers(1, 10**6), memory=st.integers(1, 2**37))
def test_more_time_never_gives_a_smaller_model_and_more_data_never_a_larger(name, seconds, more, updates, memory):
    defaults = getattr(recipes, name).default_models
    names = [one.name for one in defaults.candidates] or [defaults.usual]

    def place(seconds, updates):
        return names.index(defaults.for_budget(Means(seconds, 5e11, memory), Work(updates, 500, 1e4)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hf, "can_fetch_weights", lambda name: True)
        chosen = place(seconds, updates)
        assert place(seconds, more * updates) <= chosen <= place(more * seconds, updates)
    assert defaults.usual in names and (chosen == 0 or 28 * defaults.candidates[chosen].weights < memory)
