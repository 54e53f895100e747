"""LoRA's options, the rows of a template's tokens, and adapters to start from."""

import json
import shutil

import peft
import pytest
import torch
from architectures import small_config, small_model
from harness import ROOT, assert_close, assert_identical, exported, on_ranks
from safetensors.torch import load_file
from tiny_models import CHAT_TEMPLATE, save_decoder, write_jsonl
from toys import StopAt, fit, told
from transformers import AutoModelForCausalLM, AutoTokenizer

from acctrain import UsageError
from acctrain.checkpoint.format import Checkpoint
from acctrain.cli.predict import predict
from acctrain.hf.lora import adapters as lora
from acctrain.recipes import CausalLM

ROWS = [{"prompt": f"{a}+{b}", "response": "ok"} for a in range(4) for b in range(2)]
SETTINGS = {"steps": 4, "batch_size": 4, "lr": 0.02, "precision": "fp32", "best_metric": "none", "eval_every": 100}
END, TWINS = 4, [3, 100, 101]
MARKERS = ["<|im_start|>", "<|im_end|>"]


@pytest.fixture
def recipe(decoder, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    return lambda **fields: CausalLM(**{"model": decoder, "train": rows, "eval": rows, "lora_rank": 2} | fields)


def save_untuned(folder, kind="llama", **options):
    """Save a bf16 model whose end-of-turn token has the same rows as some unused tokens."""
    model = AutoModelForCausalLM.from_pretrained(save_decoder(folder, kind, **options))
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[TWINS] = table.weight.data[END].clone()
    model.bfloat16().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def lender(tmp_path_factory):
    template = CHAT_TEMPLATE.replace("<start>", MARKERS[0]).replace("<end>", MARKERS[1])
    tokenizer = AutoTokenizer.from_pretrained(
        save_decoder(folder := tmp_path_factory.mktemp("lender"), template=template)
    )
    tokenizer.add_tokens([*MARKERS, "<|unused|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


def built(recipe):
    recipe.build_data()
    return recipe.build_model()


@torch.no_grad()
def stock_loss(model, tokenizer_dir, end="<end>"):
    tokenizer, losses = AutoTokenizer.from_pretrained(tokenizer_dir), []
    for row in ROWS:
        asked = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        answer = tokenizer(row["response"] + end)["input_ids"]
        losses.append(model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss)
    return pytest.approx(torch.stack(losses).mean().item(), abs=1e-5)


def loaded(run):
    return AutoModelForCausalLM.from_pretrained(run / "model", dtype=torch.float32)


def adapted_names(model):
    return {name.removesuffix(".weight").rpartition(".")[2] for name in lora.adapters_of(model)}


# Options


def test_alpha_dropout_and_targets_reach_the_adapters_and_their_export(recipe, tmp_path):
    fields = {"lora_alpha": 3, "lora_dropout": 0.25, "lora_targets": ["q_proj", "v_proj"], "merge_lora": False}
    trainer = fit(recipe(**fields), tmp_path / "run", **SETTINGS)
    config = json.loads((tmp_path / "run/model/adapter_config.json").read_text())
    assert (config["lora_alpha"], config["lora_dropout"], {*config["target_modules"]}) == (
        3,
        0.25,
        {"q_proj", "v_proj"},
    )
    assert config["trainable_token_indices"] is None
    assert trainer.result.metrics["eval/loss"] == stock_loss(loaded(tmp_path / "run"), tmp_path / "run/model")
    model, ids = trainer.model.train(), torch.arange(5, 25)[None]
    assert not torch.equal(model(input_ids=ids).logits, model(input_ids=ids).logits)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"lora_targets": ["q_proj", "query"]}, "names query.*Choose from down_proj, gate_proj, k_proj"),
        ({"lora_targets": ["query"]}, "Choose from down_proj"),
        ({"lora_targets": ["lm_head"]}, "cannot adapt the token table lm_head"),
        ({"lora_tokens": ["<none>"]}, "not a token"),
        ({"lora_alpha": 0}, "above 0"),
        ({"lora_dropout": 1}, "under 1"),
        ({"lora_alpha": 8, "lora_rank": 0}, "lora_alpha is for LoRA"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(recipe, fields, message):
    with pytest.raises(UsageError, match=message):
        built(recipe(**fields))


def test_a_resume_keeps_its_alpha_and_refuses_another(recipe, tmp_path):
    fit(recipe(lora_alpha=1), tmp_path / "whole", **SETTINGS)
    fit(recipe(lora_alpha=1), tmp_path / "run", StopAt(2), **SETTINGS)
    assert "lora_alpha has changed" in told(recipe(lora_alpha=2), tmp_path / "run", **SETTINGS)
    fit(recipe(), tmp_path / "run", **SETTINGS)
    assert_identical(exported(tmp_path / "run"), exported(tmp_path / "whole"))


@pytest.mark.parametrize("merges", [True, False])
def test_the_fused_experts_of_gpt_oss_are_adapted(recipe, decoder, tmp_path, merges):
    base = shutil.copytree(decoder, tmp_path / "base")
    small_model(small_config("gpt_oss", num_hidden_layers=4)).bfloat16().save_pretrained(base)
    trainer = fit(recipe(model=str(base), merge_lora=merges, lora_dropout=0.1), run := tmp_path / "run", **SETTINGS)
    layers = lora.adapters_of(trainer.model)
    assert adapted_names(trainer.model) >= {"gate_up_proj", "down_proj", "q_proj"}
    assert all(layer.lora_B["default"].weight.any() for layer in layers.values())
    assert trainer.result.metrics["eval/loss"] == stock_loss(loaded(run), run / "model")


# The template's tokens


@pytest.mark.parametrize(
    ("kind", "options", "merges"),
    [
        ("llama", {}, True),
        ("llama", {}, False),
        ("gemma2", {"final_logit_softcapping": 30.0}, False),  # tied, and its table scales
        ("bloom", {}, True),  # tied, and padded
    ],
)
def test_lora_learns_to_stop_with_a_token_that_was_never_trained(recipe, tmp_path, kind, options, merges):
    made = recipe(model=save_untuned(tmp_path / "base", kind, **options), merge_lora=merges, max_length=64, lora_rank=8)
    result = fit(made, run := tmp_path / "run", **SETTINGS | {"steps": 20, "lr": 0.04}).result
    assert made.lora_tokens == ["<end>"]
    assert result.metrics["eval/loss"] == stock_loss(model := loaded(run), run / "model")
    answered = torch.tensor(made.reading.examples.train[0].ids[:-1]).long()[None]
    assert model(answered).logits[0, -1].softmax(0)[END] > 0.9  # With its three twins, it could get a quarter.
    predict(run / "model", made.train, tmp_path / "out.jsonl", max_new_tokens=8)
    assert {json.loads(line)["generated_response"] for line in (tmp_path / "out.jsonl").open()} == {"ok"}
    if merges:
        assert {one.dtype for name, one in exported(run).items() if len(one) == 105} == {torch.bfloat16}


@pytest.mark.parametrize("tied", [False, True])
def test_the_rows_get_the_gradients_that_pefts_own_do(recipe, tmp_path, tied):
    made = recipe(model=save_decoder(tmp_path / "base", tie_word_embeddings=tied), lora_tokens=["<start>", "<end>"])
    made.merge_lora, data = False, made.build_data()
    made.loss(ours := made.build_model(), data.collate([data.train[0]]))["loss"].total.backward()
    made.export(ours, tmp_path / "adapter")
    base = AutoModelForCausalLM.from_pretrained(made.model)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    ids, marks = (torch.tensor(array).long()[None] for array in data.train[0][:2])
    (theirs(ids, labels=ids.where(marks == 1, -100)).loss * marks.sum()).backward()
    found, wanted = (
        [p.grad for name, p in one.named_parameters() if "token_" in name and p.requires_grad] for one in (ours, theirs)
    )
    assert len(found) == 2 - tied
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_borrowed_templates_markers_become_tokens_and_the_run_resumes(recipe, lender, tmp_path, rank):
    fields = {"model": save_untuned(tmp_path / "base", template=None), "chat_template": lender, "lora_rank": rank}
    result = fit(made := recipe(**fields), run := tmp_path / "whole", **SETTINGS).result
    assert made.lora_tokens == (MARKERS if rank else None)
    tokenizer, model = AutoTokenizer.from_pretrained(run / "model"), AutoModelForCausalLM.from_pretrained(run / "model")
    assert (tokenizer("".join(MARKERS))["input_ids"], len(tokenizer)) == ([105, 106], 107)
    assert 106 in model.generation_config.eos_token_id
    assert result.metrics["eval/loss"] == stock_loss(model, run / "model", MARKERS[1])

    fit(recipe(**fields), tmp_path / "paused", StopAt(2), **SETTINGS)
    fit(recipe(**fields), tmp_path / "paused", **SETTINGS)
    assert_identical(exported(tmp_path / "paused"), exported(run))
    second = fit(recipe(**fields), tmp_path / "second", init_from=run, **SETTINGS | {"steps": 1, "lr": 0}).result
    assert second.metrics["eval/loss"] == pytest.approx(result.metrics["eval/loss"], abs=1e-6)
    without = recipe(**fields | {"chat_template": None})
    assert "same --recipe.model and --recipe.chat_template" in told(without, tmp_path / "3", init_from=run, **SETTINGS)


@pytest.mark.parametrize("spare", [0, 7])
def test_an_adapter_alone_gets_the_markers_where_its_base_has_spare_rows(recipe, lender, tmp_path, spare):
    model = AutoModelForCausalLM.from_pretrained(base := save_decoder(tmp_path / "base", template=None))
    model.resize_token_embeddings(105 + spare, mean_resizing=False)
    model.save_pretrained(base)
    made = recipe(model=base, chat_template=lender, merge_lora=False)
    result = fit(made, run := tmp_path / "run", **SETTINGS).result
    assert (made.add_tokens, made.lora_tokens) == ((True, MARKERS) if spare else (False, None))
    assert result.metrics["eval/loss"] == stock_loss(loaded(run), run / "model", MARKERS[1] + "<eos>" * (not spare))


def test_a_run_of_1_1_gets_no_new_tokens_rows_or_adapters(recipe, lender, decoder, tmp_path):
    saved = Checkpoint(next((ROOT / "tests/stored/c56e342/lora/checkpoints").iterdir()), trusted=True)
    experts = shutil.copytree(decoder, tmp_path / "experts")
    small_model(small_config("gpt_oss")).save_pretrained(experts)
    for fields in ({"model": save_untuned(tmp_path / "base")}, {"model": str(experts), "chat_template": lender}):
        (made := recipe(**fields)).before_resume(saved["settings"]["recipe"])
        trained = [name for name, parameter in built(made).named_parameters() if parameter.requires_grad]
        assert not [name for name in trained if "_proj.lora_" not in name]
        assert len(made.tokenizer) == 105


def train_in_two_jobs(fields, folder):
    settings = SETTINGS | {"micro_batch_size": 2, "lr": 1e-3}
    fit(CausalLM(**fields), folder, StopAt(2), **settings)
    return fit(CausalLM(**fields), folder, **settings).result.metrics["eval/loss"]


@pytest.mark.long
@pytest.mark.parametrize(("tied", "dtype"), [(False, "auto"), (True, "bf16")])
def test_token_rows_are_sharded_resumed_and_scored_as_exported(recipe, lender, tmp_path, tied, dtype):
    fields = {"model": save_decoder(tmp_path / "base", tie_word_embeddings=tied), "train": recipe().train}
    fields |= {"eval": fields["train"], "chat_template": lender, "lora_rank": 2, "export_dtype": dtype}
    loss, _ = on_ranks(2, train_in_two_jobs, fields, run := tmp_path / "sharded", how="fsdp")
    assert loss == stock_loss(loaded(run), run / "model", MARKERS[1])
    if dtype == "auto":
        train_in_two_jobs(fields, tmp_path / "alone")
        assert_close(exported(run), exported(tmp_path / "alone"))
        again = fit(CausalLM(**fields), tmp_path / "next", init_from=run, **SETTINGS | {"steps": 1, "lr": 0})
        assert again.result.metrics["eval/loss"] == pytest.approx(loss, abs=1e-5)


# Adapters to start from


def save_adapter(base, folder, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 2, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("options", "fields", "alpha", "targets"),
    [
        ({}, {}, 2, None),
        ({"use_rslora": True, "target_modules": ["q_proj", "v_proj"]}, {}, pytest.approx(8**0.5), ["q_proj", "v_proj"]),
        ({"alpha_pattern": {"up_proj": 9}, "trainable_token_indices": [4, 0]}, {"lora_alpha": 16}, 16, None),
        ({"target_modules": r".*1\.mlp\.up_proj", "lora_alpha": 4}, {}, None, ["model.layers.1.mlp.up_proj"]),
    ],
    ids=["alpha", "rslora", "patterns and rows", "one layer"],
)
def test_another_tools_adapter_keeps_its_effect(recipe, decoder, tmp_path, options, fields, alpha, targets):
    expected = stock_loss(save_adapter(decoder, tmp_path / "theirs", **options), decoder)
    settings = SETTINGS | {"steps": 2, "lr": 0}
    fit(recipe(**fields), run := tmp_path / "run", StopAt(1), init_from=tmp_path / "theirs", **settings)
    shutil.rmtree(tmp_path / "theirs")
    assert fit(resumed := recipe(), run, **settings).result.metrics["eval/loss"] == expected
    assert (resumed.lora_alpha, resumed.lora_targets) == (alpha, targets)


@pytest.mark.parametrize("part", ["", "model"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_our_own_adapters_keep_their_effect_under_another_alpha(recipe, tmp_path, kind, part):
    base = save_untuned(tmp_path / "base", kind)
    first = fit(recipe(model=base, lora_alpha=1, merge_lora=False), tmp_path / "first", **SETTINGS).result
    settings = SETTINGS | {"steps": 1, "lr": 0, "init_from": tmp_path / "first" / part}
    second = fit(recipe(model=base, lora_alpha=8, merge_lora=False), tmp_path / "second", **settings).result
    assert second.metrics["eval/loss"] == pytest.approx(first.metrics["eval/loss"], abs=1e-5)
    files = [load_file(tmp_path / name / "model/adapter_model.safetensors") for name in ("first", "second")]
    assert files[0].keys() == files[1].keys()


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("mixtral", "w1,w3"),
        ("mixtral", "gate_up_proj,down_proj,gate,q_proj,k_proj,v_proj,o_proj"),
        ("qwen2_moe", "gate_proj,up_proj,down_proj,q_proj"),
    ],
)
def test_our_own_adapters_of_named_experts_keep_their_effect(recipe, tmp_path, kind, targets):
    sizes = {"num_key_value_heads": 2, "intermediate_size": 48}
    if kind == "qwen2_moe":
        sizes |= {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    fields = {"model": save_untuned(tmp_path / "base", kind, **sizes), "merge_lora": False}
    first = fit(recipe(lora_targets=targets.split(","), **fields), tmp_path / "first", **SETTINGS).result
    second = fit(recipe(**fields), tmp_path / "second", init_from=tmp_path / "first/model", **SETTINGS).result
    assert first.metrics["eval/loss"] != pytest.approx(first.baseline["eval/loss"], abs=1e-4)
    assert second.baseline["eval/loss"] == pytest.approx(first.metrics["eval/loss"], abs=1e-5)


@pytest.mark.parametrize(("given", "rate"), [({}, 0.25), ({"lora_dropout": 0}, 0), ({"lora_dropout": 0.5}, 0.5)])
def test_a_resumed_run_keeps_its_dropout_unless_another_is_given(recipe, tmp_path, given, rate):
    fit(recipe(lora_dropout=0.25, merge_lora=False), tmp_path / "run", StopAt(1), **SETTINGS)
    fit(recipe(merge_lora=False, **given), tmp_path / "run", **SETTINGS)
    assert json.loads((tmp_path / "run/model/adapter_config.json").read_text())["lora_dropout"] == rate


def test_a_dropout_of_zero_is_the_same_run_as_none(recipe, tmp_path):
    fit(recipe(), tmp_path / "run", **SETTINGS)
    assert fit(recipe(lora_dropout=0), tmp_path / "run", **SETTINGS).result.reused


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({"use_dora": True}, {}, "has use_dora True"),
        ({"modules_to_save": ["lm_head"]}, {}, "has modules_to_save"),
        ({"init_lora_weights": "pissa"}, {}, "has init_lora_weights pissa"),
        ({"rank_pattern": {"up_proj": 1}}, {}, "has another rank"),
        ({"r": 4}, {}, "Give --recipe.lora_rank 4"),
        ({}, {"lora_rank": 0}, "Give --recipe.lora_rank 2"),
        ({}, {"lora_targets": ["q_proj"]}, "Leave out --recipe.lora_targets"),
        (None, {}, "nothing says their alpha"),
    ],
)
def test_an_adapter_that_would_change_its_meaning_is_refused(recipe, decoder, tmp_path, options, fields, message):
    save_adapter(decoder, tmp_path / "theirs", **options or {})
    if options is None:
        (tmp_path / "theirs/adapter_config.json").unlink()
    assert message in told(recipe(**fields), tmp_path / "run", init_from=tmp_path / "theirs", **SETTINGS)


@pytest.mark.parametrize("part", ["", "model"])
@pytest.mark.parametrize("fields", [{"lora_rank": 0}, {"merge_lora": False}], ids=["all weights", "adapter"])
def test_markers_that_the_source_has_learnt_as_text_stay_text(recipe, lender, tmp_path, fields, part):
    first = fit(recipe(chat_template=lender, add_tokens=False, **fields), tmp_path / "first", **SETTINGS).result
    again = recipe(chat_template=lender, **fields | {"merge_lora": True})
    said = told(again, tmp_path / "second", init_from=tmp_path / "first" / part, **SETTINGS)
    assert "Only some weights" not in said
    baseline = json.loads((tmp_path / "second/result.json").read_text())["baseline"]
    assert baseline["eval/loss"] == pytest.approx(first.metrics["eval/loss"], rel=1e-5)


def test_an_export_hands_on_its_experts(recipe, tmp_path):
    fields = {"model": save_decoder(tmp_path / "base", "mixtral"), "lora_rank": 0}
    first = fit(recipe(**fields), tmp_path / "first", **SETTINGS).result
    second = fit(recipe(**fields), tmp_path / "second", init_from=tmp_path / "first/model", **SETTINGS).result
    assert second.baseline["eval/loss"] == pytest.approx(first.metrics["eval/loss"], rel=1e-5)
