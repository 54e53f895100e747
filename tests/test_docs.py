"""The manual's examples run, and what it names exists."""

import argparse
import dataclasses
import inspect
import re
import runpy
import shlex
from operator import attrgetter

import pytest
import yaml
from harness import ROOT, on_ranks

import acctrain
from acctrain import Result, TrainConfig, files, hf
from acctrain.cli import check, sweep, train
from acctrain.cli.parser import Parser
from acctrain.cli.recipes import BUILT_IN, load_recipe_class
from acctrain.cli.settings import from_values, read_command_line

MANUAL = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = {page.name: page for page in MANUAL}
assert len(PAGES) == len(MANUAL), "Two pages have one name."


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE)


NEEDS_A_TRAINED_MODEL = ("token-classification.md",)  # The recipe's own tests make that call.


@pytest.mark.parametrize(
    "name", [name for name in PAGES if blocks(name, "python") and name not in NEEDS_A_TRAINED_MODEL]
)
def test_the_python_examples_run(tmp_path, monkeypatch, name):
    (tmp_path / "example.py").write_text("\n".join(blocks(name, "python")))
    monkeypatch.chdir(tmp_path)
    assert on_ranks(1, lambda: bool(runpy.run_path("example.py", run_name="__main__")), how="python") == [True]


@pytest.mark.parametrize("name", PAGES)
def test_the_commands_and_settings_are_valid(monkeypatch, name):
    monkeypatch.chdir(ROOT)
    script = "\n".join(blocks(name, "sh") + blocks(name, "console")).replace("\\\n", "")
    commands = re.findall(r"^(?:\$ )?acctrain (train|check|sweep) (.*)", script, re.MULTILINE)
    parsers = {command: Parser("acctrain") for command in ("train", "check", "sweep")}
    sweep.add_arguments(parsers["sweep"])
    train.add_arguments(parsers["train"])
    check.add_arguments(parsers["check"])
    lines = [read_command_line(parsers[command], shlex.split(words, comments=True)) for command, words in commands]
    lines += [from_values(yaml.safe_load(text), argparse.Namespace()) for text in blocks(name, "yaml")]
    assert all(isinstance(line.build()[1], TrainConfig) for line in lines)


@pytest.mark.parametrize("name", PAGES)
def test_links_and_named_tests_exist(name):
    text, tests = PAGES[name].read_text(), "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    prose = re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)]*)\)", prose):
        assert (path := PAGES[name].parent / (target or name)).exists(), target
        assert not anchor or anchor in [
            title.lower().replace(" ", "-").replace("'", "") for title in re.findall("#+ (.*)", path.read_text())
        ]
    assert all(f"def {test}(" in tests for test in re.findall(r"`(test_\w+)`", text))


def test_every_setting_is_documented():
    text = PAGES["settings.md"].read_text()
    assert [field.name for field in dataclasses.fields(TrainConfig) if f"| `{field.name}" not in text] == []


def test_every_field_of_a_result_and_of_a_built_in_recipe_is_documented():
    text = "".join(page.read_text() for page in PAGES.values())
    kinds = [Result, *(load_recipe_class(name) for name in BUILT_IN if name != "digits")]
    names = {field.name for kind in kinds for field in dataclasses.fields(kind) if field.init}
    assert [name for name in sorted(names) if not re.search(rf"(`|--recipe\.){name}\b", text)] == []


def spelt_signature(value):
    parameters = [one for one in inspect.signature(value).parameters.values() if one.name != "self"]
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def test_the_reference_has_every_public_name_with_its_signature():
    rows = dict(re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", PAGES["api.md"].read_text(), re.MULTILINE))
    members = {
        f"{name}.{member}"
        for name in ("Trainer", "Recipe", "Callback", "Deadline", "ParallelBranches")
        for member in vars(getattr(acctrain, name))
        if not member.startswith("_") and member != "forward"
    }
    assert rows.keys() == {*dir(acctrain), *members}
    for name, signature in rows.items():
        value = attrgetter(name)(acctrain)
        if signature != "(...)":
            assert signature == (spelt_signature(value) if callable(value) else ""), name


def test_the_page_of_parts_has_every_public_name_with_its_signature():
    rows = dict(re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", PAGES["parts.md"].read_text(), re.MULTILINE))
    parts = {f"files.{name}": getattr(files, name) for name in files.__all__}
    parts |= {f"hf.{name}": getattr(hf, name) for name in hf.__all__}
    assert {name for name in rows if name.startswith(("files.", "hf."))} == parts.keys()
    owners = argparse.Namespace(files=files, hf=hf, **{name.partition(".")[2]: part for name, part in parts.items()})
    for name, signature in rows.items():
        value = attrgetter(name)(owners)
        if signature != "(...)" and (signature or inspect.isfunction(value)):
            assert signature == spelt_signature(value), name
