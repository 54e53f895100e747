"""A recipe whose candidates can go wrong in each way that a sweep has to survive."""

import os
import signal
import time
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from toys import Toy, rank

import acctrain
from acctrain import Data, Mean, UsageError


def note(event):
    if "SWEPT_LOG" in os.environ and not rank():
        with open(os.environ["SWEPT_LOG"], "a") as log:
            print(event, file=log)


note("import")


@dataclass
class Swept(Toy):
    size: int = 400
    eval_size: int = 100
    model: str = "small"
    trouble: str = ""
    larger: str = ""

    def build_data(self):
        note("read")
        if self.model == "missing":
            raise UsageError("There is no such model.")
        features = torch.randn(self.size + self.eval_size, 5, generator=torch.Generator().manual_seed(0))
        points = [(one, int(one[0] + one[1] > 0), index) for index, one in enumerate(features)]
        return Data(points[: self.size], eval=points[self.size :] or None)

    def build_model(self):
        if self.trouble == "too-large":
            raise MemoryError
        if self.trouble == "unloadable":
            raise UsageError("It has no weights.")
        if self.model == "small" and self.larger:  # It cannot learn the task.
            return nn.Sequential(nn.Linear(5, 2), nn.Hardtanh(-0.1, 0.1))
        return super().build_model()

    def larger_models(self):
        return {self.larger: 2, "huge": 1e6} if self.larger else {}

    def loss(self, model, batch):
        features, labels, _ = batch
        logits = model(features)
        if model.training:
            time.sleep(self.step_seconds)
            is_last_rank = rank() == int(os.environ.get("WORLD_SIZE", 1)) - 1
            if self.trouble == "oom" and is_last_rank:
                raise torch.OutOfMemoryError("out of memory")
            if self.trouble == "killed" and is_last_rank and acctrain.progress().step > 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if self.trouble == "bug" and acctrain.progress().step > 1:
                raise ZeroDivisionError("the recipe's own error")
            if self.trouble == "nan" or (self.trouble == "nan-late" and acctrain.progress().step > 25):
                logits = logits * torch.nan
        losses = F.cross_entropy(logits, labels, reduction="none")
        if self.trouble == "nan-late" and not model.training:
            losses = losses / 100  # It leads until then.
        return {"loss": Mean.of(losses), "accuracy": Mean.of(logits.argmax(1) == labels)}

    def summarize(self, metrics):
        return {}
