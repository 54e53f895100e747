"""Ordinary PyTorch code gives its plain loop's model, however it is run, or a message that says why not."""

import random
import re
import traceback
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from harness import assert_close, assert_identical, exported, on_ranks
from torch.utils.data import DataLoader, IterableDataset, default_collate
from toys import StopAt, batches_of, fit, weights_of
from tutorial_recipes import BATCH, TRAIN, TUTORIALS, PackedLstm, write_files

from acctrain import Callback, Mean, RunFailed, TrainConfig, UsageError
from acctrain.errors import collecting_warnings

LR, PAUSE = 0.05, 4
NOISY = [tutorial for tutorial in TUTORIALS if tutorial.has_noise]

every_tutorial = pytest.mark.parametrize("tutorial", TUTORIALS)
one_and_two = pytest.mark.parametrize("processes", [1, 2])


@dataclass
class Outcome:
    weights: dict = field(default_factory=dict)
    metrics: dict = field(default_factory=dict)
    messages: list = field(default_factory=list)  # acctrain's warnings, and its refusal
    error: str = ""


class AfterStep(Callback):
    def __init__(self, recipe):
        self.recipe = recipe

    def on_step(self, trainer, metrics):
        self.recipe.after_step(trainer.model, trainer.step)


def train(tutorial, files, folder, *, noise, pause=False, **settings):
    settings |= {"steps": tutorial.steps, "batch_size": BATCH, "lr": LR, "schedule": "constant", "max_grad_norm": 0}
    settings["micro_batch_size"] = BATCH // 2 if noise else None
    with collecting_warnings("acctrain") as messages:
        try:
            for stop in [[StopAt(PAUSE)], []] if pause else [[]]:
                recipe = tutorial(str(files), noise)
                result = fit(recipe, folder, AfterStep(recipe), *stop, **settings).result
                assert result.status == ("paused" if stop else "finished")
            return Outcome(exported(folder), dict(result.metrics), messages)
        except Exception as error:
            told = [str(error)] if isinstance(error, UsageError | RunFailed) else []
            return Outcome(messages=messages + told, error=traceback.format_exc(-4))


def train_all(files, folder):
    """The way "quiet" has the noise off, for the plain loop's sake. The others have it on."""
    outcomes = {}
    for tutorial in TUTORIALS:
        name, noise = tutorial.__name__, tutorial.has_noise
        ways = {"unbroken": {}, "resumed": {"pause": True}, "workers": {"loader_workers": 2}}
        for way, options in ways.items():
            outcomes[name, way] = train(tutorial, files, folder / name / way, noise=noise, **options)
        outcomes[name, "quiet"] = (
            train(tutorial, files, folder / name / "quiet", noise=False) if noise else outcomes[name, "unbroken"]
        )
    return outcomes


def plain_loop(recipe):
    def seed_everything():
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)

    def total_and_count(batch, examples):
        loss = recipe.loss(model, batch)
        loss = loss["loss"] if isinstance(loss, dict) else loss
        return (loss.total, loss.count) if isinstance(loss, Mean) else (loss * examples, examples)

    seed_everything()
    data = recipe.build_data()
    seed_everything()
    model = recipe.build_model()
    optimizer = recipe.build_optimizer(model, TrainConfig(lr=LR))
    if isinstance(data.train, IterableDataset):
        batches = [batch for _ in range(2) for batch in DataLoader(data.train, BATCH, collate_fn=data.collate)]
    else:
        batches = DataLoader(data.train, batch_sampler=batches_of(TRAIN, BATCH, recipe.steps), collate_fn=data.collate)
    for step, batch in enumerate(batches, 1):
        model.train()
        optimizer.zero_grad()
        total, count = total_and_count(batch, 1)
        (total / count).backward()
        optimizer.step()
        recipe.after_step(model, step)

    weights = weights_of(model)
    model.eval()
    scores = [
        total_and_count((data.collate or default_collate)(examples), len(examples))
        for examples in DataLoader(data.eval, BATCH, collate_fn=list)
    ]
    totals, counts = zip(*scores, strict=True)
    return Outcome(weights, {"eval/loss": (sum(totals) / sum(counts)).item()})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write_files(folder)
    return folder


@pytest.fixture(scope="module")
def outcomes(files, tmp_path_factory):
    """By the number of processes, then by the recipe's name and the way that it was run."""
    return {
        1: train_all(files, tmp_path_factory.mktemp("one")),
        2: on_ranks(2, train_all, files, tmp_path_factory.mktemp("two"))[0],
    }


def assert_same(tutorial, actual, expected, compare):
    """Or, for a recipe that has an excuse, that the user was told of it."""
    if tutorial.excuse and any(re.search(tutorial.excuse, message) for message in actual.messages):
        return
    assert not actual.error, actual.error
    assert not expected.error, expected.error
    assert not actual.messages
    compare(actual.weights, expected.weights)
    assert actual.metrics["eval/loss"] == pytest.approx(expected.metrics["eval/loss"], rel=1e-4)


@one_and_two
@every_tutorial
def test_it_gives_the_plain_loops_model_and_score(tutorial, processes, outcomes, files):
    expected = plain_loop(tutorial(str(files)))
    assert_same(tutorial, outcomes[processes][tutorial.__name__, "quiet"], expected, assert_close)


@pytest.mark.parametrize("way", ["resumed", "workers"])
@one_and_two
@every_tutorial
def test_a_pause_or_loader_workers_change_no_bit(tutorial, processes, way, outcomes):
    runs, name = outcomes[processes], tutorial.__name__
    assert_same(tutorial, runs[name, way], runs[name, "unbroken"], assert_identical)


@pytest.mark.parametrize("tutorial", NOISY)
def test_noise_is_the_same_on_one_and_two_processes(tutorial, outcomes):
    one, two = (outcomes[processes][tutorial.__name__, "unbroken"] for processes in (1, 2))
    assert_same(tutorial, two, one, assert_close)


@one_and_two
def test_gathered_rows_are_in_dataset_order_when_collate_sorts(processes, outcomes):
    assert outcomes[processes][PackedLstm.__name__, "unbroken"].metrics["eval/in_order"]
