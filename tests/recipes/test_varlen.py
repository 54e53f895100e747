"""The way to torch's variable-length attention and back, with its kernels emulated."""

import flash
import pytest
import torch
from architectures import LONG, SHORT, TOLERANCE, compare, half_precision_errors, small_config, small_model
from torch.nn.attention import varlen as torch_varlen

from acctrain.hf.packing import varlen
from acctrain.hf.packing.plain_attention import Weighting, plain_attention
from acctrain.hf.packing.stream import stream_of

REAL = torch_varlen.varlen_attn


@pytest.fixture(autouse=True)
def calls(monkeypatch, caplog):
    monkeypatch.setattr(varlen, "_DEVICES", {"cpu"})
    monkeypatch.setattr(varlen, "_FAULTS", {})
    monkeypatch.setattr(varlen.log, "handlers", [caplog.handler])
    monkeypatch.setattr(varlen.log, "propagate", False)
    with flash.emulated() as calls:
        yield calls


@pytest.mark.parametrize(("lengths", "checkpointed"), [(SHORT, False), (LONG, True)])
def test_a_model_s_windows_reach_the_kernel(calls, caplog, lengths, checkpointed):
    mine, theirs = half_precision_errors("gemma3_text", lengths, "cpu", checkpointed=checkpointed)
    assert mine < 1.5 * theirs
    assert {(5, 0), (-1, 0)} < set(calls)
    assert not caplog.records


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("reach", [None, 0, 4, 29, 30])
def test_it_equals_the_plain_path(causal, reach):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(SHORT), heads, 8).half() for heads in (4, 2, 2)]
    stream = stream_of(SHORT)._replace(causal=causal, reach=reach)
    assert varlen.can_use_varlen(*inputs, stream, Weighting(0.2))
    expected = plain_attention(*(tensor.float() for tensor in inputs), stream, Weighting(0.2))
    torch.testing.assert_close(varlen.varlen_attention(*inputs, stream, 0.2), expected.half())


def test_the_signature_of_torch_2_11_serves(calls, caplog, monkeypatch):
    def earlier(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1)):
        return REAL(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale=scale, window_size=window_size)

    monkeypatch.setattr(torch_varlen, "varlen_attn", earlier)
    mine, theirs = half_precision_errors("mistral", SHORT, "cpu")
    assert mine < 1.5 * theirs
    assert (5, 0) in calls
    assert not caplog.records


def too_old(*arguments, **options):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")


def one_token_more(*arguments, window_size, **options):
    return REAL(*arguments, window_size=(window_size[0] + 1, 0), **options)


def without_the_scale(*arguments, scale, **options):
    return REAL(*arguments, **options)


def wrong_gradient(query, *arguments, **options):
    return REAL(2 * query - query.detach(), *arguments, **options)


def not_a_number(query, *arguments, **options):
    return REAL(query * torch.nan, *arguments, **options)


@pytest.mark.parametrize("faulty", [too_old, one_token_more, without_the_scale, wrong_gradient, not_a_number])
def test_a_faulty_kernel_is_left_with_one_warning(calls, caplog, monkeypatch, faulty):
    monkeypatch.setattr(torch_varlen, "varlen_attn", faulty)
    mine, theirs = half_precision_errors("mistral", SHORT, "cpu")
    assert mine < 1.5 * theirs
    assert len(calls) <= 1
    (record,) = caplog.records
    assert ("Ampere" if faulty is too_old else "differs from plain attention") in record.getMessage()


def test_fp32_caps_sinks_and_dropout_take_the_plain_path(calls):
    assert compare(small_model(small_config("mistral")), SHORT).from_padded < TOLERANCE
    inputs = [torch.zeros(5, 2, 8, dtype=torch.bfloat16)] * 3
    for options in ({"dropout": 0.1}, {"cap": 50.0}, {"sinks": torch.zeros(2)}):
        assert not varlen.can_use_varlen(*inputs, stream_of([5]), Weighting(1.0, **options))
    assert not calls


def test_the_trial_works_in_inference_mode_and_draws_none_of_the_run_s_random_numbers():
    before = torch.get_rng_state()
    with torch.inference_mode():
        assert varlen.can_use_varlen(*[torch.zeros(5, 2, 8, dtype=torch.bfloat16)] * 3, stream_of([5]), Weighting(1.0))
    assert torch.equal(torch.get_rng_state(), before)
