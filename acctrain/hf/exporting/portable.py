"""This module writes an export's config and tokenizer so that transformers 4.57 reads them as transformers 5 does.

Converters and servers, such as llama.cpp's, pin the older release. It ignores the keys that it does not know.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers

_NEOX = ("gpt_neox", "gpt_neox_japanese")
_MODERNBERT = ("modernbert", "modernbert-decoder")
_GEMMA3 = ("gemma3_text", "gemma3n_text")
_THETA_KEYS = dict.fromkeys(_NEOX, "rotary_emb_base") | dict.fromkeys(_MODERNBERT, "global_rope_theta")
_LOCAL_THETA_KEYS = dict.fromkeys(_GEMMA3, "rope_local_base_freq") | dict.fromkeys(_MODERNBERT, "local_rope_theta")

_PER_CALL_KEYS = ("max_length", "stride", "truncation_strategy", "pad_to_multiple_of", "pad_token_type_id")
_PER_LOAD_KEYS = ("is_local", "local_files_only")
# Given `add_prefix_space`, 4.57 builds these anew from a SentencePiece file, and ignores tokenizer.json.
_REBUILT = ("LlamaTokenizer", "T5Tokenizer")


def add_older_config_keys(path: Path) -> None:
    """Add to the `config.json` in a folder the keys that transformers 4.57 knows by other names."""
    file = path / "config.json"
    if not file.exists():  # An adapter has none.
        return
    config = json.loads(file.read_bytes(), object_hook=lambda part: part | _older_rope(part) | _older_layers(part))
    _write(file, config)


def _older_rope(config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_parameters")
    if not isinstance(rope, dict):
        return {}
    family = config.get("model_type", "")
    older = {}
    # Other families with settings for each type of layer are newer than 4.57, and would misread the older keys.
    if "full_attention" in rope and family in (*_GEMMA3, *_MODERNBERT, "olmo3"):
        if family in _LOCAL_THETA_KEYS and rope.get("sliding_attention"):
            older[_LOCAL_THETA_KEYS[family]] = rope["sliding_attention"]["rope_theta"]
        local = rope.get("sliding_attention") or {}
        rope = rope["full_attention"] or {}
        if family in _MODERNBERT and rope | {"rope_theta": 0} != local | {"rope_theta": 0}:
            rope = {"rope_theta": rope["rope_theta"]}  # Its older key would scale both types of layer.
    if "rope_theta" not in rope:
        return {}
    scaling = dict(rope)
    older[_THETA_KEYS.get(family, "rope_theta")] = scaling.pop("rope_theta")
    if "partial_rotary_factor" in scaling:
        older["rotary_pct" if family in _NEOX else "partial_rotary_factor"] = scaling.pop("partial_rotary_factor")
    if family in ("phi3", "phi4_multimodal") and "long_factor" in scaling:  # These refuse any other key.
        scaling = {"type": "longrope", "short_factor": scaling["short_factor"], "long_factor": scaling["long_factor"]}
    if scaling not in ({}, {"rope_type": "default"}):
        older["rope_scaling"] = scaling
    return older


def _older_layers(config: dict[str, Any]) -> dict[str, Any]:
    family = config.get("model_type")
    types = config.get("layer_types")
    if family in ("mt5", "umt5") or config.get("scale_decoder_outputs") is False:
        return {"tie_word_embeddings": False}  # transformers 5 writes True for every T5, and 4.57 would tie its head.
    if family == "qwen3_moe" and "num_local_experts" in config:
        return {"num_experts": config["num_local_experts"]}
    if family in _MODERNBERT and types:
        return {"global_attn_every_n_layers": [*types, "full_attention"].index("full_attention", 1)}
    if family == "granitemoehybrid" and types:
        older = {"linear_attention": "mamba", "full_attention": "attention"}
        return {"layer_types": [older.get(kind, kind) for kind in types]}
    return {}


def save_tokenizer(tokenizer: Any, path: Path) -> None:
    """Save a tokenizer that pads and truncates only when it is asked to."""
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    tokenizer.save_pretrained(path)

    file = path / "tokenizer_config.json"
    config = json.loads(file.read_bytes())
    for key in (*_PER_CALL_KEYS, *_PER_LOAD_KEYS):
        config.pop(key, None)
    is_rebuilt = config["tokenizer_class"] in _REBUILT and config.get("add_prefix_space") is not None
    if config["tokenizer_class"] == "TokenizersBackend" or is_rebuilt:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        config["add_prefix_space"] = backend.pre_tokenizer.add_prefix_space
    # The defaults of these depend on the class and on the release.
    config |= {"model_input_names": tokenizer.model_input_names, "padding_side": tokenizer.padding_side}
    _write(file, _with_older_special_tokens(config, tokenizer))


def _with_older_special_tokens(config: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    config = dict(config)
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named
    added = tokenizer.added_tokens_decoder
    config["added_tokens_decoder"] = {str(number): token.__getstate__() for number, token in added.items()}
    # From these two keys, some classes of 4.57 build a template that replaces the one in tokenizer.json.
    encoding = tokenizer.backend_tokenizer.encode("a")
    first, last = (encoding.ids[end] if encoding.ids and encoding.special_tokens_mask[end] else -1 for end in (0, -1))
    config["add_bos_token"] = first == tokenizer.bos_token_id
    config["add_eos_token"] = last == tokenizer.eos_token_id
    return config


def _write(file: Path, config: dict[str, Any]) -> None:
    file.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
