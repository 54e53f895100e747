"""Small recipes for the tests, and plain-PyTorch training to compare them with."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional as F

from acctrain import Callback, Data, Gather, Mean, Recipe, RunFailed, TrainConfig, Trainer, UsageError
from acctrain.errors import collecting_warnings
from acctrain.update.step import TrainStep


def rank():
    return int(os.environ.get("RANK", 0))


def prefetching(is_on):
    """Return a context in which a CPU's steps read the next batch ahead, as a GPU's do, if `is_on`."""
    return patch.object(TrainStep, "_prefetches", property(lambda _: is_on, lambda *_: None), create=True)


def points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(count, 5, generator=generator)
    return [(row, (row[0] * row[1] > 0).long(), index) for index, row in enumerate(features)]


@dataclass
class Toy(Recipe):
    """A classifier that can be slow, and can go wrong once."""

    size: int = 50
    eval_size: int = 23
    data_seed: int = 1
    width: int = 8
    dropout: float = 0.0
    batch_norm: bool = False
    sgd: bool = False
    step_seconds: float = 0.0
    eval_seconds: float = 0.0
    fault: str = ""
    """What goes wrong: a signal's name, raise, sleep, collective, drift, nan, nan-gradient, nan-forever or oom."""
    fault_in: str = "step"
    fault_rank: int = 0
    fault_after: int = 5

    calls = 0

    def build_data(self):
        self._strike("data", None)
        return Data(points(self.size, self.data_seed), eval=points(self.eval_size, 2) if self.eval_size else None)

    def build_model(self):
        norm = nn.BatchNorm1d(self.width) if self.batch_norm else nn.Identity()
        return nn.Sequential(
            nn.Linear(5, self.width), norm, nn.Tanh(), nn.Dropout(self.dropout), nn.Linear(self.width, 2)
        )

    def build_optimizer(self, model, config):
        if self.sgd:
            return torch.optim.SGD(model.parameters(), lr=config.lr, momentum=0.9)
        return super().build_optimizer(model, config)

    def loss(self, model, batch):
        features, labels, indices = batch
        self.calls += model.training
        time.sleep(self.step_seconds if model.training else self.eval_seconds)
        fault = self._strike("step" if model.training else "eval", model)
        logits = model(features * torch.nan if fault in ("nan", "nan-forever") else features)
        loss = F.cross_entropy(logits, labels)
        if fault == "nan-gradient":
            loss = loss + (logits * 0).sum().sqrt()
        if self.fault == "oom" and rank() == self.fault_rank and len(labels) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return {
            "loss": loss,
            "accuracy": Mean((logits.argmax(1) == labels).sum(), len(labels)),
            "index": Gather(indices),
        }

    def summarize(self, metrics):
        return {"count": len(metrics["index"]), "in_order": metrics["index"].tolist() == list(range(self.eval_size))}

    def _strike(self, place, model):
        due = place == "data" or (
            self.calls >= self.fault_after
            if place == "eval" or "forever" in self.fault
            else self.calls == self.fault_after
        )
        if not (due and place == self.fault_in and rank() == self.fault_rank):
            return None
        if self.fault.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, self.fault))
        elif self.fault == "raise":
            raise ZeroDivisionError("the recipe's own error")
        elif self.fault == "sleep":
            sleep_for_ever()
        elif self.fault == "slow":
            time.sleep(4)
        elif self.fault == "collective":
            torch.distributed.all_reduce(torch.ones(1))
        elif self.fault == "drift":
            model[0].bias.data += 1
        return self.fault


def sleep_for_ever():
    time.sleep(1000)


class StopAt(Callback):
    def __init__(self, step, on_rank=0):
        self.step, self.on_rank = step, on_rank

    def on_step(self, trainer, metrics):
        if trainer.step == self.step and rank() == self.on_rank:
            trainer.request_stop("enough")


class Recorder(Callback):
    def __init__(self):
        self.steps, self.evaluations, self.saves, self.weights = [], [], [], {}

    def on_step(self, trainer, metrics):
        self.steps.append(metrics)
        self.weights[trainer.step] = weights_of(trainer.model)

    def on_eval(self, trainer, metrics):
        self.evaluations.append((trainer.step, metrics))

    def on_save(self, trainer, path):
        assert (path / "manifest.json").exists()
        self.saves.append(path.name)


def weights_of(model):
    return {name: getattr(value, "full_tensor", value.clone)() for name, value in model.state_dict().items()}


def fit(recipe, folder, *callbacks, **settings):
    """Train, and return the trainer with its `result`."""
    trainer = Trainer(recipe, TrainConfig(output_dir=Path(folder), **settings), callbacks=callbacks)
    trainer.result = trainer.fit()
    return trainer


def told(*arguments, **settings):
    """What a `fit` warns of, and then its refusal, in one text."""
    with collecting_warnings("acctrain") as messages:
        try:
            fit(*arguments, **settings)
        except (UsageError, RunFailed) as error:
            messages.append(f"{type(error).__name__}: {error}")
    return "\n".join(messages)


def plain_training(recipe, batches, *, lr, loss=None, max_grad_norm=1.0, seed=0):
    """The weights after a plain loop over the given batches of indices, at a constant rate."""
    torch.manual_seed(seed)
    data = recipe.build_data()
    torch.manual_seed(seed)
    model = recipe.build_model()
    optimizer = recipe.build_optimizer(model, TrainConfig(lr=lr))
    for indices in batches:
        examples = [data.train[index] for index in indices]
        optimizer.zero_grad()
        if loss:
            value = loss(model, examples)
        else:
            features, labels, _ = torch.utils.data.default_collate(examples)
            value = F.cross_entropy(model(features), labels)
        if value is not None:
            value.backward()
            if max_grad_norm:
                nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
            optimizer.step()
    return weights_of(model)


def batches_of(size, batch_size, steps, seed=0):
    from acctrain.data.order import shuffled

    epochs = [shuffled(seed, epoch, size, 0, size) for epoch in range(steps)]
    return [order[start : start + batch_size] for order in epochs for start in range(0, size, batch_size)][:steps]
