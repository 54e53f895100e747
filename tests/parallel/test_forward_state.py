"""State that a forward pass changes is kept under every strategy, or refused within the first steps."""

from dataclasses import dataclass

import pytest
import torch
from harness import assert_close, assert_identical, exported, on_ranks
from torch import nn
from toys import Recorder, StopAt, Toy, batches_of, fit, plain_training, told

SETTINGS = {"steps": 8, "batch_size": 12, "lr": 0.05, "schedule": "constant"}
SIZE = 48
KINDS = ["replaced", "none at first", "added", "growing", "not persistent", "attribute", "max_norm", "sparse max_norm"]
EDITS = ["clamped", "data replaced"]


class Layer(nn.Module):
    """What it remembers depends on the weights alone, so that it is the same on any number of processes."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.linear = kind, nn.Linear(5, 5)
        self.table = nn.Embedding(7, 5, max_norm=1 if "max_norm" in kind else None, sparse="sparse" in kind)
        if kind == "attribute":
            self.mean = 0.0
        elif kind != "added":
            first = {"none at first": None, "growing": torch.zeros(1)}.get(kind, torch.zeros(5))
            self.register_buffer("mean", first, persistent=kind != "not persistent")

    def forward(self, features):
        seen = self.linear.weight.detach().mean(0)
        if self.kind == "clamped":
            self.linear.weight.data.clamp_(-0.2, 0.2)
        elif self.kind == "data replaced":
            self.linear.weight.data = self.linear.weight.data.clamp(-0.2, 0.2)
        elif self.kind == "learnt from examples" and self.training:
            self.linear.bias.data += features.mean(0)
        elif self.kind == "growing" and self.training:
            self.mean = torch.cat([self.mean, seen[:1]])
        elif getattr(self, "mean", None) is None:
            self.register_buffer("mean", seen)
        elif self.training:
            self.mean = 0.5 * self.mean + (seen.sum().item() if self.kind == "attribute" else seen)
        rows = (features[:, 0] * 4).long() % 7
        return self.linear(features) * (1 + torch.as_tensor(self.mean).sum()) + self.table(rows)


@dataclass
class Remembering(Toy):
    size: int = SIZE
    kind: str = ""

    def build_model(self):
        return nn.Sequential(Layer(self.kind), nn.Tanh(), nn.Linear(5, 2))

    def build_optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), lr=config.lr)


def expected(kind):
    return plain_training(Remembering(kind=kind), batches_of(SIZE, 12, 8), lr=0.05, max_grad_norm=0)


def with_a_pause(folder, kinds, **settings):
    """What each kind was told. Evaluations and a timing of them come in between."""
    settings |= SETTINGS | {"max_grad_norm": 0, "eval_every": 3, "time_limit": "1h"}
    return {
        kind: "".join(told(Remembering(kind=kind), folder / kind, *stop, **settings) for stop in ([StopAt(3)], []))
        for kind in kinds
    }


@pytest.mark.parametrize("kind", KINDS + EDITS)
@pytest.mark.parametrize("hogwild", [{}, {"workers": 1}, {"workers": 1, "lock": True}], ids=str)
def test_one_process_and_hogwild_keep_it(tmp_path, kind, hogwild):
    assert with_a_pause(tmp_path, [kind], hogwild=hogwild) == {kind: ""}
    assert_close(without_clamping(exported(tmp_path / kind), kind), without_clamping(expected(kind), kind))


def without_clamping(weights, kind):
    """An evaluation clamps too, which only brings the next pass's clamping forward."""
    return weights | ({"0.linear.weight": weights["0.linear.weight"].clamp(-0.2, 0.2)} if kind in EDITS else {})


def launched(folder, kinds):
    said = with_a_pause(folder, kinds)
    said["learnt"] = told(Remembering(kind="learnt from examples"), folder / "learnt", recorder := Recorder(), steps=99)
    return said, len(recorder.steps)


@pytest.mark.parametrize(("how", "processes"), [("torchrun", 2), ("torchrun", 3), ("fsdp", 2)])
def test_several_processes_keep_it_or_refuse_at_once(tmp_path, how, processes):
    kept = KINDS + EDITS if how == "torchrun" else [kind for kind in KINDS if "sparse" not in kind]
    said, steps = on_ranks(processes, launched, tmp_path, list(dict.fromkeys(kept + EDITS)), how=how)[0]
    for kind in kept:
        assert said[kind] == ""
        assert_close(without_clamping(exported(tmp_path / kind), kind), without_clamping(expected(kind), kind))
    for kind in set(EDITS) - set(kept):
        assert "edits the parameter 0.linear.weight" in said[kind]
    assert "0.linear.bias" in said["learnt"]
    assert steps == 0


@pytest.mark.parametrize("lock", [False, True])
def test_several_hogwild_workers_share_a_replaced_buffer(tmp_path, lock):
    fit(
        Remembering(kind="replaced"),
        tmp_path,
        hogwild={"workers": 2, "lock": lock},
        **SETTINGS | {"steps": 40, "lr": 0},
    )
    weights = exported(tmp_path)
    torch.testing.assert_close(weights["0.mean"], 2 * weights["0.linear.weight"].mean(0), rtol=0.01, atol=0)


@pytest.mark.parametrize("kind", ["growing", "none at first"])
def test_the_best_weights_bring_their_own_buffers(tmp_path, kind):
    class Early(Remembering):
        def summarize(self, metrics):
            return {"score": -self.calls}

    settings = SETTINGS | {"eval_every": 2, "best_metric": "max:eval/score"}
    fit(recipe := Early(kind=kind), tmp_path, recorder := Recorder(), StopAt(5), **settings)
    assert fit(recipe, tmp_path, **settings).result.model_step == 2
    assert_identical(exported(tmp_path), recorder.weights[2])


def test_a_skipped_update_takes_a_new_buffer_back(tmp_path):
    class Seeing(Layer):
        def forward(self, features):
            self.mean = features.mean(0) if self.mean is None else self.mean
            return self.linear(features - self.mean)

    class First(Remembering):
        def build_model(self):
            return nn.Sequential(Seeing("none at first"), nn.Linear(5, 2))

    result = fit(First(fault="nan", fault_after=1), tmp_path, **SETTINGS).result
    assert result.metrics["train/skipped"] == 1
    assert exported(tmp_path)["0.mean"].isfinite().all()


class Hooked(nn.Module):
    """Its attributes are held elsewhere too, or are tensors of an odd kind."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.seen = nn.Linear(5, 5), nn.Linear(5, 2), {}
        self.first.register_forward_hook(lambda _, __, output, seen=self.seen: seen.update(first=output))
        self.count = self.same_count = torch.zeros(())
        self.adjacency, self.phase = torch.eye(4).to_sparse_csr(), torch.ones(2, dtype=torch.cfloat).conj()

    def forward(self, features):
        self.corner = self.first(features).detach()[:1, 0]
        self.count.add_(self.training)
        return self.second(self.seen["first"].relu()) / (1 + self.same_count)


@pytest.mark.parametrize("hogwild", [{}, {"workers": 1}], ids=str)
def test_what_a_hook_holds_stays_the_module_s_own(tmp_path, hogwild):
    class Reading(Remembering):
        def build_model(self):
            return Hooked()

    fit(Reading(), tmp_path / "paused", StopAt(3), hogwild=hogwild, **SETTINGS)
    paused = fit(Reading(), tmp_path / "paused", hogwild=hogwild, **SETTINGS).result
    assert paused.metrics["eval/loss"] == fit(Reading(), tmp_path / "whole", **SETTINGS).result.metrics["eval/loss"]
    assert_close(exported(tmp_path / "paused"), plain_training(Reading(), batches_of(SIZE, 12, 8), lr=0.05))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model_resumes(tmp_path):
    class Scripted(Toy):
        def build_model(self):
            return torch.jit.script(super().build_model())

    fit(Scripted(batch_norm=True, sgd=True), tmp_path / "scripted", StopAt(3), **SETTINGS)
    result = fit(Scripted(batch_norm=True, sgd=True), tmp_path / "scripted", **SETTINGS).result
    assert result.metrics == pytest.approx(
        fit(Toy(batch_norm=True, sgd=True), tmp_path / "plain", **SETTINGS).result.metrics, rel=1e-3
    )
