"""ParallelBranches under the trainer."""

import runpy
from pathlib import Path

import pytest
import torch
from test_branches import Lambda, pids
from torch import nn

from acctrain import Callback, Data, ParallelBranches, Recipe, TrainConfig, Trainer


def test_the_recipe_trains_as_it_would_with_a_loop(tmp_path):
    recipes = runpy.run_path(str(Path(__file__).parents[2] / "recipes" / "multidirectional_rnn.py"))
    losses = []
    for steps, workers in [(1, 1), (5, 1), (5, 2)]:
        config = TrainConfig(output_dir=tmp_path / f"{steps}-{workers}", steps=steps, ema_decay=0.5)
        losses.append(Trainer(recipes["MultidirectionalRNN"](8, workers), config).fit().metrics["eval/loss"])
    assert losses[0] > losses[1] == pytest.approx(losses[2], rel=1e-4)


class Noisy(Recipe):
    def build_data(self):
        return Data(torch.linspace(-1, 1, 160).view(40, 4))

    def build_model(self):
        branches = [Lambda(lambda m, x: m.drop(m.linear(x)), drop=nn.Dropout()) for _ in "ab"]
        return ParallelBranches(branches, workers=2)

    def loss(self, model, batch):
        return (sum(model(batch)) - batch).square().mean()


class Pause(Callback):
    def on_step(self, trainer, metrics):
        if trainer.step == 3:
            trainer.request_stop("test")


def test_a_resume_with_dropout_is_bit_for_bit(tmp_path):
    def trainer(name, *callbacks):
        return Trainer(Noisy(), TrainConfig(output_dir=tmp_path / name, steps=8, batch_size=8), callbacks=callbacks)

    whole = trainer("whole")
    whole.fit()
    assert trainer("parts", Pause()).fit().status == "paused"
    resumed = trainer("parts")
    resumed.fit()
    assert len(pids(resumed.model)) == 2
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
