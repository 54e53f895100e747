"""Averaged weights and best weights."""

from dataclasses import dataclass

import pytest
import torch
from harness import assert_close, assert_identical, exported
from torch import nn
from toys import Recorder, Toy, fit, weights_of

from acctrain import TrainConfig, Trainer, UsageError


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
