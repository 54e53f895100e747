"""Format 2: what goes in comes out, in files of bounded size, and only a user's own classes are pickled."""

import json
import math
import shutil
from collections import Counter, OrderedDict, defaultdict, deque
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import ROOT, assert_close, assert_identical, exported, on_ranks
from hypothesis import given
from hypothesis import strategies as st
from methods import METHODS
from test_release import SETTINGS, Stored
from torch import nn
from toys import StopAt, Toy, fit, told

from acctrain.checkpoint import format, tensor_files

LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("$") | st.binary()
TREES = st.recursive(
    LEAVES | st.complex_numbers(allow_nan=False),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text() | st.just("$"), inner)
    ),
    max_leaves=12,
)


def round_trip(folder, value):
    summary, tree = format.split({"entry": value})
    format.write_summary(folder, summary, format.write_rank(folder, 0, tree))
    return format.Checkpoint(folder, trusted=True)["entry"]


@given(TREES)
def test_plain_state_comes_back_with_its_types(tmp_path_factory, tree):
    folder = tmp_path_factory.mktemp("tree")
    assert repr(round_trip(folder, tree)) == repr(tree)
    assert {path.suffix for path in folder.iterdir()} == {".json"}


def test_tensors_arrays_and_containers_need_no_pickle(tmp_path):
    matrix = torch.arange(6.0).view(2, 3)
    values = [
        *(
            matrix,
            matrix,
            matrix.T,
            matrix[1],
            matrix.bfloat16(),
            matrix > 2,
            matrix[:0],
            torch.tensor(7),
            matrix.to_sparse(),
        ),
        *(matrix.cdouble().conj(), torch.Size([2]), torch.float16, Path("a/b"), {3}, frozenset("a"), deque([1], 4)),
        *(np.eye(2).T, np.array(["ab", "c"]), np.float32(1.5), np.array(3), np.zeros((0, 2)), np.random.get_state()),
        *(
            Counter("aab"),
            defaultdict(list, a=[1]),
            OrderedDict(b=1, a=2),
            np.random.default_rng(0).bit_generator.state,
        ),
    ]
    *found, of_module = round_trip(tmp_path, [*values, nn.BatchNorm1d(2).state_dict()])
    assert [(type(value), repr(value)) for value in found] == [(type(value), repr(value)) for value in values]
    assert of_module._metadata == {"": {"version": 2}}
    assert not list(tmp_path.glob("*.pickle"))


def test_what_a_replay_buffer_shares_is_written_once_and_stays_shared(tmp_path):
    frames, scale = [np.full(1000, number) for number in range(50)], torch.ones(1, requires_grad=True)
    stacks = [frames[start : start + 4] for start in range(47)]
    buffer = round_trip(tmp_path, deque((now, np.str_(""), np.int64(7), then, scale) for now, then in pairwise(stacks)))
    assert buffer[0][3] is buffer[1][0] and buffer[0][0][1] is buffer[1][0][0] and buffer[9][4].requires_grad
    assert (buffer[45][3][3][0], *buffer[45][1:3]) == (49, "", 7)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.1 * 50 * 8000
    assert not list(tmp_path.glob("*.pickle"))


def test_a_cycle_a_huge_number_and_very_many_arrays_come_back(tmp_path):
    (cycle := deque()).append(cycle)
    assert (found := round_trip(tmp_path, [np.ones(1), cycle])[1])[0] is found
    assert round_trip(tmp_path, [1 << 20_000, -math.inf]) == [1 << 20_000, -math.inf]
    assert [array[0] for array in round_trip(tmp_path, list(np.arange(20_001)[:, None]))] == list(range(20_001))
    assert len(list(tmp_path.glob("*.safetensors"))) == 3


def test_no_file_holds_more_than_the_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "MOST_BYTES", 4000)
    tensors = {str(rows): torch.randn(rows, 7).T for rows in (1, 100, 140, 143, 1000, 2)}
    assert_identical(round_trip(tmp_path, tensors), tensors)
    assert max(path.stat().st_size for path in tmp_path.glob("*.safetensors")) < 4000 + 200


def in_small_files(folder, stop):
    tensor_files.MOST_BYTES, before = 40, tensor_files.MOST_BYTES
    fit(Toy(), folder, StopAt(stop), steps=9, ema_decay=0.5)
    tensor_files.MOST_BYTES = before


def test_a_run_in_many_files_goes_from_one_process_to_shards_and_back(tmp_path):
    in_small_files(tmp_path / "unbroken", 99)
    in_small_files(tmp_path / "moved", 3)
    on_ranks(2, in_small_files, tmp_path / "moved", 6, how="fsdp")
    in_small_files(tmp_path / "moved", 99)
    assert_close(exported(tmp_path / "moved"), exported(tmp_path / "unbroken"))


@pytest.mark.parametrize("method", METHODS)
def test_a_run_is_saved_and_resumed_without_a_pickle(tmp_path, monkeypatch, method):
    monkeypatch.delattr(torch, "load")
    for stop in (3, 99):
        fit(recipe := method(), tmp_path, recipe.callback(), StopAt(stop), steps=5, **method.settings)
    files = list(tmp_path.glob("checkpoints/*/*"))
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert len({path.stat().st_mode for path in files}) == 1


def test_a_recipe_s_own_class_is_pickled_alone_and_other_entries_open_without_it(tmp_path):
    class Exact(Toy):
        def state_dict(self):
            return {"share": Fraction(1, 3), "rows": torch.ones(2)}

        def load_state_dict(self, state):
            self.loaded = state

    fit(Exact(), tmp_path / "run", StopAt(1), steps=2)
    fit(recipe := Exact(), tmp_path / "run", steps=2)
    assert recipe.loaded["share"] == Fraction(1, 3)
    assert torch.load(tmp_path / "run/checkpoints/step-00000002/rank-00000.pickle", weights_only=False) == [
        Fraction(1, 3)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch, "load")
        assert told(Toy(), tmp_path / "next", init_from=tmp_path / "run") == ""


def test_a_model_in_another_memory_format_resumes_bit_for_bit(tmp_path):
    class Pictures(Toy):
        def build_model(self):
            layers = nn.Unflatten(1, (5, 1, 1)), nn.Upsample(2), nn.Conv2d(5, 2, 2), nn.Flatten()
            return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    fit(Pictures(), tmp_path / "unbroken", steps=6)
    fit(Pictures(), tmp_path / "resumed", StopAt(3), steps=6)
    fit(Pictures(), tmp_path / "resumed", steps=6)
    assert_identical(exported(tmp_path / "resumed"), exported(tmp_path / "unbroken"))


def test_a_damaged_checkpoint_falls_back_on_one_of_format_1(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "run")
    fit(Stored(), folder, StopAt(7), **SETTINGS)
    manifests = sorted(folder.glob("checkpoints/*/manifest.json"))
    assert [json.loads(path.read_text())["format_version"] for path in manifests] == [1, 3]
    manifests[1].with_name("rank-00000.json").write_text("{}")
    assert "step-00000007 is damaged" in told(Stored(), folder, **SETTINGS)
    fit(Stored(), unbroken := tmp_path / "unbroken", **SETTINGS)
    assert_close(exported(folder), exported(unbroken))
