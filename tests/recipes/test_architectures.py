"""Each family of language models against its eager, padded pass in transformers."""

import copy

import pytest
import torch
import transformers
from architectures import (
    LONG,
    SHORT,
    TOLERANCE,
    compare,
    distance,
    make_examples,
    our_loss,
    padded,
    small_config,
    small_model,
    stock_loss,
)

from acctrain import UsageError
from acctrain.hf.packing import plain_attention
from acctrain.hf.packing.batches import Collator
from acctrain.hf.packing.families import DECODERS, packs_for_generating
from acctrain.hf.packing.fitting import fit_out
from acctrain.hf.packing.token_cap import token_cap

DENSE = ["mistral", "gemma", "gemma2", "gemma3_text", "gemma3", "phi", "phi3", "olmo", "olmo2", "smollm3", "granite"]
MIXTURES = ["mixtral", "qwen3_moe", "olmoe", "gpt_oss"]
OTHERS = sorted(DECODERS.intersection(transformers.CONFIG_MAPPING.keys()).difference(DENSE, MIXTURES))


def long(kinds):
    return [pytest.param(kind, marks=pytest.mark.long) for kind in kinds]


@pytest.mark.parametrize("kind", DENSE + MIXTURES + long(OTHERS))
def test_packed_equals_padded_in_loss_and_gradients(kind):
    model = small_model(small_config(kind))
    for lengths in (SHORT, LONG):
        result = compare(model, lengths)
        assert result.packed
        assert kind in OTHERS or result.balanced == (kind in MIXTURES)
        assert result.from_padded < TOLERANCE
        assert result.from_alone < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "without"),
    [
        ("mistral", {"sliding_window": None}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("granite", {"logits_scaling": 1.0}),
        ("mixtral", {"router_aux_loss_coef": 0.0}),
    ],
)
def test_the_comparison_would_notice_a_lost_window_cap_scale_or_balancing_loss(kind, without):
    stock, other = small_model(small_config(kind)), fit_out(small_model(small_config(kind, **without)), packed=True)
    examples = make_examples(SHORT)
    expected = stock_loss(stock, examples, balanced=kind in MIXTURES)
    assert distance(other, our_loss(other, Collator(True, 1)(examples)), stock, expected) > 10 * TOLERANCE


@pytest.mark.parametrize("kind", ["lfm2", "mamba", *long(["jamba", "qwen3_next", "recurrent_gemma", "rwkv"])])
def test_recurrent_and_convolutional_layers_see_one_example(kind):
    result = compare(small_model(small_config(kind)), SHORT)
    assert not result.packed
    assert result.from_padded < TOLERANCE
    assert result.from_alone < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("llama", {"is_causal": False}),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"] * 2}),
    ],
)
def test_a_variant_that_is_not_proven_is_padded(kind, options):
    assert not packs_for_generating(small_config(kind, **options))


def test_an_unknown_argument_to_attention_is_refused_and_not_ignored():
    ours = fit_out(small_model(small_config("mistral")), packed=True)
    with pytest.raises(UsageError, match="the argument position_bias"):
        ours.base_model(**Collator(True, 1)(make_examples(SHORT))["inputs"], position_bias=1, use_cache=False)


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_caps_and_sinks_hold_where_the_weights_are_recomputed(kind, monkeypatch):
    monkeypatch.setattr(plain_attention, "_WIDEST_BY_HAND", 16)
    assert compare(small_model(small_config(kind)), LONG).from_padded < TOLERANCE


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss"])
def test_a_fitted_model_still_generates(kind):
    stock = small_model(small_config(kind)).eval()
    ours = fit_out(copy.deepcopy(stock), packed=True)
    inputs = {name: tensor.flip(1) for name, tensor in padded(make_examples([9, 4]))[0].items()}
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    for rows in (slice(1), slice(2)):  # without padding, and with some
        given = {name: tensor[rows] for name, tensor in inputs.items()}
        torch.testing.assert_close(ours.generate(**given, **options).logits, stock.generate(**given, **options).logits)


def test_an_example_that_switches_longrope_over_has_a_pass_to_itself():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    config = small_config("phi3", rope_parameters=rope, original_max_position_embeddings=96)
    assert token_cap(config, usual=512) == 96
    for lengths in (SHORT, [150]):
        assert compare(small_model(config), lengths).from_alone < TOLERANCE
