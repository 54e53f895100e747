"""Write a language model as llama.cpp's GGUF file, through llama.cpp's own package, a tensor at a time."""

from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from acctrain.errors import UsageError, require
from acctrain.hf.generation.responder import Responder
from acctrain.hf.runtimes.gguf_vocabulary import ADVICE, Vocabulary

GGUF_FILE = "model.gguf"


class _Family(NamedTuple):
    """A family is one of llama.cpp's architectures, with what it expects of the weights."""

    architecture: str
    interleaves: bool = False
    """Its rotary embedding pairs neighbours, where transformers pairs the two halves of a head."""
    offsets_norms: bool = False
    """transformers adds 1 to each norm's weight as it computes, and llama.cpp does not."""


_FAMILIES = {
    "gemma": _Family("gemma", offsets_norms=True),
    "gemma2": _Family("gemma2", offsets_norms=True),
    "gemma3_text": _Family("gemma3", offsets_norms=True),
    "llama": _Family("llama", interleaves=True),
    "mistral": _Family("llama", interleaves=True),
    "qwen2": _Family("qwen2"),
    "qwen3": _Family("qwen3"),
    "smollm3": _Family("smollm3", interleaves=True),
}


def refuse_other_family(config: Any) -> None:
    """Refuse a model whose layers are not known here to be llama.cpp's."""
    if config.model_type not in _FAMILIES:
        raise UsageError(
            f"GGUF is written for Llama, Mistral, Qwen, Gemma and SmolLM, and this is a {config.model_type}. {ADVICE}"
        )
    if (kind := _rope_of(config).get("rope_type", "default")) not in ("default", "linear", "llama3"):
        raise UsageError(f"GGUF is not written for the rotary embedding {kind}. {ADVICE}")


def save_gguf(source: Path, config: Any, responder: Responder, path: Path, *, quantize: str | None) -> None:
    """Write `model.gguf` into a folder, from an export in transformers' format. Its matrices are f16 or q8_0."""
    gguf = require("gguf", "gguf")
    family = _FAMILIES[config.model_type]
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    writer = gguf.GGUFWriter(path / GGUF_FILE, family.architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if quantize else gguf.LlamaFileType.MOSTLY_F16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _describe(writer, config)
    Vocabulary(responder, config.vocab_size).add_to(writer)

    with safe_open(source / "model.safetensors", "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in list(file.keys())}
        extras = _rope_factors(config)
        shapes |= {name: list(values.shape) for name, values in extras.items()}
        types = {name: _type_of(shape, quantize) for name, shape in shapes.items()}
        for name, shape in shapes.items():
            known = name if name in extras else names.get_name(name, try_suffixes=(".weight", ".bias"))
            if known is None:
                raise UsageError(f"llama.cpp has no place for the tensor {name}. {ADVICE}")
            block, block_bytes = gguf.GGML_QUANT_SIZES[types[name]]
            writer.add_tensor_info(known, shape, np.float32, int(np.prod(shape)) // block * block_bytes, types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in shapes:
            values = extras[name] if name in extras else _converted(name, file.get_tensor(name).float(), family, config)
            writer.write_tensor_data(gguf.quants.quantize(values.numpy(), types[name]))
    writer.close()


def _describe(writer: Any, config: Any) -> None:
    """Write the sizes and the constants of the model's layers."""
    gguf = require("gguf", "gguf")
    window = getattr(config, "sliding_window", None)
    length = config.max_position_embeddings
    if window and config.model_type in ("gemma2", "gemma3_text"):
        writer.add_sliding_window(window)
    elif window and "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"]):
        length = min(length, window)  # llama.cpp has no window for this family, and up to here none is needed.
    writer.add_context_length(length)
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if cap := getattr(config, "attn_logit_softcapping", None):
        writer.add_attn_logit_softcapping(cap)
    if cap := getattr(config, "final_logit_softcapping", None):
        writer.add_final_logit_softcapping(cap)

    rope = _rope_of(config)
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if local := config.rope_parameters.get("sliding_attention"):
        writer.add_rope_freq_base_swa(local["rope_theta"])
    if rope.get("rope_type") == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])


def _rope_of(config: Any) -> dict[str, Any]:
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rope_factors(config: Any) -> dict[str, Tensor]:
    """Return Llama 3's stretching of the low frequencies, which llama.cpp takes as a tensor of divisors."""
    rope = _rope_of(config)
    if rope.get("rope_type") != "llama3":
        return {}
    stretched, _ = ROPE_INIT_FUNCTIONS["llama3"](deepcopy(config))
    plain = rope["rope_theta"] ** -(torch.arange(len(stretched)) / len(stretched))
    return {"rope_freqs.weight": plain / stretched}


def _type_of(shape: list[int], quantize: str | None) -> Any:
    gguf = require("gguf", "gguf")
    types = gguf.GGMLQuantizationType
    if len(shape) == 1:
        return types.F32
    block, _ = gguf.GGML_QUANT_SIZES[types.Q8_0]
    return types.Q8_0 if quantize and shape[-1] % block == 0 else types.F16


def _converted(name: str, values: Tensor, family: _Family, config: Any) -> Tensor:
    if family.offsets_norms and name.endswith("norm.weight"):
        return values + 1
    if family.interleaves and name.split(".")[-2] in ("q_proj", "k_proj"):
        return values.unflatten(0, (-1, 2, _head_size(config) // 2)).transpose(1, 2).flatten(0, 2).contiguous()
    return values
