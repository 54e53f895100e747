"""Frozen weights in 16 and 4 bits, and the export, against transformers and peft on fp32 weights."""

import json
import shutil

import bitsandbytes.functional as bnb
import peft
import pytest
import torch
from harness import ROOT, assert_close, assert_identical, exported
from safetensors.torch import load_file, save_file
from tiny_models import save_decoder, write_jsonl
from toys import StopAt, fit, told
from transformers import AutoModelForCausalLM

from acctrain import Callback, UsageError
from acctrain.checkpoint.format import Checkpoint
from acctrain.hf.lora import frozen, nf4
from acctrain.hf.losses import chunked_loss
from acctrain.recipes import CausalLM

ROWS = [{"question": f"{a}+{b}", "answer": f"is {a + b}"} for a in range(4) for b in range(3)]
SETTINGS = {"steps": 4, "batch_size": 4, "lr": 0.02, "precision": "fp32", "best_metric": "none"}
IDS = torch.arange(5, 29).view(2, 12)
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},  # its matrices are turned
    "gemma2": {},  # its table scales
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 4},  # its files hold each expert apart
    "mamba": {"state_size": 4},  # it reads its layers' weights without calling them
}


def save_narrow(folder, kind="llama", dtype=torch.bfloat16):
    save_decoder(folder, kind, **FAMILIES[kind])
    AutoModelForCausalLM.from_pretrained(folder).to(dtype).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return save_narrow(tmp_path_factory.mktemp("narrow"))


@pytest.fixture
def recipe(tmp_path, narrow):
    rows = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    return lambda kind=CausalLM, **fields: kind(
        **{"model": narrow, "train": rows, "eval": rows, "lora_rank": 2} | fields
    )


def built(recipe):
    recipe.build_data()
    model = recipe.build_model()
    for name, parameter in model.named_parameters():
        if "lora_B" in name and "dt_proj" not in name:  # Mamba never calls that layer, so its adapter stays at 0
            parameter.data.normal_(std=0.1)
    return model


def logits_and_gradients(model):
    logits = model(input_ids=IDS, use_cache=False).logits
    logits.square().mean().backward()
    return {"logits": logits} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def rounded_to_nf4(weight):
    codes, state = bnb.quantize_4bit(weight.detach().reshape(-1, 64), blocksize=64, quant_type="nf4")
    return bnb.dequantize_4bit(codes, state).view(weight.shape)


def types_in(tensors):
    return {tensor.dtype for tensor in tensors.values()}


@pytest.mark.parametrize("frozen", ["auto", "nf4"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_narrow_weights_compute_and_merge_as_wide_ones_of_the_same_values_do(recipe, tmp_path, kind, frozen):
    base = save_narrow(tmp_path / "base", kind)
    ours = built(made := recipe(model=base, frozen_dtype=frozen, export_dtype="fp32", max_length=64))
    stock = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    stock = peft.get_peft_model(stock, ours.active_peft_config).train()
    held = dict(ours.named_parameters())
    for name, parameter in stock.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(held[name])
        elif held[name].dtype == torch.uint8:
            parameter.data = rounded_to_nf4(parameter)
    large = {name: p for name, p in stock.named_parameters() if "base_layer" in name and "lora_" not in name}
    assert {8 * held[name].nbytes / p.numel() for name, p in large.items() if p.numel() >= 1024} == {
        {"auto": 16, "nf4": 4.5}[frozen]
    }
    assert_close(logits_and_gradients(ours), logits_and_gradients(stock))

    made.export(ours, tmp_path / "ours")
    stock.merge_and_unload().save_pretrained(tmp_path / "stock")
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("ours", "stock")))
    configs = [json.loads((tmp_path / name / "config.json").read_text()) for name in ("ours", "stock")]
    configs[0].pop("rope_theta", None)  # It is there for transformers 4.
    assert configs[0] == configs[1]


@pytest.mark.parametrize("frozen", ["auto", "nf4"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_no_wide_copy_of_a_weight_waits_for_the_backward_pass(recipe, tmp_path, kind, frozen):
    def kept_bytes(frozen):
        model, kept = built(recipe(model=base, frozen_dtype=frozen)), {}
        held = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
        with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.setdefault(id(one), one), lambda one: one):
            model(input_ids=IDS[:1, :2], use_cache=False)
        return sum(one.nbytes for one in kept.values() if one.untyped_storage().data_ptr() not in held)

    base = save_narrow(tmp_path / "base", kind)
    assert kept_bytes(frozen) <= kept_bytes("fp32")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_auto_trains_as_fp32_does_and_exports_only_changed_weights_in_fp32(recipe, tmp_path, dtype):
    base = save_narrow(tmp_path / "base", dtype=dtype)
    wide = fit(recipe(model=base, frozen_dtype="fp32"), tmp_path / "wide", **SETTINGS)
    auto = fit(recipe(model=base), tmp_path / "auto", **SETTINGS)
    assert auto.model.get_input_embeddings().weight.dtype == dtype
    assert auto.result.metrics["eval/loss"] == pytest.approx(wide.result.metrics["eval/loss"], rel=1e-5)
    for name, tensor in exported(tmp_path / "auto").items():
        assert tensor.dtype == (torch.float32 if "_proj" in name else dtype)
    torch.testing.assert_close(exported(tmp_path / "auto"), exported(tmp_path / "wide"), rtol=1e-4, atol=1e-4)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "auto/model").dtype == torch.float32


def test_each_tensor_keeps_its_own_type_whatever_the_config_says(recipe, tmp_path):
    base = save_narrow(tmp_path / "base")
    tensors = load_file(path := f"{base}/model.safetensors")
    tensors = {name: torch.rand(one.shape) if "norm" in name else one.clone() for name, one in tensors.items()}
    save_file(tensors, path, {"format": "pt"})
    fit(recipe(model=base), tmp_path / "run", **SETTINGS)
    untouched = [name for name in tensors if "_proj" not in name]
    assert_identical({n: exported(tmp_path / "run")[n] for n in untouched}, {n: tensors[n] for n in untouched})


@pytest.mark.parametrize(
    "fields, expected",
    [
        ({"lora_rank": 0}, torch.float32),
        ({"lora_rank": 0, "export_dtype": "bf16"}, torch.bfloat16),
        ({"frozen_dtype": "nf4", "export_dtype": "bf16"}, torch.bfloat16),
        ({"export_dtype": "fp16"}, torch.float16),
    ],
)
def test_the_export_has_the_type_that_is_asked_for(recipe, tmp_path, fields, expected):
    fit(recipe(**fields), tmp_path / "run", **SETTINGS | {"steps": 1})
    assert types_in(exported(tmp_path / "run")) == {expected}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").dtype == expected


def test_nf4_resumes_exactly_and_only_as_nf4(recipe, tmp_path):
    whole = fit(recipe(frozen_dtype="nf4"), tmp_path / "whole", **SETTINGS | {"precision": "bf16"})
    fit(recipe(frozen_dtype="nf4"), tmp_path / "paused", StopAt(2), **SETTINGS | {"precision": "bf16"})
    assert "(nf4 before, bf16 now)" in told(recipe(frozen_dtype="bf16"), tmp_path / "paused", **SETTINGS)
    resumed = fit(recipe(), tmp_path / "paused", **SETTINGS | {"precision": "bf16"})
    assert_identical(exported(tmp_path / "paused"), exported(tmp_path / "whole"))
    assert resumed.result.metrics["eval/loss"] == whole.result.metrics["eval/loss"]


def test_a_run_of_the_first_release_keeps_fp32(tmp_path):
    """Its base is stored in fp32. To see the rule, the recipe is asked about a base in bf16."""
    saved = Checkpoint(next((ROOT / "tests/stored/166c5db/lora/checkpoints").iterdir()), trusted=True)

    shutil.copy(ROOT / "tests/stored/166c5db/lora/train.jsonl", tmp_path)
    recipe = CausalLM(model=save_narrow(tmp_path / "base"), train=str(tmp_path / "train.jsonl"), lora_rank=2)
    recipe.before_resume(saved["settings"]["recipe"])
    assert types_in(dict(built(recipe).named_parameters())) == {torch.float32}


def test_a_run_in_fp32_goes_on_and_hands_on_in_fp32(recipe, tmp_path):
    fit(recipe(frozen_dtype="fp32"), tmp_path / "first", StopAt(2), **SETTINGS)
    first = fit(recipe(), tmp_path / "first", **SETTINGS)
    second = fit(recipe(), tmp_path / "second", init_from=tmp_path / "first", **SETTINGS)
    assert types_in(first.model.state_dict()) == types_in(second.model.state_dict()) == {torch.float32}


def test_weights_that_a_subclass_unfreezes_are_trained_in_fp32(recipe, tmp_path):
    class Thawed(CausalLM):
        def build_model(self):
            model = super().build_model()
            model.get_input_embeddings().requires_grad_()
            model.get_base_model().model.layers[0].mlp.up_proj.base_layer.requires_grad_()
            return model

    fit(recipe(Thawed), tmp_path / "auto", **SETTINGS)
    fit(recipe(Thawed, frozen_dtype="fp32"), tmp_path / "wide", **SETTINGS)
    assert_close(exported(tmp_path / "auto"), exported(tmp_path / "wide"))


@pytest.mark.parametrize("where", ["build_optimizer", "on_step"])
def test_weights_that_are_thawed_later_are_trained_and_resumed_in_fp32(recipe, tmp_path, where):
    def thaw(model):
        model.get_base_model().model.layers[0].mlp.up_proj.base_layer.requires_grad_()

    class Late(CausalLM):
        def build_optimizer(self, model, config):
            if where == "build_optimizer":
                thaw(model)
            return super().build_optimizer(model, config)

    class Thaw(Callback):
        def on_step(self, trainer, metrics):
            thaw(trainer.model)

    settings = SETTINGS | {"lr": 1e-4, "ema_decay": 0.3}
    fit(recipe(Late, frozen_dtype="fp32"), tmp_path / "wide", Thaw(), **settings)
    for callbacks in ([StopAt(3)], []):
        fit(recipe(Late), tmp_path / "auto", Thaw(), *callbacks, **settings)
    assert_close(exported(tmp_path / "auto"), exported(tmp_path / "wide"))
    assert "give the same --recipe.frozen_dtype" in told(
        recipe(frozen_dtype="fp32"), tmp_path / "next", init_from=tmp_path / "auto", **settings
    )


def test_a_router_that_is_a_linear_layer_gets_no_adapter(recipe, tmp_path):
    base = save_decoder(tmp_path / "base", "phimoe", num_key_value_heads=2, num_local_experts=4)
    assert fit(recipe(model=base), tmp_path / "run", **SETTINGS).result.status == "finished"


def test_packing_in_pieces_gives_bitsandbytes_own_values(monkeypatch):
    monkeypatch.setattr(nf4, "_AT_ONCE", 128)
    weight = torch.randn(3, 8, 40, generator=torch.Generator().manual_seed(0))
    packed = nf4.pack(weight, weight.device)
    assert torch.equal(nf4.unpack(packed, torch.empty_like(weight)), rounded_to_nf4(weight))


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"frozen_dtype": "int8"}, "Give auto, fp32, bf16 or nf4"),
        ({"frozen_dtype": "nf4", "lora_rank": 0}, "is for LoRA"),
        ({"export_dtype": "bf16", "merge_lora": False}, "Adapters are exported in fp32"),
    ],
)
def test_a_type_that_cannot_be_honoured_is_refused(recipe, fields, message):
    with pytest.raises(UsageError, match=message):
        recipe(**fields)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_inference_upcasts_a_head_in_slices_and_gives_the_same_logits(recipe, tmp_path, monkeypatch, kind):
    model = built(recipe(model=save_narrow(tmp_path / "base", kind))).eval()
    expected = model(input_ids=IDS, use_cache=False).logits.detach()
    head, take, shapes = model.get_output_embeddings().weight, frozen._ScratchBuffer.take, set()

    def noting(scratch, shape, *others):
        shapes.add(tuple(shape))
        return take(scratch, shape, *others)

    monkeypatch.setattr(frozen._ScratchBuffer, "take", noting)
    monkeypatch.setattr(frozen, "_SLICED_FROM", head.numel())
    monkeypatch.setattr(chunked_loss, "_WEIGHTS_AT_ONCE", 11 * head.shape[1])
    with torch.no_grad():
        torch.testing.assert_close(model(input_ids=IDS, use_cache=False).logits, expected)
    assert (11, head.shape[1]) in shapes and tuple(head.shape) not in shapes
