"""What a release promises to keep. Never take from these lists, and never edit or regenerate what is in stored/.

Each run folder there was paused by the commit that it is named after: 166c5db is 1.0, and c56e342 is 1.1. Beside it are
the weights with which that release finished it. A release gets lists of its own, so that the earlier calls stay tested.
"""

import dataclasses
import inspect
import json
import runpy
import shutil
import sys
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from harness import TRAIN, assert_close, assert_same_model, exported, launcher, result_of, rows_of, run
from safetensors.torch import load_file
from toys import Recorder, fit

import acctrain
from acctrain.cli import main
from acctrain.cli.parser import Parser
from acctrain.cli.recipes import load_recipe_class
from acctrain.data.order import derive, shuffled

STORED = Path(__file__).parent / "stored"
RELEASED = STORED / "166c5db"
RELEASED_1_1 = STORED / "c56e342"

SIGNATURES = {
    "Callback.on_eval": "self trainer metrics",
    "Callback.on_save": "self trainer path",
    "Callback.on_step": "self trainer metrics",
    "Data": "train * eval collate length packed max_tokens fingerprint",
    "Gather": "tensor",
    "HogwildConfig": "* workers lock",
    "Mean": "total count",
    "ParallelBranches": "modules * workers",
    "ParallelBranches.close": "self",
    "Recipe.build_data": "self",
    "Recipe.build_model": "self",
    "Recipe.build_optimizer": "self model config",
    "Recipe.checkpoints_frozen_weights": "self",
    "Recipe.describe": "self",
    "Recipe.export": "self model path",
    "Recipe.from_parts": "* model data loss",
    "Recipe.load_state_dict": "self state",
    "Recipe.loss": "self model batch",
    "Recipe.rollouts": "self model seed",
    "Recipe.state_dict": "self",
    "Recipe.summarize": "self metrics",
    "Result": "* status stop_reason step num_processes metrics elapsed model_step dropped message rank",
    "RunFailed": "message reason",
    "TrainConfig": "* output_dir seed epochs steps time_limit time_budget batch_size micro_batch_size lr weight_decay "
    "max_grad_norm schedule warmup ema_decay log_every eval_every save_every keep_checkpoints best_metric patience "
    "precision loader_workers log_with hang_timeout resume hogwild",
    "Trainer": "recipe config * callbacks accelerator",
    "Trainer.evaluate": "self",
    "Trainer.fit": "self",
    "Trainer.log": "self values",
    "Trainer.request_stop": "self reason",
    "Trainer.save_model": "self path",
    "launch": "recipe config * processes",
    "train": "recipe config",
}
FLAGS = {
    "train": "--config --processes",
    "check": "--config --json --processes",
    "predict": "-o --output --text-column --pair-column --prompt-column --messages-column --encoding "
    "--header --max-new-tokens",
    "status": "",
    "stop": "",
    "export": "--output",
    "report": "--output",
}
FIELDS = {
    "digits": "width dropout",
    "text-classification": "train eval eval_fraction model max_length encoding header text_column pair_column "
    "label_column merge_labels",
    "causal-lm": "train eval eval_fraction model max_length encoding header messages_column prompt_column "
    "response_column text_column lora_rank merge_lora activation_checkpointing",
}

SIGNATURES_1_1 = {
    "Callback.load_state_dict": "self state",
    "Callback.state_dict": "self",
    "Data": f"{SIGNATURES['Data']} weights drop_last",
    "Deadline": "accelerator time_limit * save_time",
    "Deadline.reached": "self",
    "Deadline.saving": "self",
    "DeadlineCallback": "time_limit * save_time",
    "Recipe.build_schedule": "self optimizer steps",
    "Recipe.build_weights": "self model",
    "Result": f"{SIGNATURES['Result']} reused ignored_settings",
    "TrainConfig": f"{SIGNATURES['TrainConfig']} ema_warmup max_restarts max_skipped_examples init_from "
    "trust_checkpoint check_data exact_resume background_saves",
    "Turn": "optimizer loss * every",
    "WholeBatch": "function",
    "progress": "",
}
ROLES_1_1 = "text pair prompt messages context system history tools tokens image anchor positive"
FLAGS_1_1 = {
    "check": "--sharded --memory",
    "evaluate": "--json --trust-checkpoint --encoding --recipe.encoding --header --recipe.header "
    + " ".join(
        f"--{role}-column --recipe.{role}-column --recipe.{role}_column"
        for role in f"{ROLES_1_1} label response tags spans negative chosen rejected".split()
    ),
    "predict": " ".join(f"--{role}-column" for role in ROLES_1_1.split()),
    "export": "--trust-checkpoint",
}
FIELDS_1_1 = {
    "text-classification": "task label_separator class_weights",
    "causal-lm": "context_column system_column history_column tools_column chat_template control_tokens frozen_dtype "
    "export_dtype",
    "token-classification": "train eval eval_fraction model max_length encoding header tokens_column tags_column "
    "text_column spans_column",
    "image-classification": "train eval eval_fraction model encoding header image_column label_column merge_labels "
    "class_weights image_size augment mirror",
    "embedding": "train eval eval_fraction model max_length encoding header anchor_column positive_column "
    "negative_column text_column label_column merge_labels query_prompt document_prompt max_negatives scale",
    "preference": "train eval eval_fraction model max_length encoding header prompt_column chosen_column "
    "rejected_column context_column system_column history_column tools_column chat_template control_tokens beta "
    "lora_rank merge_lora frozen_dtype export_dtype activation_checkpointing",
}
# Each stored run of 1.1, with the metrics that it logs besides those of every run.
METRICS_1_1 = {
    "single-label": "train/accuracy eval/accuracy eval/macro_f1",
    "multi-label": "eval/accuracy eval/micro_f1 eval/macro_f1",
    "regression": "eval/pearson eval/spearman eval/mae eval/rmse",
    "token-classification": "eval/f1 eval/precision eval/recall",
    "image-classification": "train/accuracy eval/accuracy eval/macro_f1",
    "embedding": "eval/recall_at_1 eval/mrr",
    "embedding-labels": "eval/recall_at_1 eval/mrr",
    "preference": "train/accuracy train/margin eval/accuracy eval/margin",
    "preference-lora": "train/accuracy train/margin eval/accuracy eval/margin",
    "lora": "eval/perplexity",
    "lora-nf4": "eval/perplexity",
    "experts": "train/balancing_loss eval/perplexity",
    "optimizers": "",
    "sharded": "",
    "plateau": "",
    "turns": "train/critic/loss train/critic/grad_norm train/generator/loss train/generator/grad_norm",
    "schedule-free": "",
    "stream": "",
    "seekable-stream": "",
    "shuffled-stream": "",
    "callback": "train/skipped train/skipped_examples",
}


def trust():
    """A copied run folder's own recipe is run only on the user's word."""
    return ["--trust-checkpoint"] if Path("recipe.py").exists() else []


def each(*releases):
    return [
        pytest.param(name, words, id=f"1.{minor}-{name}")
        for minor, release in enumerate(releases)
        for name, words in release.items()
    ]


def test_the_released_names_are_there():
    assert set(acctrain.__all__) >= {name.partition(".")[0] for name in SIGNATURES} | {"UsageError"}
    assert all(hasattr(acctrain.Trainer, name) for name in ("accelerator", "model", "step"))


def test_the_names_and_values_of_1_1_are_there():
    assert set(acctrain.__all__) >= {name.partition(".")[0] for name in SIGNATURES_1_1} - {"DeadlineCallback"}
    assert all(hasattr(acctrain.progress(), name) for name in ("step", "fraction"))
    assert acctrain.Deadline(Accelerator(cpu=True)).reason is acctrain.DeadlineCallback().reason is None
    acctrain.TrainConfig(micro_batch_size="unset")


@pytest.mark.parametrize(("name", "parameters"), each(SIGNATURES, SIGNATURES_1_1))
def test_a_released_call_still_fits(name, parameters):
    """By name and, where it could be, by position. Whatever has been added since is optional."""
    signature = inspect.signature(attrgetter(name)(acctrain))
    positional, _, by_name = (part.split() for part in parameters.partition("*"))
    signature.bind(**dict.fromkeys(positional + by_name))
    bound = signature.bind(*positional, **{name: name for name in by_name})
    assert all(name == value for name, value in bound.arguments.items())


@pytest.mark.parametrize(("command", "flags"), each(FLAGS, FLAGS_1_1))
def test_the_released_flags_are_there(command, flags):
    import_module(f"acctrain.cli.{command}").add_arguments(parser := Parser(command))
    assert set(parser._option_string_actions) >= set(flags.split())
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])


def test_the_released_settings_are_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    names = {*SIGNATURES_1_1["TrainConfig"].split(), "hogwild.workers", "hogwild.lock"} - {"*", "hogwild"}
    assert set(capsys.readouterr().out.split()) >= {f"--{name.replace('_', '-')}" for name in names}


@pytest.mark.parametrize(("recipe", "fields"), each(FIELDS, FIELDS_1_1))
def test_the_built_in_recipes_keep_their_fields(recipe, fields):
    assert {field.name for field in dataclasses.fields(load_recipe_class(recipe))} >= set(fields.split())


@pytest.mark.parametrize(("program", "how"), [("script", "python"), ("script", "torchrun"), ("notebook", "python")])
def test_a_program_written_against_the_release_works(tmp_path, program, how):
    run(*launcher(how), RELEASED / "programs" / f"{program}.py", cwd=tmp_path)


@pytest.mark.parametrize(
    ("name", "how"),
    [(name, None) for name in ("text-classification", "causal-lm", "lora", "sharded", "hogwild")]
    + [("sharded", "fsdp")],
)
def test_a_released_run_folder_opens_and_resumes_to_the_same_model(tmp_path, monkeypatch, name, how):
    monkeypatch.chdir(folder := shutil.copytree(RELEASED / name, tmp_path / "run"))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    assert main(["status", "."]) == main(["report", "."]) == main(["export", ".", "--output", "again", *trust()]) == 0
    assert_close(load_file("again/model.safetensors"), exported(folder))

    before = rows_of(folder)[:-1]  # an evaluation may yet join the last line
    words = ["--config", "config.yaml", *(["--hogwild.workers", "1"] if name == "hogwild" else [])]  # one is repeatable
    if how:
        assert "warning" not in run(*launcher(how), TRAIN, *words, cwd=folder).stdout
    else:
        assert main(["train", *words]) == 0
    assert_same_model(exported(folder), load_file(RELEASED / f"{name}-finished.safetensors"))
    assert rows_of(folder)[: len(before)] == before
    assert [row["step"] for row in rows_of(folder)] == list(range(1, 13))


def assert_holds(actual, expected, where=""):
    """All that was stored is there, with its numbers equal but for rounding. There may be further keys."""
    if isinstance(expected, dict):
        assert actual.keys() >= expected.keys(), where
        for key in expected:
            assert_holds(actual[key], expected[key], f"{where} {key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_holds(*pair, f"{where} {index}")
    else:
        assert actual == (pytest.approx(expected, rel=1e-3, abs=2e-4) if type(expected) is float else expected), where


def carry_out(command):
    program, *words = command.split()
    if program == "python":
        runpy.run_path(words[0], run_name="__main__")
    else:
        assert main(words) == 0


@pytest.mark.parametrize("name", METRICS_1_1)
def test_a_run_folder_of_1_1_opens_and_its_command_ends_it_as_an_unbroken_run(tmp_path, monkeypatch, capsys, name):
    """No model has dropout, and each command spells out its settings, so masks and defaults are free to change."""
    monkeypatch.chdir(folder := shutil.copytree(RELEASED_1_1 / name, tmp_path / "run"))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", [*sys.path])  # loading recipe.py adds its folder
    expected = json.loads((RELEASED_1_1 / f"{name}.json").read_text())

    assert main(["status", "."]) == 0
    assert capsys.readouterr().out.split()[:5] == ["status", "paused", "(requested)", "step", "5"]
    assert main(["evaluate", ".", "--json", *trust()]) == 0
    assert_holds(json.loads(capsys.readouterr().out), expected["evaluate"])
    assert main(["report", "."]) == 0
    if "predict" in expected:
        carry_out(expected["predict"])
        rows = Path("predicted.jsonl").read_text().splitlines()
        assert_holds([json.loads(row) for row in rows[:4]], expected["predicted"])

    before = rows_of(folder)[:-1]  # an evaluation may yet join the last line
    carry_out(expected["command"])
    assert [job["start_step"] for job in json.loads(Path("run.json").read_text())["jobs"]] == [0, 5]
    assert result_of(folder)["status"] == "finished"
    assert set(result_of(folder)) >= set(SIGNATURES_1_1["Result"].split()[1:])
    assert rows_of(folder)[: len(before)] == before
    assert set(rows_of(folder)[-1]) >= set(METRICS_1_1[name].split())
    assert_holds(rows_of(folder), expected["metrics"])
    weights, finished = exported(folder), load_file(RELEASED_1_1 / f"{name}-finished.safetensors")
    assert weights.keys() == finished.keys()
    # Adam magnifies the rounding of a small gradient, and a bias of BERT's keys has no other. A step is about 0.01.
    names = [key for key in finished if not key.endswith("attention.self.key.bias")]
    torch.testing.assert_close(*({key: one[key] for key in names} for one in (weights, finished)), rtol=0, atol=5e-4)


@pytest.mark.parametrize("name", ["sheets", "verdicts"])
def test_a_run_of_1_1_keeps_its_rows_its_split_and_its_lengths(tmp_path, monkeypatch, name):
    monkeypatch.chdir(folder := shutil.copytree(STORED / "5f00c34" / name, tmp_path / "run"))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    expected = json.loads((STORED / f"5f00c34/{name}.json").read_text())
    assert main(["evaluate", "."]) == 0
    carry_out(f"acctrain {expected['command']}")
    assert_holds(rows_of(folder), expected["metrics"])
    carry_out(f"acctrain {expected['command']}")  # The finished run takes the same command for its own.


@pytest.mark.parametrize("name", ["seq2seq", "speech", "reranker", "grades", "grpo"])
def test_a_run_of_1_2_opens_and_its_command_ends_it_as_an_unbroken_run(tmp_path, monkeypatch, name):
    monkeypatch.chdir(folder := shutil.copytree(STORED / "1.2" / name, tmp_path / "run"))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    expected = json.loads((STORED / f"1.2/{name}.json").read_text())
    assert main(["status", "."]) == main(["report", "."]) == main(["evaluate", "."]) == 0
    carry_out("acctrain predict . eval.jsonl --output predicted.jsonl --max-new-tokens 3")
    assert len(Path("predicted.jsonl").read_text().splitlines()) == 6
    carry_out(f"acctrain {expected['command']}")
    assert [job["start_step"] for job in json.loads(Path("run.json").read_text())["jobs"]] == [0, 3]
    assert_holds(rows_of(folder), expected["metrics"])


@pytest.mark.parametrize("name", ["sweep-searching", "sweep-won"])
def test_a_sweep_of_1_2_opens_and_its_command_ends_it_as_an_unbroken_sweep(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(shutil.copytree(STORED / "1.2" / name, tmp_path / name))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    expected = json.loads((STORED / "1.2/sweep.json").read_text())
    assert main(["status", "run"]) == main(["report", "run"]) == 0
    assert "paused" in capsys.readouterr().out
    carry_out(f"acctrain {expected['command']}")
    assert_holds(json.loads(Path("run/sweep.json").read_text())["trials"], expected["trials"])
    assert_holds(rows_of(Path("run")), expected["metrics"])
    carry_out("acctrain evaluate run eval.jsonl")
    carry_out("acctrain predict run eval.jsonl --output predicted.jsonl")
    assert len(Path("predicted.jsonl").read_text().splitlines()) == 6


def test_the_data_order():
    assert shuffled(0, 0, 10, 0, 10) == [5, 7, 3, 4, 9, 6, 1, 2, 8, 0]
    assert shuffled(7, 3, 10**9, 10**8, 10**8 + 3) == [134891452, 315942897, 698537525]
    assert derive(0, "step", 0) == 4666984622602656556


@dataclasses.dataclass
class Stored(acctrain.Recipe):
    """It draws no random numbers, so that no library's generator can change the result."""

    def build_data(self):
        rows = [(torch.tensor([index % 4 / 4, index % 3 / 2]), torch.tensor([index % 5 / 4])) for index in range(20)]
        return acctrain.Data(rows[:14], eval=rows[14:])

    def build_model(self):
        model = torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
        for parameter in model.parameters():
            parameter.data = torch.linspace(-0.5, 0.9, parameter.numel()).view_as(parameter)
        return model

    def loss(self, model, batch):
        return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


SETTINGS = {
    "steps": 12,
    "batch_size": 5,
    "lr": 0.05,
    "ema_decay": 0.5,
    "eval_every": 2,
    "best_metric": "min:eval/loss",
    "log_every": 1,
}


@pytest.mark.parametrize("stored", ["format-1", "format-2", "format-3"])
def test_a_run_folder_in_a_bucket_resumes_without_trust(store, stored):
    store.fs.put(str(STORED / stored), store.url, recursive=True)
    fit(Stored(), store.url, recorder := Recorder(), **SETTINGS)
    assert len(recorder.steps) == 7
    assert_close(exported(store.copy()), load_file(STORED / f"{stored}-finished.safetensors"))


@pytest.mark.parametrize("stored", ["format-1", "format-2", "format-3"])
def test_a_run_folder_of_each_format_resumes_to_the_same_model(tmp_path, stored):
    folder = shutil.copytree(STORED / stored, tmp_path / "run")
    assert main(["status", str(folder)]) == main(["report", str(folder), "--output", str(tmp_path / "page.html")]) == 0
    fit(Stored(), folder, recorder := Recorder(), **SETTINGS)
    assert len(recorder.steps) == 7
    assert_close(exported(folder), load_file(STORED / f"{stored}-finished.safetensors"))
    last = rows_of(folder)[-1]  # as in the unbroken run of the release that wrote the folder
    assert (last["train/loss"], last["eval/loss"]) == pytest.approx((0.284997, 0.124855), rel=1e-4)

    assert {path.name for path in folder.iterdir()} >= {
        "checkpoints",
        "config.yaml",
        "metrics.jsonl",
        "model",
        "result.json",
        "run.json",
    }
    assert set(result_of(folder)) >= set(SIGNATURES["Result"].split()[1:])
    assert [row["step"] for row in rows_of(folder)] == list(range(1, 13))
    assert set(rows_of(folder)[-1]) >= {
        "step",
        "elapsed",
        "lr",
        "examples_per_second",
        "train/loss",
        "train/grad_norm",
        "eval/loss",
    }
