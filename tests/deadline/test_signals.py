"""Signals and kills, through the launchers, which each treat them differently."""

import os
import signal

import pytest
from harness import TOY, TRAIN, Job, assert_identical, exported, flags, launcher, on_ranks, result_of, rows_of
from toys import Toy, fit, rank

from acctrain import Callback

SETTINGS = {
    "steps": 60,
    "batch_size": 8,
    "ema_decay": 0.9,
    "log_every": 1,
    "eval_every": 7,
    "best_metric": "min:eval/loss",
}


class Signal(Callback):
    def __init__(self, event):
        setattr(self, event, lambda *_: rank() == 1 and os.kill(os.getpid(), signal.SIGTERM))


def signalled_inside(folder):
    fit(Toy(dropout=0.2), folder / "unbroken", **SETTINGS)
    cases = {
        f"{name} in {place} on {number}": (
            Toy(dropout=0.2, fault=name, fault_in=place, fault_rank=number, eval_seconds=0.1),
            [],
            {},
        )
        for name, place, number in [
            ("SIGTERM", "step", 1),
            ("SIGINT", "step", 0),
            ("SIGUSR1", "step", 1),
            ("SIGTERM", "eval", 1),
            ("SIGUSR1", "eval", 0),
            ("SIGTERM", "data", 1),
        ]
    }
    cases["around a save"] = Toy(dropout=0.2), [Signal("on_save")], {"save_every": 3}
    results = {}
    for name, (recipe, callbacks, extra) in cases.items():
        results[name] = fit(recipe, folder / name, *callbacks, **SETTINGS, **extra).result
        fit(Toy(dropout=0.2), folder / name, **SETTINGS)
    return results


def test_a_signal_to_one_rank_pauses_all_on_one_step(tmp_path):
    first, second = on_ranks(2, signalled_inside, tmp_path)
    for name, result in first.items():
        assert (result.status, result.stop_reason, result.step) == ("paused", "signal", second[name].step), name
        assert_identical(exported(tmp_path / name), exported(tmp_path / "unbroken"))
    assert first["SIGTERM in step on 1"].step == 5


FAULTS = {
    "SIGTERM to the one-process launcher": ("accelerate-one", lambda job: job.process.terminate()),
    "Ctrl-C to the one-process launcher": ("accelerate-one", lambda job: os.killpg(job.process.pid, signal.SIGINT)),
    "the one-process launcher killed": ("accelerate-one", lambda job: job.process.kill()),
    "Ctrl-C to accelerate": ("accelerate", lambda job: os.killpg(job.process.pid, signal.SIGINT)),
    "accelerate killed": ("accelerate", lambda job: job.process.kill()),
    "SIGTERM to torchrun": ("torchrun", lambda job: job.process.terminate()),
    "a rank killed": ("torchrun", lambda job: job.rank(1).kill()),
}


def finish(folders):
    for folder in folders:
        fit(Toy(dropout=0.2), folder, **SETTINGS)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.timeout(600)
def test_whatever_hits_the_launcher_the_run_resumes_bit_for_bit(tmp_path, processes):
    faults = {name: fault for name, fault in FAULTS.items() if (fault[0] == "accelerate-one") == (processes == 1)}
    for name, (how, strike) in faults.items():
        folder = tmp_path / name
        extra = flags(output_dir=folder, recipe__dropout=0.2, recipe__step_seconds=0.1, loader_workers=1, save_every=4)
        with Job(*launcher(how), TRAIN, TOY, *flags(**SETTINGS), *extra) as job:
            job.until(lambda folder=folder: len(rows_of(folder)) > 5 and list(folder.glob("checkpoints/step-*")))
            strike(job)
            assert not job.wait().survivors(20), name
            result = result_of(folder)
            if name == "a rank killed":
                assert result["status"] == "failed"
                continue
            assert (result["status"], result["stop_reason"]) == ("paused", "signal"), job.output
            assert (folder / f"checkpoints/step-{rows_of(folder)[-1]['step']:08d}").exists()

    folders = [tmp_path / name for name in (*faults, "unbroken")]
    on_ranks(processes, finish, folders)
    for folder in folders:
        assert_identical(exported(folder), exported(tmp_path / "unbroken"))
        assert [row["step"] for row in rows_of(folder)] == list(range(1, 61))


def test_a_step_that_would_outlast_the_launcher_s_patience_is_given_up(tmp_path):
    settings = flags(output_dir=tmp_path, steps=9, log_every=1, recipe__fault="sleep", recipe__fault_after=4)
    with Job(*launcher("accelerate-one"), TRAIN, TOY, *settings) as job:
        job.until(lambda: len(rows_of(tmp_path)) == 3).process.terminate()
        assert not job.wait().survivors(20)  # accelerate 1.15 exits before its worker
    assert (result_of(tmp_path)["stop_reason"], result_of(tmp_path)["step"]) == ("signal", 3)
    assert (tmp_path / "checkpoints/step-00000003").exists()
