"""Recipes that make their own data: `Rounds`, against plain PyTorch, and the resume of `rollouts`."""

import random

import numpy as np
import pytest
import torch
from harness import assert_close, assert_identical, exported, on_ranks
from torch import nn
from toys import StopAt, fit, told

from acctrain import Data, Mean, Recipe, Rounds, UsageError, progress

SETTINGS = {"steps": 6, "batch_size": 5, "lr": 0.1, "schedule": "constant", "warmup": 0, "max_grad_norm": 0}


class Bandit(Recipe):
    """REINFORCE. An example has as many samples as its first feature is large, and so may have none."""

    def __init__(self, updates=1):
        self.updates, self.rounds = updates, []

    def build_data(self):
        contexts = list(torch.randn(23, 3))
        return Data(
            contexts[:13], eval=contexts[13:], rounds=Rounds(self.sample, updates=self.updates), eval_batch_size=2
        )

    def build_model(self):
        return nn.Linear(3, 3)

    def build_optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), lr=config.lr)

    def sample(self, model, contexts, seeds, *, training):
        assert not (model.training or torch.is_grad_enabled())
        samples = []
        for context, seed in zip(contexts, seeds, strict=True):
            generator = torch.Generator().manual_seed(seed)
            for _ in range(round(2 * abs(context[0].item())) if training else 1):
                action = torch.multinomial(model(context).softmax(0), 1, generator=generator)[0]
                samples.append((context, action, (action == context.argmax()).float()))
        self.rounds += [samples] * training
        return samples

    def loss(self, model, batch):
        contexts, actions, rewards = batch
        losses = nn.functional.cross_entropy(model(contexts), actions, reduction="none") * (rewards - 0.5)
        return {"loss": losses.mean(), "reward": Mean.of(rewards)}


def train_bandit(folder, *callbacks):
    return fit(Bandit(updates=2), folder, *callbacks, **SETTINGS).result.metrics


def test_rounds_give_plain_pytorch_s_weights_on_any_processes_and_across_a_pause(tmp_path):
    fit(recipe := Bandit(updates=2), tmp_path / "one", **SETTINGS)
    torch.manual_seed(0)
    model = recipe.build_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=SETTINGS["lr"])
    assert len(recipe.rounds) == 3
    for samples in (samples for samples in recipe.rounds for _ in range(2)):
        optimizer.zero_grad()
        recipe.loss(model, torch.utils.data.default_collate(samples))["loss"].backward()
        optimizer.step()
    assert_close(exported(tmp_path / "one"), model.state_dict())

    on_ranks(3, train_bandit, tmp_path / "three", StopAt(3))
    metrics = on_ranks(2, train_bandit, tmp_path / "three")[0]
    assert_close(exported(tmp_path / "three"), model.state_dict())
    assert metrics == pytest.approx(train_bandit(tmp_path / "one"), abs=1e-5)


def test_a_loss_that_depends_on_how_the_samples_are_split_is_refused(tmp_path):
    class Summed(Bandit):
        def loss(self, model, batch):
            return super().loss(model, batch)["loss"] * len(batch[0])

    assert "depends on how a batch is split" in told(Summed(), tmp_path, micro_batch_size=2, **SETTINGS)


def test_rounds_need_an_index():
    with pytest.raises(UsageError, match="with an index"):
        Data(iter([1]), rounds=Rounds(print))


class Drawing(Recipe):
    """Its generator has every kind of random generator, draws as it starts, and counts in the recipe's state."""

    count = 0

    def build_data(self):
        return Data(None)

    def build_model(self):
        return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))

    def rollouts(self, model, seed):
        shift = torch.randn(2)
        ours, python = torch.Generator().manual_seed(seed), random.Random(seed)
        new, old = np.random.default_rng(seed), np.random.RandomState(seed % 2**32)
        while True:
            self.count += 1
            noise = python.random() + new.normal() + old.rand() + self.count
            yield model(torch.randn(4, 2, generator=ours) + shift).detach() + noise * torch.randn(4, 2)

    def loss(self, model, batch):
        return (model(batch) - 1).square().mean()

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def whole_and_paused(folder):
    fit(Drawing(), folder / "whole", steps=6)
    for callbacks in ([StopAt(1)], [StopAt(4)], []):
        fit(Drawing(), folder / "paused", *callbacks, steps=6)


@pytest.mark.parametrize("processes", [1, 2])
def test_rollouts_resume_bit_for_bit(tmp_path, processes):
    on_ranks(2, whole_and_paused, tmp_path) if processes > 1 else whole_and_paused(tmp_path)
    assert_identical(exported(tmp_path / "paused"), exported(tmp_path / "whole"))
    assert not list(tmp_path.rglob("*.pickle"))
    assert fit(Drawing(), tmp_path / "paused", steps=7).result.step == 7


def test_rollouts_whose_random_numbers_cannot_be_saved_do_not_repeat_them_in_the_next_job(tmp_path):
    seen = []

    class Hiding(Drawing):
        def rollouts(self, model, seed):
            environment = {"random": random.Random(seed)}
            while True:
                yield torch.tensor([[environment["random"].random(), 0.0], [1.0, 1.0]])

        def loss(self, model, batch):
            seen.append((progress().step, batch[0, 0].item()))
            return super().loss(model, batch)

    for callbacks in ([StopAt(2)], [StopAt(4)], []):
        fit(Hiding(), tmp_path, *callbacks, steps=6)
    assert len(set(dict(seen).values())) == 6
