"""Settings from flags and files, bad input, and the commands around a run."""

import json
import os
import re
import time
from dataclasses import dataclass
from typing import ClassVar

import pytest
import yaml
from harness import ROOT, TOY, TRAIN, assert_identical, contents, exported, launcher, result_of, rows_of, run
from torch.nn import functional as F
from toys import StopAt, Toy, fit

from acctrain import Callback, Data, Mean, UsageError
from acctrain.cli import main


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_flags_beat_the_file_wherever_they_stand_and_the_file_beats_the_recipe(tmp_path):
    text = "lr: 3e-4\nbatch-size: 500\nsteps: 7\ntime_limit: 12:00:00\nrecipe:\n  width: 9\n  dropout: 0.3\n"
    (tmp_path / "settings.yaml").write_text(text)
    assert main(["train", "--batch_size", "700", "--config", "settings.yaml", "--recipe.width=5", "--epochs", "1"]) == 0
    settings = yaml.safe_load((tmp_path / "runs/digits/config.yaml").read_text())
    expected = {"lr": 3e-4, "batch_size": 700, "epochs": 1, "steps": None, "warmup": 0.05, "time_limit": 43200}
    assert {name: settings[name] for name in expected} == expected
    assert settings["recipe"] == {"class": "digits", "width": 5, "dropout": 0.3}


def test_config_yaml_repeats_the_run(tmp_path):
    assert main(["train", TOY, "--recipe.dropout", "0.5", "--steps", "5", "--seed", "3"]) == 0
    assert main(["train", "--config", "runs/toy/config.yaml", "--output-dir", "again"]) == 0
    assert_identical(exported(tmp_path / "again"), exported(tmp_path / "runs/toy"))


class WrongShape(Toy):
    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


class Detached(Toy):
    def loss(self, model, batch):
        return super().loss(model, batch)["loss"].detach()


MISTAKES = {
    "a misspelt flag": ([TOY, "--bacth-size", "3"], "Did you mean '--batch-size'"),
    "a misspelt key": ([TOY, "--config", "typo.yaml"], "Did you mean 'epochs'"),
    "a key set twice": ([TOY, "--config", "twice.yaml"], "'lr' is set twice"),
    "a misspelt field": ([TOY, "--recipe.widht", "3"], "Did you mean 'recipe.width'"),
    "a bad duration": ([TOY, "--time-limit", "2 fortnights"], "such as 90s"),
    "a bad number": ([TOY, "--steps", "many"], "steps cannot be 'many'"),
    "a flag without its value": ([TOY, "--steps"], "takes a number"),
    "a warm-up in steps": ([TOY, "--warmup", "100"], "fraction of the run"),
    "a metric without a direction": ([TOY, "--best-metric", "eval/loss"], "max:eval/accuracy"),
    "patience alone": ([TOY, "--patience", "2"], "Add best_metric"),
    "an unknown tracker": ([TOY, "--log-with", "tensorbord"], "Did you mean 'tensorboard'"),
    "an unknown recipe": (["digit"], "Give one of causal-lm, digits"),
    "a missing recipe file": (["absent.py"], "no file .*absent.py. Check the path"),
    "a missing config": (["--config", "absent.yaml"], "absent.yaml"),
    "a missing field": ([f"{ROOT}/recipes/regression.py"], "needs --recipe.path"),
    "a missing file": ([f"{ROOT}/recipes/regression.py", "--recipe.path", "absent.csv"], "absent.csv"),
    "an empty dataset": ([TOY, "--recipe.size", "0"], "dataset is empty"),
    "a loss of the wrong shape": ([f"{__file__}:WrongShape"], "where a scalar is needed"),
    "a detached loss": ([f"{__file__}:Detached"], "does not depend on the model"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_one_line_that_says_what_to_do(tmp_path, capsys, name):
    (tmp_path / "typo.yaml").write_text("epoch: 3\n")
    (tmp_path / "twice.yaml").write_text("lr: 1\nlr: 2\n")
    words, advice = MISTAKES[name]
    assert main(["train", *words]) == 2
    assert re.fullmatch(f"error: .*{advice}.*", capsys.readouterr().err.splitlines()[-1])


@pytest.mark.parametrize("name", ["a misspelt flag", "a missing file", "a loss of the wrong shape"])
def test_several_ranks_report_a_mistake_once(tmp_path, name):
    words, advice = MISTAKES[name]
    output = run(*launcher("torchrun"), TRAIN, *words, cwd=tmp_path, ok=False).stdout
    assert len([line for line in output.splitlines() if advice in line]) == 1
    assert "acctrain/" not in output.replace(str(ROOT), "")


def test_help_shows_the_recipe_s_fields_and_its_own_defaults(capsys):
    with pytest.raises(SystemExit):
        main(["train", "digits", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--recipe.width X Units in each of the two hidden layers. (default: 256)" in text
    assert "over all processes. (default: 64)" in text


def test_the_recipe_to_copy_learns(tmp_path):
    rows = [f"{a},{b},{300 * a - 20 * b + 5000}" for a in range(20) for b in range(10)]
    (tmp_path / "houses.csv").write_text("\n".join(["rooms,age,price", *rows]))
    assert main(["train", f"{ROOT}/recipes/regression.py", "--recipe.path", "houses.csv"]) == 0
    assert result_of(tmp_path / "runs/regression")["metrics"]["eval/mae"] < 100


@dataclass
class PerToken(Toy):
    stated: bool = False

    def build_data(self):
        return Data(
            [(features.expand(index % 7 + 1, 5), label) for features, label, index in super().build_data().train],
            collate=list,
        )

    def loss(self, model, batch):
        total = sum(F.cross_entropy(model(rows), label.expand(len(rows)), reduction="sum") for rows, label in batch)
        tokens = sum(len(rows) for rows, _ in batch)
        return Mean(total, tokens) if self.stated else total / tokens


@pytest.mark.parametrize("stated", [False, True])
def test_check_warns_of_a_token_mean_passed_as_a_bare_scalar(tmp_path, capsys, stated):
    assert main(["check", f"{__file__}:PerToken", f"--recipe.stated={stated}", "--recipe.dropout=0.5", "--json"]) == 0
    output = capsys.readouterr()
    facts = json.loads(output.out)
    assert (facts["train_examples"], facts["eval_examples"], facts["steps"]) == (50, 0, 2)
    assert ("how a batch is split" in output.err) == bool(facts["warnings"]) == (not stated)
    assert not list(tmp_path.iterdir())


def test_export_writes_the_newest_checkpoint_of_a_run_without_a_model(tmp_path):
    fit(Toy(width=4), tmp_path / "paused", StopAt(4), steps=9, ema_decay=0.5)
    (tmp_path / "paused/model").rename(tmp_path / "model")
    assert main(["export", "paused"]) == 0
    assert_identical(exported(tmp_path / "paused"), exported(tmp_path))


def test_status_of_a_paused_run_and_of_no_run(tmp_path, capsys):
    fit(Toy(), "run", StopAt(4), steps=8)
    assert main(["status", "run"]) == main(["stop", "run"]) == 0
    assert re.search(r"paused \(requested\).*4 \(50%\).*eval/loss.*step-00000004", capsys.readouterr().out, re.DOTALL)
    assert not (tmp_path / "run/STOP").exists()
    assert main(["status", "absent"]) == 2


def test_tensorboard_continues_across_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class Extra(Callback):
        def on_step(self, trainer, metrics):
            trainer.log({"mine": trainer.step})

    for callbacks in ([StopAt(3)], []):
        fit(Toy(), tmp_path, Extra(), *callbacks, steps=6, log_every=1, log_with="tensorboard")
    events = EventAccumulator(str(tmp_path / "trackers/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(
        [row["train/loss"] for row in rows_of(tmp_path)]
    )
    assert (
        [row["mine"] for row in rows_of(tmp_path)]
        == [event.value for event in events.Scalars("mine")]
        == [1, 2, 3, 4, 5, 6]
    )


def test_a_missing_extra_names_the_command_that_installs_it():
    from acctrain.errors import require

    with pytest.raises(UsageError, match=re.escape('pip install ".[lora]"')):
        require("no_such_package", "lora")


class Capped(Toy):
    defaults: ClassVar = {"micro_batch_size": 2, "ema_decay": 0.5, "steps": 3}


def test_a_cancelled_default_stays_cancelled_when_the_run_is_repeated(tmp_path):
    assert main(["train", f"{__file__}:Capped", "--ema-decay", "unset", "--micro-batch-size", "unset"]) == 0
    assert main(["train", "--config", "runs/capped/config.yaml", "--output-dir", "again"]) == 0
    fit(Toy(), "plain", steps=3)
    assert_identical(exported(tmp_path / "runs/capped"), exported(tmp_path / "plain"))
    assert_identical(exported(tmp_path / "again"), exported(tmp_path / "plain"))


@dataclass
class SlowExport(Toy):
    def export(self, model, path):
        time.sleep(float(os.environ.get("EXPORT_SECONDS", 0)))
        super().export(model, path)


def test_an_export_is_no_longer_listed_as_dropped(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("EXPORT_SECONDS", "1000")
        assert fit(SlowExport(), "run", steps=3, time_limit=3).result.dropped == ["evaluation", "export"]
    assert main(["export", "run"]) == 0
    assert (result_of(tmp_path / "run")["dropped"], result_of(tmp_path / "run")["model_step"]) == (["evaluation"], 3)


def test_evaluate_scores_the_exported_weights_and_changes_nothing(tmp_path, capsys):
    result = fit(Toy(), "run", steps=9, lr=0.5, ema_decay=0.5, eval_every=2, best_metric="min:eval/loss").result
    before, _ = contents(tmp_path), capsys.readouterr()
    assert main(["evaluate", "run", "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out) == {name: value for name, value in result.metrics.items() if name.startswith("eval/")}
    assert (output.err, contents(tmp_path)) == ("", before)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["rnu"], "not a run folder"),
        (["run"], "no evaluation data"),
        (["run", "new.csv"], "Toy builds its own data"),
        (["run", "--recipe.encoding", "cp1252"], "how to read FILE"),
    ],
)
def test_evaluate_refuses_what_it_cannot_score(capsys, words, advice):
    fit(Toy(eval_size=0), "run", steps=1)
    assert main(["evaluate", *words]) == 2
    assert advice in capsys.readouterr().err.splitlines()[-1]
