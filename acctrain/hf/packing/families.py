"""This module lists the models that can be packed. `benchmarks/architectures.py` checks each against its padded pass.

Any other is padded: recurrent and convolutional layers would carry one example into the next, and chunked or sparse
attention, ALiBi and some position schemes count from the start of the row.
"""

from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

# These encoders pool their first token. Each maps to its blocks, and to the module from which tokens no longer mix.
_BERT_TAIL = ("encoder.layer", "attention.output")
ENCODER_TAILS = {
    "bert": _BERT_TAIL,
    "camembert": _BERT_TAIL,
    "distilbert": ("transformer.layer", "sa_layer_norm"),
    "roberta": _BERT_TAIL,
    "xlm-roberta": _BERT_TAIL,
}
ENCODERS = {*ENCODER_TAILS, "modernbert"}


def _names(text: str) -> set[str]:
    return set(text.split())


# The decoders are grouped by what they do to the output of their head.
_UNCHANGED = _names("""
    afmoe apertus apertus1p5_text arcee aria_text axk1 biogpt bitnet codegen ctrl cwm dbrx deepseek_v2 deepseek_v3
    diffllama dots1 ergo ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe flex_olmo flint gemma gemma3 glm glm4
    glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss gptj helium hunyuan_v1_dense hunyuan_v1_moe hy_v3
    internlm3 iquestcoder jais2 jetmoe kolibri1 laguna llama longcat_flash mellum mimo_v2_flash minicpm5_moe
    minimax_m2 ministral ministral3 mistral mixtral nemotron olmo olmo2 olmo3 olmoe opt param2moe persimmon phi phi3
    phimoe qwen2 qwen2_moe qwen3 qwen3_moe sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 youtu
""")
_CAPPED = _names("""
    beam gemma2 gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified_text nanochat vaultgemma
""")
_DIVIDED = _names("""
    granite granite_swa granitemoe granitemoe_swa granitemoeshared minicpm3
""")
_MULTIPLIED = {
    "cohere": "logit_scale",
    "cohere2": "logit_scale",
    "cohere2_moe": "logit_scale",
    "hyperclovax": "logits_scaling",
}
DECODERS = {*_UNCHANGED, *_CAPPED, *_DIVIDED, *_MULTIPLIED}


def packs_for_classifying(config: Any) -> bool:
    return config.model_type in ENCODERS and not getattr(config, "chunk_size_feed_forward", 0)


def packs_for_generating(config: Any) -> bool:
    text = config.get_text_config()
    return (
        config.model_type in DECODERS
        and _accepts_custom_attention(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
        and set(getattr(text, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and getattr(text, "is_causal", True)
        and getattr(text, "use_bidirectional_attention", None) in (None, False, "vision")
    )


def _accepts_custom_attention(kind: Any) -> bool:
    """Return whether a model class accepts a custom attention, as GPT-J once did not. If unknown, return False."""
    return hasattr(kind, "_can_set_attn_implementation") and kind._can_set_attn_implementation()


def packs_for_embedding(config: Any) -> bool:
    decoders = ("llama", "mistral", "qwen2", "qwen3")  # Embedding models are made from these.
    return packs_for_classifying(config) or (config.model_type in decoders and packs_for_generating(config))


def logit_scale(config: Any) -> float:
    if config.model_type in _MULTIPLIED:
        return getattr(config, _MULTIPLIED[config.model_type])
    return 1 / config.logits_scaling if config.model_type in _DIVIDED else 1.0


def logit_cap(config: Any) -> float | None:
    return config.get_text_config().final_logit_softcapping if config.model_type in _CAPPED else None
