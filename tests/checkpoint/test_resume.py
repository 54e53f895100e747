"""Each row of the table of what a resume promises."""

import json
import random
import shutil
import threading
import time
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from harness import assert_close, assert_identical, contents, exported, on_ranks, result_of, rows_of
from toys import StopAt, Toy, fit, points, told, weights_of

from acctrain import Data, UsageError
from acctrain.checkpoint.catalog import Catalog

SETTINGS = {"epochs": 3, "batch_size": 12, "lr": 0.02, "warmup": 0.2, "ema_decay": 0.8, "log_every": 3}
BEST = {"eval_every": 2, "best_metric": "min:eval/loss"}
PAUSES = {"mid-epoch": 6, "epoch's edge": 4}


class Augmented(list):
    def __getitem__(self, index):
        features, label, index = super().__getitem__(index)
        return features + 0.1 * (torch.randn(5) + random.random() + np.random.rand()), label, index


@dataclass
class Noisy(Toy):
    size: int = 44
    dropout: float = 0.3

    def build_data(self):
        return Data(Augmented(points(self.size, 1)), eval=points(self.eval_size, 2))


def pause_and_resume(folder):
    for name, extra in {"plain": {}, "best": BEST}.items():
        fit(Noisy(batch_norm=True), folder / name / "unbroken", **SETTINGS, **extra)
        for place, step in PAUSES.items():
            assert fit(Noisy(batch_norm=True), folder / name / place, StopAt(step), **SETTINGS, **extra).step == step
            fit(Noisy(batch_norm=True), folder / name / place, loader_workers=step // 6, **SETTINGS, **extra)


def timeless(rows, steps):
    drop = ("elapsed", "examples_per_second")
    return [{k: v for k, v in row.items() if k not in drop and "eval" not in k} for row in rows if row["step"] in steps]


@pytest.mark.parametrize("processes", [1, 2])
def test_the_same_processes_resume_bit_for_bit(tmp_path, processes):
    pause_and_resume(tmp_path) if processes == 1 else on_ranks(processes, pause_and_resume, tmp_path)
    for name in ("plain", "best"):
        unbroken = tmp_path / name / "unbroken"
        for place in PAUSES:
            resumed = tmp_path / name / place
            assert_identical(exported(resumed), exported(unbroken))
            assert result_of(resumed)["metrics"] == result_of(unbroken)["metrics"]
            steps = [row["step"] for row in rows_of(resumed)]
            assert steps == sorted(set(steps))
            assert timeless(rows_of(resumed), (3, 6, 9, 12)) == timeless(rows_of(unbroken), (3, 6, 9, 12))


def either_way(folder, stop):
    callbacks = [StopAt(stop)] if stop else []
    fit(Toy(size=44), folder / "no dropout", *callbacks, **SETTINGS)
    fit(Noisy(), folder / "pinned", *callbacks, micro_batch_size=5, **SETTINGS)


def test_another_number_of_processes_resumes_up_to_rounding(tmp_path):
    either_way(tmp_path / "unbroken", None)
    either_way(tmp_path / "broken", 4)
    on_ranks(2, either_way, tmp_path / "broken", 7)
    either_way(tmp_path / "broken", None)
    for name in ("no dropout", "pinned"):
        assert_close(exported(tmp_path / "broken" / name), exported(tmp_path / "unbroken" / name))


@pytest.mark.parametrize(
    ("recipe", "settings", "field"),
    [
        (Toy(), {"seed": 1}, "seed"),
        (Toy(), {"batch_size": 7}, "batch_size"),
        (Toy(width=9), {}, "model shape, at 0.weight"),
        (Toy(size=51), {}, "data size"),
        (Toy(data_seed=5), {}, "training data"),
        (Toy(sgd=True), {}, "optimizer"),
    ],
)
def test_a_changed_run_is_refused_by_name_and_left_as_it_was(tmp_path, recipe, settings, field):
    fit(Toy(), tmp_path, StopAt(3), steps=10)
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=f"{field}.*--resume false"):
        fit(recipe, tmp_path, steps=10, **settings)
    assert contents(tmp_path) == before


def test_a_recipe_s_own_state_comes_back(tmp_path):
    class Counting(Toy):
        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    fit(Counting(), tmp_path, StopAt(3), steps=7)
    fit(recipe := Counting(), tmp_path, steps=7)
    assert recipe.calls == 7


def test_a_billion_examples_start_and_resume_without_an_index(tmp_path):
    class Billion:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            return torch.full((5,), index / 1e9), torch.tensor(index % 2), index

    class Huge(Toy):
        def build_data(self):
            return Data(Billion())

    fit(Huge(), tmp_path / "broken", StopAt(2), steps=4)
    assert_identical(
        weights_of(fit(Huge(), tmp_path / "broken", steps=4).model),
        weights_of(fit(Huge(), tmp_path / "whole", steps=4).model),
    )


def damage(checkpoint, name, how):
    data = bytearray((checkpoint / name).read_bytes())
    if how == "missing":
        (checkpoint / name).unlink()
        return
    data[len(data) // 2] ^= 1
    (checkpoint / name).write_bytes(data[: len(data) // 2] if how == "truncated" else data)


@pytest.mark.parametrize("name", ["rank-00000-0000.safetensors", "rank-00000.json", "state.json", "manifest.json"])
@pytest.mark.parametrize("how", ["truncated", "flipped", "missing"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, capsys, name, how):
    settings = {"steps": 9, "save_every": 3, "log_every": 1}
    fit(Toy(dropout=0.2), tmp_path / "whole", **settings)
    fit(Toy(dropout=0.2), tmp_path / "run", StopAt(5), **settings)
    damage(tmp_path / "run/checkpoints/step-00000005", name, how)
    fit(Toy(dropout=0.2), tmp_path / "run", **settings)
    assert f"step-00000005 is damaged: {name}" in capsys.readouterr().err
    assert [row["step"] for row in rows_of(tmp_path / "run")] == list(range(1, 10))
    assert_identical(exported(tmp_path / "run"), exported(tmp_path / "whole"))


@pytest.mark.parametrize("how", ["flipped", "deleted"])
def test_without_a_whole_checkpoint_there_is_no_fresh_start(tmp_path, how):
    fit(Toy(), tmp_path, StopAt(5), steps=9, save_every=3)
    for checkpoint in (tmp_path / "checkpoints").iterdir():
        shutil.rmtree(checkpoint) if how == "deleted" else damage(checkpoint, "rank-00000-0000.safetensors", how)
    with pytest.raises(UsageError, match="No whole checkpoint"):
        fit(Toy(), tmp_path, steps=9)


def test_a_newer_format_is_refused_and_kept(tmp_path):
    fit(Toy(), tmp_path, StopAt(5), steps=9, save_every=3)
    manifest = tmp_path / "checkpoints/step-00000005/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 4}))
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=r"newer format.*Upgrade"):
        fit(Toy(), tmp_path, steps=9, keep_checkpoints=1)
    assert contents(tmp_path) == before


def test_a_failure_to_prune_after_the_last_save_is_told(tmp_path, monkeypatch):
    exporting = threading.Event()

    def prune(catalog, keep):
        exporting.wait(10)
        raise PermissionError(13, "Permission denied")

    def export(recipe, model, path):
        exporting.set()
        time.sleep(0.2)  # so that the error is there before the writer closes

    monkeypatch.setattr(Catalog, "prune", prune)
    monkeypatch.setattr(Toy, "export", export)
    said = told(Toy(), tmp_path, steps=1, save_every="never")
    assert "Could not delete an old checkpoint" in said and "RunFailed" not in said
