"""A process that lacks what only Linux has, as on a Mac. off_linux/sitecustomize.py takes that away."""

import os
import pkgutil
import time
from importlib import import_module

import torch
from harness import TEST_FOLDERS, assert_identical, exported, on_ranks
from toys import StopAt, fit, told

import acctrain

SETTINGS = {"steps": 12, "batch_size": 16, "micro_batch_size": 8, "loader_workers": 2, "time_limit": "1h"}
SETTINGS["check_splitting"] = False


class FromAFile(acctrain.Recipe):
    """Its workers would move each other's place in the file, and its loss is a sum, which has to be refused."""

    def __init__(self, path):
        self.file = open(path, "rb", buffering=0)  # noqa: SIM115

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(0.001)
        assert self.file.read(1)[0] == index
        return torch.full((4,), index / 200)

    def build_data(self):
        return acctrain.Data(self, eval=list(torch.ones(5, 4)))

    def build_model(self):
        return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1))

    def loss(self, model, batch):
        return model(batch).square().sum()


def off_linux(folder):
    assert not hasattr(os, "memfd_create")
    for module in pkgutil.walk_packages(acctrain.__path__, "acctrain."):
        if not module.name.startswith(("acctrain.__main__", "acctrain.recipes.")):
            import_module(module.name)
    from acctrain.cli import main
    from acctrain.errors import collecting_warnings

    refusal = told(FromAFile(folder / "rows"), folder / "refused", **SETTINGS | {"check_splitting": True})
    with collecting_warnings("acctrain") as warnings:
        statuses = [
            fit(FromAFile(folder / "rows"), folder / "run", *stop, **SETTINGS).result.status
            for stop in ([StopAt(5)], [])
        ]
    codes = [
        main(words) for words in (["check", "digits"], ["status", str(folder / "run")], ["report", str(folder / "run")])
    ]
    branches = acctrain.ParallelBranches([torch.nn.Identity(), torch.nn.ReLU()], workers=2)
    return statuses, [refusal, *warnings], codes, [float(output) for output in branches(torch.tensor(-1.0))]


def test_it_imports_trains_pauses_and_resumes_to_the_same_model(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(200)))
    path = [TEST_FOLDERS[0] / "off_linux", *TEST_FOLDERS, os.environ.get("PYTHONPATH", "")]
    env = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, path)))}
    statuses, warnings, codes, outputs = on_ranks(1, off_linux, tmp_path, how="python", env=env)[0]
    assert (statuses, codes, outputs) == (["paused", "finished"], [0, 0, 0], [-1.0, 0.0])
    assert len(warnings) == 1 and warnings[0].startswith("UsageError: The gradient depends on how a batch is split")
    fit(FromAFile(tmp_path / "rows"), tmp_path / "linux", **SETTINGS)
    assert_identical(exported(tmp_path / "run"), exported(tmp_path / "linux"))
