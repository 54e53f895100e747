"""seq2seq, speech-recognition and reranker keep the promises that every built-in recipe makes."""

import json
import os
import signal
import time
from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch
from device import built_in
from harness import assert_identical, exported, flags, on_ranks, result_of, rows_of
from toys import fit, rank

from acctrain import Callback, UsageError, hf
from acctrain.cli import main
from acctrain.hf.generation import decoding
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


@dataclass
class SlowTokens(Callback):
    """Makes each token of an evaluation slow and never the last. It may signal one rank at the third."""

    seconds: float
    signals: bool
    tokens: int = 0

    def on_step(self, trainer, metrics):
        head = next(module for name, module in trainer.model.named_modules() if name.endswith(("lm_head", "proj_out")))
        head.register_forward_hook(self.slowly)

    def slowly(self, head, inputs, logits):
        self.tokens += 1
        if self.signals and self.tokens == 3 and rank() == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(self.seconds)
        return logits.index_fill(-1, torch.tensor([20]), 1e4)


class Talking(CausalLM):
    """Its prompts are too long for one pass, and more than are continued at once. The ranks differ in their room."""

    def loss(self, model, batch):
        if not model.training:
            prompts = [hf.Prompt([20 + number % 30, 20 + number // 30, *[21] * 18], TOKENS) for number in range(300)]
            with mock.patch.dict(decoding._MOST_ROWS, cpu=256 - 16 * rank()):
                assert all(completion.tokens for completion in hf.sample_completions(model, prompts, [2]))
        return super().loss(model, batch)


def cut_short(make, folder, slow, **settings):
    settings |= SETTINGS | {"batch_size": 6, "eval_every": 1, "eval_at_start": False}
    result = fit(make(), folder, slow, **settings).result
    assert result.step == 1 and 3 <= slow.tokens < TOKENS - 5, (folder.name, slow.tokens)
    assert not any("eval/loss" in row for row in rows_of(folder))
    return result.stop_reason


def test_a_sharded_model_stops_generating_when_time_is_up_and_reports_no_score_of_the_cut_texts(tmp_path):
    makers = {name: built_in.prepare(name, tmp_path / name) for name in ("seq2seq", "speech", "causal-lm")}
    makers["seq2seq"] = partial(makers["seq2seq"], max_new_tokens=TOKENS)
    makers["beams"] = partial(makers["seq2seq"], beams=2)
    makers["causal-lm"] = partial(Talking, **makers["causal-lm"].keywords)

    def each():
        reasons = [cut_short(make, tmp_path / f"{name}-run", SlowTokens(0.2, True)) for name, make in makers.items()]
        return [*reasons, cut_short(makers["seq2seq"], tmp_path / "limit", SlowTokens(0.6, False), time_limit=7)]

    assert on_ranks(2, each, how="fsdp") == [["signal"] * 4 + ["time_limit"]] * 2


class SlowFromTheStart(CausalLM):
    def loss(self, model, batch):
        if not model.training:
            hf.sample_completions(model, [hf.Prompt([20], TOKENS, watch=lambda _: not time.sleep(1))], [])
        return super().loss(model, batch)


@pytest.mark.long
def test_generation_in_the_check_of_a_sharded_loss_leaves_time_to_train(tmp_path):
    fields = built_in.prepare("causal-lm", tmp_path / "files").keywords

    def train():
        return fit(SlowFromTheStart(**fields), tmp_path / "run", **SETTINGS, time_limit=40).result.step

    assert on_ranks(2, train, how="fsdp") == [SETTINGS["steps"]] * 2


class Summing(CausalLM):
    """Its loss is a sum. It generates in the check of that loss, at whose first token one rank may get a signal."""

    signals = False

    def loss(self, model, batch):
        if not model.training:
            hf.sample_completions(model, [hf.Prompt([20], 3, watch=self.watch)], [])
        return -hf.token_log_probs(model, batch).sum()

    def watch(self, tokens):
        if self.signals and rank() == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return True


@pytest.mark.long
def test_a_signal_in_the_check_of_a_sharded_loss_leaves_the_check_to_the_next_job(tmp_path):
    fields = built_in.prepare("causal-lm", tmp_path / "files").keywords

    def train():
        with mock.patch.object(Summing, "signals", True):
            assert fit(Summing(**fields), tmp_path / "run", **SETTINGS).result.stop_reason == "signal"
        with pytest.raises(UsageError, match="depends on how a batch is split"):
            fit(Summing(**fields), tmp_path / "run", **SETTINGS)

    on_ranks(2, train, how="fsdp")


@pytest.mark.long
def test_a_sharded_model_refuses_prompts_that_differ_between_its_ranks(tmp_path):
    fields = built_in.prepare("causal-lm", tmp_path / "files").keywords

    class OwnPrompts(CausalLM):
        def loss(self, model, batch):
            hf.sample_completions(model, [hf.Prompt([20 + rank()], 3)], [])
            return super().loss(model, batch)

    def train():
        with pytest.raises(UsageError, match="were given different prompts"):
            fit(OwnPrompts(**fields), tmp_path / "run", **SETTINGS)

    on_ranks(2, train, how="fsdp")


@pytest.mark.long
def test_a_sharded_model_refuses_to_generate_in_a_callback(tmp_path):
    recipe = built_in.prepare("causal-lm", tmp_path / "files")()

    class Sample(Callback):
        def on_step(self, trainer, metrics):
            hf.generate(trainer.model, recipe.tokenizer, "1+1?")

    def train():
        with pytest.raises(UsageError, match="can generate only within the recipe's loss"):
            fit(recipe, tmp_path / "run", Sample(), **SETTINGS)

    on_ranks(2, train, how="fsdp")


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
