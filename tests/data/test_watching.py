"""Noticing that a callback has changed what a batch is made from."""

import sys
from collections import deque
from dataclasses import dataclass

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

from acctrain.data.watching import snapshot

NOISE = 0.0
INDICES = [3, 5000]


@dataclass(slots=True)
class Crop:
    size: int = 1


class Rows:
    shift = 0

    def __init__(self):
        self.rows = [{"ids": [number] * 300, "label": 0} for number in range(10_000)]
        self.array, self.tensor, self.crop = np.zeros(10**5), torch.zeros(10**5), Crop()
        self.frame = pd.DataFrame({"label": range(10_000)})
        self.hub = datasets.Dataset.from_dict({"a": range(10_000)})
        self.replay, self.by_name = deque(range(1000), 1000), {str(number): 0 for number in range(1000)}
        self.part = torch.utils.data.Subset([[0] for _ in range(10_000)], range(2000, 9000))
        self.model = torch.nn.Linear(1, 1)

    def __getitem__(self, index):
        return [NOISE for _ in self.rows[index]]


CHANGES = {
    "an attribute": lambda data, patch: setattr(data, "epoch", 1),
    "a slot": lambda data, patch: setattr(data.crop, "size", 2),
    "the class": lambda data, patch: patch.setattr(Rows, "shift", 1),
    "a global": lambda data, patch: patch.setattr(sys.modules[__name__], "NOISE", 0.5),
    "the order": lambda data, patch: data.rows.reverse(),
    "a row": lambda data, patch: data.rows[5000].update(label=1),
    "a token": lambda data, patch: data.rows[3]["ids"].__setitem__(299, 0),
    "an array": lambda data, patch: data.array.__setitem__(5000, 1),
    "a tensor": lambda data, patch: data.tensor.add_(1),
    "a tensor's data": lambda data, patch: data.tensor.data.add_(1),
    "a full buffer": lambda data, patch: data.replay.append(0),
    "a named row": lambda data, patch: data.by_name.update({"7": 1}),
    "a subset's row": lambda data, patch: data.part[3].append(1),
    "a column": lambda data, patch: data.frame.__setitem__("label", 1),
    "a format": lambda data, patch: data.hub.set_format("torch"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change, monkeypatch):
    data = Rows()
    before = snapshot([data], INDICES, data.model)
    data.model.weight.detach().add_(1)
    assert before is not None and snapshot([data], INDICES, data.model) == before
    CHANGES[change](data, monkeypatch)
    assert snapshot([data], INDICES, data.model) != before


def test_a_closure_s_change_is_seen():
    longest = 1
    before = snapshot([collate := lambda examples: examples[:longest]], INDICES, None)
    longest = 2
    assert snapshot([collate], INDICES, None) != before


def test_a_large_container_without_an_index_cannot_be_watched():
    assert snapshot([deque(range(10_000))], INDICES, None) is None
