"""What an export holds beside its weights: the keys that transformers 4.57 reads, and the base model's other files."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from tiny_models import save_encoder, tiny_config, write_csv
from tokenizers import Tokenizer
from toys import fit

from acctrain.errors import collecting_warnings
from acctrain.hf.exporting import base_files
from acctrain.hf.exporting.portable import save_tokenizer
from acctrain.hf.exporting.saving import save_state
from acctrain.recipes import TextClassification

PLAIN, LINEAR = {"rope_type": "default", "rope_theta": 77.0}, {"rope_type": "linear", "factor": 8.0}
LAYERS = {"layer_types": ["full_attention", "sliding_attention"]}
LOCAL = {"sliding_attention": PLAIN | {"rope_theta": 33.0}}
FACTORS = {"short_factor": [1.5] * 4, "long_factor": [3.0] * 4}
FAMILIES = {
    "qwen2": ({"rope_parameters": PLAIN}, {"rope_theta": 77, "rope_scaling": None, "dtype": "float32"}),
    "llama": ({"rope_parameters": PLAIN | LINEAR}, {"rope_theta": 77, "rope_scaling": LINEAR}),
    "gemma3_text": (
        {"rope_parameters": {"full_attention": PLAIN | LINEAR, **LOCAL}, "head_dim": 8, **LAYERS},
        {"rope_theta": 77, "rope_local_base_freq": 33, "rope_scaling": LINEAR},
    ),
    "modernbert": (
        {"rope_parameters": {"full_attention": PLAIN, **LOCAL}, **LAYERS},
        {"global_rope_theta": 77, "local_rope_theta": 33, "global_attn_every_n_layers": 2},
    ),
    "gpt_neox": (
        {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.5}},
        {"rotary_emb_base": 77, "rotary_pct": 0.5},
    ),
    "phi3": (
        {"rope_parameters": PLAIN | {"rope_type": "longrope", **FACTORS}, "original_max_position_embeddings": 80},
        {"rope_theta": 77, "rope_scaling": {"type": "longrope", **FACTORS}},
    ),
    "gemma4_text": ({"vocab_size_per_layer_input": 8, "head_dim": 8}, {"rope_scaling": None}),
    "qwen3_moe": ({"num_experts": 4, "moe_intermediate_size": 8}, {"num_experts": 4}),
}


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_config_has_the_older_keys_and_means_the_same(tmp_path, family):
    options, expected = FAMILIES[family]
    model = transformers.AutoModel.from_config(tiny_config(family, **options))
    save_state(model, model.state_dict(keep_vars=True), tmp_path)
    assert {key: read(tmp_path / "config.json").get(key) for key in expected} == expected
    again = transformers.AutoConfig.from_pretrained(tmp_path)
    assert again.rope_parameters.items() >= model.config.rope_parameters.items()


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("Qwen2Tokenizer", {"extra_special_tokens": ["<a>"]}, {"additional_special_tokens": ["<a>"]}),
        ("GemmaTokenizer", {"extra_special_tokens": {"image_token": "<a>"}}, {"tokenizer_class": "GemmaTokenizer"}),
        ("LlamaTokenizer", {"add_bos_token": True}, {"add_bos_token": True, "add_eos_token": False}),
        ("LlamaTokenizer", {"add_prefix_space": False}, {"tokenizer_class": "PreTrainedTokenizerFast"}),
    ],
)
def test_the_tokenizer_has_the_older_keys_and_means_the_same(tmp_path, kind, options, expected):
    pieces = ["<unk>", "<s>", "</s>", "<pad>", "<mask>", "▁", "a", "b"]
    tokenizer = getattr(transformers, kind)(vocab={one: n for n, one in enumerate(pieces)}, merges=[], **options)
    save_tokenizer(tokenizer, tmp_path)
    config, again = read(tmp_path / "tokenizer_config.json"), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert {key: config[key] for key in expected} == expected
    assert isinstance(config.get("extra_special_tokens", {}), dict)
    assert config["model_input_names"] == ["input_ids", "attention_mask"]
    assert (again("ab <a>"), {*again.all_special_tokens}) == (tokenizer("ab <a>"), {*tokenizer.all_special_tokens})


def test_an_export_carries_the_base_s_other_files_and_none_of_its_padding(tmp_path):
    base = Path(save_encoder(tmp_path / "base"))
    backend = Tokenizer.from_file(str(base / "tokenizer.json"))
    backend.enable_padding(length=128, pad_id=1, pad_token="<pad>")
    backend.enable_truncation(9)
    backend.save(str(base / "tokenizer.json"))
    carried = ["LICENSE", "NOTICE.txt", "USE_POLICY.md", "processor_config.json", "tokenizer.model", "vocab.txt"]
    left = [".env", "license_plates.csv", "special_tokens_map.json", "training_args.bin", "model.onnx", "modules.json"]
    for name in [*carried, *left, "README.md"]:
        (base / name).write_text("{}")
    train = write_csv(tmp_path / "a.csv", [["text", "label"], ["a", "x"], ["b", "y"]])
    for run in ("first", "cached"):
        fit(TextClassification(model=str(base), train=train), tmp_path / run, steps=1)
        model = tmp_path / run / "model"
        assert {path.name for path in model.iterdir() if path.read_bytes() == b"{}"} == {*carried}
        assert len(Tokenizer.from_file(str(model / "tokenizer.json")).encode("a" * 20).ids) == 22
        config = read(model / "tokenizer_config.json")
        assert "max_length" not in config and config["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_a_hub_model_s_files_are_fetched_once_and_come_from_the_cache_without_a_network(tmp_path, monkeypatch):
    (hub := tmp_path / "hub").mkdir(), (cache := tmp_path / "snapshot").mkdir()
    for name in ("LICENSE", "README.md", "model.safetensors"):
        (hub / name).write_text(name)
    monkeypatch.setattr(base_files.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(base_files, "try_to_load_from_cache", lambda _, name: str(cache / name))
    monkeypatch.setattr(base_files, "list_repo_files", lambda *_, **__: [path.name for path in hub.iterdir()])
    monkeypatch.setattr(base_files, "hf_hub_download", lambda _, name, **__: shutil.copy(hub / name, cache))
    assert base_files.read_base_files("owner/name", base_files.LEGAL) == {"LICENSE": b"LICENSE"}
    assert [path.name for path in cache.iterdir()] == ["LICENSE"]
    shutil.rmtree(hub)
    with collecting_warnings("acctrain") as warnings:
        assert base_files.read_base_files("owner/name", base_files.LEGAL) == {"LICENSE": b"LICENSE"}
    assert "only the cached" in warnings[0]
