"""`acctrain sweep`, in this process."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from harness import assert_close, assert_identical, contents, exported, result_of, rows_of
from swept import Swept
from tiny_models import save_decoder, save_encoder, write_csv, write_jsonl
from toys import batches_of, plain_training

from acctrain.cli import main
from acctrain.job.job import Job

SWEPT = f"{Path(__file__).with_name('swept.py')}:Swept"
RATES = ["--try", "lr=1e-5,1e-4,3e-2,1e-3,3e-3"]


def sweep(folder, *words, recipe=SWEPT):
    return main(["sweep", recipe, f"--output-dir={folder}", "--max-restarts=0", *map(str, words)])


def record_of(folder):
    return json.loads((folder / "sweep.json").read_text())


def statuses(folder):
    return [trial["status"] for trial in record_of(folder)["trials"]]


def at_each_update(monkeypatch, act):
    train = Job.train

    def acting(job, decision):
        act(job)
        return train(job, decision)

    monkeypatch.setattr(Job, "train", acting)


def test_the_winner_is_the_model_of_a_plain_loop_and_the_data_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setenv("SWEPT_LOG", str(log := tmp_path / "log"))
    run = tmp_path / "run"
    assert sweep(run, *RATES, "--steps=40", "--schedule=constant", "--log-every=1") == 0
    assert log.read_text().count("read") == 1
    record = record_of(run)
    assert [trial["step"] for trial in record["trials"]] == [5, 5, 40, 10, 20]
    assert statuses(run) == ["dropped", "dropped", "won", "dropped", "dropped"]
    assert record["best"]["settings"] == {"lr": 0.03}
    assert record["best"]["metrics"] == result_of(run)["metrics"]
    assert [row["step"] for row in rows_of(run)] == list(range(1, 41))
    assert_close(exported(run), plain_training(Swept(), batches_of(400, 32, 40), lr=0.03))


def test_rates_get_equal_steps_models_equal_time_and_the_winner_is_annealed(tmp_path):
    tried = ["--try", "lr=1e-2,1e-4", "--try", "recipe.step-seconds=0.01,0.04"]
    assert sweep(tmp_path, *tried, "--time-budget=6", "--log-every=1") == 0
    record = record_of(tmp_path)
    quick, slow, quick_too, slow_too = (trial["scores"][0] for trial in record["trials"])
    assert quick["step"] == quick_too["step"] > slow["step"] == slow_too["step"]
    assert min(quick["seconds"], slow["seconds"]) >= record["rungs"][0]["seconds"] - 1e-3
    assert record["best"]["settings"]["lr"] == 0.01
    assert result_of(tmp_path)["stop_reason"] == "time_budget"
    assert rows_of(tmp_path)[-1]["lr"] < 0.002


@pytest.mark.parametrize("how", ["signal", "stop_file"])
def test_a_sweep_that_is_paused_again_and_again_ends_as_an_unbroken_one(tmp_path, monkeypatch, how):
    words = [*RATES, "--steps=24", "--recipe.dropout=0.2"]
    whole = tmp_path / "whole"
    assert sweep(whole, *words) == 0
    run = tmp_path / "run"

    def interrupt(job):
        if job.progress.step % 5 == 2:
            os.kill(os.getpid(), signal.SIGTERM) if how == "signal" else main(["stop", str(run)])

    at_each_update(monkeypatch, interrupt)
    reasons = []
    while "completed" not in reasons:
        assert len(reasons) < 20
        assert sweep(run, *words) == 0
        reasons.append(result_of(run)["stop_reason"])
        assert main(["status", str(run)]) == main(["report", str(run)]) == 0
    assert set(reasons[:-1]) == {how} and len(reasons) > 8
    assert_identical(exported(run), exported(whole))
    assert statuses(run) == statuses(whole)


@pytest.mark.parametrize(
    ("trouble", "failure"), [("nan", "diverged"), ("oom", "ran out of memory"), ("too-large", "ran out of memory")]
)
def test_a_candidate_that_fails_is_dropped(tmp_path, trouble, failure):
    assert sweep(tmp_path, "--try", f"recipe.trouble={trouble},none", "--steps=40") == 0
    assert [trial["failure"] for trial in record_of(tmp_path)["trials"]] == [failure, None]
    assert result_of(tmp_path)["step"] == 40


def test_a_candidate_that_is_refused_is_dropped_once_another_has_trained(tmp_path):
    assert sweep(tmp_path / "first", "--try", "recipe.trouble=unloadable,none") == 2
    assert sweep(tmp_path / "second", "--try", "recipe.trouble=none,unloadable") == 0
    assert statuses(tmp_path / "second") == ["won", "failed"]


def test_a_mistyped_metric_can_be_corrected_but_not_changed_later(tmp_path, capsys):
    assert sweep(tmp_path, *RATES, "--best-metric=max:eval/acuracy") == 2
    assert "eval/accuracy" in capsys.readouterr().err
    assert sweep(tmp_path, *RATES, "--best-metric=max:eval/accuracy") == 0
    assert sweep(tmp_path, *RATES, "--best-metric=min:eval/loss") == 2


def test_a_winner_that_diverges_makes_way_for_the_next_best(tmp_path):
    run = tmp_path / "run"
    assert sweep(run, "--try", "recipe.trouble=nan-late,none", "--steps=40") == 0
    assert statuses(run) == ["failed", "won"]
    assert result_of(run / "previous-1")["stop_reason"] == "non_finite"
    assert main(["train", SWEPT, f"--output-dir={tmp_path / 'alone'}", "--steps=40"]) == 0
    assert_identical(exported(run), exported(tmp_path / "alone"))


def test_a_sweep_fails_when_all_its_candidates_do_and_tries_them_again(tmp_path, capsys):
    for _ in range(2):
        assert sweep(tmp_path, "--try", "recipe.trouble=nan,oom", "--steps=40") == 1
        told = capsys.readouterr().err
        assert "Every candidate has failed" in told and "Rung 1: trial 2" in told
        assert result_of(tmp_path)["status"] == "failed"


def test_a_winner_that_diverges_after_the_trials_were_deleted_gives_one_clear_error(tmp_path, monkeypatch, capsys):
    at_each_update(monkeypatch, lambda job: job.progress.step == 22 and shutil.rmtree(tmp_path / "trials"))
    assert sweep(tmp_path, "--try", "recipe.trouble=nan-late,none", "--steps=40") == 1
    assert "has lost its checkpoint" in capsys.readouterr().err.splitlines()[-1]


def test_a_budget_that_is_too_short_decides_nothing(tmp_path, capsys):
    assert sweep(tmp_path, *RATES, "--time-budget=0.01") == 2
    assert "time_budget is too short" in capsys.readouterr().err
    assert sweep(tmp_path, *RATES, "--time-budget=5m", "--steps=40") == 0
    assert statuses(tmp_path) == ["dropped", "dropped", "won", "dropped", "dropped"]


def test_a_damaged_record_is_named(tmp_path, capsys):
    assert sweep(tmp_path, *RATES) == 0
    whole = record_of(tmp_path)
    for damage in ({"winner": 99}, {"metric": "max:eval/other"}, {"trials": 3}, {"sweep_format": 2}):
        (tmp_path / "sweep.json").write_text(json.dumps(whole | damage))
        assert main(["status", str(tmp_path)]) == sweep(tmp_path, *RATES) == 2, damage
        assert "sweep.json" in capsys.readouterr().err.splitlines()[-1], damage


def test_a_failed_leg_is_charged_once_and_its_error_keeps_no_secret(tmp_path, monkeypatch):
    def fail(job):
        time.sleep(1)
        job.monitor.saved("")  # This writes the journal, as two seconds of training would.
        raise ValueError("Cannot reach https://user:hunter2pass@example.invalid/data")

    words = ["--try", "lr=0.1,0.01", "--steps=8"]
    with monkeypatch.context() as patch:
        at_each_update(patch, lambda job: job.progress.step == 2 and fail(job))
        with pytest.raises(ValueError, match="Cannot reach"):
            sweep(tmp_path, *words)
    assert not any(b"hunter2pass" in data for data, _ in contents(tmp_path).values())
    charged, start = record_of(tmp_path)["elapsed"], time.monotonic()
    assert sweep(tmp_path, *words) == 0
    assert record_of(tmp_path)["elapsed"] < charged + time.monotonic() - start + 0.5


def test_an_error_in_the_recipe_is_not_blamed_on_a_candidate(tmp_path):
    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            sweep(tmp_path, "--try", "recipe.trouble=bug,none", "--steps=40")
        assert statuses(tmp_path) == ["competing", "competing"]


@pytest.mark.parametrize(("larger", "models"), [("large", ["won"]), ("missing", ["failed"])])
def test_without_try_the_largest_model_that_fits_is_trained_to_its_end(tmp_path, larger, models):
    words = [f"--recipe.larger={larger}", "--lr=0.01", "--steps=40", "--time-budget=5m"]
    assert sweep(tmp_path, *words) == 0
    trials = record_of(tmp_path)["trials"]
    own = [{"lr": 0.01}, {"lr": 0.03}, {"lr": 0.0033}, {"recipe.model": larger}]
    assert [trial["settings"] for trial in trials] == own
    assert statuses(tmp_path)[3:] == models
    assert result_of(tmp_path)["step"] == 40 and exported(tmp_path)
    assert sweep(tmp_path, *words) == 0


@pytest.mark.parametrize(("other", "steps"), [(0.029, 60), (1e-6, 30)])
def test_spare_time_finishes_a_rival_that_is_within_the_noise(tmp_path, other, steps):
    assert sweep(tmp_path, "--try", f"lr=0.03,{other}", "--steps=60", "--time-budget=5m") == 0
    record = record_of(tmp_path)
    assert sorted(trial["step"] for trial in record["trials"]) == [steps, 60]
    assert result_of(tmp_path)["metrics"]["eval/loss"] == min(one["metrics"]["eval/loss"] for one in record["trials"])


def test_a_model_that_the_user_names_is_kept(tmp_path):
    assert sweep(tmp_path, "--recipe.larger=large", "--recipe.model=small", "--steps=8", "--time-budget=5m") == 0
    assert len(statuses(tmp_path)) == 3


def test_a_finished_sweep_stays_as_it_is_unless_it_gets_more_time(tmp_path, capsys):
    words = ["--try", "lr=0.01,0.001", "--recipe.step-seconds=0.01"]
    assert sweep(tmp_path, *words, "--time-budget=3") == 0
    before, step = contents(tmp_path), result_of(tmp_path)["step"]
    assert sweep(tmp_path, *words, "--time-budget=3") == sweep(tmp_path, *words) == 0
    assert "already finished" in capsys.readouterr().err
    assert contents(tmp_path) == before
    assert sweep(tmp_path, *words, "--time-budget=6") == 0
    assert record_of(tmp_path)["best"]["step"] == result_of(tmp_path)["step"] > step


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--try", "lr"], "has no values"),
        (["--try", "rl=1,2"], "setting"),
        (["--try", "lr=fast,1"], "lr cannot be 'fast'"),
        (["--try", "time-budget=1m,2m"], "cannot be tried"),
        (["--try", "recipe.widht=1,2"], "recipe.width"),
        (["--try", "recipe.model=small,missing"], "no such model"),
        (["--try", "seed=1,2,3,4,5,6,7,8,9", "--try", "steps=1,2,3,4,5,6,7,8"], "72 combinations"),
        (["--recipe.eval-size=0"], "evaluation data"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_training(tmp_path, capsys, words, message):
    assert sweep(tmp_path, *words) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_sweeps_runs_and_the_user_s_files_do_not_replace_each_other(tmp_path, monkeypatch, capsys):
    assert main(["train", SWEPT, f"--output-dir={tmp_path / 'run'}", "--steps=2"]) == 0
    for name, file in (("own", "sweep.json"), ("other", "trials/notes.txt")):
        (tmp_path / name / file).parent.mkdir(parents=True)
        (tmp_path / name / file).write_text("{}")
    at_each_update(monkeypatch, lambda job: job.folder.path.name == "2" and os.kill(os.getpid(), signal.SIGTERM))
    paused = tmp_path / "paused"
    assert sweep(paused, *RATES) == 0
    monkeypatch.undo()
    before = contents(tmp_path)
    for folder, message in (("run", "is no sweep"), ("own", "its sweep.json"), ("other", "its trials")):
        assert sweep(tmp_path / folder, *RATES) == 2
        assert message in capsys.readouterr().err
    assert sweep(paused, *RATES, "--recipe.eval-size=50") == 2
    assert sweep(paused, "--try", "lr=1,2") == main(["train", SWEPT, f"--output-dir={paused}"]) == 2
    assert contents(tmp_path) == before
    assert sweep(paused, "--try", "lr=0.1,0.2", "--resume=false") == 0
    assert len(statuses(paused)) == 2 and len(statuses(paused / "previous-1")) == 5
    assert (paused / "previous-1/trials/1").is_dir()


@pytest.mark.parametrize(("rates", "verdict"), [("0.03,0.029", "within the noise"), ("0.03,1e-6", "more than the")])
def test_status_and_report_say_whether_the_lead_may_be_chance(tmp_path, capsys, rates, verdict):
    assert sweep(tmp_path, "--try", f"lr={rates}", "--try", "recipe.trouble=<b>", "--steps=60") == 0
    capsys.readouterr()
    assert main(["status", str(tmp_path)]) == main(["report", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text()
    assert verdict in capsys.readouterr().out and verdict in page
    assert "trouble=&lt;b&gt;" in page and "trouble=<b>" not in page


def test_a_sweep_in_a_bucket_goes_on_from_another_machine(tmp_path, store, monkeypatch, capsys):
    words = ["--try", "lr=1e-4,3e-2,1e-3", "--steps=16", "--log-every=1"]
    whole = tmp_path / "whole"
    assert sweep(whole, *words) == 0
    at_each_update(monkeypatch, lambda job: job.progress.step in (6, 11) and os.kill(os.getpid(), signal.SIGTERM))
    for status in ("paused", "paused", "paused", "finished"):
        monkeypatch.setenv("XDG_CACHE_HOME", store.machine()["XDG_CACHE_HOME"])
        assert sweep(store.url, *words) == 0
        capsys.readouterr()
        assert main(["status", store.url]) == 0
        assert capsys.readouterr().out.split()[1] == status
    run = store.copy()
    assert_identical(exported(run), exported(whole))
    assert record_of(run)["best"]["metrics"] == record_of(whole)["best"]["metrics"]
    assert [row["step"] for row in rows_of(run)] == list(range(1, 17))


def test_a_built_in_recipe_s_winner_is_the_run_that_train_gives_and_takes_every_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    file = write_csv(Path("rows.csv"), [("text", "label"), *((f"{'ab'[n % 2]} {n}", "xy"[n % 2]) for n in range(80))])
    words = [f"--recipe.model={save_encoder(Path('base'), dropout=0.1)}", f"--recipe.train={file}", "--steps=24"]
    assert main(["sweep", "text-classification", "--max-restarts=0", "--try=lr=1e-6,3e-3", *words]) == 0
    run = Path("runs/text-classification-sweep")
    assert main(["train", "text-classification", "--lr=3e-3", *words]) == 0
    assert_identical(exported(run), exported(Path("runs/text-classification")))
    assert result_of(run)["baseline"] == result_of(Path("runs/text-classification"))["baseline"] != {}
    assert main(["predict", str(run), file, "--output=out.csv"]) == main(["export", str(run), "--output=copy"]) == 0
    capsys.readouterr()
    assert main(["evaluate", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() <= record_of(run)["best"]["metrics"].items()
    assert main(["export", str(run / "trials/1")]) == 0


def test_candidates_whose_scores_mean_different_things_are_refused(tmp_path, monkeypatch, capsys):
    from transformers import AutoTokenizer

    monkeypatch.setenv("HF_HOME", str(tmp_path))
    file = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"{n}+1", "response": f"{n + 1}"} for n in range(40)])
    one, other = save_decoder(tmp_path / "one"), save_decoder(tmp_path / "other")
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens(["+1"])
    tokenizer.save_pretrained(other)
    for tried, cause in ((f"model={one},{other}", "vocabulary"), ("eval_fraction=0.1,0.5", "evaluation data")):
        words = [f"--recipe.train={file}", f"--recipe.model={one}", f"--try=recipe.{tried}"]
        assert sweep(tmp_path / "run", *words, recipe="causal-lm") == 2
        assert f"differ in their {cause}" in capsys.readouterr().err
