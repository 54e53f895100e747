"""`Gather` hands `summarize` each example's value in the dataset's order, whatever kind it is."""

import numpy as np
import pytest
import torch
from harness import on_ranks
from toys import Toy, fit, told

from acctrain import Gather

SIZE = 23


class Collecting(Toy):
    def loss(self, model, batch):
        numbers = batch[2].tolist()
        values = {
            "texts": [f"text {number}" for number in numbers],
            "array of texts": np.array([f"text {number}" for number in numbers]),
            "dicts": [{"number": number, "row": model[0].bias[:0] + 1} for number in numbers],
            "tags": [[7] * (number % 4) for number in numbers],
            "tensors": [torch.ones(2) * number for number in numbers],
            "padded": batch[2][:, None].expand(-1, 1 + numbers[0]),
            "numbers": numbers,
            "pairs": [[number, 1] for number in numbers],
        }
        return super().loss(model, batch) | {name: Gather(value) for name, value in values.items()}

    def summarize(self, metrics):
        self.given = metrics
        return {}


def given(folder):
    fit(recipe := Collecting(), folder, steps=1, batch_size=6, micro_batch_size=2)
    return recipe.given


@pytest.mark.parametrize(("how", "processes"), [("python", 1), ("torchrun", 3)])
def test_lists_and_uneven_rows(tmp_path, how, processes):
    found, numbers = (
        given(tmp_path) if processes == 1 else on_ranks(processes, given, tmp_path, how=how)[0],
        range(SIZE),
    )
    assert found["texts"] == found["array of texts"] == [f"text {number}" for number in numbers]
    assert [(item["number"], item["row"].requires_grad) for item in found["dicts"]] == [(n, False) for n in numbers]
    assert found["tags"] == [[7] * (number % 4) for number in numbers]
    assert isinstance(found["tensors"], list) and isinstance(found["padded"], list)
    assert [row.tolist() for row in found["tensors"]] == [[number, number] for number in numbers]
    assert [set(row.tolist()) for row in found["padded"]] == [{number} for number in numbers]
    assert found["numbers"].equal(torch.arange(SIZE))
    assert found["pairs"].shape == (SIZE, 2)


def test_a_lone_text_is_refused(tmp_path):
    class Lone(Toy):
        def loss(self, model, batch):
            return super().loss(model, batch) | {"text": Gather("one text")}

    assert "Gather 'text' holds a str" in told(Lone(), tmp_path)
