"""The memory forecast of `acctrain check`. benchmarks/memory.py compares it with real jobs of a real size."""

import json
import os
import sys
import time
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from harness import BIN, flags, run
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.profiler import ProfilerActivity, profile

from acctrain import Data, Recipe, TrainConfig
from acctrain.check.fake_tensors import FakeTensors
from acctrain.check.rehearsal import rehearse
from acctrain.cli import main
from acctrain.config.settings import resolve
from acctrain.parallel.connect import connect
from acctrain.parallel.group import ProcessGroup

WIDE = f"{__file__}:Wide"


@dataclass
class Wide(Recipe):
    width: int = 512
    layers: int = 3
    rows: int = 1

    def build_data(self):
        return Data([torch.tensor(float(number)) for number in range(64)])

    def build_model(self):
        return nn.Sequential(*(nn.Linear(self.width, self.width) for _ in range(self.layers)))

    def loss(self, model, batch):
        loss = model(batch.repeat_interleave(self.rows)[:, None] * torch.ones(self.width)).square().mean()
        return loss if loss.item() < 1e9 else loss / 1e9  # fake tensors could not take this branch


def check(capsys, *words):
    main(["check", WIDE, "--json", "--steps", "2", "--save-every", "never", *map(str, words)])
    return json.loads(capsys.readouterr().out)


def two_steps():
    model = nn.Sequential(
        nn.Embedding(500, 256), nn.Linear(256, 512), nn.GELU(), nn.LayerNorm(512), nn.Linear(512, 500)
    )
    optimizer, ids = torch.optim.AdamW(model.parameters(), fused=True), torch.arange(400)
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(model(ids), ids).backward()
        optimizer.step()


def test_hollow_tensors_count_what_real_ones_take():
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        two_steps()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    real = (
        torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0).max()
    )
    with FakeTensors() as fakes:
        two_steps()
    assert fakes.peak == pytest.approx(real.item(), rel=0.05)


def test_a_job_of_hundreds_of_gigabytes_is_forecast_in_little_memory_and_told_what_would_fit():
    width, layers = 16384, 50
    command = [BIN / "acctrain", "check", WIDE, "--recipe.width", width, "--recipe.layers", layers, "--memory", "80GB"]
    measure = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"
    limited = ["sh", "-c", 'ulimit -d 8000000; exec "$@"', "sh"]
    output = run(*limited, sys.executable, "-c", measure, *command, "--json").stdout
    facts = json.loads(output[output.index("{\n") : output.rindex("}") + 1])
    assert int(output.split()[-1]) < 1_500_000  # kB
    assert facts["peak_memory"] == pytest.approx(16 * width**2 * layers, rel=0.02)
    assert (facts["memory_limit"], facts["trained_parameters"]) == (80e9, (width + 1) * width * layers)
    assert list(facts["would_fit"]) == ["sharding over 4 machines"]
    assert facts["first_loss"] is None
    assert "No trial step is run" in output


def test_the_forecast_counts_the_average_and_a_background_copy(capsys, monkeypatch):
    monkeypatch.setattr("acctrain.check.rehearsal.private_bytes", lambda: 0)  # it grows with each trial

    def peak(*words):
        return check(capsys, "--recipe.width", 2048, "--batch-size", 2, *words)["peak_memory"]

    weights, usual = 3 * 4 * 2048**2, peak()
    assert peak("--ema-decay", 0.5) - usual == pytest.approx(weights, rel=0.01)
    assert peak("--save-every", 1) - usual == pytest.approx(3 * weights, rel=0.01)


def test_smaller_passes_are_offered_where_activations_are_the_cause(capsys, monkeypatch):
    monkeypatch.setattr("acctrain.memory.free_bytes", lambda: 0)
    facts = check(capsys, "--recipe.rows", 20_000, "--batch-size", 64, "--memory", "4GB")
    assert facts["peak_memory"] > 3 * 64 * 20_000 * 512 * 4
    assert next(iter(facts["would_fit"])) == "--micro-batch-size 1"
    assert "It would fit with --micro-batch-size 1" in facts["warnings"][0]


@dataclass
class Caching(Wide):
    path: str = ""
    writer: str = ""

    def build_model(self):
        model, save = super().build_model(), {"torch": torch.save, "safetensors": save_file, "numpy": save_arrays}
        if not os.path.exists(self.path):
            save[self.writer](dict(model.state_dict()), self.path)
        return model


def save_arrays(tensors, path):
    np.savez(path, **tensors)


@pytest.mark.parametrize("writer, read", [("torch", torch.load), ("safetensors", load_file), ("numpy", np.load)])
def test_the_rehearsal_leaves_no_zeros_in_a_recipe_s_cache(capsys, tmp_path, writer, read):
    def peak():
        main(["check", f"{__file__}:Caching", "--json", "--steps=1", *flags(recipe__path=path, recipe__writer=writer)])
        return json.loads(capsys.readouterr().out)["peak_memory"]

    path = str(tmp_path / ("cache.npz" if writer == "numpy" else "cache"))
    assert peak() is None
    assert abs(read(path)["0.weight"]).sum() > 0
    assert peak() > 0


def test_a_large_job_s_trial_keeps_no_gradient_and_has_the_same_first_loss(capsys, monkeypatch):
    usual = check(capsys)
    monkeypatch.setattr("acctrain.check.trial._LEAN_ABOVE", 0)
    states = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: states.append(len(optimizer.state))):
        lean = check(capsys, "--ema-decay", 0.5)
    assert set(states) == {0}
    assert lean["first_loss"] == usual["first_loss"]
    assert "would_fit" not in lean and not lean["warnings"]


class SlowStream(Recipe):
    def build_data(self):
        return Data(time.sleep(0.05) or torch.ones(2) for _ in range(100))

    def build_model(self):
        return nn.Linear(2, 1)

    def loss(self, model, batch):
        return model(batch).mean()


def test_the_time_of_a_step_includes_reading_a_stream(capsys):
    assert main(["check", "test_forecast:SlowStream", "--json", "--steps", "3", "--batch-size", "2"]) == 0
    assert json.loads(capsys.readouterr().out)["seconds_per_step"] >= 0.1


class Words(Wide):
    def build_model(self):
        return nn.Embedding(1 << 14, self.width)

    def loss(self, model, batch):
        return model(batch.long().repeat(4)).square().mean()

    def sparse_embedding(self, model):
        return model


def test_the_forecast_counts_the_whole_gradient_of_a_word_table():
    group, recipe = ProcessGroup(connect(None)), Words()
    parts = rehearse(recipe, resolve(TrainConfig(precision="fp32"), {}), recipe.build_data(), group, {})
    assert parts.peak >= 4 * parts.gradients > 0
