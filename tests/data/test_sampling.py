"""Weights, mixes and drop_last."""

import math
from collections import Counter

import pytest
import torch
from harness import assert_close, assert_identical, exported, on_ranks
from hypothesis import given
from hypothesis import strategies as st
from toys import StopAt, Toy, fit, plain_training, points, told

from acctrain import Data, UsageError
from acctrain.data.sampling import make_sampler

SETTINGS = {"epochs": 3, "batch_size": 8, "lr": 0.05, "schedule": "constant"}
ROWS = points(21, 1)
OPTIONS = {
    "weights": (ROWS, {"weights": torch.arange(21.0)}),
    "mix": ({"few": ROWS[:4], "many": ROWS[4:]}, {"weights": {"many": 1, "few": 2}, "drop_last": True}),
}


class Sampled(Toy):
    def __init__(self, train, options):
        super().__init__()
        self.train, self.options, self.seen = train, options, []

    def build_data(self):
        return Data(self.train, **self.options)

    def loss(self, model, batch):
        self.seen.append(batch[2].tolist())
        return super().loss(model, batch)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=60).filter(any), st.integers(0, 99), st.integers(0, 99))
def test_each_epoch_holds_each_example_as_often_as_its_weight_asks(weights, seed, epoch):
    drawn = Counter(make_sampler(weights, weights).indices(seed, epoch, 0, len(weights)))
    for index, weight in enumerate(weights):
        expected = weight * len(weights) / sum(weights)
        assert math.floor(expected) <= drawn[index] <= math.ceil(expected)


def test_light_examples_take_turns_over_the_epochs():
    sampler = make_sampler(range(100), [1] * 90 + [81] * 10)
    assert {index for epoch in range(20) for index in sampler.indices(0, epoch, 0, 100)} == set(range(100))


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9)), min_size=1, max_size=4), st.integers(0, 99))
def test_a_mix_keeps_its_shares_and_goes_through_each_dataset_evenly(parts, seed):
    sizes, weights = ({str(number): part[side] for number, part in enumerate(parts)} for side in (0, 1))
    data = Data({name: [(name, n) for n in range(size)] for name, size in sizes.items()}, weights=weights)
    sampler, drawn = make_sampler(data.train, weights), Counter()
    for epoch in range(3):
        indices = sampler.indices(seed, epoch, 0, sampler.size)
        assert indices[1:] == sampler.indices(seed, epoch, 1, sampler.size)
        shares = Counter(data.train[index][0] for index in indices)
        drawn.update(data.train[index] for index in indices)
        for name, size in sizes.items():
            assert abs(shares[name] - sum(sizes.values()) * weights[name] / sum(weights.values())) < 1
            counts = [drawn[name, number] for number in range(size)]
            assert max(counts) - min(counts) <= 1


def test_a_small_share_of_a_sorted_dataset_comes_from_all_over_it():
    data = Data({"large": range(20_000), "small": [-1]}, weights={"large": 1, "small": 99})
    sampler = make_sampler(data.train, data.weights)
    assert {data.train[index] // 2000 for index in sampler.indices(0, 0, 0, sampler.size)} == set(range(-1, 10))


def train_each(folder):
    for name, options in OPTIONS.items():
        fit(Sampled(*options), folder / name, **SETTINGS)
        fit(Sampled(*options), folder / name / "resumed", StopAt(4), **SETTINGS)
        fit(Sampled(*options), folder / name / "resumed", **SETTINGS, loader_workers=1)


@pytest.mark.parametrize(("how", "processes"), [("torchrun", 3), ("fsdp", 2)])
def test_any_processes_train_on_the_same_batches_and_resume(tmp_path, how, processes):
    on_ranks(processes, train_each, tmp_path, how=how)
    for name, options in OPTIONS.items():
        fit(one := Sampled(*options), tmp_path / "one" / name, **SETTINGS)
        assert_close(exported(tmp_path / name), plain_training(Sampled(ROWS, {}), one.seen, lr=0.05))
        assert_identical(exported(tmp_path / name / "resumed"), exported(tmp_path / name))


class Streamed:
    def __iter__(self):
        return iter(ROWS)


@pytest.mark.parametrize("train", [ROWS, Streamed()], ids=["indexed", "streamed"])
def test_drop_last_leaves_out_the_short_batch_of_each_epoch(tmp_path, train):
    fit(recipe := Sampled(train, {"drop_last": True}), tmp_path, StopAt(2), **SETTINGS)
    fit(recipe, tmp_path, **SETTINGS)
    assert [len(batch) for batch in recipe.seen] == [8] * 6
    assert len(set(recipe.seen[0] + recipe.seen[1])) == 16
    assert "drop_last leaves no batch" in told(recipe, tmp_path / "large", batch_size=22)


@pytest.mark.parametrize(
    ("options", "message"), [({"drop_last": True}, "drop_last"), ({"weights": [1] * 21}, "weighting")]
)
def test_another_order_is_refused_on_a_resume(tmp_path, options, message):
    fit(Sampled(ROWS, {}), tmp_path, StopAt(1), **SETTINGS)
    assert message in told(Sampled(ROWS, options), tmp_path, **SETTINGS)


@pytest.mark.parametrize(
    ("train", "weights", "message"),
    [
        (ROWS, [1, 2], "21 training examples, and weights of the shape"),
        (ROWS, [0] * 21, "not all 0"),
        (ROWS, [math.nan] * 21, "finite"),
        (ROWS, {"a": 1}, "dicts with the same keys"),
        ({"a": ROWS}, {"b": 1}, r"weights for \['b'\]"),
        ({"a": ROWS}, [1], "give weights= as a dict"),
        ({"a": ROWS, "b": []}, {"a": 1, "b": 1}, "'b' dataset is empty"),
        ({"a": Streamed()}, {"a": 1}, "interleave_datasets"),
        (Streamed(), [1] * 21, "with an index"),
    ],
)
def test_bad_weights_are_refused(tmp_path, train, weights, message):
    with pytest.raises(UsageError, match=message):
        fit(Sampled(train, {"weights": weights}), tmp_path)
