"""Going on after running out of memory, and passes over experts."""

import pytest
import torch
from harness import assert_close
from tiny_models import save_decoder, write_jsonl
from torch import nn
from torch.nn import functional as F
from toys import fit, weights_of

import acctrain
from acctrain.recipes import CausalLM

LENGTHS = [200] * 4 + [5] * 156


def train(folder, most_tokens):
    """Return the weights, and the passes that each step took."""
    passes = [0] * 20

    def loss(model, batch):
        if sum(map(len, batch)) > most_tokens:
            raise torch.OutOfMemoryError("out of memory")
        passes[acctrain.progress().step] += model.training
        return torch.stack([model(example).mean() for example in batch]).square().mean()

    torch.manual_seed(0)
    data = acctrain.Data([torch.randn(size, 2) for size in LENGTHS], collate=list, length=len, packed=True)
    recipe = acctrain.Recipe.from_parts(model=nn.Linear(2, 1), data=data, loss=loss)
    return weights_of(fit(recipe, folder, steps=len(passes), batch_size=16).model), passes


def test_running_out_of_memory_on_long_examples_leaves_batches_of_short_ones_whole(tmp_path):
    weights, passes = train(tmp_path / "tight", 250)
    assert max(passes) > 1 and passes.count(1) >= 12
    assert_close(weights, train(tmp_path / "roomy", 10**6)[0])


@pytest.mark.parametrize(
    ("fields", "runs"),
    [
        ({}, 1),
        ({"lora_rank": 2, "frozen_dtype": "bf16", "lora_targets": ["q_proj"]}, 1),
        ({"lora_rank": 2, "frozen_dtype": "bf16"}, 2),  # The adapted copies are not kept.
    ],
)
def test_experts_multiply_in_the_run_s_precision(tmp_path, monkeypatch, fields, runs):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    types, multiply = [], F.grouped_mm
    monkeypatch.setattr(
        F, "grouped_mm", lambda rows, *rest, **options: types.append(rows.dtype) or multiply(rows, *rest, **options)
    )
    model = save_decoder(tmp_path / "base", "mixtral", num_key_value_heads=2, num_local_experts=4, num_hidden_layers=1)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": "ab" * number} for number in range(2, 6)])
    fit(CausalLM(model=model, train=rows, eval_fraction=0, **fields), tmp_path / "run", steps=1, precision="bf16")
    assert types == [torch.bfloat16] * 2 * runs
