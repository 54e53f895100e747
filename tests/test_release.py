"""What a release promises to keep. Add to these lists; never take from them, and never regenerate the stored run."""

import dataclasses
import inspect
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from harness import assert_close, exported, result_of, rows_of
from safetensors.torch import load_file
from toys import Recorder, fit

import acctrain
from acctrain.cli import main
from acctrain.cli.parser import Parser
from acctrain.cli.recipes import load_recipe_class
from acctrain.core.order import derive, shuffled

STORED = Path(__file__).parent / "stored"

SIGNATURES = {
    "Callback.on_eval": "self trainer metrics",
    "Callback.on_save": "self trainer path",
    "Callback.on_step": "self trainer metrics",
    "Data": "train eval collate length packed max_tokens fingerprint",
    "Gather": "tensor",
    "HogwildConfig": "workers lock",
    "Mean": "total count",
    "ParallelBranches": "modules workers",
    "ParallelBranches.close": "self",
    "Recipe.build_data": "self",
    "Recipe.build_model": "self",
    "Recipe.build_optimizer": "self model config",
    "Recipe.checkpoints_frozen_weights": "self",
    "Recipe.describe": "self",
    "Recipe.export": "self model path",
    "Recipe.from_parts": "model data loss",
    "Recipe.load_state_dict": "self state",
    "Recipe.loss": "self model batch",
    "Recipe.rollouts": "self model seed",
    "Recipe.state_dict": "self",
    "Recipe.summarize": "self metrics",
    "Result": "status stop_reason step num_processes metrics elapsed model_step dropped message rank",
    "RunFailed": "message reason",
    "TrainConfig": "output_dir seed epochs steps time_limit time_budget batch_size micro_batch_size lr weight_decay "
    "max_grad_norm schedule warmup ema_decay log_every eval_every save_every keep_checkpoints best_metric patience "
    "precision loader_workers log_with hang_timeout resume hogwild",
    "Trainer": "recipe config callbacks accelerator",
    "Trainer.evaluate": "self",
    "Trainer.fit": "self",
    "Trainer.log": "self values",
    "Trainer.request_stop": "self reason",
    "Trainer.save_model": "self path",
    "launch": "recipe config processes",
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


def test_the_public_names():
    assert set(acctrain.__all__) == {name.partition(".")[0] for name in SIGNATURES} | {"UsageError"}
    public = {
        f"{cls}.{name}"
        for cls in ("Callback", "Recipe", "Trainer")
        for name in vars(getattr(acctrain, cls))
        if name[0] != "_"
    }
    assert public - set(SIGNATURES) == {"Recipe.defaults", "Trainer.accelerator", "Trainer.model", "Trainer.step"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_arguments(name):
    owner, _, method = name.partition(".")
    target = getattr(getattr(acctrain, owner), method) if method else getattr(acctrain, owner)
    assert list(inspect.signature(target).parameters) == SIGNATURES[name].split()


@pytest.mark.parametrize("command", FLAGS)
def test_the_flags(command):
    import_module(f"acctrain.cli.{command}").add_arguments(parser := Parser(command))
    assert set(parser._option_string_actions) - {"-h", "--help"} == set(FLAGS[command].split())


@pytest.mark.parametrize("recipe", FIELDS)
def test_the_built_in_recipes_fields(recipe):
    assert {field.name for field in dataclasses.fields(load_recipe_class(recipe))} == set(FIELDS[recipe].split())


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


def test_a_run_folder_of_format_1_resumes_to_the_same_model(tmp_path):
    run = shutil.copytree(STORED / "format-1", tmp_path / "run")
    assert main(["status", str(run)]) == main(["report", str(run), "--output", str(tmp_path / "page.html")]) == 0
    fit(Stored(), run, recorder := Recorder(), **SETTINGS)
    assert len(recorder.steps) == 7
    assert_close(exported(run), load_file(STORED / "format-1-finished.safetensors"))
    last = rows_of(run)[-1]  # as in the unbroken run of the release that wrote the folder
    assert (last["train/loss"], last["eval/loss"]) == pytest.approx((0.284997, 0.124855), rel=1e-4)

    assert {path.name for path in run.iterdir()} == {
        "checkpoints",
        "config.yaml",
        "metrics.jsonl",
        "model",
        "result.json",
        "run.json",
    }
    assert list(result_of(run)) == SIGNATURES["Result"].split()
    assert [row["step"] for row in rows_of(run)] == list(range(1, 13))
    assert set(rows_of(run)[-1]) == {
        "step",
        "elapsed",
        "lr",
        "examples_per_second",
        "train/loss",
        "train/grad_norm",
        "eval/loss",
    }
