"""A command says what it is doing, and refuses a mistake, before it imports torch or transformers."""

import re
import sys

import pytest
from harness import run
from trained import RECIPES

from acctrain.cli import main
from acctrain.cli.recipes import load_recipe_class

WITHOUT_TORCH = """
import sys
from acctrain.cli import main
sys.modules.update(torch=None, transformers=None)
for line in sys.argv[1:]:
    try:
        main(line.split())
    except ImportError:
        print("imports torch", flush=True)
"""


def test_mistakes_are_found_and_the_start_is_announced_without_torch(tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\n")
    cases = {
        f"train {name} --recipe.train rows.csv --recipe.modle x": "Did you mean 'recipe.model'?"
        for name in sorted({words[0] for words in RECIPES.values()})
    }
    cases |= {
        "train causal-lm --recipe.train row.csv": "No such file or folder: row.csv. Did you mean rows.csv?",
        "check embedding --recipe.train rows.csv --recipe.eval data/*.csv": "No such file",
        "train causal-lm --recipe.train rows.csv --recipe.lora_rank -1": "--recipe.lora_rank is -1",
        "train preference --recipe.train rows.csv --recipe.model ./gone": "there is no such folder",
        "train causal-lm": "CausalLM needs --recipe.train.",
        "predict . gone.csv": "No such file",
        "train causal-lm --recipe.train rows.csv": "Starting causal-lm: importing its libraries, then reading rows.csv",
    }
    *lines, last = run(sys.executable, "-c", WITHOUT_TORCH, *cases, cwd=tmp_path).stdout.splitlines()
    assert last == "imports torch"
    for line, expected in zip(lines, cases.values(), strict=True):
        assert expected in line


@pytest.mark.parametrize(
    "name", ["causal-lm", "lora", "preference", "single-label", "token-classification", "embedding"]
)
def test_the_help_names_the_defaults_that_a_run_gets(run_of, capsys, name):
    trained = run_of(name)
    command, *flags = RECIPES[name]
    recipe = load_recipe_class(command)(train=trained.train, model=trained.base, **({"lora_rank": 2} if flags else {}))
    unread = recipe.defaults
    recipe.build_data()
    assert {key for key, value in recipe.defaults.items() if unread.get(key) != value} <= recipe.fitted_help.keys()
    with pytest.raises(SystemExit):
        main(["train", command, "--help"])
    shown = re.search(r"--lr X .*?\(default: (.*?)\)", " ".join(capsys.readouterr().out.split()))[1]
    assert shown == recipe.fitted_help["lr"]
    if command in ("causal-lm", "preference", "token-classification"):  # The others scale it by the batch.
        assert f"{recipe.defaults['lr']:g}" in shown
