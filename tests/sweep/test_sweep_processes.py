"""`acctrain sweep` as a real command: several processes, kills, signals and the time limit."""

import os
import signal
from contextlib import suppress

import psutil
import pytest
from harness import BIN, Job, assert_close, exported, launcher, result_of, run
from swept import Swept
from test_sweep import SWEPT, record_of, statuses
from toys import batches_of, plain_training


def command(folder, *words):
    return [BIN / "acctrain", "sweep", SWEPT, f"--output-dir={folder}", *words]


def test_two_processes_outlive_every_kind_of_bad_candidate(tmp_path):
    words = ["--try=recipe.trouble=nan,oom,killed,none", "--steps=80", "--lr=0.01", "--schedule=constant"]
    run(*command(tmp_path, *words, "--processes=2"))
    failures = [trial["failure"] for trial in record_of(tmp_path)["trials"]]
    assert failures == ["diverged", "ran out of memory", "was killed 2 times, most likely for lack of memory", None]
    assert_close(exported(tmp_path), plain_training(Swept(), batches_of(400, 32, 80), lr=0.01))


@pytest.mark.long
def test_a_signal_pauses_a_sweep_and_its_budget_covers_every_job(tmp_path):
    folder = tmp_path / "run"
    words = command(folder, "--try=lr=1e-2,1e-5,1e-3", "--recipe.step-seconds=0.02", "--time-budget=20")
    with Job(*words, env={"SWEPT_LOG": str(tmp_path / "log")}) as job:
        job.until(lambda: "Rung 1: trial 2" in job.output)
        job.process.send_signal(signal.SIGTERM)
        assert job.wait().code == 0 and not job.survivors(), job.output
    assert (tmp_path / "log").read_text().split() == ["import", "read"]
    assert result_of(folder)["stop_reason"] == "signal"
    with Job(*words) as last:
        assert last.wait().code == 0, last.output
    assert statuses(folder)[0] == "won"
    assert job.seconds + last.seconds - 5 < record_of(folder)["elapsed"] < 20


@pytest.mark.long
def test_a_killed_process_costs_one_candidate_and_an_error_in_the_recipe_is_not_repeated(tmp_path):
    run(*command(tmp_path / "killed", "--try=recipe.trouble=killed,none", "--steps=40"))
    assert statuses(tmp_path / "killed") == ["failed", "won"]
    output = run(*command(tmp_path / "bug", "--try=recipe.trouble=bug,none", "--steps=40"), ok=False).stdout
    assert output.count("ZeroDivisionError: the recipe's own error") == 1 and "Restart" not in output


@pytest.mark.long
def test_a_winner_whose_worker_is_killed_still_uses_its_budget_and_no_more(tmp_path):
    words = ["--try=lr=1e-2,1e-5,1e-3", "--recipe.step-seconds=0.05", "--time-budget=45", "--save-every=1s"]
    with Job(*command(tmp_path, *words)) as job:
        job.until(lambda: len(list(tmp_path.glob("checkpoints/step-*"))) > 1)
        os.kill(int((tmp_path / ".lock").read_text().split()[1]), signal.SIGKILL)
        assert job.wait().code == 0 and "Restart 1" in job.output, job.output
    assert 38 < job.seconds < 45 and result_of(tmp_path)["stop_reason"] == "time_budget"


@pytest.mark.long
def test_each_job_keeps_its_time_limit_and_a_kill_loses_no_trial(tmp_path):
    words = command(tmp_path, "--try=lr=1e-2,1e-5,1e-3", "--recipe.step-seconds=0.1", "--steps=120", "--time-limit=14")
    with Job(*words) as job:
        job.until(lambda: "Rung 1: trial 2" in job.output)
        for process in [job.process, *job.descendants()]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    jobs = 0
    while not jobs or result_of(tmp_path)["status"] == "paused":
        jobs += 1
        with Job(*words) as job:
            assert job.wait().code == 0 and job.seconds < 14 and jobs < 12, job.output
            assert "Rung 1: trial 1" not in job.output
    assert jobs > 1 and [trial["step"] for trial in record_of(tmp_path)["trials"]] == [120, 30, 60]


@pytest.mark.long
@pytest.mark.parametrize("how", ["torchrun", "fsdp"])
def test_a_launcher_s_processes_form_one_sweep(tmp_path, how):
    words = ["--try=recipe.trouble=nan,none", "--try=lr=1e-2,1e-4", "--steps=80", "--schedule=constant"]
    run(*launcher(how), "-m", "acctrain", *command(tmp_path, *words)[1:])
    assert statuses(tmp_path) == ["failed", "failed", "won", "dropped"]
    assert_close(exported(tmp_path), plain_training(Swept(), batches_of(400, 32, 80), lr=0.01))
