"""Asynchronous training on one shared model."""

import multiprocessing
import os
import signal
from dataclasses import dataclass

import pytest
import torch
from harness import TOY, TRAIN, Job, assert_close, assert_identical, exported, flags, launcher, result_of, rows_of
from torch import nn
from toys import Recorder, StopAt, Toy, batches_of, fit, plain_training, weights_of

from acctrain import Callback, Data, Recipe, RunFailed, UsageError
from acctrain.recipes import Digits


@dataclass
class With(Toy):
    optimizer: str = "AdamW"

    def build_optimizer(self, model, config):
        extras = {"momentum": 0.9} if self.optimizer in ("SGD", "RMSprop") else {}
        self.built = getattr(torch.optim, self.optimizer)(model.parameters(), lr=config.lr, weight_decay=0.01, **extras)
        return self.built


@pytest.mark.parametrize("optimizer", ["SGD", "RMSprop", "Adam", "AdamW"])
def test_one_locked_worker_equals_serial_training(tmp_path, optimizer):
    """Each batch differs, so a worker that stepped on a stale gradient would end elsewhere."""
    settings = {
        "steps": 12,
        "batch_size": 8,
        "lr": 0.01,
        "schedule": "constant",
        "hogwild": {"workers": 1, "lock": True},
    }
    fit(With(optimizer=optimizer), tmp_path, StopAt(3), **settings)
    trainer = fit(With(optimizer=optimizer), tmp_path, **settings)
    assert_close(exported(tmp_path), plain_training(With(optimizer=optimizer), batches_of(50, 8, 12), lr=0.01))
    assert trainer.result.metrics["train/staleness"] == 0


class Sum(Recipe):
    """Example `i` pushes weight `i` by exactly one, so the weights count the gradients that arrived."""

    def build_data(self):
        return Data(list(range(40)))

    def build_model(self):
        return nn.ParameterList([torch.zeros(40)])

    def build_optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), lr=1.0)

    def loss(self, model, batch):
        return -model[0][batch].mean()


def test_every_update_hands_over_its_own_gradient(tmp_path):
    trainer = fit(
        Sum(),
        tmp_path,
        epochs=5,
        batch_size=1,
        schedule="constant",
        max_grad_norm=0,
        hogwild={"workers": 3, "lock": True},
    )
    assert trainer.model[0].tolist() == [5.0] * 40


def test_the_optimizer_state_is_shared_and_staleness_is_logged(tmp_path):
    recipe = With(step_seconds=0.005)
    trainer = fit(
        recipe, tmp_path, recorder := Recorder(), steps=60, ema_decay=0.5, hogwild={"workers": 2, "lock": True}
    )
    assert {int(state["step"]) for state in recipe.built.state.values()} == {60}
    assert len(recorder.steps) == trainer.step == 60
    assert max(row.get("train/staleness", 0) for row in rows_of(tmp_path)) > 0
    assert not multiprocessing.active_children()


def test_evaluations_and_saves_fall_on_their_steps_and_see_still_weights(tmp_path):
    class Still(Callback):
        def on_eval(self, trainer, metrics):
            before = weights_of(trainer.model)
            assert trainer.evaluate() == metrics
            assert_identical(weights_of(trainer.model), before)

    settings = {"steps": 90, "eval_every": 30, "save_every": 40, "hogwild": {"workers": 2}}
    fit(Toy(), tmp_path, recorder := Recorder(), Still(), **settings)
    assert [step for step, _ in recorder.evaluations] == [30, 60, 90]
    assert recorder.saves == ["step-00000040", "step-00000080", "step-00000090"]


@dataclass
class Table(Recipe):
    optimizer: str

    def build_data(self):
        return Data([torch.tensor([index, (3 * index) % 20]) for index in range(20)])

    def build_model(self):
        return nn.EmbeddingBag(30, 4, sparse=True)

    def build_optimizer(self, model, config):
        return getattr(torch.optim, self.optimizer)(model.parameters(), lr=config.lr)

    def loss(self, model, batch):
        return (model(batch) - 1).square().mean()


@pytest.mark.parametrize(("optimizer", "oracle"), [("SGD", "SGD"), ("Adam", "SparseAdam")])
@pytest.mark.parametrize("hogwild", [{}, {"workers": 1}, {"workers": 1, "lock": True}])
def test_sparse_gradients_update_their_rows_alone(tmp_path, optimizer, oracle, hogwild):
    fit(
        Table(optimizer), tmp_path, steps=9, batch_size=4, lr=0.1, schedule="constant", max_grad_norm=0, hogwild=hogwild
    )

    def loss(model, examples):
        return Table(oracle).loss(model, torch.stack(examples))

    expected = plain_training(Table(oracle), batches_of(20, 4, 9), lr=0.1, loss=loss, max_grad_norm=0)
    torch.testing.assert_close(exported(tmp_path), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("lock", [False, True])
def test_digits_is_learned(tmp_path, lock):
    assert fit(Digits(), tmp_path, hogwild={"workers": 2, "lock": lock}).result.metrics["eval/accuracy"] >= 0.96


class DiesHoldingTheLock(Toy):
    def build_optimizer(self, model, config):
        optimizer = super().build_optimizer(model, config)

        def die(*_):
            if self.calls == 3 and multiprocessing.current_process().name.endswith("1"):
                os.kill(os.getpid(), signal.SIGKILL)

        optimizer.register_step_pre_hook(die)
        return optimizer


@pytest.mark.parametrize(
    ("recipe", "reason", "message"),
    [
        (DiesHoldingTheLock(step_seconds=0.002), "error", "worker 1 was killed by SIGKILL"),
        (Toy(fault="raise"), "error", "the recipe's own error"),
        (Toy(fault="sleep"), "hang", "made no update"),
    ],
)
def test_a_failing_worker_ends_the_run_and_leaves_nothing(tmp_path, recipe, reason, message):
    with pytest.raises(RunFailed, match=message):
        fit(recipe, tmp_path, steps=10**6, hang_timeout=2, hogwild={"workers": 2, "lock": True})
    assert (result_of(tmp_path)["stop_reason"], multiprocessing.active_children()) == (reason, [])


@pytest.mark.parametrize(
    ("recipe", "settings", "named"),
    [
        (With(optimizer="Adagrad"), {}, "Adagrad"),
        (Toy(), {"loader_workers": 1}, "loader_workers"),
        (Toy(), {"precision": "fp16"}, "fp16"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, recipe, settings, named):
    with pytest.raises(UsageError, match=named):
        fit(recipe, tmp_path, hogwild={"workers": 2}, **settings)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_go_with_their_job(tmp_path, number):
    settings = flags(output_dir=tmp_path, steps=10**7, hogwild__workers=2, recipe__step_seconds=0.01)
    with Job(*launcher("python"), TRAIN, TOY, *settings) as job:
        job.until(lambda: rows_of(tmp_path))
        os.killpg(job.process.pid, number) if number == signal.SIGTERM else job.process.kill()
        job.wait()
        assert len(job.descendants()) >= 2
        assert not job.survivors()
    if number == signal.SIGTERM:
        assert result_of(tmp_path)["stop_reason"] == "signal"
