"""Secrets stay out of what a run writes, a copied folder runs no code, and config.yaml gives the recipe back."""

import argparse
import enum
import json
import shutil
import sys
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import pytest
import torch
import yaml
from harness import ROOT, contents
from toys import StopAt, Toy, fit, told

import acctrain.recipes
from acctrain import TrainConfig, UsageError
from acctrain.checkpoint import manifest
from acctrain.cli import main
from acctrain.cli.recipes import BUILT_IN
from acctrain.cli.settings import from_values
from acctrain.config.recipes import changed_fields, recorded_recipe, run_settings
from acctrain.config.settings import resolve
from acctrain.redaction import is_secret, redacted


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    monkeypatch.setattr("acctrain.redaction._remembered", set())


@dataclass
class Private(Toy):
    hf_token: str | None = None
    badge: str = field(default="", repr=False)
    source: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    fails: bool = False

    def build_data(self):
        if self.fails:
            raise OSError(f"401 \x1b[2J for {self.source} with {self.hf_token} and {self.badge}")
        assert "<secret>" not in repr(vars(self))
        return super().build_data()

    def export(self, model, path):
        super().export(model, path)
        (path / "config.json").write_text("{}")


def private(number, **others):
    return Private(
        hf_token=f"LEAK-token-{number}",
        badge=f"LEAK-badge-{number}",
        source=f"https://me:LEAK{number}@example.com/a.csv?X-Amz-Date={number}&X-Amz-Signature=LEAK",
        options={"region": "north", "headers": {"Authorization": f"LEAK-header-{number}"}},
        **others,
    )


def leaks(folder):
    return [path for path, (data, _) in contents(Path(folder)).items() if b"LEAK" in data]


def test_no_secret_is_written_or_shown_and_a_new_one_is_no_change(tmp_path, capsys):
    (tmp_path / "a.csv").touch()
    files = ["./a.csv", f"{tmp_path}/absent.csv", f"train={tmp_path}/a.csv"]
    fit(private(1, files=files), "run", StopAt(1), steps=2)
    assert told(private(2, files=files), "run", steps=2) == ""
    assert main(["status", "run"]) == main(["report", "run"]) == 0
    assert not leaks("run") and "LEAK" not in "".join(capsys.readouterr())
    card = Path("run/model/README.md").read_text()
    assert "example.com/a.csv" in card and "north" in card and "absent.csv" in card and tmp_path.name not in card


def test_an_error_that_quotes_secrets_or_escape_codes_is_shown_without_them(capsys):
    with pytest.raises(OSError, match="401") as caught:
        fit(private(1, fails=True), "run", steps=1)
    sys.excepthook(caught.type, caught.value, caught.tb)
    assert main(["status", "run"]) == 0
    for shown in capsys.readouterr():
        assert "401 \\x1b[2J" in shown and "LEAK" not in shown and "\x1b" not in shown
    assert not leaks("run")
    assert str(UsageError("no column \x1b]0;title\x07")) == "no column \\x1b]0;title\\x07"


def test_an_older_runs_secrets_are_not_passed_on(capsys):
    fit(recipe := private(1), "run", steps=1)
    settings = yaml.safe_load(Path("run/config.yaml").read_text())
    old = settings["recipe"] | {name: getattr(recipe, name) for name in ("hf_token", "source", "options")}
    Path("run/config.yaml").write_text(yaml.safe_dump(settings | {"recipe": old}))
    assert main(["report", "run", "--output", "out/report.html"]) == 0
    assert main(["export", "run", "--output", "out", "--recipe.badge", "LEAK-badge"]) == 0
    assert not leaks("out")
    assert not changed_fields(old | {"badge": recipe.badge}, recorded_recipe(private(2), Path("/run")))
    assert "LEAK" not in str(changed_fields(old | {"badge": recipe.badge}, recorded_recipe(Private(), Path("/run"))))


def test_what_is_left_out_is_asked_for(monkeypatch, capsys):
    fit(Private(hf_token="LEAK-token", badge="LEAK-badge"), "run", steps=1)
    assert main(["evaluate", "run"]) == 2
    assert "--recipe.badge, or set ACCTRAIN_RECIPE_BADGE" in capsys.readouterr().err
    assert main(["evaluate", "--recipe.badge", "LEAK-badge", "run"]) == 0
    assert main(["evaluate", "run", "--recipe.badge=LEAK-badge", "--recipe.width", "3"]) == 2
    monkeypatch.setenv("ACCTRAIN_RECIPE_BADGE", "LEAK-badge")
    assert main(["train", "--config", "run/config.yaml", "--output-dir", "again"]) == 0


def test_which_names_and_texts_are_secrets():
    for name in ("token", "hf_token", "api_key", "apiKey", "db_password", "AWS_SECRET_ACCESS_KEY", "X-Api-Key"):
        assert is_secret(name, "abc")
    assert is_secret("service_token", "a81bc03de59f72") and is_secret("openai_key", "a81bc03de59f7299")
    plain = {"max_tokens": 5, "tokens_column": "words", "control_tokens": "keep", "pad_token": "endoftextmarker"}
    plain |= {"image_token": "<|image_placeholder|>", "sort_key": "length", "key": "text", "use_auth_token": True}
    assert not any(is_secret(*pair) for pair in (plain | {"password_column": "pw", "tokenizer": "bert"}).items())
    for text in ("https://example.com/a.csv?raw=true", "hf://datasets/me/set@main/a.csv", "abfs://data@account/a"):
        assert redacted(text) == text
    assert redacted("at postgres://me:p@ss@db/x, then") == "at postgres://<secret>@db/x, then"
    assert redacted("s3://KEY:ab/cd@bucket/a and http://host:80/a@b") == "s3://<secret>@bucket/a and http://host:80/a@b"
    assert redacted("with url: /a.csv?se=2030&sig=abc%3D (Caused by") == "with url: /a.csv?<secret> (Caused by"


class Pooling(enum.Enum):
    MEAN = "mean"


@dataclass
class Fields(Toy):
    pattern: str = ""
    names: set[str] = field(default_factory=set)
    numbers: list[int] = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    pooling: Pooling | None = None
    data: str = ""
    anything: Any = len


def rebuilt(recipe):
    text = yaml.safe_dump(run_settings(recipe, resolve(TrainConfig(), {}), Path("/run")))
    return from_values(yaml.safe_load(text), argparse.Namespace()).build()[0]


@pytest.mark.parametrize("pattern", ["encoder.*", "*.py", "<pad>", "<list>"])
def test_config_yaml_gives_the_same_recipe_back(pattern):
    Path("encoder.py").touch()
    recipe = Fields(pattern=pattern, names={"b", "a"}, numbers=[*range(1001)], weights={1: 0.5}, pooling=Pooling.MEAN)
    assert rebuilt(recipe) == recipe
    recorded = recorded_recipe(recipe, Path("/run"))
    assert not changed_fields(json.loads(json.dumps(recorded)) | {"names": "<set>", "numbers": "<list>"}, recorded)


@pytest.mark.parametrize("value", [{"a"}, max, Pooling.MEAN, [0] * 10_001])
def test_a_field_that_config_yaml_cannot_hold_is_refused(value):
    with pytest.raises(UsageError, match=r"does not hold recipe\.anything"):
        rebuilt(Fields(anything=value))


def test_an_older_runs_marker_is_not_taken_for_a_value():
    with pytest.raises(UsageError, match=r"does not hold recipe\.names"):
        from_values({"recipe": {"class": f"{__file__}:Fields", "names": "<set>"}}, argparse.Namespace()).build()


def test_one_command_under_two_roots_has_the_same_fields(tmp_path, monkeypatch):
    def recorded(root, data):
        (tmp_path / root / data).mkdir(parents=True)
        monkeypatch.chdir(tmp_path / root)
        return recorded_recipe(Fields(data=data), Path("/run"))

    first = recorded("a", "sets/one/")
    assert first["data"] == f"{tmp_path}/a/sets/one/"
    assert not changed_fields(first, recorded("b", "sets/one/"))
    assert changed_fields(first, recorded("b", "other/one/")).keys() == {"data"}


RECIPE = "import pathlib, toys\npathlib.Path('ran').touch()\nclass Mine(toys.Toy): ...\n"


@pytest.mark.parametrize("command", ["evaluate RUN", "export RUN --output out"])
def test_a_copied_folders_recipe_runs_only_on_trust(command, capsys):
    Path("mine.py").write_text(RECIPE)
    Path("theirs.py").write_text(RECIPE)
    assert main(["train", "mine.py", "--steps", "1", "--output-dir", "run"]) == 0
    config = shutil.copytree("run", Path("copy")) / "config.yaml"
    config.write_text(config.read_text().replace("mine.py", "theirs.py") + "trust_checkpoint: true\n")
    Path("run").rename("renamed")
    assert main(command.replace("RUN", "renamed").split()) == 0
    Path("ran").unlink()
    assert main(words := command.replace("RUN", "copy").split()) == 2
    assert "--trust-checkpoint" in capsys.readouterr().err and not Path("ran").exists()
    assert main([*words, "--trust-checkpoint"]) == 0 and Path("ran").exists()


class Pickling(Toy):
    def state_dict(self):
        return {"share": Fraction(1, 3)}

    def load_state_dict(self, state):
        pass


def test_a_copied_folders_pickle_is_loaded_only_on_trust_or_by_its_own_command(monkeypatch, capsys):
    monkeypatch.setitem(BUILT_IN, "pickling", "Pickling")
    monkeypatch.setitem(vars(acctrain.recipes), "Pickling", Pickling)
    fit(Pickling(), "run", StopAt(1), steps=2)
    config = shutil.copytree("run", Path("copy")) / "config.yaml"
    config.write_text(config.read_text().replace(f"{__file__}:Pickling", "pickling"))
    for words in (["evaluate", "copy"], ["export", "copy", "--output", "out"]):
        assert main(words) == 2 and "pickled objects" in capsys.readouterr().err
        assert main([*words, "--trust-checkpoint"]) == 0
    assert main(["evaluate", "run"]) == 0
    assert fit(Pickling(), "copy", steps=2).result.status == "finished"
    assert main(["evaluate", "copy"]) == 0


class Touching:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_init_from_does_not_run_a_copied_folders_pickle():
    checkpoint = shutil.copytree(ROOT / "tests/stored/format-1", Path("copy")) / "checkpoints/step-00000005"
    torch.save(torch.load(file := checkpoint / "rank-00000.pt") | {"extra": Touching()}, file)
    files = {name: manifest.describe(checkpoint / name, 1) for name in (file.name, "state.json")}
    listing = {"format_version": 1, "files": files, "crc32": manifest._digest(files)}
    (checkpoint / manifest.MANIFEST).write_text(json.dumps(listing))
    assert "--trust-checkpoint" in told(Toy(), "new", init_from="copy") and not Path("ran").exists()
    told(Toy(), "new", init_from="copy", trust_checkpoint=True)
    assert Path("ran").exists()
