"""Whose folder it is, and what a kill leaves in it."""

import shutil

import pytest
from harness import assert_identical, contents, exported, rows_of
from toys import Recorder, StopAt, Toy, fit, weights_of

from acctrain import UsageError


def test_starting_afresh_keeps_the_old_run(tmp_path):
    old = fit(Toy(), tmp_path, steps=4)
    assert fit(Toy(width=3), tmp_path, steps=2, resume=False).step == 2
    assert_identical(exported(tmp_path / "previous-1"), weights_of(old.model))


def test_a_moved_folder_resumes(tmp_path):
    fit(Toy(), tmp_path / "here", StopAt(3), steps=6)
    assert not any(str(tmp_path).encode() in data for data, _ in contents(tmp_path / "here").values())
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert fit(Toy(), tmp_path / "there", recorder := Recorder(), steps=6).step == 6
    assert len(recorder.steps) == 3


def test_what_a_kill_leaves_half_written_blocks_nothing(tmp_path):
    fit(Toy(), tmp_path, StopAt(4), steps=8, log_every=1)
    (tmp_path / "model").rename(tmp_path / ".model.old")
    (tmp_path / ".model.partial").mkdir()
    (tmp_path / ".model.partial/junk").touch()
    (tmp_path / "checkpoints/step-00000004").rename(tmp_path / "checkpoints/.step-00000004.old")
    (tmp_path / "checkpoints/.step-00000006.partial").mkdir()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "train/loss": 1}\n{"step": 6, "tra')
    fit(Toy(), tmp_path, recorder := Recorder(), steps=8, log_every=1)
    assert len(recorder.steps) == 4
    assert [row["step"] for row in rows_of(tmp_path)] == list(range(1, 9))
    assert not {*tmp_path.rglob(".*"), *tmp_path.rglob("junk")} - {tmp_path / "model/.acctrain-files.json"}


@pytest.mark.parametrize("name", ["model/net.py", "config.yaml"])
def test_a_folder_with_the_user_s_own_files_is_not_taken_over(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="not a run folder"):
        fit(Toy(), tmp_path, steps=1)
    assert contents(tmp_path) == before
