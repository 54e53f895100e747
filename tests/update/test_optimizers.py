"""Optimizers, schedules and modes: what is refused, named or kept. test_methods.py has their plain loops."""

import pytest
import torch
from harness import assert_close, assert_identical, exported, on_ranks
from methods import (
    BATCH,
    LR,
    STEPS,
    Adversarial,
    Annealed,
    Chained,
    Distilled,
    Method,
    OneCycle,
    Plateau,
    ScheduleFree,
    Thawed,
    TwoOptimizers,
    network,
    plain_loop,
)
from torch import nn, optim
from torch.optim import lr_scheduler
from toys import Recorder, StopAt, Toy, fit, rank, told

import acctrain
from acctrain import Callback, Recipe, TrainConfig, Trainer, Turn

SETTINGS = {"steps": STEPS, "batch_size": BATCH, "lr": LR}


def sgd(module):
    return optim.SGD(module.parameters(), lr=0.1)


def with_methods(base=Method, **methods):
    return type("Custom", (base,), {name: staticmethod(method) for name, method in methods.items()})()


def rates(recipe, folder, *callbacks, **settings):
    fit(recipe, folder, recorder := Recorder(), *callbacks, **SETTINGS | settings)
    return [step["lr"] for step in recorder.steps]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda model: optim.LBFGS(model.parameters()), "LBFGS needs a closure"),
        (lambda model: [sgd(model), sgd(model[0])], "0.bias is in two optimizers"),
        (lambda model: [], "empty list"),
        (lambda model: (one := sgd(model), lr_scheduler.StepLR(one, 1)), "Return that from build_schedule"),
        (
            lambda model: lr_scheduler.OneCycleLR(sgd(model), 0.1, 9).optimizer,
            "build_optimizer makes a torch scheduler",
        ),
        (lambda model: {"optimizer": sgd(model)}, "not a Turn"),
        (lambda model: [Turn(sgd(model), print)], "Turns need names"),
        (lambda model: {"a": Turn(sgd(model), print, every=2)}, "must have every=1"),
        (lambda model: {"a": Turn(sgd(model), print, every=0.2)}, "whole number"),
        (lambda model: None, "returned a NoneType"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused_before_the_first_step(tmp_path, build, message):
    assert message in told(with_methods(build_optimizer=lambda model, _: build(model)), tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("build", "settings", "message"),
    [
        (lambda optimizer, steps: 0.1, {}, "returned a float"),
        (lambda optimizer, steps: lambda progress: -1, {}, "gave -1.0 at the progress 0"),
        (lambda optimizer, steps: lr_scheduler.ReduceLROnPlateau(optimizer), {}, "Add best_metric"),
        (lambda optimizer, steps: lr_scheduler.StepLR(sgd(network()), 1), {}, "another optimizer"),
        (lambda optimizer, steps: lambda progress: 1, {"warmup": 0.1}, "so warmup has no effect"),
    ],
)
def test_a_schedule_that_cannot_be_honoured_is_named(tmp_path, build, settings, message):
    assert message in told(with_methods(build_schedule=build), tmp_path, **settings)


@pytest.mark.parametrize(
    ("method", "message"),
    [(Adversarial, "take turns"), (OneCycle, "a torch scheduler"), (ScheduleFree, "ScheduleFree")],
)
def test_hogwild_refuses_at_start_up(tmp_path, method, message):
    assert message in told(method(), tmp_path, hogwild={"workers": 2})
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize("method", [TwoOptimizers, Annealed, Distilled, Thawed])
def test_a_hogwild_worker_follows_the_plain_loop_and_the_callbacks(tmp_path, monkeypatch, method):
    settings = SETTINGS | method.settings | {"schedule": "constant", "eval_every": 1, "hogwild": {"workers": 1}}
    fit(recipe := method(), tmp_path, recipe.callback(), **settings)
    assert_close(exported(tmp_path), plain_loop(method(), monkeypatch)[0])


def test_a_rate_that_a_callback_sets_stands_even_if_it_is_the_one_that_was_there(tmp_path):
    class Fixed(Toy, Callback):
        def build_optimizer(self, model, config):
            self.optimizer = sgd(model)
            return self.optimizer

        def on_step(self, trainer, metrics):
            if trainer.step == 1:
                self.optimizer.param_groups[0]["lr"] = 0.1

    assert rates(recipe := Fixed(), tmp_path, recipe, StopAt(1)) + rates(Fixed(), tmp_path) == [0.1] * STEPS


class Keeping(OneCycle):
    def build_optimizer(self, model, config):
        self.optimizer = optim.SGD(model[3].parameters(), config.lr)
        return self.optimizer


def test_a_rate_that_a_callback_sets_stands_against_a_torch_scheduler(tmp_path):
    recipe = with_methods(
        Keeping, after_step=lambda _, step, __: step == 2 and recipe.optimizer.param_groups[0].update(lr=1e-5)
    )
    found = rates(recipe, tmp_path, recipe.callback(), StopAt(4)) + rates(Keeping(), tmp_path)
    assert found == rates(Keeping(), tmp_path / "untouched")[:2] + [1e-5] * 6


def test_a_group_that_a_torch_scheduler_does_not_know_is_refused(tmp_path):
    def thaw(model, *_):
        recipe.optimizer.add_param_group({"params": model[0].parameters()})

    recipe = with_methods(Keeping, after_step=thaw)
    assert "knows only the groups that it was built with" in told(recipe, tmp_path, recipe.callback())


def test_a_scheduler_that_sets_its_own_rates_is_not_moved_by_another_lr(tmp_path):
    found = rates(OneCycle(), tmp_path, StopAt(4)) + rates(OneCycle(), tmp_path, lr=9)
    assert found == rates(OneCycle(), tmp_path / "unbroken")


def test_plateau_lowers_the_rate_when_best_metric_stalls(tmp_path):
    class Stalling(Plateau):
        def summarize(self, metrics):
            return {"score": min(acctrain.progress().step, 3)}

    found = rates(Stalling(), tmp_path, eval_every=1, best_metric="max:eval/score")
    assert found == [LR] * 5 + [LR / 2] * 2 + [LR / 4]


@pytest.mark.parametrize("method", [OneCycle, Chained])
def test_a_longer_run_stretches_the_scheduler(tmp_path, method):
    rates(method(), tmp_path / "stretched")
    assert rates(method(), tmp_path / "stretched", steps=20) == rates(method(), tmp_path / "long", steps=20)[STEPS:]


def test_one_trainer_fits_again_with_its_scheduler(tmp_path):
    fit(OneCycle(), tmp_path / "unbroken", **SETTINGS)
    fit(OneCycle(), tmp_path / "twice", StopAt(3), **SETTINGS).fit()
    assert_identical(exported(tmp_path / "twice"), exported(tmp_path / "unbroken"))


def test_with_only_a_budget_steps_is_none_and_progress_follows_the_time(tmp_path):
    given, seen = [], []

    def build_schedule(optimizer, steps):
        given.append(steps)
        return lambda progress: seen.append(progress - acctrain.progress().fraction or progress) or 1

    fit(with_methods(build_schedule=build_schedule), tmp_path, time_budget=3)
    assert given == [None]
    assert seen == sorted(seen)
    assert (seen[0], seen[-1]) == (0, pytest.approx(1, abs=0.2))


@pytest.mark.parametrize("method", [ScheduleFree, Annealed, Thawed])
def test_a_new_trainer_scores_and_exports_what_the_run_did(tmp_path, method):
    settings = SETTINGS | method.settings
    result = fit(recipe := method(), tmp_path, recipe.callback(), StopAt(5), **settings).result
    trainer = Trainer(method(), TrainConfig(output_dir=tmp_path, **settings))
    assert trainer.evaluate()["eval/loss"] == result.metrics["eval/loss"]
    trainer.save_model(tmp_path / "again" / "model")
    assert_identical(exported(tmp_path / "again"), exported(tmp_path))


def test_a_schedule_free_run_keeps_the_best_of_the_weights_that_it_scored(tmp_path):
    trainer = fit(ScheduleFree(), tmp_path, **SETTINGS, eval_every=2, best_metric="min:eval/loss", schedule="constant")
    assert trainer.evaluate()["eval/loss"] == trainer.result.metrics["eval/loss"]


def test_the_best_weights_from_before_a_thaw_keep_the_layer_as_it_was(tmp_path):
    class Early(Thawed):
        def summarize(self, metrics):
            return {"step": acctrain.progress().step}

    settings = SETTINGS | {"eval_every": 1, "best_metric": "min:eval/step"}
    fit(recipe := Early(), tmp_path, recorder := Recorder(), recipe.callback(), StopAt(4), **settings)
    fit(recipe := Early(), tmp_path, recipe.callback(), **settings)
    assert_identical(exported(tmp_path), recorder.weights[1])


def test_a_layer_that_build_optimizer_froze_stays_thawed_after_a_resume(tmp_path):
    class FrozenLater(Thawed):
        build_model = Method.build_model

        def build_optimizer(self, model, config):
            model[0].requires_grad_(False)
            return super().build_optimizer(model, config)

    fit(recipe := FrozenLater(), tmp_path / "whole", recipe.callback(), **SETTINGS)
    for stop in ([StopAt(4)], []):
        fit(recipe := FrozenLater(), tmp_path / "parts", recipe.callback(), *stop, **SETTINGS)
    assert_identical(exported(tmp_path / "parts"), exported(tmp_path / "whole"))


def test_adamw_steps_alike_with_a_hook_and_without_and_the_hook_is_called(tmp_path):
    calls = []

    class Hooked(Toy):
        def build_optimizer(self, model, config):
            optimizer = super().build_optimizer(model, config)
            optimizer.register_step_post_hook(lambda *_: calls.append(1))
            return optimizer

    for name, recipe in {"plain": Toy(), "hooked": Hooked()}.items():
        fit(recipe, tmp_path / name, steps=6, lr=0.1, weight_decay=0.1, max_grad_norm=0.1)
    assert len(calls) == 6
    assert_identical(exported(tmp_path / "plain"), exported(tmp_path / "hooked"))


def test_a_thawed_layer_that_no_optimizer_holds_is_refused(tmp_path):
    recipe = with_methods(Thawed, after_step=lambda model, *_: model.requires_grad_())
    assert "UsageError: The parameter 0.bias has been unfrozen" in told(recipe, tmp_path, recipe.callback())


@pytest.mark.parametrize(
    ("prepare", "resting", "message"),
    [
        (lambda model: model.eval(), [], ""),
        (lambda model: model[1][2].eval(), ["1.2"], ""),
        (lambda model: model[1].eval(), [], "Training mode is switched on in 1,"),
        (lambda model: model[1].eval().requires_grad_(False), ["1", "1.0", "1.1", "1.2", "1.3"], ""),
    ],
)
def test_only_a_frozen_part_stays_in_evaluation_mode(tmp_path, prepare, resting, message):
    prepare(model := nn.Sequential(nn.Linear(5, 5), network()))
    said = told(with_methods(build_model=lambda: model), tmp_path)
    assert [name for name, module in model.named_modules() if not module.training] == resting
    assert said.startswith(message) and bool(said) == bool(message)


def test_build_schedule_is_called_whatever_its_arguments_are_named(tmp_path):
    class Named(Toy):
        def build_schedule(self, adamw, total):
            return lambda done: 0.25

    class Static(Toy):
        build_schedule = staticmethod(lambda adamw, total: lambda done: 0.25)

    for number, recipe in enumerate([Named(), Static()]):
        fit(recipe, tmp_path / str(number), recorder := Recorder(), steps=2, lr=0.1)
        assert [step["lr"] for step in recorder.steps] == [0.025, 0.025]


def test_turns_with_evaluation_data_need_a_loss_to_evaluate(tmp_path):
    class Turns(Adversarial):
        loss = Recipe.loss

    assert "Evaluation calls the recipe's loss" in told(Turns(), tmp_path)


def test_a_turn_that_is_not_finite_is_skipped_and_the_others_are_taken(tmp_path):
    class Broken(Adversarial):
        def generator_loss(self, model, batch):
            return super().generator_loss(model, batch) * torch.nan

    result = fit(Broken(), tmp_path, recorder := Recorder(), **SETTINGS).result
    first, last = recorder.weights[1], recorder.weights[STEPS]
    assert [name.partition(".")[0] for name in first if not first[name].equal(last[name])] == ["critic"] * 4
    assert result.metrics["train/skipped"] == STEPS / 2


class Freezing(Toy):
    when = staticmethod(lambda model: model.training)

    def loss(self, model, batch):
        model[0].requires_grad_(self.when(model))
        return super().loss(model, batch)


def freezing_in_the_loss(folder):
    by_rank = type("ByRank", (Freezing,), {"when": staticmethod(lambda _: rank() == 0)})
    return told(Freezing(eval_size=1), folder / "by mode", steps=4, eval_every=1), told(by_rank(), folder / "by rank")


def test_a_loss_may_freeze_by_mode_but_not_on_one_rank_alone(tmp_path):
    by_mode, by_rank = on_ranks(2, freezing_in_the_loss, tmp_path)[0]
    fit(Toy(eval_size=1), tmp_path / "plain", steps=4)
    assert_close(exported(tmp_path / "by mode"), exported(tmp_path / "plain"))
    assert by_mode == ""
    assert "frozen or unfrozen 0.weight on only some processes" in by_rank
