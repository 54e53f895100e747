"""Recipes that leave each kind of state in a checkpoint. They use only public names, and draw no random weights."""

from collections import deque
from fractions import Fraction
from functools import partial

import numpy as np
import torch
from torch import nn, optim
from torch.nn import functional as F

import acctrain

ROWS = [(torch.tensor([index % 7 / 6, index % 3 / 2]), torch.tensor([index % 5 / 4])) for index in range(48)]
TRAIN, EVAL = ROWS[:38], ROWS[38:]


def network(inputs=2):
    model = nn.Sequential(nn.Linear(inputs, 3), nn.Tanh(), nn.Linear(3, 1))
    for parameter in model.parameters():
        parameter.data = torch.linspace(-0.5, 0.9, parameter.numel()).view_as(parameter)
    return model


class Base(acctrain.Recipe):
    def build_data(self):
        return acctrain.Data(TRAIN, eval=EVAL)

    def build_model(self):
        return network()

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]), batch[1])


def ranking(scores, targets, *, margin):
    return F.softplus(margin - (scores - scores.T) * (targets - targets.T)).mean()


class Optimizers(Base):
    """Two optimizers on a loss over the whole batch, each with a torch scheduler, and a weighted mix of data."""

    def build_data(self):
        mix = {"common": TRAIN[:30], "rare": TRAIN[30:]}
        return acctrain.Data(mix, eval=EVAL, weights={"common": 2, "rare": 1}, drop_last=True)

    def build_optimizer(self, model, config):
        return [optim.AdamW(model[0].parameters(), config.lr), optim.SGD(model[2].parameters(), config.lr, 0.9)]

    def build_schedule(self, optimizer, steps):
        if isinstance(optimizer, optim.SGD):
            return optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)

    def loss(self, model, batch):
        return acctrain.WholeBatch(partial(ranking, margin=acctrain.progress().fraction), model(batch[0]), batch[1])


class Plateau(Base):
    """Weighted examples, and a scheduler that is part of the way through its patience at the pause."""

    def build_data(self):
        return acctrain.Data(TRAIN, eval=EVAL, weights=[1 + index % 3 for index in range(len(TRAIN))])

    def build_schedule(self, optimizer, steps):
        return optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.9)


class Turns(Base):
    def build_model(self):
        return nn.ModuleDict({"generator": network(), "critic": network(1)})

    def build_optimizer(self, model, config):
        return {
            "critic": acctrain.Turn(optim.RMSprop(model.critic.parameters(), config.lr), self.criticise),
            "generator": acctrain.Turn(optim.Adam(model.generator.parameters(), config.lr), self.loss, every=2),
        }

    def build_schedule(self, optimizer, steps):
        return lambda done: 1 - done / 2

    def criticise(self, model, batch):
        return (F.softplus(model.critic(model.generator(batch[0]))) + F.softplus(-model.critic(batch[1]))).mean()

    def loss(self, model, batch):
        return F.softplus(-model.critic(model.generator(batch[0]))).mean()


class ScheduleFree(Base):
    def build_optimizer(self, model, config):
        from schedulefree import AdamWScheduleFree

        return AdamWScheduleFree(model.parameters(), config.lr)


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(TRAIN)


class RowsWithState(Rows):
    given = start = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        for row in TRAIN[self.given :]:
            self.given += 1
            yield row

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


class Stream(Base):
    def build_data(self):
        return acctrain.Data(Rows(), eval=EVAL)


class SeekableStream(Base):
    def build_data(self):
        return acctrain.Data(RowsWithState(), eval=EVAL)


class ShuffledStream(Base):
    def build_data(self):
        import datasets

        rows = datasets.Dataset.from_list([{"x": x.tolist(), "y": y.tolist()} for x, y in TRAIN])
        stream = rows.to_iterable_dataset().shuffle(seed=0, buffer_size=6)
        return acctrain.Data(stream, eval=[{"x": x.tolist(), "y": y.tolist()} for x, y in EVAL], collate=self.collate)

    @staticmethod
    def collate(rows):
        return torch.tensor([row["x"] for row in rows]), torch.tensor([row["y"] for row in rows])


class Fading(nn.Module):
    """Its mode and a plain attribute decide what it does."""

    def __init__(self):
        super().__init__()
        self.gain = 1.0

    def forward(self, values):
        if self.training:
            self.gain *= 0.95
        return values * self.gain


class OneUnreadable(list):
    def __getitem__(self, index):
        if index == 31:
            raise OSError("unreadable")
        return super().__getitem__(index)


class Steered(Base):
    """For `Steer`. It also has an unreadable example and an update that is not finite."""

    def build_data(self):
        return acctrain.Data(OneUnreadable(TRAIN), eval=EVAL)

    def build_model(self):
        model = nn.Sequential(network(), Fading(), Fading())
        model[0][0].requires_grad_(False)
        return model

    def build_optimizer(self, model, config):
        self.optimizer = optim.AdamW(model[0][2].parameters(), config.lr)
        return self.optimizer

    def loss(self, model, batch):
        return super().loss(model, batch) * (torch.nan if model.training and acctrain.progress().step == 2 else 1)


class Steer(acctrain.Callback):
    """It thaws a layer into a new group, sets a rate and a mode, and keeps state. A fraction has to be pickled."""

    def __init__(self, recipe):
        self.recipe = recipe
        self.state = {"recent": deque(maxlen=9), "steps": np.zeros(1), "sum": torch.zeros(()), "share": Fraction(1)}

    def on_step(self, trainer, metrics):
        state, model = self.state, trainer.model
        if trainer.step == 2:
            self.recipe.optimizer.param_groups[0]["lr"] = 0.02
            self.recipe.optimizer.add_param_group({"params": list(model[0][0].requires_grad_().parameters())})
            model[2].eval()
        state["recent"].append(trainer.step)
        state["steps"] += 1
        state["sum"] += model[0][2].bias.item()
        state["share"] *= Fraction(9, 10)
        trainer.log({name: float(sum(one) if name in ("recent", "steps") else one) for name, one in state.items()})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


if __name__ == "__main__":
    config = acctrain.TrainConfig(
        output_dir=".",
        steps=12,
        batch_size=5,
        lr=0.05,
        eval_every=2,
        log_every=1,
        precision="fp32",
        max_skipped_examples=1,
    )
    acctrain.Trainer(recipe := Steered(), config, callbacks=[Steer(recipe)]).fit()
