"""`init_from`, a second run in one folder, and callbacks' state."""

from collections import deque

import pytest
from harness import assert_close, assert_identical, contents, exported, on_ranks
from methods import Method, ScheduleFree, Thawed
from torch import nn
from toys import StopAt, Toy, fit, told, weights_of

from acctrain import Callback, TrainConfig, Trainer
from acctrain.shards import whole

FIRST = {"steps": 6, "lr": 0.05, "seed": 1}


def start_of(recipe, source, folder):
    return weights_of(Trainer(recipe, TrainConfig(output_dir=folder, init_from=source)).model)


@pytest.mark.parametrize("part", ["", "model", "model/model.safetensors"])
@pytest.mark.parametrize(
    "settings", [{}, {"ema_decay": 0.5}, {"best_metric": "max:eval/loss", "eval_every": 1}], ids=str
)
def test_a_new_run_starts_from_what_the_other_exported(tmp_path, settings, part):
    fit(Toy(batch_norm=True), tmp_path / "first", **FIRST, **settings)
    before = contents(tmp_path / "first")
    assert_identical(
        start_of(Toy(batch_norm=True), tmp_path / "first" / part, tmp_path / "second"), exported(tmp_path / "first")
    )
    assert contents(tmp_path / "first") == before


def test_a_schedule_free_run_gives_the_weights_that_are_meant_for_use(tmp_path):
    fit(ScheduleFree(), tmp_path / "first", **FIRST)
    assert_identical(start_of(Method(), tmp_path / "first", tmp_path / "second"), exported(tmp_path / "first"))


def two_stages(folder):
    fit(Method(), folder / "first", **FIRST)
    for name, stop in [("unbroken", []), ("resumed", [StopAt(2)])]:
        fit(Thawed(), folder / name, *stop, steps=4, lr=0.05, ema_decay=0.5, init_from=folder / "first")
    fit(Thawed(), folder / "resumed", steps=4, lr=0.05, ema_decay=0.5, init_from=folder / "gone")


def test_a_second_stage_resumes_without_its_source_sharded_or_not(tmp_path):
    two_stages(one := tmp_path / "one")
    on_ranks(2, two_stages, sharded := tmp_path / "sharded", how="fsdp")
    for folder in (one, sharded):
        assert_identical(exported(folder / "resumed"), exported(folder / "unbroken"))
        assert exported(folder / "resumed")["0.weight"].equal(exported(folder / "first")["0.weight"])
    assert_close(exported(sharded / "resumed"), exported(one / "resumed"))
    assert_identical(start_of(Method(), sharded / "first", tmp_path / "third"), exported(sharded / "first"))


def test_frozen_weights_that_a_checkpoint_leaves_out_must_be_the_same(tmp_path):
    fit(Thawed(), tmp_path / "first", **FIRST)
    assert told(Thawed(), tmp_path / "same", init_from=tmp_path / "first", seed=1) == ""
    for source in ("first", "same"):
        assert "Build it on the same base" in told(Thawed(), tmp_path / "other", init_from=tmp_path / source, seed=2)


def test_a_new_head_is_named_and_tied_weights_are_found(tmp_path):
    class Tied(Toy):
        def build_model(self):
            model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, self.width))
            model[1].weight = model[0].weight
            return model

    fit(Tied(), tmp_path / "first", **FIRST)
    said = told(Tied(width=3), tmp_path / "second", init_from=tmp_path / "first/model", lr=0)
    assert said.endswith("left as built: 2.weight, 2.bias; not used: 2.bias, 2.weight.")
    assert exported(tmp_path / "second")["1.weight"].equal(exported(tmp_path / "first")["1.weight"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("typo", "does not exist"),
        ("first/trackers", "neither a run's checkpoints nor"),
        ("first/config.yaml", "cannot read"),
        ("first", "No weight of"),
        ("second", "this run's own folder"),
    ],
)
def test_a_source_that_cannot_serve_is_refused(tmp_path, source, message):
    fit(Toy(width=3), tmp_path / "first", **FIRST)
    for folder in ("first/trackers", "second"):
        (tmp_path / folder).mkdir(exist_ok=True)

    class Other(Toy):
        def build_model(self):
            return nn.Linear(5, 2)

    assert message in told(Other(), tmp_path / "second", init_from=tmp_path / source)


class Counting(Callback):
    def __init__(self, by):
        self.by, self.total, self.weights = by, 0, None

    def on_step(self, trainer, metrics):
        self.total, self.weights = self.total + self.by, trainer.model.state_dict()

    def state_dict(self):
        return {"total": self.total, "weights": self.weights, "mean": self.weights["0.bias"].mean()}

    def load_state_dict(self, state):
        self.total, self.loaded = state["total"], state["weights"]


def counted(folder):
    paused = weights_of(fit(Toy(), folder, Counting(1), Counting(10), StopAt(2), steps=5).model)
    fit(Toy(), folder, StopAt(9), first := Counting(1), second := Counting(10), steps=5)
    assert {type(tensor) for tensor in first.loaded.values()} == {type(tensor) for tensor in first.weights.values()}
    assert_identical({name: whole(tensor) for name, tensor in first.loaded.items()}, paused)
    hidden = Counting(1)
    hidden.state_dict = lambda: {"last": deque([hidden.weights])}
    return first.total, second.total, "sharded tensor inside a deque" in told(Toy(), folder / "hidden", hidden, steps=1)


def test_callbacks_get_their_own_state_back_on_every_rank(tmp_path):
    assert [counted(tmp_path / "one"), *on_ranks(2, counted, tmp_path / "sharded", how="fsdp")] == [
        (5, 50, False),
        (5, 50, True),
        (5, 50, True),
    ]
    assert "state of the callback Counting 2, which" in told(Toy(), tmp_path / "one", Counting(1), steps=6)
