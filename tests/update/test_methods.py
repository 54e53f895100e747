"""Each training method equals its plain loop on 1, 2 and 3 processes, sharded or not, and resumes bit for bit."""

import traceback
from typing import NamedTuple

import pytest
import torch
from harness import assert_identical, exported, on_ranks
from methods import BATCH, LR, METHODS, STEPS, Contrastive, GradientPenalty, plain_loop
from toys import StopAt, fit, weights_of

from acctrain.errors import collecting_warnings

WAYS = [("python", 1), ("torchrun", 2), ("torchrun", 3), ("fsdp", 2), ("fsdp", 3)]
PARTS = 3  # launches for each way, so that none comes near its timeout

every_way = pytest.mark.parametrize("way", WAYS, ids=str)
every_method = pytest.mark.parametrize("method", METHODS)


class Outcome(NamedTuple):
    weights: dict
    metrics: dict
    warnings: list


def train(method, folder, *, dropout=0.0, pauses=(), **settings):
    settings |= {"steps": STEPS, "batch_size": BATCH, "lr": LR, "check_data": False} | method.settings
    if "build_schedule" not in vars(method):
        settings["schedule"] = "constant"
    try:
        with collecting_warnings("acctrain") as warnings:
            for stop in [*([StopAt(step)] for step in pauses), []]:
                trainer = fit(recipe := method(dropout), folder, recipe.callback(), *stop, **settings)
                assert trainer.result.status == ("paused" if stop else "finished")
    except Exception:
        return traceback.format_exc(-6)
    if "best_metric" in settings:
        return Outcome(weights_of(trainer.model), {}, warnings)
    return Outcome(exported(folder), trainer.result.metrics, warnings)


def train_all(folder, methods):
    runs = {
        "whole": {},
        "in pieces": {"micro_batch_size": 2},
        "noisy": {"micro_batch_size": 3, "dropout": 0.3},
        "resumed": {"micro_batch_size": 3, "dropout": 0.3, "pauses": (4,)},
    }
    return {
        (method, run): train(method, folder / method.__name__ / run, **options)
        for method in methods
        for run, options in runs.items()
    }


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    done = {}

    def get(way, method, run):
        (how, processes), part = way, METHODS.index(method) % PARTS
        if (way, part) not in done:
            arguments = tmp_path_factory.mktemp(how), METHODS[part::PARTS]
            done[way, part] = None  # a launch that fails is not tried again for each test
            done[way, part] = (
                train_all(*arguments) if processes == 1 else on_ranks(processes, train_all, *arguments, how=how)[0]
            )
        found = done[way, part][method, run]
        if (how, method) == ("fsdp", GradientPenalty):
            assert "a sharded model cannot differentiate" in found
            pytest.skip("refused, as it has to be")
        assert isinstance(found, Outcome), found
        assert not found.warnings
        return found

    return get


def assert_near(method, actual, expected):
    torch.testing.assert_close(actual, expected, rtol=method.tolerance, atol=method.tolerance)


@pytest.mark.parametrize("run", ["whole", "in pieces"])
@every_method
@every_way
def test_it_equals_the_plain_loop(outcome, monkeypatch, way, method, run):
    found = outcome(way, method, run)
    weights, metrics = plain_loop(method(), monkeypatch)
    assert_near(method, found.weights, weights)
    if found.metrics:
        assert_near(method, {name: found.metrics[name] for name in metrics}, metrics)


@every_method
@every_way
def test_it_resumes_bit_for_bit(outcome, way, method):
    resumed, unbroken = (outcome(way, method, run) for run in ("resumed", "noisy"))
    assert_identical(resumed.weights, unbroken.weights)
    assert resumed.metrics == unbroken.metrics


@every_method
@pytest.mark.parametrize("way", WAYS[1:], ids=str)
def test_with_dropout_it_equals_one_process(outcome, way, method):
    several, one = outcome(way, method, "noisy"), outcome(WAYS[0], method, "noisy")
    assert_near(method, several.weights, one.weights)
    assert_near(method, several.metrics, one.metrics)


def test_a_metric_that_compares_is_that_of_the_whole_batch(outcome):
    whole, in_pieces = (outcome(WAYS[2], Contrastive, run).metrics for run in ("whole", "in pieces"))
    assert {"train/hits", "train/size", "train/loss"} < whole.keys()
    assert_near(Contrastive, in_pieces, whole)
