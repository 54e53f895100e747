"""seq2seq, speech-recognition and reranker keep the promises that every built-in recipe makes."""

import json
from functools import partial

import pytest
import torch
from device import built_in
from harness import assert_identical, exported, flags, on_ranks, result_of
from toys import fit

from acctrain.cli import main

NAMES = ["seq2seq", "speech", "reranker"]
SETTINGS = {"steps": 4, "batch_size": 5, "lr": 1e-3, "precision": "fp32", "best_metric": "none"}


def train_each(makers, folder):
    return {name: fit(make(), folder / name, **SETTINGS).result.metrics for name, make in makers.items()}


@pytest.mark.parametrize("how", ["torchrun", "fsdp"])
def test_two_processes_get_one_s_result(tmp_path, how):
    makers = {name: built_in.prepare(name, tmp_path / name) for name in NAMES}
    makers["whole"] = partial(makers["speech"], freeze_encoder=False)
    makers["lora"] = partial(makers["seq2seq"], lora_rank=2, beams=2)
    several = on_ranks(2, train_each, makers, tmp_path / "two", how=how)[0]
    torch.testing.assert_close(several, train_each(makers, tmp_path / "one"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", NAMES)
def test_a_resume_is_exact_with_dropout(tmp_path, name, precision):
    assert_identical(*built_in.whole_and_resumed(name, precision, tmp_path))


@pytest.mark.parametrize("name", NAMES)
def test_the_commands_take_it_from_its_files_to_its_report(tmp_path, capsys, name):
    make = built_in.prepare(name, tmp_path / "files")
    words = [
        make.func.command_name,
        *flags(**SETTINGS, **{f"recipe__{key}": one for key, one in make.keywords.items()}),
    ]
    assert main(["check", *words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == 30
    assert main(["train", *words, "--output-dir", "run"]) == main(["report", "run"]) == 0
    assert "Worst mistakes" in (tmp_path / "run/report.html").read_text()
    assert main(["export", "run", "--output", "again"]) == 0

    result = result_of(tmp_path / "run")
    expected = {key: value for key, value in result["metrics"].items() if key.startswith("eval/")}
    assert result["baseline"].keys() == result["intervals"].keys() == expected.keys()
    for model in ("run", "again"):
        capsys.readouterr()
        assert main(["evaluate", model, make.keywords["eval"], "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == pytest.approx(expected, rel=1e-4)

    fit(make(), tmp_path / "second", **SETTINGS | {"init_from": tmp_path / "again", "lr": 0})
    assert_identical(exported(tmp_path / "second"), exported(tmp_path / "run"))
