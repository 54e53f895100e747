"""seq2seq, speech-recognition and reranker keep the promises that every built-in recipe makes."""

import json
import os
import signal
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from device import built_in
from harness import assert_identical, exported, flags, on_ranks, result_of, rows_of
from toys import fit

from acctrain import Callback, hf
from acctrain.cli import main
from acctrain.recipes import CausalLM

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


TOKENS = 20  # The tiny Whisper has room for no more.


class SignalWhileGenerating(Callback):
    """Makes each token of an evaluation slow and never the last, and signals one rank at the third."""

    tokens = 0

    def on_step(self, trainer, metrics):
        head = next(module for name, module in trainer.model.named_modules() if name.endswith(("lm_head", "proj_out")))
        head.register_forward_hook(self.slowly)

    def slowly(self, head, inputs, logits):
        self.tokens += 1
        if self.tokens == 3 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.2)
        return logits.index_fill(-1, torch.tensor([20]), 1e4)


class Talking(CausalLM):
    def loss(self, model, batch):
        if not model.training:
            hf.sample_completions(model, [hf.Prompt([20, 21], TOKENS)], [2])
        return super().loss(model, batch)


def signalled_while_generating(makers, folder):
    outcomes = {}
    for name, make in makers.items():
        settings = SETTINGS | {"batch_size": 6, "eval_every": 1, "eval_at_start": False}
        result = fit(make(), folder / name, slow := SignalWhileGenerating(), **settings).result
        outcomes[name] = result.stop_reason, result.step, slow.tokens
    return outcomes


def test_a_sharded_model_stops_generating_for_a_signal_and_reports_no_score_of_the_cut_texts(tmp_path):
    makers = {name: built_in.prepare(name, tmp_path / name) for name in ("seq2seq", "speech", "causal-lm")}
    makers["seq2seq"] = partial(makers["seq2seq"], max_new_tokens=TOKENS)
    makers["beams"] = partial(makers["seq2seq"], beams=2)
    makers["causal-lm"] = partial(Talking, **makers["causal-lm"].keywords)
    outcomes = on_ranks(2, signalled_while_generating, makers, tmp_path / "runs", how="fsdp")[0]
    for name, (reason, step, tokens) in outcomes.items():
        assert (reason, step) == ("signal", 1) and 3 <= tokens < TOKENS - 5, (name, tokens)
        assert not any("eval/loss" in row for row in rows_of(tmp_path / "runs" / name))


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
