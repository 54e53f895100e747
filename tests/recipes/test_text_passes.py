"""The fast passes against each model's ordinary pass in transformers."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from architectures import LONG, SHORT, make_examples, padded
from tiny_models import tiny_config
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from acctrain.files.prepared.splits import Example
from acctrain.hf.lengths import POSITIONS_FOLLOW_PADDING
from acctrain.hf.losses import chunked_loss
from acctrain.hf.losses.passes import class_logits, summed_token_loss
from acctrain.hf.packing.batches import Collator
from acctrain.hf.packing.dropout import dropout
from acctrain.hf.packing.families import packs_for_classifying, packs_for_generating
from acctrain.hf.packing.fitting import fit_out
from acctrain.hf.packing.plain_attention import Weighting, plain_attention
from acctrain.hf.packing.stream import stream_of

ENCODERS = ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "modernbert"]
DECODERS = ["gpt2", "llama", "qwen2", "qwen3", "gemma2", "granite"]


def build(kind, classifying, **options):
    """The stock model, our fitted-out copy with preset gradients as the trainer has them, and its collator."""
    torch.manual_seed(0)
    config = tiny_config(kind, num_labels=3, **options)
    auto_class = AutoModelForSequenceClassification if classifying else AutoModelForCausalLM
    stock = auto_class.from_config(config, attn_implementation="eager").train()
    packed = (packs_for_classifying if classifying else packs_for_generating)(config)
    assert packed == (kind in (ENCODERS if classifying else DECODERS))
    ours = fit_out(copy.deepcopy(stock), packed=packed)
    for parameter in ours.parameters():
        parameter.grad = torch.zeros_like(parameter)
    types = classifying and hasattr(config, "type_vocab_size")
    return stock, ours, Collator(packed, 1, types, kind in POSITIONS_FOLLOW_PADDING)


def stock_token_loss(model, examples):
    inputs, marks = padded(examples)
    return model(**inputs, labels=inputs["input_ids"].where(marks == 1, -100)).loss


def assert_same_update(stock, expected, ours, loss):
    torch.testing.assert_close(loss, expected)
    expected.backward()
    loss.backward()
    for (name, theirs), mine in zip(stock.named_parameters(), ours.parameters(), strict=True):
        assert not mine.grad.is_sparse
        torch.testing.assert_close(
            mine.grad, theirs.grad, atol=2e-5, rtol=1e-4, msg=lambda text, n=name: f"{n}: {text}"
        )


@pytest.mark.parametrize("lengths", [SHORT, LONG], ids=["short", "long"])
@pytest.mark.parametrize("kind", [*ENCODERS, "electra", "gpt2", "llama"])
def test_classifier_loss_and_gradients_equal_the_padded_pass(kind, lengths):
    stock, ours, collate = build(kind, classifying=True)
    examples = make_examples(lengths)
    if kind in ENCODERS:
        examples[0].ids[2] = 1  # A literal padding token in the text shifts RoBERTa's positions.
    batch = collate(examples)
    expected = stock(**padded(examples, collate.token_types)[0], labels=batch["labels"]).loss
    assert_same_update(stock, expected, ours, F.cross_entropy(class_logits(ours, batch), batch["labels"]))


@pytest.mark.parametrize("lengths", [SHORT, LONG], ids=["short", "long"])
@pytest.mark.parametrize("kind", DECODERS)
def test_token_loss_and_gradients_equal_the_padded_pass(kind, lengths, monkeypatch):
    monkeypatch.setattr(chunked_loss, "_LOGITS_AT_ONCE", 2000)
    monkeypatch.setattr(chunked_loss, "_CACHED_LOGITS", 500)
    stock, ours, collate = build(kind, classifying=False)
    examples = make_examples(lengths)
    batch = collate(examples)
    loss = summed_token_loss(ours, batch) / len(batch["marked"])
    assert_same_update(stock, stock_token_loss(stock, examples), ours, loss)


@pytest.mark.parametrize("seed", range(8))
def test_what_examples_begin_with_is_computed_once_and_trains_as_if_it_were_not(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(2, 12, 9)
    examples = [
        Example(random.integers(5, 7, size), (np.arange(size) > seed % 2).astype(np.uint8), 0) for size in sizes
    ]
    examples += examples[:1]
    stock, ours, _ = build("llama", classifying=False, tie_word_embeddings=seed < 4)
    batch = Collator(True, 1, causal=True)(examples)
    beginnings = {tuple(example.ids[: end + 1]) for example in examples for end in range(len(example.ids))}
    assert (batch["inputs"]["input_ids"] != 1).sum() == len(beginnings)
    loss = summed_token_loss(ours, batch) / len(batch["marked"])
    assert_same_update(stock, stock_token_loss(stock, examples), ours, loss)


@pytest.mark.parametrize(("causal", "reach"), [(False, None), (True, None), (False, 3), (True, 3)])
@pytest.mark.parametrize("seed", range(3))
def test_plain_attention_is_attention_within_each_example_and_its_gradient_holds_under_dropout(seed, causal, reach):
    torch.manual_seed(seed)
    lengths = torch.randint(1, 30 + 40 * seed, (6,)).tolist()
    stream = stream_of(lengths)._replace(causal=causal, reach=reach)
    shapes = (6, 4), (2, 4), (2, 3)
    inputs = [torch.randn(sum(lengths), *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    owners, places = torch.arange(6).repeat_interleave(torch.tensor(lengths)), torch.arange(sum(lengths))
    behind = places[:, None] - places
    allowed = (owners[:, None] == owners) & (behind.abs() <= (reach or 999)) & ((behind >= 0) | (not causal))
    by_head = (tensor.transpose(0, 1) for tensor in inputs)
    expected = F.scaled_dot_product_attention(*by_head, allowed, scale=0.3, enable_gqa=True).transpose(0, 1)
    torch.testing.assert_close(plain_attention(*inputs, stream, Weighting(0.3)), expected)

    def dropping(*inputs):
        torch.manual_seed(0)
        return plain_attention(*inputs, stream, Weighting(0.3, 0.25))

    assert not torch.allclose(dropping(*inputs), expected)
    assert torch.autograd.gradcheck(dropping, inputs, fast_mode=True)


@pytest.mark.parametrize("lengths", [SHORT, LONG], ids=["short", "long"])
def test_bf16_is_as_near_the_true_gradient_as_the_stock_model_in_bf16(lengths):
    stock, ours, collate = build("llama", classifying=False)
    examples = make_examples(lengths)
    batch = collate(examples)

    def gradient(model, loss):
        model.zero_grad(set_to_none=False)
        loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    true = gradient(stock, stock_token_loss(stock, examples))
    with torch.autocast("cpu", torch.bfloat16):
        theirs, mine = stock_token_loss(stock, examples), summed_token_loss(ours, batch) / len(batch["marked"])
    assert (gradient(ours, mine) - true).norm() < 1.5 * (gradient(stock, theirs) - true).norm()


@pytest.mark.parametrize("lengths", [SHORT, LONG], ids=["short", "long"])
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_attention_with_dropout_is_the_same_attention(kind, lengths):
    """A vanishing rate takes the path written for dropout, and drops nothing."""
    stock, ours, collate = build(kind, classifying=kind == "bert", dropout=1e-12)
    examples = make_examples(lengths)
    expected = stock.eval().base_model(**padded(examples, collate.token_types)[0]).last_hidden_state
    states = ours.base_model(**collate(examples)["inputs"]).last_hidden_state[0, : sum(lengths)]
    torch.testing.assert_close(states, torch.cat([row[:size] for row, size in zip(expected, lengths, strict=True)]))


@pytest.mark.parametrize("lengths", [SHORT, LONG], ids=["short", "long"])
@pytest.mark.parametrize("kind", ENCODERS + DECODERS)
def test_no_example_sees_another(kind, lengths):
    _, ours, collate = build(kind, classifying=kind in ENCODERS, dropout=0.1)
    inputs = collate(make_examples(lengths))["inputs"]
    embedded = ours.get_input_embeddings()(inputs.pop("input_ids")).detach().requires_grad_()
    states = ours.base_model(inputs_embeds=embedded, **inputs, use_cache=False).last_hidden_state[0]
    owners = np.repeat(np.arange(len(lengths)), lengths)
    for example in range(len(lengths)):
        own = np.flatnonzero(owners == example)
        (reach,) = torch.autograd.grad(states[own, 0].sum(), embedded, retain_graph=True)
        assert reach[0].any(1).nonzero()[:, 0].tolist() == own.tolist()


def test_a_tied_table_gets_both_gradients_but_none_for_a_padding_token_in_the_input():
    stock, ours, collate = build("llama", classifying=False, tie_word_embeddings=True)
    ours.zero_grad()
    examples = make_examples(SHORT)
    examples[1].ids[20] = 1
    batch = collate(examples)
    loss = summed_token_loss(ours, batch) / len(batch["marked"])
    assert_same_update(stock, stock_token_loss(stock, examples), ours, loss)


def test_a_fitted_model_still_takes_ordinary_padded_batches():
    stock, ours, _ = build("bert", classifying=True)
    inputs, _ = padded(make_examples(SHORT))
    torch.testing.assert_close(ours(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("lengths", [SHORT, LONG], ids=["short", "long"])
def test_modernbert_takes_the_mean_of_each_example_alone(lengths):
    stock, ours, collate = build("modernbert", classifying=True, classifier_pooling="mean")
    examples = make_examples(lengths)
    batch = collate(examples)
    expected = stock(**padded(examples)[0], labels=batch["labels"]).loss
    assert_same_update(stock, expected, ours, F.cross_entropy(class_logits(ours, batch), batch["labels"]))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("cap", [None, 2.0])
def test_a_frozen_bf16_head_gives_the_fp32_result_without_an_fp32_copy(cap, monkeypatch):
    monkeypatch.setattr(chunked_loss, "_WEIGHTS_AT_ONCE", 64 * 300)
    torch.manual_seed(0)
    weight, bias = torch.randn(1000, 64).bfloat16(), torch.randn(1000).bfloat16()
    states, targets = torch.randn(9, 64, requires_grad=True), torch.randint(1000, (9,))
    logits = F.linear(states, weight.float(), bias.float())
    expected = F.cross_entropy(logits if cap is None else cap * (logits / cap).tanh(), targets, reduction="sum")
    with LargestTensor() as largest:
        loss = chunked_loss.chunked_cross_entropy(states, weight, targets, bias, cap)
        gradient = torch.autograd.grad(loss, states)
    torch.testing.assert_close((loss, gradient), (expected, torch.autograd.grad(expected, states)))
    assert 0 < largest.size <= 64 * 300


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_has_the_right_rate_and_follows_torchs_seed(rate):
    torch.manual_seed(0)
    first, second = dropout(torch.ones(999, 1001), rate), dropout(torch.ones(999, 1001), rate)
    assert (first == 0).float().mean().item() == pytest.approx(rate, abs=0.002)
    assert first.mean().item() == pytest.approx(1, abs=0.004)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(rate**2, abs=0.002)
    torch.manual_seed(0)
    assert torch.equal(dropout(torch.ones(999, 1001), rate), first)
