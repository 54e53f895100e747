"""What `WholeBatch` costs and refuses. test_methods.py compares its gradients with plain PyTorch's."""

import os
import signal
import time
import weakref
from unittest.mock import patch

import pytest
import torch
from harness import assert_close, assert_identical, exported, on_ranks
from methods import BATCH, LR, STEPS, Contrastive, Method, info_nce, network, plain_loop
from torch import nn
from toys import fit, rank, told

from acctrain import Data, WholeBatch, progress
from acctrain.parallel.group import ProcessGroup

SETTINGS = {"steps": STEPS, "batch_size": BATCH, "lr": LR, "schedule": "constant"}


class Pairs(Method):
    """It scores the model's outputs against themselves, in whatever way `score` does."""

    def __init__(self, score=lambda rows: WholeBatch(info_nce, rows, rows), dropout=0.0):
        self.score, self.dropout = score, dropout

    def loss(self, model, batch):
        return self.score(model(batch["x"]))


@pytest.mark.parametrize(("micro_batch_size", "passes"), [(None, 1), (4, 5)])
def test_all_but_the_last_micro_batch_run_twice_and_one_graph_is_held(tmp_path, micro_batch_size, passes):
    alive, most = weakref.WeakSet(), []

    class Watched(Pairs):
        def loss(self, model, batch):
            if not model.training:
                return super().loss(model, batch)
            most.append(len(alive))
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda box: box.tensor):
                rows = model(batch["x"])
                return {"loss": WholeBatch(info_nce, rows, rows[:, :2]), "size": rows.square().mean()}

    class Box:
        pass

    def keep(tensor):
        alive.add(box := Box())
        box.tensor = tensor.detach()
        return box

    fit(Watched(), tmp_path, **SETTINGS | {"steps": 1}, micro_batch_size=micro_batch_size)
    assert most == [0] * passes


def test_the_gradient_is_that_of_the_first_passes_with_their_dropout_and_batch_norm(tmp_path):
    seen = {}

    class Noisy(Pairs):
        def build_model(self):
            return nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), network(4, 0.5))

        def loss(self, model, batch):
            if model.training:
                seen.setdefault(torch.initial_seed(), batch["x"])
            return super().loss(model, batch)

    fit(recipe := Noisy(), tmp_path, **SETTINGS | {"steps": 1}, micro_batch_size=4, max_grad_norm=0)
    torch.manual_seed(0)
    model = recipe.build_model()
    rows = torch.cat([(torch.manual_seed(seed), model(features))[1] for seed, features in seen.items()])
    info_nce(rows, rows).backward()
    torch.optim.SGD(model.parameters(), lr=LR).step()
    assert len(seen) == 3
    assert_close(exported(tmp_path), model.state_dict())


@pytest.mark.parametrize(
    "settings", [{"hogwild": {"workers": 1}}, {"precision": "fp16"}, {"loader_workers": 1}], ids=str
)
def test_it_works_with(tmp_path, monkeypatch, settings):
    fit(Contrastive(), tmp_path, **SETTINGS, **settings, micro_batch_size=4)
    tolerance = 2e-3 if "precision" in settings else 1e-5
    torch.testing.assert_close(exported(tmp_path), plain_loop(Contrastive(), monkeypatch)[0], atol=tolerance, rtol=0)


def test_hogwild_workers_may_move_the_weights_between_the_passes(tmp_path):
    class Recalled(Contrastive):
        """It is scored on its training rows. How it does on a few others depends on how the workers interleave."""

        def build_data(self):
            return Data(rows := super().build_data().train, eval=rows)

    result = fit(Recalled(), tmp_path, **SETTINGS | {"steps": 200}, micro_batch_size=2, hogwild={"workers": 2}).result
    assert result.metrics["eval/hits"] > 0.6


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda rows: WholeBatch(torch.sum, rows.flatten()), "a row for each example"),
        (lambda rows: WholeBatch(torch.sum, rows @ rows.T), "differ in shape between passes"),
        (lambda rows: WholeBatch(info_nce, rows, rows, 3.0), "number 3 is a float"),
        (lambda rows: WholeBatch(rows, info_nce), "takes a function, then"),
        (lambda rows: WholeBatch(lambda whole: whole, rows), "where a scalar is needed"),
        (lambda rows: WholeBatch(torch.sum, rows) if len(rows) == 4 else rows.mean(), "only some passes"),
        (lambda rows: WholeBatch(torch.sum, rows) if len(rows) == 3 else rows.mean(), "only some passes"),
        (lambda rows: WholeBatch(torch.sum, rows + time.monotonic_ns() % 997), "gave other rows"),
    ],
)
def test_what_would_give_a_wrong_gradient_is_refused(tmp_path, score, message):
    assert message in told(Pairs(score), tmp_path, steps=2, batch_size=11, micro_batch_size=4)


class Troubled(Contrastive):
    """Rank 1 runs out of memory in passes of more than 2 examples, or stalls in its fourth and gets a signal."""

    def __init__(self, trouble):
        self.trouble, self.dropout, self.passes = trouble, 0.0, 0

    def loss(self, model, batch):
        self.passes += model.training
        if rank() == 1 and self.trouble == "memory" and len(batch["x"]) > 2:
            raise torch.OutOfMemoryError("out of memory")
        if rank() == 1 and self.trouble == "signal" and self.passes == 4:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(100)
        return super().loss(model, batch)


class Rollouts(Pairs):
    def build_data(self):
        return Data(None)

    def rollouts(self, model, seed):
        while True:
            yield {"x": torch.full((2 + rank(), 5), float(rank()))}

    def loss(self, model, batch):
        return WholeBatch(
            lambda rows, x: rows.std() * 0 + (x[:, 0] * torch.arange(len(x))).sum(), model(batch["x"]), batch["x"]
        )


def with_trouble(folder):
    fit(Troubled(""), folder / "calm", **SETTINGS)
    fit(Troubled("memory"), folder / "memory", **SETTINGS)
    paused = fit(Troubled("signal"), folder / "signal", **SETTINGS).result
    fit(Troubled(""), folder / "signal", **SETTINGS)
    return paused, fit(Rollouts(), folder / "rollouts", steps=2).result.metrics["train/loss"]


def test_one_rank_s_trouble_strands_nobody(tmp_path):
    paused, of_rollouts = on_ranks(2, with_trouble, tmp_path)[0]
    assert (paused.stop_reason, paused.step) == ("signal", 4)
    assert_identical(exported(tmp_path / "signal"), exported(tmp_path / "calm"))
    assert_close(exported(tmp_path / "memory"), exported(tmp_path / "calm"))
    assert of_rollouts == 2 + 3 + 4


def compares_from_step_2(rows):
    return WholeBatch(info_nce, rows, rows) if progress().step >= 2 else rows.square().mean()


def start_comparing_late(folder):
    """Returns how often this rank has said that it has no rows, in a run whose loss never returns any."""
    # On three ranks, one has no example in the first run, and the others need second passes in the other.
    fit(Pairs(compares_from_step_2), folder / "idle", **SETTINGS | {"steps": 4, "batch_size": 2})
    fit(Pairs(compares_from_step_2), folder / "busy", **SETTINGS | {"steps": 4}, micro_batch_size=2)

    class Plain(Pairs):
        def loss(self, model, batch):
            if model.training and progress().step == 1:
                gathers.reset_mock()
            return model(batch["x"]).square().mean()

    with patch.object(ProcessGroup, "all_gather", autospec=True, side_effect=ProcessGroup.all_gather) as gathers:
        fit(Plain(), folder / "plain", **SETTINGS | {"steps": 21})
    return sum(type(call.args[1]) is dict and not call.args[1] for call in gathers.call_args_list)


@pytest.mark.parametrize("how", ["torchrun", pytest.param("fsdp", marks=pytest.mark.long)])
def test_a_plain_loss_exchanges_no_rows_and_may_start_to_later(tmp_path, how):
    start_comparing_late(tmp_path / "alone")
    for empty_gathers in on_ranks(3, start_comparing_late, tmp_path / how, how=how):
        assert empty_gathers < 3  # A checkpoint gathers the modules' attributes, of which there are none.
    for name in ("idle", "busy"):
        assert_close(exported(tmp_path / how / name), exported(tmp_path / "alone" / name))


class Large(Pairs):
    def build_model(self):
        model = network()
        model.register_parameter("ballast", nn.Parameter(torch.zeros(10**7), requires_grad=False))
        return model


def warnings_of(folder):
    settings = {"steps": 1, "micro_batch_size": 4}
    bare = [
        told(kind(lambda rows: info_nce(rows, rows)), folder / kind.__name__, **settings) for kind in (Pairs, Large)
    ]
    return bare, told(Pairs(), folder / "whole", **settings) + told(Large(torch.mean), folder / "mean", **settings)


@pytest.mark.parametrize("how", ["python", "fsdp"])
def test_train_warns_once_of_a_loss_that_needs_it(tmp_path, how):
    bare, sound = warnings_of(tmp_path) if how == "python" else on_ranks(2, warnings_of, tmp_path, how=how)[0]
    assert [message.count("return WholeBatch") for message in bare] == [1, 1]
    assert sound == ""
