"""Training methods as recipes, and the plain PyTorch loop that each has to equal."""

import math
from functools import partial

import schedulefree
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import default_collate
from toys import batches_of, weights_of

import acctrain
from acctrain import Callback, Data, Mean, Recipe, TrainConfig, Turn, WholeBatch
from acctrain.weights import evaluating

TRAIN, EVAL, BATCH, STEPS, LR = 25, 17, 12, 8, 0.05  # an epoch's last batch is a lone example


def examples(count, seed):
    features = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return [{"x": row, "other": row.roll(1).tanh(), "y": (row[0] > 0).long()} for row in features]


def network(outputs=2, dropout=0.0):
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Dropout(dropout), nn.Linear(7, outputs))


class Method(Recipe):
    settings = {}  # noqa: RUF012
    tolerance = 2e-5

    def __init__(self, dropout=0.0):
        self.dropout = dropout

    def build_data(self):
        return Data(examples(TRAIN, 1), eval=examples(EVAL, 2))

    def build_model(self):
        return network(dropout=self.dropout)

    def build_optimizer(self, model, config):
        return optim.SGD(model.parameters(), lr=config.lr, momentum=0.9)

    def loss(self, model, batch):
        return F.cross_entropy(model(batch.pop("x")), batch["y"])  # as many do, it edits its batch

    def callback(self):
        return AfterStep(self)

    def after_step(self, model, step, memory):
        pass


class AfterStep(Callback):
    def __init__(self, recipe):
        self.recipe, self.memory = recipe, {}

    def on_step(self, trainer, metrics):
        self.recipe.after_step(trainer.model, trainer.step, self.memory)

    def state_dict(self):
        return self.memory

    def load_state_dict(self, state):
        self.memory = state


def info_nce(left, right, scale=3.0):
    return F.cross_entropy(scale * left @ right.T, torch.arange(len(left)))


class Contrastive(Method):
    def build_model(self):
        model = nn.ModuleDict({"left": network(4, self.dropout), "right": network(4, self.dropout)})
        model.scale = nn.Parameter(torch.ones(1))
        return model

    def loss(self, model, batch):
        left, right = model.left(batch.pop("x")), model.right(batch["other"].mul_(2))
        return {
            "loss": WholeBatch(partial(info_nce, scale=model.scale.exp()), left, right),
            "hits": WholeBatch(lambda a, b: ((a @ b.T).argmax(1) == torch.arange(len(a))).float().mean(), left, right),
            "size": left.square().mean(),
        }


class Ranking(Contrastive):
    """Its function counts pairs, needs the batch's order, and reads a parameter. Batches are cut by length."""

    def build_data(self):
        def collate(rows):
            rows.sort(key=lambda row: row["x"][1])
            return default_collate(rows)

        return Data(examples(TRAIN, 1), eval=examples(EVAL, 2), collate=collate, length=lambda row: 1 + 400 * row["y"])

    def loss(self, model, batch):
        def pairs(scores, labels):
            scores = (scores * model.scale).sum(1) + torch.arange(len(scores)) / 10
            ordered = labels[:, None] > labels
            return Mean(F.softplus(scores - scores[:, None])[ordered].sum(), ordered.sum())

        return WholeBatch(pairs, model.left(batch["x"]), batch["y"])


class HeadInTheFunction(Contrastive):
    def build_model(self):
        model = super().build_model()
        model.head = nn.Sequential(nn.Linear(4, 4))
        return model

    def loss(self, model, batch):
        left, right = model.left(batch["x"]), model.right(batch["other"])
        return WholeBatch(lambda left, right: info_nce(model.head(left), right), left, right)


class OnlyAMetricCompares(Method):
    def loss(self, model, batch):
        logits = model(batch["x"])
        return {"loss": F.cross_entropy(logits, batch["y"]), "spread": WholeBatch(lambda x: x.max() - x.min(), logits)}


class TwoOptimizers(Method):
    def build_optimizer(self, model, config):
        return [optim.SGD(model[0].parameters(), lr=0.3, momentum=0.5), optim.AdamW(model[3].parameters(), config.lr)]


class MuonAndAdamW(Method):
    tolerance = 5e-3  # Muon works in bf16

    def build_optimizer(self, model, config):
        matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
        return [optim.Muon(matrices, lr=0.02), optim.AdamW(rest, lr=config.lr)]


class Factored(Method):
    def build_optimizer(self, model, config):
        return optim.Adafactor(model.parameters(), lr=config.lr)


class Adversarial(Method):
    def build_model(self):
        return nn.ModuleDict({"generator": network(5, self.dropout), "critic": network(1, self.dropout)})

    def build_optimizer(self, model, config):
        return {
            "critic": Turn(optim.SGD(model.critic.parameters(), config.lr, momentum=0.5), self.loss),
            "generator": Turn(optim.Adam(model.generator.parameters(), config.lr), self.generator_loss, every=2),
        }

    def loss(self, model, batch):
        fake = model.generator(batch.pop("other"))  # not detached: only the critic may learn from it
        return F.softplus(-model.critic(batch["x"])).mean() + F.softplus(model.critic(fake)).mean()

    def generator_loss(self, model, batch):
        return F.softplus(-model.critic(model.generator(batch["other"]))).mean()


class GradientPenalty(Adversarial):
    def loss(self, model, batch):
        with torch.enable_grad():
            point = batch["x"].clone().requires_grad_()
            (slope,) = torch.autograd.grad(model.critic(point).sum(), point, create_graph=model.training)
        return super().loss(model, batch) + (slope.norm(dim=1) - 1).square().mean()


class Toggling(Adversarial):
    """Each loss freezes the part that it does not train."""

    def loss(self, model, batch):
        if model.training:
            model.critic.requires_grad_(True)
        return super().loss(model, batch)

    def generator_loss(self, model, batch):
        model.critic.requires_grad_(False)
        return super().generator_loss(model, batch)


class FeatureMatching(Adversarial):
    def generator_loss(self, model, batch):
        real, fake = model.critic(batch["x"]), model.critic(model.generator(batch["other"]))
        return WholeBatch(lambda real, fake: (real.mean() - fake.mean()).square(), real, fake)


class ScheduleFree(Method):
    settings = {"eval_every": 3}  # noqa: RUF012

    def build_optimizer(self, model, config):
        return schedulefree.AdamWScheduleFree(model.parameters(), lr=config.lr, warmup_steps=2)


class OneCycle(Method):
    def build_schedule(self, optimizer, steps):
        return lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=steps)


class Chained(TwoOptimizers):
    def build_schedule(self, optimizer, steps):
        if isinstance(optimizer, optim.SGD):
            return lambda progress: math.exp(-2 * progress)
        parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2), lr_scheduler.ExponentialLR(optimizer, 0.7)]
        return lr_scheduler.SequentialLR(optimizer, parts, [2])


class Plateau(Method):
    settings = {"eval_every": 1, "best_metric": "max:eval/loss"}  # noqa: RUF012

    def build_schedule(self, optimizer, steps):
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)


class RateFromACallback(Method):
    def build_optimizer(self, model, config):
        self.optimizer = super().build_optimizer(model, config)
        return self.optimizer

    def after_step(self, model, step, memory):
        memory["calls"] = memory.get("calls", 0) + 1
        if memory["calls"] in (2, 6):
            self.optimizer.param_groups[0]["lr"] *= 3


class Annealed(Method):
    def loss(self, model, batch):
        (step, fraction), logits = acctrain.progress(), model(batch["x"])
        return (1 + step % 3) * F.cross_entropy(logits, batch["y"]) + fraction * logits.square().mean()


class Distilled(Method):
    def build_model(self):
        teacher = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2))
        return nn.ModuleDict({"student": network(2, self.dropout), "teacher": teacher.requires_grad_(False).eval()})

    def loss(self, model, batch):
        return F.mse_loss(model.student(batch["x"]), model.teacher(batch["x"]))

    def callback(self):
        class Sampling(Callback):
            def on_step(self, trainer, metrics):
                trainer.model.eval().train()

        return Sampling()


class Thawed(Method):
    """Its checkpoints leave the frozen layer out, and its optimizer gets that layer only once it thaws."""

    settings = {"ema_decay": 0.5}  # noqa: RUF012

    def build_model(self):
        model = super().build_model()
        model[0].requires_grad_(False)
        return model

    def checkpoints_frozen_weights(self):
        return False

    def build_optimizer(self, model, config):
        self.optimizer = optim.SGD(model[3].parameters(), lr=config.lr, momentum=0.9)
        return self.optimizer

    def after_step(self, model, step, memory):
        if step == 2:
            self.optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.2})
            model[2].eval()
        if step == 6:
            model[3].requires_grad_(False)


METHODS = [
    *(Contrastive, Ranking, OnlyAMetricCompares, TwoOptimizers, MuonAndAdamW, Factored, Adversarial, GradientPenalty),
    *(FeatureMatching, ScheduleFree, OneCycle, Chained, Plateau, RateFromACallback, Annealed, Distilled, Thawed),
    *(HeadInTheFunction, Toggling),
]


def scored(loss, model, rows):
    """Each value's total and count, from one pass over all the rows."""
    output = loss(model, default_collate(rows))
    for name, value in (output if isinstance(output, dict) else {"loss": output}).items():
        value = value.function(*value.tensors) if isinstance(value, WholeBatch) else value
        yield name, (value.total, value.count) if isinstance(value, Mean) else (value * len(rows), len(rows))


def plain_evaluation(recipe, model, rows):
    with evaluating(model):
        parts = [dict(scored(recipe.loss, model, rows[start : start + BATCH])) for start in range(0, EVAL, BATCH)]
    return {f"eval/{n}": float(sum(p[n][0] for p in parts) / sum(p[n][1] for p in parts)) for n in parts[0]}


def plain_loop(recipe, monkeypatch):
    """The weights to export, and their scores."""
    torch.manual_seed(0)
    data, model, memory = recipe.build_data(), recipe.build_model(), {}
    built = recipe.build_optimizer(model, TrainConfig(lr=LR))
    turns = built.values() if isinstance(built, dict) else [Turn(built, recipe.loss)]
    members = [turn.optimizer if isinstance(turn.optimizer, list) else [turn.optimizer] for turn in turns]
    optimizers, schedulers = [one for own in members for one in own], []
    for optimizer in optimizers:
        getattr(optimizer, "train", lambda: None)()
        if isinstance(recipe, Plateau):
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=1)
        elif callable(schedule := recipe.build_schedule(optimizer, STEPS)):
            schedulers.append(lr_scheduler.LambdaLR(optimizer, lambda step, factor=schedule: factor(step / STEPS)))
        elif schedule:
            schedulers.append(schedule)
    average, step = weights_of(model), 0
    monkeypatch.setattr(acctrain, "progress", lambda: (step, step / STEPS))

    for indices in batches_of(TRAIN, BATCH, STEPS):
        for turn, own in zip(turns, members, strict=True):
            model.zero_grad()
            total, count = dict(scored(turn.loss, model, [data.train[index] for index in indices]))["loss"]
            if count and (step + 1) % turn.every == 0:
                (total / count).backward()
                nn.utils.clip_grad_norm_([p for one in own for group in one.param_groups for p in group["params"]], 1)
                for optimizer in own:
                    optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
        step += 1
        average = {name: (value + average[name]) / 2 for name, value in weights_of(model).items()}
        recipe.after_step(model, step, memory)
        if isinstance(recipe, Plateau):
            plateau.step(plain_evaluation(recipe, model, data.eval)["eval/loss"])

    getattr(optimizers[0], "eval", lambda: None)()
    if "ema_decay" in recipe.settings:
        model.load_state_dict(average)
    return weights_of(model), plain_evaluation(recipe, model, data.eval)
