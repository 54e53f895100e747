"""Averaged weights and best weights."""

import re
import tempfile
from dataclasses import dataclass

import pytest
import torch
from harness import assert_close, assert_identical, contents, exported
from torch import nn
from toys import Recorder, StopAt, Toy, fit, points, told, weights_of

from acctrain import Data, Recipe, TrainConfig, Trainer, UsageError


@dataclass
class Tied(Toy):
    def build_model(self):
        model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 2))
        model[2].weight = model[0].weight
        model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        return model


def test_the_export_is_the_moving_average_with_batch_norm_and_tied_weights(tmp_path):
    fit(Tied(), tmp_path, recorder := Recorder(), steps=6, lr=0.05, ema_decay=0.7, eval_every=2)
    torch.manual_seed(0)
    expected = weights_of(model := Tied().build_model())
    for weights in recorder.weights.values():
        for name, value in weights.items():
            averaged = value.is_floating_point() and name != "mask"
            expected[name] = 0.7 * expected[name] + 0.3 * value if averaged else value
    assert_close(exported(tmp_path), expected)
    model.load_state_dict(exported(tmp_path), strict=True)


def test_evaluating_the_average_leaves_training_untouched(tmp_path):
    often = fit(Tied(), tmp_path / "often", steps=6, ema_decay=0.7, eval_every=1)
    assert_identical(weights_of(often.model), weights_of(fit(Tied(), tmp_path / "never", steps=6).model))


def test_the_weights_come_back_when_the_evaluation_raises(tmp_path):
    config = TrainConfig(output_dir=tmp_path, steps=6, ema_decay=0.7, eval_every=3)
    trainer = Trainer(Tied(fault="raise", fault_in="eval", fault_after=3), config, callbacks=[recorder := Recorder()])
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    assert_identical(weights_of(trainer.model), recorder.weights[3])
    assert trainer.model.training


@dataclass
class Scripted(Toy):
    """Its score at each step is given."""

    def summarize(self, metrics):
        return {"score": [0, 1, 3, float("nan"), 2, 3, 9][self.calls]}


def test_patience_ends_the_run_and_the_best_weights_are_exported(tmp_path):
    settings = {"steps": 20, "eval_every": 1, "best_metric": "max:eval/score", "patience": 3}
    trainer = fit(Scripted(), tmp_path, recorder := Recorder(), **settings)
    result = trainer.result
    assert (result.status, result.stop_reason, result.step, result.model_step) == ("finished", "early_stopping", 5, 2)
    assert result.metrics["eval/score"] == 3
    assert_identical(exported(tmp_path), recorder.weights[2])
    assert trainer.evaluate()["eval/loss"] == result.metrics["eval/loss"]
    assert fit(Scripted(), tmp_path, **settings).result == result


def test_the_last_weights_can_be_the_best(tmp_path):
    assert fit(Scripted(), tmp_path, steps=6, eval_every=4, best_metric="max:eval/score").result.model_step == 6
    Trainer(Scripted(), TrainConfig(output_dir=tmp_path, best_metric="max:eval/score")).save_model(
        tmp_path / "again/model"
    )
    assert_identical(exported(tmp_path / "again"), exported(tmp_path))


def test_a_misspelt_best_metric_lists_the_real_ones_and_keeps_the_training(tmp_path):
    with pytest.raises(UsageError, match="eval/accuracy"):
        fit(Toy(), tmp_path, steps=6, eval_every=4, best_metric="max:eval/acuracy")
    fit(Toy(), tmp_path, recorder := Recorder(), steps=6, eval_every=4, best_metric="max:eval/accuracy")
    assert len(recorder.steps) == 2


def test_a_last_batch_of_one_under_batch_norm_says_what_to_do(tmp_path):
    with pytest.raises(UsageError, match="remainder of 1"):
        fit(Toy(size=33, batch_norm=True), tmp_path)


@dataclass
class Rescored(Toy):
    """With `flipped` labels, whatever was best is now worst."""

    flipped: bool = False

    def build_data(self):
        return Data(rows := points(50, 1), eval=[(x, label ^ self.flipped, index) for x, label, index in rows])


RESCORED = {"steps": 40, "lr": 0.05, "eval_every": 5, "best_metric": "min:eval/loss"}


def loss_on(recipe, weights):
    (model := recipe.build_model()).load_state_dict(weights)
    return recipe.loss(model, torch.utils.data.default_collate(recipe.build_data().eval))["loss"].item()


@pytest.mark.parametrize("pauses", [[], [21], [21, 22, 30]])
@pytest.mark.parametrize("flipped", [(False, True), (True, False)])
def test_a_best_score_belongs_to_its_evaluation_data(tmp_path, capsys, pauses, flipped):
    before, after = (Rescored(flipped=value) for value in flipped)
    best_before = fit(before, tmp_path, recorder := Recorder(), StopAt(20), **RESCORED).result.model_step
    for step in [*pauses, None]:
        result = fit(after, tmp_path, recorder, StopAt(step), **RESCORED).result
        losses = {at: loss_on(after, recorder.weights[at]) for at in (best_before, *range(20, step or 41, 5))}
        assert result.model_step == min(losses, key=losses.get)
        assert result.metrics["eval/loss"] == pytest.approx(min(losses.values()), rel=1e-5)
        assert_identical(exported(tmp_path), recorder.weights[result.model_step])
    assert capsys.readouterr().err.count("will be scored again") == 1


def test_the_untrained_weights_are_not_given_the_score_of_trained_ones_after_a_pause(tmp_path):
    settings = {"steps": 6, "lr": 0.05, "eval_every": "never", "eval_at_start": True, "best_metric": "min:eval/loss"}
    whole = fit(Toy(eval_size=50, data_seed=2), tmp_path / "whole", **settings).result
    fit(Toy(data_seed=2), tmp_path / "paused", StopAt(3), **settings)
    resumed = fit(Toy(eval_size=50, data_seed=2), tmp_path / "paused", **settings).result
    assert (resumed.model_step, resumed.metrics) == (whole.model_step, whole.metrics) and whole.model_step == 6


def test_patience_starts_again_with_other_evaluation_data(tmp_path):
    settings = RESCORED | {"patience": 2, "steps": 200}
    fit(Rescored(flipped=True), tmp_path, StopAt(10), **settings)
    assert fit(Rescored(flipped=True, size=7), tmp_path, StopAt(11), **settings).step == 11
    assert fit(Rescored(), tmp_path, **settings).step > 30


def test_a_finished_run_is_scored_on_the_data_that_it_is_given_and_not_changed(tmp_path, capsys):
    fit(Rescored(), tmp_path, **RESCORED)
    before, result = contents(tmp_path), fit(Rescored(flipped=True), tmp_path, **RESCORED).result
    assert result.metrics["eval/loss"] == pytest.approx(loss_on(Rescored(flipped=True), exported(tmp_path)), rel=1e-5)
    assert "evaluation data has changed since the run finished" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("use", [Trainer.evaluate, lambda trainer: trainer.save_model(tempfile.mkdtemp(dir="."))])
def test_weights_that_no_training_has_touched_get_a_warning(tmp_path, monkeypatch, capsys, use):
    monkeypatch.chdir(tmp_path)
    script = Recipe.from_parts(model=Toy().build_model(), data=Toy().build_data(), loss=Toy().loss)
    for trainer in (
        fit(Toy(), "run"),
        Trainer(Toy(), TrainConfig(output_dir="run")),
        fit(script, "own"),
        Trainer(script),
    ):
        use(trainer)
    assert "warning" not in capsys.readouterr().err
    use(Trainer(Toy(), TrainConfig(output_dir="rnu")))
    assert re.search("warning: .* as the model was built.*no checkpoint from rnu", capsys.readouterr().err)


@pytest.mark.parametrize("length", [{"steps": 100}, {"time_budget": 1.5}])
def test_an_average_that_is_asked_to_stay_mostly_the_initial_weights_gets_one_warning(tmp_path, length):
    said = told(Toy(step_seconds=0.002), tmp_path, ema_decay=0.9999, ema_warmup=False, **length)
    assert said.count("Set ema_warmup to true") == 1


def test_the_average_s_warm_up_follows_its_formula_across_a_pause(tmp_path):
    settings, recorder = {"steps": 9, "lr": 0.05, "ema_decay": 0.4, "ema_warmup": True}, Recorder()
    assert told(Toy(), tmp_path, recorder, StopAt(3), **settings) + told(Toy(), tmp_path, recorder, **settings) == ""
    torch.manual_seed(0)
    expected = weights_of(Toy().build_model())
    for step, weights in recorder.weights.items():
        decay = min(0.4, step / (9 + step))
        expected = {name: decay * expected[name] + (1 - decay) * value for name, value in weights.items()}
    assert_close(exported(tmp_path), expected)
