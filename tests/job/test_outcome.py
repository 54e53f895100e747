"""The baseline, the weights that are exported by default, and what a run says of itself at its end."""

import json
import re
from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from harness import assert_close, assert_identical, exported, on_ranks, result_of, rows_of
from tiny_models import save_decoder, save_encoder, write_csv, write_jsonl
from toys import Recorder, StopAt, Toy, fit, points, weights_of

from acctrain import Data, Estimate, TrainConfig, Trainer, progress
from acctrain.cli import main
from acctrain.recipes import CausalLM, Digits, TextClassification
from acctrain.update import best

FROM_THE_START = {"eval_at_start": True, "best_metric": "min:eval/loss", "eval_every": 4, "steps": 12, "lr": 0.02}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))


def built(recipe):
    torch.manual_seed(0)
    return recipe.build_model()


@dataclass
class Learnable(Toy):
    """It is scored on its training rows or, if it is `contrary`, on their opposites."""

    contrary: bool = False

    def build_data(self):
        rows = [(features, (features[0] > 0).long(), index) for features, _, index in points(50, 1)]
        return Data(rows, eval=[(features, label ^ self.contrary, index) for features, label, index in rows])


def test_the_baseline_is_the_score_of_the_untrained_weights_and_survives_a_resume(tmp_path):
    recipe = Learnable()
    batch = torch.utils.data.default_collate(recipe.build_data().eval)
    expected = recipe.loss(built(recipe).eval(), batch)["loss"].item()
    fit(recipe, tmp_path, StopAt(6), **FROM_THE_START)
    result = fit(recipe, tmp_path, recorder := Recorder(), **FROM_THE_START).result
    assert recorder.saves == ["step-00000012"]
    assert result.baseline["eval/loss"] == pytest.approx(expected, rel=1e-5)
    assert result_of(tmp_path)["baseline"] == result.baseline
    assert [row["step"] for row in rows_of(tmp_path) if "eval/loss" in row] == [0, 4, 8, 12]
    assert (result.model_step, result.message) == (12, None)


def test_a_recipe_of_one_s_own_is_not_scored_at_the_start_unasked(tmp_path):
    result = fit(Learnable(), tmp_path, recorder := Recorder(), steps=2, best_metric="min:eval/loss").result
    assert (result.baseline, [step for step, _ in recorder.evaluations]) == ({}, [2])


def test_a_run_that_only_gets_worse_says_so_and_exports_the_weights_that_it_began_with(tmp_path, capsys):
    result = fit(Learnable(contrary=True), tmp_path, **FROM_THE_START).result
    assert result.model_step == 0
    assert result.metrics["eval/loss"] == result.baseline["eval/loss"]
    assert_identical(exported(tmp_path), weights_of(built(Learnable())))
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert result.message.startswith("The run ended worse than it began: eval/loss went from")
    assert result.message in last_line
    assert "the untrained one" in last_line
    assert "To train on" not in last_line


def test_a_pause_before_the_first_trained_score_hands_on_the_trained_weights(tmp_path):
    result = fit(Learnable(contrary=True), tmp_path / "run", recorder := Recorder(), StopAt(2), **FROM_THE_START).result
    assert result.model_step == 2
    assert_identical(exported(tmp_path / "run"), recorder.weights[2])
    second = Trainer(Learnable(), TrainConfig(output_dir=tmp_path / "second", init_from=tmp_path / "run"))
    assert_identical(weights_of(second.model), recorder.weights[2])


def test_trained_weights_win_a_tie_with_the_untrained_by_their_loss(tmp_path):
    assert fit(Learnable(), tmp_path, **FROM_THE_START | {"best_metric": "max:eval/count"}).result.model_step == 12


def test_a_loss_that_rises_while_the_metric_gains_is_no_setback(tmp_path):
    class Overconfident(Learnable):
        def summarize(self, metrics):
            return {"accuracy": 0.5 + self.calls / 100, "loss": 0.7 + self.calls / 10}

    assert (
        fit(Overconfident(), tmp_path, **FROM_THE_START | {"best_metric": "max:eval/accuracy"}).result.message is None
    )


@pytest.mark.parametrize(("last", "is_named"), [(2.01, False), (2.3, True)])
def test_a_flat_run_whose_metric_gains_is_a_setback_only_if_its_loss_leaves_the_noise(tmp_path, last, is_named):
    class Flat(Learnable):
        def loss(self, model, batch):
            return 0 * super().loss(model, batch)["loss"] + 1

        def summarize(self, metrics):
            is_trained = progress().step > 0
            return {"accuracy": 0.6 if is_trained else 0.5, "loss": Estimate(last if is_trained else 2.0, 1.8, 2.2)}

    result = fit(Flat(), tmp_path, **FROM_THE_START | {"best_metric": "max:eval/accuracy"}).result
    assert result.message == (
        f"The run ended worse than it began: eval/loss went from 2 to {last}." if is_named else None
    )


def test_a_training_loss_that_has_blown_up_is_named_without_any_evaluation(tmp_path):
    result = fit(Toy(eval_size=0), tmp_path, steps=10, lr=30, schedule="constant").result
    assert result.message.startswith("The run ended worse than it began: train/loss went from")


def test_digits_at_a_ruinous_rate_says_so(tmp_path, capsys):
    assert main(["train", "--lr", "3", "--epochs", "3", "--output-dir", str(tmp_path)]) == 0
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert re.search("ended worse than it began|The run diverged", last_line)  # Rounding decides where it ends up.
    assert "lower lr" in last_line


@pytest.mark.parametrize(("last", "is_named"), [(0.9, True), (0.1, False)])
def test_a_loss_that_exploded_is_named_unless_it_has_recovered_and_a_resume_remembers_it(tmp_path, last, is_named):
    class Scripted(Toy):
        def loss(self, model, batch):
            return 0 * sum(weight.sum() for weight in model.parameters()) + [1, 1e4, 3, last][progress().step]

    fit(Scripted(eval_size=0), tmp_path, StopAt(3), steps=4, log_every=1)
    message = fit(Scripted(eval_size=0), tmp_path, steps=4, log_every=1).result.message
    assert (message or "").startswith("The run diverged: train/loss went from 1") == is_named


def test_a_slow_moving_average_forgets_the_initial_weights_by_default(tmp_path):
    assert fit(Digits(), tmp_path, epochs=8, ema_decay=0.9999).result.metrics["eval/accuracy"] > 0.93


def spilled(folder):
    best._SPILLED_FROM = 0
    for stop in ([StopAt(6)], []):
        result = fit(Learnable(contrary=True), folder, *stop, **FROM_THE_START | {"eval_at_start": False}).result
    return result.model_step


def test_best_weights_that_are_kept_on_disk_are_the_same_sharded_or_not(tmp_path, monkeypatch):
    fit(Learnable(), tmp_path / "plain", recorder := Recorder(), **FROM_THE_START)
    monkeypatch.setattr(best, "_SPILLED_FROM", best._SPILLED_FROM)
    assert [spilled(tmp_path / "one"), *on_ranks(2, spilled, tmp_path / "sharded", how="fsdp")] == [4, 4, 4]
    assert_identical(exported(tmp_path / "one"), recorder.weights[4])
    assert_close(exported(tmp_path / "sharded"), recorder.weights[4])


def test_a_budget_that_the_file_cannot_use_ends_early_with_the_best_weights(tmp_path, capsys):
    rows = [{"prompt": f"{number}?", "response": f"{number * 7919 % 1000}"} for number in range(24)]
    recipe = CausalLM(model=save_decoder(tmp_path / "base"), train=write_jsonl(tmp_path / "chats.jsonl", rows))
    results = [fit(recipe, tmp_path / budget, time_budget=budget, lr=0.02).result for budget in ("1h", "10h")]
    assert "the run ended early" in capsys.readouterr().err
    assert [(one.stop_reason, one.step) for one in results] == [("completed", 18)] * 2
    assert_identical(exported(tmp_path / "1h"), exported(tmp_path / "10h"))
    scores = [row["eval/loss"] for row in rows_of(tmp_path / "1h") if "eval/loss" in row]
    assert results[0].metrics["eval/loss"] == min(scores) < results[0].baseline["eval/loss"]


def test_a_built_in_recipe_evaluates_a_tenth_of_what_it_sees_at_steps_that_a_pause_leaves_alone(tmp_path):
    rows = [("text", "label"), *((f"{'ab'[number % 2]} {number}", "ab"[number % 2]) for number in range(80))]
    recipe = TextClassification(model=save_encoder(tmp_path / "base"), train=write_csv(tmp_path / "rows.csv", rows))
    result = fit(recipe, tmp_path / "whole", recorder := Recorder(), epochs=6).result
    steps = [step for step, _ in recorder.evaluations]
    assert steps[0] == 0 < steps[1] < steps[-1] == result.step
    assert 8 * len(steps) <= 0.1 * (8 * len(steps) + 72 * 6)
    assert json.loads((tmp_path / "whole/result.json").read_text())["baseline"] == recorder.evaluations[0][1]
    for stop in (3, 13, None):
        fit(recipe, tmp_path / "paused", StopAt(stop), epochs=6)
    assert_identical(exported(tmp_path / "paused"), exported(tmp_path / "whole"))


@dataclass
class Capped(Toy):
    defaults: ClassVar = {"max_epochs": 2}


def test_max_epochs_bounds_a_budget_and_no_other_length(tmp_path):
    assert fit(Capped(), tmp_path / "budget", time_budget="1h").step == 4
    assert fit(Capped(), tmp_path / "budget", time_budget="2h").result.reused
    assert fit(Capped(), tmp_path / "both", time_budget="1h", epochs=3).step == 6
    assert fit(Capped(), tmp_path / "budget", time_budget="1h", max_epochs=4).step == 8
