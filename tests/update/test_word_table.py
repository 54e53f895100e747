"""Stepping only the used rows of a word table, against AdamW on the whole of it."""

from dataclasses import dataclass

import pytest
import torch
from harness import assert_close, assert_identical, exported, on_ranks
from torch import nn
from torch.utils.data import TensorDataset

import acctrain
from acctrain.update import sparse_embedding

ROWS, STEPS = 1 << 17, 8


@dataclass
class Words(acctrain.Recipe):
    """Each update brings new words, and leaves out some that have moments."""

    words: int = 12
    also_dense: bool = False

    def build_data(self):
        torch.manual_seed(0)
        return acctrain.Data(TensorDataset(torch.rand(4, self.words), torch.randn(4, 1)))

    def build_model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(ROWS, 32, padding_idx=3), nn.Linear(32, 1))

    def loss(self, model, batch):
        loss = self.loss_at(acctrain.progress().step, model, batch)
        if (other := getattr(self, "watch", None)) and model.training:
            other(model)
        return loss

    def loss_at(self, step, model, batch):
        ids = ((batch[0] + step / 2) * self.words).long() % ROWS
        loss = (model(ids).mean(1) - batch[1]).square().mean()
        return loss + model[0].weight[-1].sum() if self.also_dense and step == 2 else loss

    def sparse_embedding(self, model):
        return model[0]


def fit(recipe, folder, *callbacks, **settings):
    settings = {"steps": STEPS, "batch_size": 4, "micro_batch_size": 2, "schedule": "constant", "warmup": 0} | settings
    config = acctrain.TrainConfig(output_dir=folder, lr=0.05, weight_decay=0.1, max_grad_norm=0.5, **settings)
    (trainer := acctrain.Trainer(recipe, config, callbacks=callbacks)).fit()
    return trainer


def oracle(recipe):
    model, batch = recipe.build_model(), recipe.build_data().train.tensors
    groups = [{"params": [model[0].weight, model[1].weight]}, {"params": [model[1].bias], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=0.05, weight_decay=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        recipe.loss_at(step, model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(("fields", "most_used"), [({}, 0.3), ({}, 25 / ROWS), ({"also_dense": True}, 0.3)])
def test_the_weights_are_adamw_s_also_once_many_rows_are_used(tmp_path, monkeypatch, fields, most_used):
    monkeypatch.setattr(sparse_embedding, "_MOST_USED", most_used)
    recipe, was_sparse = Words(**fields), []
    recipe.watch = lambda model: was_sparse.append(model[0].sparse)
    trainer = fit(recipe, tmp_path)
    assert was_sparse[-1] and not trainer.model[0].sparse
    assert_close(exported(tmp_path), oracle(recipe))


def test_a_resumed_run_finds_the_used_rows_again(tmp_path):
    fit(Words(), tmp_path / "whole")
    fit(Words(), tmp_path / "parts", steps=4)
    fit(Words(), tmp_path / "parts")
    assert_identical(exported(tmp_path / "parts"), exported(tmp_path / "whole"))


class Narrow(Words):
    """Rows that fill no whole vectors. One of them is looked up only once, and to no effect."""

    def build_model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(ROWS, 36), nn.Linear(36, 1))

    def loss_at(self, step, model, batch):
        loss = (model((batch[0] * 3).long() + 5).mean(1) - batch[1]).square().mean()
        return loss + 0 * model(torch.tensor(1)).sum() if step == 0 else loss


def test_a_resume_is_exact_though_it_forgets_a_row_without_moments(tmp_path):
    fit(Narrow(), tmp_path / "whole", steps=40)
    fit(Narrow(), tmp_path / "parts", steps=2)
    fit(Narrow(), tmp_path / "parts", steps=40)
    assert_identical(exported(tmp_path / "parts"), exported(tmp_path / "whole"))


def test_a_callback_sees_a_dense_gradient(tmp_path):
    class Looks(acctrain.Callback):
        def on_step(self, trainer, metrics):
            layouts.add(trainer.model[0].weight.grad.layout)

    layouts = set()
    fit(Words(), tmp_path, Looks(), steps=2)
    assert layouts == {torch.strided}


def on_two_ranks(folder):
    for name, settings in {"replicated": {}, "idle": {"micro_batch_size": 4}}.items():
        fit(Words(), folder / name, **settings)


def test_two_processes_give_the_same_also_when_one_has_no_example(tmp_path):
    on_ranks(2, on_two_ranks, tmp_path)
    for name in ("replicated", "idle"):
        assert_close(exported(tmp_path / name), oracle(Words()))
