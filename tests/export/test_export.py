"""What the export holds, and where it goes."""

import os

import pytest
import torch
from harness import assert_close, assert_identical, exported
from toys import StopAt, Toy, fit

from acctrain import Callback


@pytest.mark.parametrize("where", ["whole", "layer"])
def test_a_compiled_model_exports_plain_keys(tmp_path, where):
    class Compiled(Toy):
        def build_model(self):
            model = super().build_model()
            if where == "layer":
                model[0] = torch.compile(model[0], backend="eager")
            return torch.compile(model, backend="eager") if where == "whole" else model

    fit(Compiled(), tmp_path / "run", StopAt(1), steps=2)
    fit(Toy(), tmp_path / "run", steps=2)
    fit(Compiled(), tmp_path / "compiled", steps=2)
    assert_close(exported(tmp_path / "compiled"), exported(tmp_path / "run"))


def test_save_model_keeps_the_other_files_of_its_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")

    class Save(Callback):
        def on_eval(self, trainer, metrics):
            assert trainer.evaluate() == metrics
            trainer.save_model(tmp_path / "model")

    fit(Toy(), tmp_path / "run", Save(), steps=2, ema_decay=0.5).save_model(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert (tmp_path / "model.safetensors").exists()
    assert_identical(exported(tmp_path), exported(tmp_path / "run"))


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077])
def test_exported_files_follow_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        fit(Toy(), tmp_path, steps=1).save_model(tmp_path / "own")
    finally:
        os.umask(before)
    for folder in (tmp_path / "model", tmp_path / "own"):
        modes = {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()}
        assert modes == dict.fromkeys(["model.safetensors", ".acctrain-files.json"], 0o666 & ~umask)
        assert folder.stat().st_mode & 0o777 == 0o777 & ~umask
