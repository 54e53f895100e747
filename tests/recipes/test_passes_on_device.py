"""The text recipes' passes and token cap on the stand-in device."""

import copy
import os
from contextlib import nullcontext
from dataclasses import dataclass

import flash
import pytest
import stand_in
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import send_to_device
from architectures import SHORT, TOLERANCE, gradient, make_examples, our_loss, small_config, small_model
from harness import assert_close, exported, on_ranks
from tiny_models import tiny_config

import acctrain
from acctrain.hf.losses.passes import class_logits
from acctrain.hf.packing import varlen
from acctrain.hf.packing.batches import Collator
from acctrain.hf.packing.families import ENCODERS, packs_for_classifying, packs_for_generating
from acctrain.hf.packing.fitting import fit_out
from acctrain.hf.packing.token_cap import token_cap

KINDS = ["llama", "gemma2", "gemma3", "gpt_oss", "bert", "modernbert"]
LLAMA_1B = {"hidden_size": 2048, "num_hidden_layers": 16}


def passes(kind, device):
    """The fp32 gradient's distance from the CPU's, and the waits in training, in evaluation and under autocast."""
    if kind in ENCODERS:
        model = transformers.AutoModelForSequenceClassification.from_config(tiny_config(kind)).train()
    else:
        # The usual kernel for experts is torch's grouped product, which itself waits on most GPUs.
        model = small_model(small_config(kind, experts_implementation="batched_mm" if kind == "gpt_oss" else None))
    on_cpu = fit_out(model, packed=(packs_for_classifying if kind in ENCODERS else packs_for_generating)(model.config))
    model, batch = copy.deepcopy(on_cpu).to(device), Collator(True, 1)(make_examples(SHORT))
    moved, autocast = send_to_device(batch, device), torch.autocast(device.type, torch.bfloat16)

    def flat_gradient(model, batch, precision):
        with precision:
            loss = class_logits(model, batch).square().sum() if kind in ENCODERS else our_loss(model, batch)
        return torch.cat([part.flatten() for part in gradient(model, loss)])

    flat_gradient(model, moved, autocast)  # tries the kernel out
    stand_in.waits.clear()
    found, _ = flat_gradient(model, moved, nullcontext()), flat_gradient(model, moved, autocast)
    with torch.no_grad():
        (class_logits if kind in ENCODERS else our_loss)(model.eval(), moved)
    waits, expected = sorted(set(stand_in.waits)), flat_gradient(on_cpu, batch, nullcontext())
    return ((found.cpu() - expected).norm() / expected.norm()).item(), waits


def on_the_stand_in():
    device, outcomes = stand_in.install(), {}
    varlen._DEVICES.add(device.type)
    with flash.emulated("PrivateUse1", stand_in.on_host, stand_in._on_device) as calls:
        outcomes |= {kind: passes(kind, device) for kind in KINDS}
    outcomes["varlen"] = len(calls), set(varlen._FAULTS.values())
    Accelerator()
    for gigabytes in (1, 24, 80, 1000):
        stand_in.MEMORY, config = gigabytes << 30, transformers.LlamaConfig(**LLAMA_1B)
        outcomes[gigabytes] = [token_cap(config, usual=512, checkpointed=flag) for flag in (False, True)]
    stand_in.MEMORY, config = 80 * 10**9, transformers.LlamaConfig(hidden_size=4096, num_hidden_layers=32)
    outcomes["8B"] = [token_cap(config, usual=512, state_bytes=lambda size=size: size * 8e9) for size in (2.5, 20)]
    return outcomes


@pytest.fixture(scope="module")
def outcomes():
    return on_ranks(1, on_the_stand_in, how="python")[0]


@pytest.mark.long
def test_no_pass_waits_for_the_device_and_each_gives_the_cpu_s_gradient(outcomes):
    assert {kind: outcomes[kind][1] for kind in KINDS} == {kind: [] for kind in KINDS}
    assert max(outcomes[kind][0] for kind in KINDS) < TOLERANCE
    calls, faults = outcomes["varlen"]
    assert calls > len(KINDS)
    assert faults == {None}


@pytest.mark.long
def test_the_token_cap_follows_the_device_s_memory(outcomes):
    assert [outcomes[size] for size in (1, 24, 80, 1000)] == [[512, 512], [3072, 16384], [10240, 32768], [32768] * 2]
    assert outcomes["8B"] == [4608, 2048]  # with LoRA, and with every weight trained


def test_a_cpu_keeps_its_cap():
    assert [token_cap(transformers.LlamaConfig(), usual=usual) for usual in (512, 2048)] == [512, 2048]


@pytest.mark.parametrize(("width", "layers", "cap"), [(576, 30, 2048), (960, 32, 1024), (2048, 24, 512)])
def test_a_cpu_takes_longer_passes_where_it_trains_all_of_a_small_model(width, layers, cap):
    config = transformers.LlamaConfig(hidden_size=width, num_hidden_layers=layers)
    assert token_cap(config, usual=512, trains_all=True) == cap
    assert token_cap(config, usual=512) == 512


@dataclass
class Sums(acctrain.Recipe):
    cap: int

    def build_data(self):
        rows = [torch.full((size,), 1.0 / size) for size in range(1, 13)]
        return acctrain.Data(rows, collate=torch.cat, length=len, packed=True, max_tokens=self.cap)

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def build_optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), config.lr)

    def loss(self, model, batch):
        return acctrain.Mean(model(batch[:, None]).square().sum(), len(batch))


def fit_with_caps(folder, *caps):
    config = acctrain.TrainConfig(output_dir=folder, steps=3, batch_size=12, lr=0.1)
    acctrain.Trainer(Sums(caps[int(os.environ.get("RANK", 0))]), config).fit()


@pytest.mark.long
def test_ranks_whose_caps_differ_still_share_each_batch_out(tmp_path):
    on_ranks(2, fit_with_caps, tmp_path / "two", 64, 14)
    fit_with_caps(tmp_path / "one", 64)
    assert_close(exported(tmp_path / "two"), exported(tmp_path / "one"))
