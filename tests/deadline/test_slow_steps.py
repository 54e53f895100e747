"""One slow step is not the pace, and a blocked read holds nobody up. The stalls here outlast every test's timeout."""

import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from harness import assert_identical, exported, on_ranks
from toys import Recorder, Toy, fit, points, prefetching, rank, sleep_for_ever

from acctrain import Data
from acctrain.config.units import Interval
from acctrain.deadline.costs import Costs
from acctrain.deadline.decision import Plan, decide
from acctrain.deadline.progress import Progress


def simulate(durations, unstoppable, **limits):
    """The steps made, and when the job is gone. Each step's unstoppable part starts at the worst moment."""
    never = Interval.parse(None)
    plan = Plan(log_every=never, eval_every=never, save_every=never, **limits)
    costs, progress, now = Costs(save=0.5, exit=1.0, evaluation=0.0), Progress(), 0.0
    while (decision := decide(plan, progress, costs, now, None, False)).action == "train":
        if (seconds := durations(progress.step)) > decision.seconds:
            now += min(decision.seconds + unstoppable(seconds), seconds)
            break
        now += seconds
        costs.stepped(seconds, unstoppable(seconds))
        progress.count_step()
    return progress.step, now + costs.closing


@pytest.mark.parametrize("limit", ["limit", "budget_end"])
@pytest.mark.parametrize("slow", [0, 1, 5, 100])
def test_one_slow_step_does_not_end_a_job(limit, slow):
    steps, gone = simulate(lambda step: 9.5 if step == slow else 0.01, lambda _: 0.005, **{limit: 20.0})
    assert steps > 890
    assert gone <= 20.01


@pytest.mark.parametrize("seed", range(40))
def test_steps_that_stay_slow_keep_the_limit_however_little_of_them_can_be_given_up(seed):
    draw = random.Random(seed)
    seconds, share = draw.uniform(1, 18), draw.choice([0.1, 0.7, 1.0])
    steps, gone = simulate(lambda _: seconds, lambda seconds: share * seconds, limit=20.0)
    assert steps == 18.5 // seconds
    assert gone <= 20 + 1e-9


class OwnState(Toy):
    def state_dict(self):
        return {"calls": self.calls}


@pytest.mark.parametrize(("kind", "hogwild"), [(Toy, {}), (OwnState, {}), (Toy, {"workers": 1})])
def test_a_slow_first_step_leaves_the_run_its_budget_and_its_whole_schedule(tmp_path, kind, hogwild):
    recipe = kind(fault="slow", fault_after=1, step_seconds=0.01, eval_size=0)
    fit(recipe, tmp_path, recorder := Recorder(), time_budget=7.5, lr=1.0, hogwild=hogwild)
    rates = [metrics["lr"] for metrics in recorder.steps]
    assert len(rates) > 20
    assert rates[1] > 0.9 > 0.2 > rates[-1]


@pytest.mark.parametrize(
    ("recipe", "settings", "cause"),
    [
        (Toy(step_seconds=1.5, eval_size=0), {"time_budget": 5}, "a step takes 1.5s"),
        (Toy(), {"time_budget": "1h", "steps": 3}, "the run reached its epochs or steps first"),
    ],
)
def test_a_run_that_leaves_much_of_its_budget_says_why(tmp_path, capsys, recipe, settings, cause):
    fit(recipe, tmp_path, **settings)
    assert f"of the time budget is unused: {cause}" in capsys.readouterr().err


class Stalling(torch.utils.data.IterableDataset):
    def __init__(self, after, stall):
        self.after, self.stall = after, stall

    def __iter__(self):
        for number, row in enumerate([*points(48, 1), None]):
            if number == self.after:
                self.stall()
            if row:
                yield row


def stall_until_signalled():
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
    sleep_for_ever()


@dataclass
class Streamed(Toy):
    after: int = -1
    signalled: bool = False

    def build_data(self):
        return Data(Stalling(self.after, stall_until_signalled if self.signalled else sleep_for_ever))


@pytest.mark.parametrize(("after", "reason"), [(20, "time_limit"), (48, "time_limit"), (20, "signal")])
@pytest.mark.parametrize("epochs", [1, 2])
def test_a_stalled_stream_pauses_in_time_and_resumes_bit_for_bit(tmp_path, after, reason, epochs):
    settings, limit = {"epochs": epochs, "batch_size": 8, "schedule": "constant"}, 2 if reason == "time_limit" else None
    result = fit(Streamed(after=after, signalled=not limit), tmp_path / "broken", time_limit=limit, **settings).result
    assert (result.status, result.stop_reason, result.step) == ("paused", reason, after // 8)
    assert fit(Streamed(), tmp_path / "broken", **settings).step == 6 * epochs
    fit(Streamed(), tmp_path / "whole", **settings)
    assert_identical(exported(tmp_path / "broken"), exported(tmp_path / "whole"))


class Skipping(Stalling):
    """It passes over an example that it cannot read, whatever the error."""

    def __iter__(self):
        for number, row in enumerate(points(48, 1)):
            if number == self.after:
                with suppress(BaseException):
                    self.stall()
            else:
                yield row


@pytest.mark.parametrize("prefetches", [False, True])
def test_a_stream_that_swallows_its_interruption_loses_no_example(tmp_path, prefetches):
    class Careless(Streamed):
        def build_data(self):
            return Data(Skipping(self.after, sleep_for_ever))

    settings = {"epochs": 1, "batch_size": 8, "schedule": "constant"}
    with prefetching(prefetches):
        assert fit(Careless(after=20), tmp_path / "broken", time_limit=2, **settings).step == 2
        fit(Careless(), tmp_path / "broken", **settings)
        fit(Careless(), tmp_path / "whole", **settings)
    assert_identical(exported(tmp_path / "broken"), exported(tmp_path / "whole"))


def test_an_export_that_swallows_its_interruption_is_not_kept(tmp_path):
    class Careless(Toy):
        def export(self, model, path):
            with suppress(BaseException):
                sleep_for_ever()
                super().export(model, path)
            (path / "labels.txt").touch()

    assert fit(Careless(), tmp_path, steps=2, time_limit=2).result.model_step is None
    assert not (tmp_path / "model").exists()


def test_a_late_export_is_kept_in_a_thread_where_nothing_can_interrupt_it(tmp_path):
    class Slow(Toy):
        def export(self, model, path):
            time.sleep(2.5)
            super().export(model, path)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fit, Slow(), tmp_path, steps=2, time_limit=2).result().result.model_step == 2
    assert exported(tmp_path)


def expecting_a_slow_disk():
    """A job that stalls has timed no save. On a busy machine one can outlast the first guess, and cost the export."""
    return mock.patch("acctrain.job.plan.untimed_write", return_value=1.0)


def test_a_stalled_stream_finishes_within_its_budget_and_says_why_it_got_no_further(tmp_path, capsys):
    fit(Toy(), tmp_path / "warm", steps=1)  # a process's first fit spends seconds on imports
    with expecting_a_slow_disk():
        result = fit(Streamed(after=20), tmp_path / "run", time_budget=5, batch_size=8).result
    assert "Gave up waiting for the stream's next batch" in capsys.readouterr().err
    assert (result.status, result.stop_reason, result.model_step) == ("finished", "time_budget", 2)


class Blocking(list):
    """It blocks on the last rank, once a file is there."""

    def __getitem__(self, index):
        if self.flag.exists() and rank() == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            sleep_for_ever()
        return super().__getitem__(index)


def blocked(folder, kind=Toy, role="train", time_limit=6, **settings):
    class Blocked(kind):
        def build_data(self):
            sets = {"train": points(50, 1), "eval": points(23, 2)}
            sets[role] = Blocking(sets[role])
            sets[role].flag = folder / "flag"
            return Data(sets["train"], eval=sets["eval"])

        def loss(self, model, batch):
            if self.calls == 3:
                (folder / "flag").touch()
            return super().loss(model, batch)

    with expecting_a_slow_disk():
        result = fit(Blocked(), folder, steps=10**6, time_limit=time_limit, **settings).result
    return result.stop_reason, result.step >= 3, result.model_step == result.step


@pytest.mark.parametrize(
    "options", [{}, {"loader_workers": 2}, {"hogwild": {"workers": 2}}, {"kind": OwnState}], ids=str
)
def test_a_blocked_dataset_pauses_in_time(tmp_path, options):
    assert blocked(tmp_path, **options) == ("time_limit", True, True)


def blocked_ranks(folder):
    fit(Toy(), folder / "warm", steps=1)  # so that the clock starts with each fit
    return [blocked(folder / role, role=role, time_limit=8) for role in ("train", "eval")]


@pytest.mark.parametrize("how", ["torchrun", "fsdp"])
def test_a_read_that_blocks_on_one_rank_pauses_all(tmp_path, how):
    assert on_ranks(2, blocked_ranks, tmp_path, how=how) == [[("time_limit", True, True)] * 2] * 2
