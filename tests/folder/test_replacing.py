"""An export replaces only what acctrain wrote, on a disk and in a bucket."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import ROOT, assert_identical, contents, exported
from toys import StopAt, Toy, fit, weights_of

from acctrain import Callback, TrainConfig, Trainer, UsageError
from acctrain.bucket.client import Bucket, BucketError
from acctrain.bucket.model import RemoteModel
from acctrain.cli import main
from acctrain.config.url import Url, locate
from acctrain.folder import atomic
from acctrain.folder.ownership import RECORD
from acctrain.folder.replacing import merged_into, swapped_in

OWN = {".git/HEAD": "ref", "notes/todo.txt": "mine", "README.md": "my card"}
ADAPTER = {"adapter_config.json": "1", "adapter_model.safetensors": "1", "tokenizer.json": "1", "1_Pooling/a.json": "1"}
WHOLE = {"config.json": "2", "model.safetensors": "2", "tokenizer.json": "2"}


@dataclass
class WithCard(Toy):
    def export(self, model, path):
        super().export(model, path)
        (path / "config.json").write_text("{}")


def fill(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def texts_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != RECORD]
    return {path.relative_to(folder).as_posix(): path.read_text(errors="replace") for path in files}


def export(staging, path, texts, **options):
    with staging(path, **options) as folder:
        fill(folder, texts)


@pytest.mark.parametrize("staging", [swapped_in, merged_into])
def test_stale_files_go_and_the_users_stay(tmp_path, staging):
    export(staging, model := tmp_path / "model", ADAPTER)
    (fill(model, OWN) / "link").symlink_to("nowhere")
    export(staging, model, WHOLE | {"README.md": "a blank form"})
    assert texts_in(model) == WHOLE | OWN
    assert (model / "link").is_symlink() and not (model / "1_Pooling").exists()


def test_a_job_keeps_an_edited_file_under_another_name(tmp_path):
    export(swapped_in, model := tmp_path / "model", WHOLE)
    fill(model, {"config.json": "edited", "adapter_config.json": "mine"})
    export(swapped_in, model, WHOLE)
    assert texts_in(model) == WHOLE | {"config.json.kept-1": "edited", "adapter_config.json.kept-1": "mine"}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "adapter_config.json"])
def test_a_file_in_the_way_takes_overwrite(tmp_path, name):
    fill(tmp_path, {name: "mine"})
    with pytest.raises(UsageError, match=f"{name}.*--overwrite"):
        export(merged_into, tmp_path, WHOLE)
    assert texts_in(tmp_path) == {name: "mine"}
    export(merged_into, tmp_path, WHOLE, overwrite=True)
    assert texts_in(tmp_path) == WHOLE


@pytest.mark.parametrize("staging", [swapped_in, merged_into])
def test_a_kill_at_any_step_loses_nothing_and_blocks_nothing(tmp_path, monkeypatch, staging):
    """A copy of the folder before each change to it is what a kill at that moment would leave."""
    export(staging, model := tmp_path / "live/model", ADAPTER)
    fill(model, OWN)
    moments = []

    def copying_first(change):
        def changed(*arguments, **options):
            moments.append(shutil.copytree(model.parent, tmp_path / str(len(moments))) / "model")
            return change(*arguments, **options)

        return changed

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "link", "unlink"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        export(staging, model, WHOLE)
    assert len(moments) > 5
    for left in moments:
        atomic.recover(left)
        assert staging is merged_into or texts_in(left) in (ADAPTER | OWN, WHOLE | OWN)
        export(staging, left, WHOLE)
        assert {name: text for name, text in texts_in(left).items() if ".export-" not in name} == WHOLE | OWN


@pytest.mark.parametrize("staging", [swapped_in, merged_into])
@pytest.mark.parametrize("release", ["166c5db/lora", "c56e342/embedding"])
@pytest.mark.parametrize("edited", [False, True])
def test_an_export_without_a_record_is_replaced_whole(tmp_path, staging, release, edited):
    model = shutil.copytree(ROOT / "tests/stored" / release / "model", tmp_path / "model")
    own = {"notes.txt": "mine"} | ({"README.md": (model / "README.md").read_text() + "More.\n"} if edited else {})
    export(staging, fill(model, own), WHOLE)
    assert texts_in(model) == WHOLE | own


def test_bare_weights_without_a_record_are_replaced_only_by_their_like(tmp_path):
    trainer = fit(Toy(), tmp_path / "run", steps=1)
    for name in ("like", "other"):
        shutil.copytree(tmp_path / "run/model", tmp_path / name, ignore=lambda *_: [RECORD])
    trainer.save_model(tmp_path / "like")
    with pytest.raises(UsageError, match="did not write"):
        fit(Toy(batch_norm=True), tmp_path / "second", steps=1).save_model(tmp_path / "other")


def test_a_later_job_and_export_renew_the_card_until_it_is_edited(tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    for step in (1, 2):
        fit(WithCard(), run, StopAt(step), steps=4)
        assert main(["export", str(run), "--output", str(out)]) == 0
        assert all(f"of step {step}." in (folder / "README.md").read_text() for folder in (run / "model", out))
    own = OWN | {"README.md": (out / "README.md").read_text().replace("| seed |", "| my seed |")}
    fill(run / "model", own), fill(out, own)
    trainer = fit(WithCard(), run, steps=4)
    assert main(["export", str(run), "--output", str(out)]) == 0
    assert texts_in(run / "model").items() > own.items() and texts_in(out).items() > own.items()
    assert_identical(exported(run), weights_of(trainer.model))
    assert main(["export", str(run), "--output", str(out), "--overwrite"]) == 0
    assert "of step 4." in (out / "README.md").read_text() and (out / ".git/HEAD").exists()


def test_untrained_weights_do_not_replace_a_trained_export(tmp_path):
    fit(Toy(), tmp_path / "run", steps=1).save_model(out := tmp_path / "out")
    before, mistyped = contents(out), Trainer(Toy(), TrainConfig(output_dir=tmp_path / "rnu"))
    with pytest.raises(UsageError, match="Check output_dir"):
        mistyped.save_model(out)
    assert contents(out) == before
    mistyped.save_model(out, overwrite=True)
    mistyped.save_model(out)


@pytest.mark.parametrize("is_linked", [False, True])
def test_an_export_into_another_run_takes_overwrite(tmp_path, capsys, is_linked):
    run, other = tmp_path / "run", tmp_path / "other"
    fit(Toy(), run, steps=1), fit(Toy(), other, steps=3)
    if is_linked:
        (other / "model").symlink_to((other / "model").rename(tmp_path / "disk"))
    before = contents((other / "model").resolve())
    words = ["export", str(run), "--output", str(other / "model")]
    assert main(words) == 2 and "--overwrite" in capsys.readouterr().err
    assert contents((other / "model").resolve()) == before
    assert main([*words, "--overwrite"]) == 0
    assert_identical(exported(other), exported(run))


def test_save_model_into_another_run_takes_overwrite(tmp_path):
    run, other = tmp_path / "run", tmp_path / "other"
    fit(Toy(), other, steps=3)
    before = contents(other / "model")
    (trainer := Trainer(Toy(), TrainConfig(output_dir=run, steps=1))).fit()
    trainer.save_model(run / "model")
    with pytest.raises(UsageError, match="another run"):
        trainer.save_model(other / "model")
    assert contents(other / "model") == before
    trainer.save_model(other / "model", overwrite=True)
    assert_identical(exported(other), exported(run))


def test_a_running_job_s_model_is_refused_by_its_path_too(tmp_path, capsys):
    class Exporting(Callback):
        def on_step(self, trainer, metrics):
            self.code = main(["export", str(tmp_path), "--output", str(tmp_path / "model")])

    fit(Toy(), tmp_path, exporting := Exporting(), steps=1)
    assert exporting.code == 2 and "is running" in capsys.readouterr().err


def test_an_export_needs_no_overwrite_in_its_own_run_or_beside_a_user_s_result(tmp_path):
    fit(Toy(), run := tmp_path / "run", steps=1)
    for folder in (run, fill(tmp_path / "mine", {"result.json": '{"baseline": 0.71}'})):
        assert main(["export", str(run), "--output", str(folder / "model")]) == 0


def test_a_report_replaces_only_a_report(tmp_path):
    fit(Toy(), tmp_path, steps=1)
    words = ["report", str(tmp_path), "--output", str(fill(tmp_path, {"index.html": "mine"}) / "index.html")]
    assert [main(words), main([*words, "--overwrite"]), main(words)] == [2, 0, 0]


def test_predict_replaces_only_its_own_output(tmp_path, monkeypatch, capsys):
    stored = ROOT / "tests/stored/c56e342/single-label"
    out = fill(tmp_path, {"out.csv": "mine", "in.csv": "text\nred \x1b[31m\n"}) / "out.csv"
    words = ["predict", str(stored), str(tmp_path / "in.csv")]
    with monkeypatch.context() as patch:
        patch.setattr("transformers.PreTrainedModel.from_pretrained", None)  # the model is not loaded
        assert main([*words, "-o", str(out)]) == 2 and out.read_text() == "mine"
    assert main([*words, "-o", str(out), "--overwrite"]) == main([*words, "-o", str(out)]) == 0
    assert "\x1b" in out.read_text()
    out.write_text(out.read_text().replace("red", "RED"))
    assert main([*words, "-o", str(out)]) == 2
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert main(words) == 0 and "red \\x1b[31m" in capsys.readouterr().out


def test_a_url_that_keeps_nothing_or_names_a_host_is_refused():
    for url in ("file://localhost/x", "file:///x", "file:/x", Path("file://localhost/x")):
        assert locate(url) == Path("/x")
    for url, words in {"memory://run": "keeps nothing", "file://server/x": "names the host"}.items():
        with pytest.raises(UsageError, match=words):
            TrainConfig(output_dir=url)


def test_a_later_job_keeps_the_users_files_in_a_bucket(store):
    fit(WithCard(), store.url, StopAt(1), steps=3)
    fit(WithCard(), store.url, StopAt(2), steps=3)
    assert b"of step 2." in store.fs.cat(f"{store.url}/model/README.md")
    store.fs.pipe({f"{store.url}/model/{name}": text.encode() for name, text in OWN.items()})
    trainer, copy = fit(WithCard(), store.url, steps=3), store.copy()
    assert texts_in(copy / "model").items() > OWN.items()
    assert_identical(exported(copy), weights_of(trainer.model))
    assert json.loads((copy / "model" / RECORD).read_text())["files"].keys() == {"config.json", "model.safetensors"}


class Cut(Bucket):
    """Fails every change after a number of them."""

    left = 10**6

    def _change(self, method, *arguments):
        self.left -= bool(arguments[0])
        if self.left < 0:
            raise BucketError("cut")
        return getattr(super(), method)(*arguments)

    def upload(self, *arguments):
        return self._change("upload", *arguments)

    def write(self, *arguments):
        return self._change("write", *arguments)

    def copy(self, *arguments):
        return self._change("copy", *arguments)

    def delete(self, *arguments):
        return self._change("delete", *arguments)


@pytest.mark.parametrize(
    ("old", "cuts"),
    [
        (WHOLE | {"model.safetensors": "1"}, [1, 2]),
        (ADAPTER, [1, 4]),
        pytest.param(ADAPTER, range(1, 10), marks=pytest.mark.long),
    ],
)
def test_an_upload_that_is_cut_anywhere_leaves_a_whole_model(store, tmp_path, old, cuts):
    remote = RemoteModel(bucket := Cut(Url(store.url)), lambda: None, 10)
    store.fs.pipe(f"{store.url}/model/notes.txt", b"mine")
    found = []
    for allowed in cuts:
        remote.upload(fill(tmp_path / "old", old))  # this also has to recover from the last cut
        assert texts_in(store.copy()) == {f"model/{name}": text for name, text in (old | {"notes.txt": "mine"}).items()}
        bucket.left = allowed
        with suppress(BucketError):
            remote.upload(fill(tmp_path / "new", WHOLE))
        bucket.left = 10**6
        remote.download(read := tmp_path / str(allowed))
        found.append({name: text for name, text in texts_in(read).items() if name != "notes.txt"})
        assert found[-1] in (old, WHOLE)
        assert old is ADAPTER or texts_in(store.copy() / "model") == texts_in(read)
    assert (found[0], found[-1]) == (old, WHOLE)
