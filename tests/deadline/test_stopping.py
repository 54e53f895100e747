"""Who decides to stop, and when. Decisions are checked against a simulated clock; benchmarks/ times real ones."""

import math
import random
import time

import pytest
from harness import assert_identical, exported, on_ranks, rows_of
from toys import Recorder, StopAt, Toy, fit, rank

from acctrain import Callback, UsageError, progress
from acctrain.config.units import Interval
from acctrain.deadline.costs import Costs
from acctrain.deadline.decision import Plan, decide, training_end
from acctrain.deadline.progress import Progress


def simulate(state, costs, ready, **plan):
    """One job whose work takes just what was set aside. Returns its stop reason and when it has exited."""
    intervals = {name: Interval.parse(plan.pop(name, None)) for name in ("log_every", "eval_every", "save_every")}
    plan = Plan(first_step=state.step, ready=ready, **intervals, **plan)
    now, before = ready, state.elapsed
    while (decision := decide(plan, state, costs, now, None, False)).action != "stop":
        if decision.action == "train":
            now, state.step = now + costs.step, state.step + 1
            if plan.budget_end < math.inf:
                state.spend_budget(costs.step, training_end(plan, costs) - now)
        elif decision.action == "save":
            state.saved = state.mark
        else:
            now, state.evaluated = now + (costs.evaluation if decision.action == "evaluate" else 0), state.mark
    now += costs.closing
    now += costs.evaluation if now + costs.evaluation <= plan.limit + 1e-9 else 0
    now += costs.save if plan.picks_best and decision.stop_reason == "time_budget" else 0  # The last weights win.
    state.elapsed = before + now
    return decision.stop_reason, now


@pytest.mark.parametrize("seed", range(40))
def test_a_chain_of_jobs_keeps_every_limit_and_the_budget(seed):
    draw = random.Random(seed)
    costs = Costs(*(draw.uniform(0.05, 2) for _ in range(4)), evaluation=draw.uniform(0, 5))
    ready, limit, budget = draw.uniform(1, 8), draw.uniform(30, 60), draw.uniform(30, 300)
    state, reason = Progress(), "time_limit"
    while reason == "time_limit":
        before = state.step
        plan = {
            "limit": limit,
            "budget_end": budget - state.elapsed,
            "eval_every": draw.choice([None, 7]),
            "picks_best": seed % 2,
        }
        reason, exited = simulate(state, costs, ready, **plan)
        assert exited <= limit + 1e-6
        assert state.step > before or reason == "time_budget"
    assert reason == "time_budget"
    assert state.elapsed <= budget + 1e-6
    assert state.budget_used > 0.7


def test_the_time_limit_is_used_rather_than_wasted():
    reason, exited = simulate(Progress(), Costs(0.7, 0.2, 0.2, 2.0, evaluation=3.0), 5.0, limit=30.0)
    assert reason == "time_limit"
    assert 29.3 <= exited <= 30


class SkewedClock(Callback):
    def on_step(self, trainer, metrics):
        if rank() == 1:
            trainer._job.scheduler.clock._start -= 1000


class CreateStop(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_step(self, trainer, metrics):
        if trainer.step == 4 and rank() == 0:
            (self.folder / "STOP").touch()


def stopped(folder):
    trainers = {
        "requested": fit(Toy(), folder / "requested", StopAt(5, on_rank=1), steps=50),
        "stop_file": fit(Toy(), folder / "stop_file", CreateStop(folder / "stop_file"), steps=50),
        "time_limit": fit(Toy(step_seconds=0.01), folder / "time_limit", SkewedClock(), steps=10**6, time_limit=5),
    }
    return {name: (trainer.step, trainer.result) for name, trainer in trainers.items()}


def test_all_ranks_stop_on_one_step(tmp_path):
    first, second = on_ranks(2, stopped, tmp_path)
    assert first == second
    assert all(
        (result.status, result.stop_reason, result.step) == ("paused", name, step)
        for name, (step, result) in first.items()
    )
    assert (first["requested"][0], first["requested"][1].message, first["stop_file"][0]) == (6, "enough", 4)
    assert first["time_limit"][0] > 2
    assert not (tmp_path / "stop_file/STOP").exists()


def test_pausing_for_time_leaves_the_rates_and_weights_untouched(tmp_path):
    recorder, jobs = Recorder(), 0
    while (
        fit(Toy(dropout=0.2, step_seconds=0.1), tmp_path / "chain", recorder, steps=30, time_limit=2.5).result.status
        == "paused"
    ):
        jobs += 1
    fit(Toy(dropout=0.2), tmp_path / "whole", unbroken := Recorder(), steps=30)
    assert jobs
    assert recorder.steps == unbroken.steps
    assert_identical(exported(tmp_path / "chain"), exported(tmp_path / "whole"))


def test_a_time_budget_anneals_and_finishes_across_a_pause(tmp_path):
    settings = {"time_budget": 4, "lr": 1.0, "warmup": 0.1}
    fit(Toy(step_seconds=0.02), tmp_path, recorder := Recorder(), StopAt(25), **settings)
    result = fit(Toy(step_seconds=0.02), tmp_path, recorder, **settings).result
    rates = [metrics["lr"] for metrics in recorder.steps]
    falling = rates[rates.index(max(rates)) :]
    assert (result.status, result.stop_reason, result.dropped) == ("finished", "time_budget", [])
    assert falling == sorted(falling, reverse=True)
    assert rates[0] < 0.5 < max(rates)
    assert rates[-1] < 0.2
    assert fit(Toy(step_seconds=0.02), tmp_path, **settings).result == result


def test_an_evaluation_that_cannot_finish_is_dropped_and_reported(tmp_path, capsys):
    result = fit(Toy(step_seconds=0.01, eval_seconds=1000), tmp_path, steps=10**6, time_limit=3).result
    assert (result.stop_reason, result.dropped, result.model_step) == ("time_limit", ["evaluation"], result.step)
    assert not any(name.startswith("eval/") for row in [result.metrics, *rows_of(tmp_path)] for name in row)
    assert "Dropped for lack of time: the evaluation" in capsys.readouterr().err


def test_an_export_that_cannot_finish_leaves_the_checkpoint_for_the_next_job(tmp_path):
    class SlowExport(Toy):
        def export(self, model, path):
            time.sleep(1000)

    result = fit(SlowExport(), tmp_path, steps=3, time_limit=2).result
    assert (result.status, result.dropped) == ("paused", ["evaluation", "export"])
    assert not (tmp_path / "model").exists()
    assert fit(Toy(), tmp_path, recorder := Recorder(), steps=3).result.status == "finished"
    assert not recorder.steps


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (Toy(), {"time_limit": 0.1}),
        (Toy(step_seconds=1000), {"time_limit": 1.5}),
        (Toy(fault="sleep", fault_in="data"), {"time_limit": 1}),
        (Toy(), {"time_budget": 0.1}),
    ],
)
def test_a_limit_too_short_for_a_step_says_so(tmp_path, recipe, settings):
    with pytest.raises(UsageError, match="too short for a single step"):
        fit(recipe, tmp_path, **settings)


@pytest.mark.parametrize("source", ["variable", "squeue"])
def test_the_deadline_comes_from_slurm(tmp_path, monkeypatch, source):
    if source == "variable":
        monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 4))
    else:
        (tmp_path / "squeue").write_text("#!/bin/sh\necho 0:04\n")
        (tmp_path / "squeue").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert fit(Toy(), tmp_path / "run", steps=10**9, time_limit="1h").result.stop_reason == "time_limit"


@pytest.mark.parametrize(
    ("every", "steps"), [(3, [3, 6, 9, 10]), ("1epoch", [4, 8, 10]), ("0.5epoch", [2, 4, 6, 8, 10]), ("never", [10])]
)
def test_intervals(tmp_path, every, steps):
    fit(Toy(), tmp_path, recorder := Recorder(), epochs=2.5, batch_size=13, eval_every=every)
    assert [step for step, _ in recorder.evaluations] == steps


def test_a_last_evaluation_that_outlasts_the_budget_is_kept_and_owned_up_to(tmp_path, capsys):
    class SlowsDown(Toy):
        def summarize(self, metrics):
            time.sleep(2 * (progress().step > 1))
            return {}

    result = fit(SlowsDown(), tmp_path, time_budget=2, batch_size=4).result
    assert result.status == "finished" and not result.dropped
    assert "past its time budget" in capsys.readouterr().err


def test_a_slow_first_evaluation_batch_does_not_eat_the_budget(tmp_path):
    class WarmsUp(Toy):
        warm = False

        def loss(self, model, batch):
            if not model.training and not self.warm:
                time.sleep(1.1)
                self.warm = True
            return super().loss(model, batch)

    result = fit(WarmsUp(eval_size=400), tmp_path, time_budget=6, batch_size=4).result
    assert result.step > 100
    assert result.metrics["eval/count"] == 400


def test_hogwild_workers_anneal_together(tmp_path):
    fit(Toy(step_seconds=0.1), tmp_path, recorder := Recorder(), time_budget=4, lr=1.0, hogwild={"workers": 3})
    rates = [metrics["lr"] for metrics in recorder.steps]
    assert 0.4 < sum(rates) / len(rates) < 0.65
