"""Sharding as an Accelerate config describes it, and models that no process ever holds whole."""

import os
from dataclasses import dataclass

import pytest
import torch
import yaml
from accelerate import init_empty_weights
from accelerate.utils import patch_environment
from harness import (
    BIN,
    ROOT,
    assert_close,
    assert_identical,
    assert_same_model,
    exported,
    free_port,
    on_ranks,
    run,
)
from tiny_models import save_decoder, save_encoder, write_jsonl
from torch import nn
from torch.distributed.fsdp import FSDPModule
from toys import StopAt, Toy, fit, points, told
from transformers import AutoModelForCausalLM

from acctrain import Callback, Data, Recipe
from acctrain.recipes import CausalLM, TextClassification

SHARDS_INTEGERS = torch.__version__ >= "2.13"
SETTINGS = {"steps": 5, "batch_size": 6, "micro_batch_size": 3, "lr": 0.02, "eval_every": 2}


class Block(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(9), nn.Linear(9, 9)

    def forward(self, states):
        self.calls += self.training
        return states + self.inner(self.norm(states)).tanh()


@dataclass
class Blocks(Toy):
    sgd: bool = True

    def build_model(self):
        return nn.Sequential(nn.Linear(5, 9), nn.Sequential(Block(), Block()), nn.Linear(9, 2))


@dataclass
class Empty(Blocks):
    """The same model, built without weights."""

    lacks: str = ""

    def build_model(self):
        with init_empty_weights():
            return super().build_model()

    def build_weights(self, model):
        torch.manual_seed(0)
        return ((name, tensor) for name, tensor in super().build_model().state_dict().items() if name != self.lacks)


class Watch(Callback):
    def on_step(self, trainer, metrics):
        self.units = sorted(name for name, one in trainer.model.named_modules() if isinstance(one, FSDPModule))
        self.calls = trainer.model[1][0].calls


def with_options(folder, name, **options):
    with patch_environment(**{f"FSDP_{key}": value for key, value in options.items()}):
        warned = told(Blocks(), folder / name, watch := Watch(), **SETTINGS)
    return watch.units, watch.calls, warned


def text_runs(folder):
    rows, decoder = str(folder / "rows.jsonl"), str(folder / "decoder")
    lm = {"model": decoder, "train": rows, "prompt_column": "text", "response_column": "label", "eval_fraction": 0}
    return {
        "full": CausalLM(**lm),
        "lora": CausalLM(**lm, lora_rank=2, export_dtype="fp32"),
        "nf4": CausalLM(**lm, lora_rank=2, frozen_dtype="nf4", export_dtype="fp32"),
        "classifier": TextClassification(model=str(folder / "encoder"), train=rows, eval_fraction=0),
    }


def from_parts():
    torch.manual_seed(0)
    return Recipe.from_parts(model=Blocks().build_model(), data=Data(points(20, 1)), loss=Blocks().loss)


def train_all(folder, out):
    fit(Empty(), out / "empty", **SETTINGS)
    fit(Empty(), out / "paused", StopAt(2), **SETTINGS)
    fit(Empty(), out / "paused", **SETTINGS)
    fit(from_parts(), out / "parts", **SETTINGS)
    for name, recipe in text_runs(folder).items():
        if name != "nf4" or SHARDS_INTEGERS:
            fit(recipe, out / name, steps=2, batch_size=4, lr=1e-3, precision="fp32")


def sharded(folder):
    out = folder / "sharded"
    train_all(folder, out)
    found = {
        "usual": with_options(out, "usual"),
        "kept": with_options(out, "kept", RESHARD_AFTER_FORWARD="false"),
        "class": with_options(out, "class", AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP", TRANSFORMER_CLS_TO_WRAP="Block"),
        "size": with_options(out, "size", AUTO_WRAP_POLICY="SIZE_BASED_WRAP", MIN_NUM_PARAMS="80"),
        "none": with_options(out, "none", AUTO_WRAP_POLICY="NO_WRAP"),
        "recomputed": with_options(out, "recomputed", ACTIVATION_CHECKPOINTING="true"),
        "offloaded": with_options(out, "offloaded", OFFLOAD_PARAMS="true", FORWARD_PREFETCH="true"),
        "unsharded": with_options(out, "unsharded", SHARDING_STRATEGY="NO_SHARD"),
    }
    with patch_environment(FSDP_TRANSFORMER_CLS_TO_WRAP="Blok"):
        return found, told(Blocks(), out / "misspelt", **SETTINGS)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slices")
    write_jsonl(folder / "rows.jsonl", [{"text": "ab" * n + "?", "label": "xy"[n % 2]} for n in range(1, 13)])
    save_encoder(folder / "encoder")
    decoder = save_decoder(folder / "decoder", tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained(decoder).bfloat16().save_pretrained(decoder)
    with patch_environment(HF_HOME=folder / "cache"):
        fit(Blocks(), folder / "plain", **SETTINGS)
        train_all(folder, folder / "alone")
        return folder, on_ranks(2, sharded, folder, how="fsdp")[0]


@pytest.mark.parametrize("where", ["alone", "sharded"])
def test_a_model_from_the_meta_device_trains_as_one_that_was_built_whole(runs, where):
    assert_close(exported(runs[0] / where / "empty"), exported(runs[0] / "plain"))
    assert_identical(exported(runs[0] / where / "paused"), exported(runs[0] / where / "empty"))


@pytest.mark.parametrize("name", ["parts", "full", "lora", "nf4"])
def test_slices_give_the_export_of_one_process(runs, name):
    if name == "nf4" and not SHARDS_INTEGERS:
        pytest.skip("needs torch 2.13")
    assert_close(exported(runs[0] / "sharded" / name), exported(runs[0] / "alone" / name))


def test_a_sliced_classifier_gives_the_export_of_one_process(runs):
    assert_same_model(exported(runs[0] / "sharded/classifier"), exported(runs[0] / "alone/classifier"))


def test_each_option_takes_effect_or_is_named_and_none_changes_the_result(runs):
    folder, (found, misspelt) = runs
    for name in found:
        assert_close(exported(folder / "sharded" / name), exported(folder / "plain"))
    units = {name: units for name, (units, *_) in found.items()}
    assert units["usual"] == ["0", "1", "2"]
    assert units["class"] == ["1.0", "1.1"]
    assert units["size"] == ["1.0.inner", "1.1.inner"]
    assert units["none"] == units["unsharded"] == []
    assert found["recomputed"][1] == found["usual"][1] + SETTINGS["steps"]
    assert {name for name, (*_, warned) in found.items() if warned} == {"offloaded"}
    assert "no effect on this job: fsdp_forward_prefetch, fsdp_offload_params" in found["offloaded"][2]
    assert "names Blok, and the model has no such layer" in misspelt


def test_a_meta_model_without_all_its_weights_is_refused(tmp_path):
    class Without(Empty):
        build_weights = Recipe.build_weights

    assert "without values, such as 2.bias" in told(Empty(lacks="2.bias"), tmp_path / "lacking", **SETTINGS)
    assert "Give the recipe a build_weights" in told(Without(), tmp_path / "without", **SETTINGS)


def test_weights_that_are_tied_on_the_meta_device_stay_tied(tmp_path):
    class Tied(Empty):
        def build_model(self):
            with init_empty_weights():
                model = Blocks.build_model(self)
                model[1][1].inner.weight = model[1][0].inner.weight
                return model

    blocks = fit(Tied(), tmp_path, **SETTINGS).model[1]
    assert blocks[1].inner.weight is blocks[0].inner.weight


def in_replicas(folder):
    fit(Empty(), folder / "paused", StopAt(2), **SETTINGS)
    fit(Empty(), folder / "halfway", StopAt(2), **SETTINGS)
    return len(fit(Empty(), folder / "paused", **SETTINGS).model[0].weight.to_local())


@pytest.mark.long
def test_replicas_of_shards_give_the_result_of_one_process(tmp_path):
    sizes = {f"PARALLELISM_CONFIG_DP_{kind}_SIZE": "2" for kind in ("REPLICATE", "SHARD")}
    environment = {"ACCELERATE_USE_FSDP": "true", "ACCELERATE_USE_PARALLELISM_CONFIG": "true", **sizes}
    assert on_ranks(4, in_replicas, tmp_path, env=environment) == [5, 4, 5, 4]
    fit(Blocks(), tmp_path / "plain", **SETTINGS)
    fit(Blocks(), tmp_path / "halfway", **SETTINGS)
    for name in ("paused", "halfway"):
        assert_close(exported(tmp_path / name), exported(tmp_path / "plain"))


SQUASHED = """
import torch
from toys import Toy

class Squash(torch.nn.Linear):
    def forward(self, states):
        return super().forward(states.tanh())

class Squashed(Toy):
    def build_model(self):
        model = super().build_model()
        model[-1] = Squash(self.width, 2)
        return model
"""


@pytest.mark.long
def test_a_config_file_s_options_reach_the_job(tmp_path):
    config = yaml.safe_load((ROOT / "accelerate_configs/fsdp.yaml").read_text())
    config["fsdp_config"] |= {"fsdp_state_dict_type": "FULL_STATE_DICT", "fsdp_activation_checkpointing": True}
    config |= {"mixed_precision": "bf16", "dynamo_config": {"dynamo_backend": "AOT_EAGER"}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    launch = [
        BIN / "accelerate",
        "launch",
        "--config_file",
        tmp_path / "config.yaml",
        "--main_process_port",
        free_port(),
    ]
    (tmp_path / "squashed.py").write_text(SQUASHED)
    job = ["-m", "acctrain", "train", tmp_path / "squashed.py", "--steps", 3, "--output-dir", tmp_path / "run"]
    output = run(*launch, *job, env={"TORCH_LOGS": "graph_code"}).stdout
    assert output.count("no effect on this job: fsdp_state_dict_type.") == 1
    assert "TRACED GRAPH" in output and ".tanh()" in output
    assert exported(tmp_path / "run").keys() == Toy().build_model().state_dict().keys()
    run(*launch, *job[:-1], tmp_path / "eager", "--compile", "false")
    assert_close(exported(tmp_path / "run"), exported(tmp_path / "eager"))


def compiled(folder):
    class Traced(Block):
        def forward(self, states):
            return (states + self.inner(states)) * (1.0 if torch.compiler.is_compiling() or not must else torch.nan)

    class Compiled(Blocks):
        def build_model(self):
            return nn.Sequential(nn.Linear(5, 9), Traced(), nn.Linear(9, 2))

    must = "ACCELERATE_DYNAMO_BACKEND" in os.environ
    return fit(Compiled(), folder, **SETTINGS).result.metrics["eval/loss"]


@pytest.mark.long
def test_dynamo_backend_compiles_the_model_and_keeps_its_names(tmp_path):
    loss = compiled(tmp_path / "plain")
    environment = {"ACCELERATE_DYNAMO_BACKEND": "AOT_EAGER"}
    assert on_ranks(1, compiled, tmp_path / "compiled", env=environment) == [pytest.approx(loss, rel=1e-5)]
    assert_close(exported(tmp_path / "compiled"), exported(tmp_path / "plain"))
