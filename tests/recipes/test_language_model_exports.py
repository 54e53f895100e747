"""A language model's export has the scores that its run reported, in transformers alone."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from harness import exported
from tiny_models import save_decoder, write_jsonl
from toys import StopAt, fit
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig

from acctrain.cli import main
from acctrain.cli.predict import predict
from acctrain.recipes import CausalLM, Preference

PAIRS = [{"prompt": f"{a}+{b}", "chosen": f"is {a + b}", "rejected": "is no"} for a in range(4) for b in range(2)]
SETTINGS = {"steps": 3, "batch_size": 8, "precision": "fp32", "eval_every": 3}
LORA = {"lora_rank": 4}


def save_bf16(folder, kind="llama", **options):
    save_decoder(folder, kind, **options)
    AutoModelForCausalLM.from_pretrained(folder).bfloat16().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_bf16(tmp_path_factory.mktemp("bf16"))


@pytest.fixture
def rows(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", PAIRS)


@torch.no_grad()
def log_probabilities(folder, side="chosen", *, ending="", **options):
    """Return each answer's log-probability, and the number of tokens in all of them."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder, **options), AutoTokenizer.from_pretrained(folder)
    sums, count = [], 0
    for row in PAIRS:
        asked = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        answer = tokenizer(f"{row[side]}<end>{ending}")["input_ids"]
        logits = model(torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        sums.append(-F.cross_entropy(logits.float(), torch.tensor(answer), reduction="sum"))
        count += len(answer)
    return torch.stack(sums), count


def assert_loss_is_the_exports(result, run, **options):
    sums, count = log_probabilities(run / "model", **options)
    assert result.model_step == SETTINGS["steps"]
    assert result.metrics["eval/loss"] == pytest.approx(-sums.sum().item() / count, abs=5e-6)


def tune(base, rows, run, **fields):
    return fit(CausalLM(model=base, train=rows, eval=rows, response_column="chosen", **fields), run, **SETTINGS).result


@pytest.mark.parametrize("fields", [{}, LORA, LORA | {"frozen_dtype": "nf4"}], ids=["full", "merged", "nf4"])
def test_a_short_run_at_the_default_rate_is_what_a_bare_load_gives(base, rows, tmp_path, fields):
    assert_loss_is_the_exports(tune(base, rows, tmp_path / "run", **fields), tmp_path / "run")


@pytest.mark.parametrize("frozen", ["auto", "nf4"])
def test_an_adapter_alone_is_scored_on_the_base_that_it_will_be_loaded_onto(base, rows, tmp_path, frozen):
    result = tune(base, rows, tmp_path / "run", **LORA, merge_lora=False, frozen_dtype=frozen)
    assert_loss_is_the_exports(result, tmp_path / "run", dtype=torch.float32)


@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=pytest.mark.long)])
def test_adapters_are_merged_into_a_quantized_base_without_quantizing_again(rows, tmp_path, bits):
    base = save_bf16(tmp_path / "plain", hidden_size=64, intermediate_size=64, attention_bias=True)
    quantization = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_compute_dtype=torch.bfloat16)
    AutoModelForCausalLM.from_pretrained(base, quantization_config=quantization).save_pretrained(tmp_path / "base")
    AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "base")
    assert_loss_is_the_exports(tune(str(tmp_path / "base"), rows, tmp_path / "run", **LORA), tmp_path / "run")
    assert "quantization_config" not in json.loads((tmp_path / "run/model/config.json").read_text())


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("gpt2", {}),
        ("llama", LORA | {"frozen_dtype": "nf4", "export_dtype": "fp16", "lora_tokens": ["<end>"]}),
        ("mixtral", LORA),
        ("mamba", LORA | {"max_length": 64}),
    ],
)
def test_a_narrow_export_is_scored_with_its_rounded_weights(rows, tmp_path, capsys, kind, fields):
    base, run = save_bf16(tmp_path / "base", kind), tmp_path / "run"
    result = tune(base, rows, run, **{"export_dtype": "bf16"} | fields)
    assert {tensor.itemsize for tensor in exported(run).values()} == {2}
    assert_loss_is_the_exports(result, run, dtype=torch.float32)
    capsys.readouterr()
    assert main(["evaluate", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval/loss"] == pytest.approx(result.metrics["eval/loss"], abs=1e-6)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        (LORA, {}),
        (LORA | {"export_dtype": "bf16"}, {"dtype": torch.float32}),
        (LORA | {"merge_lora": False, "frozen_dtype": "nf4"}, {"dtype": torch.float32}),
    ],
    ids=["merged", "narrow", "adapter"],
)
def test_the_margin_and_the_chosen_log_probability_are_the_exports(base, rows, tmp_path, fields, options):
    def scores(folder, **options):
        return [log_probabilities(folder, side, ending="\n", **options)[0] for side in ("chosen", "rejected")]

    metrics = fit(Preference(model=base, train=rows, eval=rows, **fields), tmp_path / "run", **SETTINGS).result.metrics
    chosen, rejected = scores(tmp_path / "run/model", **options)
    margin = 0.1 * (chosen - rejected - torch.sub(*scores(base, dtype=torch.float32))).mean().item()
    assert margin > 1e-4
    assert metrics["eval/margin"] == pytest.approx(margin, abs=5e-6)
    assert metrics["eval/chosen_log_prob"] == pytest.approx(chosen.mean().item(), rel=1e-6)


def responses(model_dir, rows, output):
    predict(model_dir, rows, output, max_new_tokens=12)
    return [json.loads(line)["generated_response"] for line in output.read_text().splitlines()]


def test_predict_is_greedy_whatever_the_models_generation_settings_say(base, rows, tmp_path):
    tune(base, rows, tmp_path / "run")
    greedy = responses(folder := tmp_path / "run/model", rows, tmp_path / "greedy.jsonl")
    settings = {"repetition_penalty": 5.0, "num_beams": 3, "no_repeat_ngram_size": 1, "min_new_tokens": 12}
    GenerationConfig(**settings, suppress_tokens=[*range(5, 60)], forced_eos_token_id=70).save_pretrained(folder)
    assert responses(folder, rows, tmp_path / "again.jsonl") == greedy


@pytest.mark.parametrize(
    ("kind", "held", "change"),
    [(CausalLM, {}, {"export_dtype": "bf16"}), (Preference, {"frozen_dtype": "nf4"}, {"merge_lora": False})],
)
def test_a_resume_with_another_form_of_export_reports_that_form_s_scores(base, rows, tmp_path, kind, held, change):
    fields = {"model": base, "train": rows, "eval": rows, **LORA, **held}
    fields |= {"response_column": "chosen"} if kind is CausalLM else {}
    settings = SETTINGS | {"eval_every": 1, "lr": 0.01, "best_metric": "max:eval/loss" if kind is CausalLM else "none"}
    whole = fit(kind(**fields, **change), tmp_path / "whole", **settings).result
    fit(kind(**fields), tmp_path / "paused", StopAt(2), **settings)
    resumed = fit(kind(**fields, **change), tmp_path / "paused", **settings).result
    assert resumed.metrics["eval/loss"] == pytest.approx(whole.metrics["eval/loss"], rel=1e-6)


def test_an_adapter_names_its_base_without_this_machines_folders(base, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tune(str(shutil.copytree(base, tmp_path / "models/base")), rows, tmp_path / "run", **LORA, merge_lora=False)
    folder = tmp_path / "run/model"
    assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == "./models/base"
    assert not [file for file in folder.glob("*.json") if str(tmp_path) in file.read_text()]
    AutoModelForCausalLM.from_pretrained(folder)

    expected, copy = responses(folder, rows, tmp_path / "here.jsonl"), shutil.copytree(folder, tmp_path / "copy")
    monkeypatch.chdir(base)
    assert responses(folder, rows, tmp_path / "1.jsonl") == responses(copy, rows, tmp_path / "2.jsonl") == expected


def test_a_base_far_from_the_working_folder_keeps_only_its_name(base, rows, tmp_path, monkeypatch):
    monkeypatch.chdir("/")
    tune(str(shutil.copytree(base, tmp_path / "private/base")), rows, tmp_path / "run", **LORA, merge_lora=False)
    assert json.loads((tmp_path / "run/model/adapter_config.json").read_text())["base_model_name_or_path"] == "./base"
    assert len(responses(tmp_path / "run/model", rows, tmp_path / "out.jsonl")) == len(PAIRS)


def test_a_base_in_the_hubs_cache_gets_its_name_on_the_hub(base, rows, tmp_path):
    snapshot = shutil.copytree(base, tmp_path / "hub/models--owner--name/snapshots" / ("a" * 40))
    tune(str(snapshot), rows, tmp_path / "run", **LORA, merge_lora=False)
    config = json.loads((tmp_path / "run/model/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/name", "a" * 40)
    assert len(responses(tmp_path / "run/model", rows, tmp_path / "out.jsonl")) == len(PAIRS)
