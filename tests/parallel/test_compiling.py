"""The setting `compile`, with torch's default compiler."""

import os

import pytest
import torch
from harness import exported, on_ranks
from tiny_models import save_decoder, save_encoder, write_jsonl
from torch import nn
from toys import StopAt, Toy, fit

from acctrain.recipes import CausalLM, TextClassification

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]

SETTINGS = {"steps": 6, "batch_size": 4, "lr": 1e-3}
RECIPES = {
    "classifier": (TextClassification, save_encoder, {}),
    "lora": (CausalLM, save_decoder, {"lora_rank": 2, "prompt_column": "text", "response_column": "label"}),
}


def train(folder, name, run, *callbacks, **settings):
    kind, _, fields = RECIPES[name]
    recipe = kind(
        model=str(folder / "base"), train=str(folder / "rows.jsonl"), eval=str(folder / "eval.jsonl"), **fields
    )
    return fit(recipe, folder / run, *callbacks, **SETTINGS, **settings).result.metrics


def compiled(folder, name, precision):
    metrics = train(folder, name, "whole", compile=True, precision=precision)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for callbacks in ([StopAt(3)], []):
        torch.compiler.reset()
        train(folder, name, "paused", *callbacks, compile=True, precision=precision)
    return metrics, graphs


@pytest.mark.parametrize(
    ("name", "how", "processes", "precision"),
    [("classifier", "torchrun", 1, "fp32"), ("lora", "torchrun", 1, "fp32"), ("lora", "fsdp", 2, "bf16")],
)
def test_a_compiled_recipe_scores_as_a_plain_one_and_resumes(tmp_path, monkeypatch, name, how, processes, precision):
    monkeypatch.setattr("harness.TIMEOUT", 360)  # With an empty cache, the compiler takes minutes on one core.
    rows = [{"text": "ab" * n + "?", "label": "xy"[n % 2]} for n in range(1, 21)]
    write_jsonl(tmp_path / "rows.jsonl", rows[4:])
    write_jsonl(tmp_path / "eval.jsonl", rows[:4])
    RECIPES[name][1](tmp_path / "base")
    metrics, graphs = on_ranks(processes, compiled, tmp_path, name, precision, how=how)[0]
    expected = train(tmp_path, name, "plain", precision=precision)
    assert graphs > 0
    for metric in ("train/loss", "eval/loss"):
        assert metrics[metric] == pytest.approx(expected[metric], rel=1e-4 if precision == "fp32" else 0.01)
    assert exported(tmp_path / "whole").keys() == exported(tmp_path / "plain").keys()
    # The compiler's kernels depend on the shapes that the job has seen, so a resume may round otherwise.
    tolerance = SETTINGS["lr"] / (100 if precision == "fp32" else 10)
    weights = [exported(tmp_path / run) for run in ("paused", "whole")]
    for key in filter(lambda key: not key.endswith("key.bias"), weights[0]):  # Its gradient is only rounding.
        torch.testing.assert_close(weights[0][key], weights[1][key], rtol=0, atol=tolerance)


def graphs_of_torch_s_own_layers(folder):
    class Encoded(Toy):
        def build_model(self):
            return nn.Sequential(nn.Linear(5, 8), nn.TransformerEncoderLayer(8, 2, 8), nn.Linear(8, 2))

    os.environ["ACCELERATE_DYNAMO_BACKEND"] = "EAGER"
    os.environ["ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"] = "true"
    fit(Encoded(), folder, steps=2)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_torch_s_own_layers_are_compiled_too(tmp_path):
    assert on_ranks(1, graphs_of_torch_s_own_layers, tmp_path)[0] > 0
