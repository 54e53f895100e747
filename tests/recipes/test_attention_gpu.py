"""Packed passes on a real GPU. These skip without one."""

import copy

import pytest
import torch
from accelerate.utils import send_to_device
from architectures import (
    LONG,
    SHORT,
    TOLERANCE,
    distance,
    half_precision_errors,
    make_examples,
    our_loss,
    small_config,
    small_model,
    stock_loss,
)

from acctrain.hf.packing import varlen
from acctrain.hf.packing.batches import Collator
from acctrain.hf.packing.fitting import fit_out
from acctrain.hf.packing.plain_attention import Weighting, plain_attention
from acctrain.hf.packing.stream import stream_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_flash = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="needs Ampere or newer"
)


@needs_flash
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("causal", "reach"), [(True, None), (True, 100), (False, None), (False, 64)])
@pytest.mark.parametrize(("key_heads", "size"), [(8, 64), (2, 128), (1, 256)])
def test_the_kernel_passes_its_trial_and_equals_the_plain_path(dtype, causal, reach, key_heads, size):
    torch.manual_seed(0)
    lengths = [700, 1, 129, 33]
    stream = send_to_device(stream_of(lengths), "cuda")._replace(causal=causal, reach=reach)
    upstream, *inputs = (
        torch.randn(sum(lengths), heads, size, device="cuda", dtype=dtype, requires_grad=True)
        for heads in (8, 8, key_heads, key_heads)
    )
    assert varlen.can_use_varlen(*inputs, stream, Weighting(size**-0.5)), varlen._FAULTS
    found = varlen.varlen_attention(*inputs, stream, size**-0.5)
    expected = plain_attention(*(tensor.float() for tensor in inputs), stream, Weighting(size**-0.5))
    results = ((one, *torch.autograd.grad(one, inputs, upstream.to(one.dtype))) for one in (found, expected))
    for one, other in zip(*results, strict=True):
        assert (one.float() - other.float()).norm() < 0.02 * other.float().norm()


@pytest.mark.parametrize("lengths", [SHORT, LONG], ids=["short", "long"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gemma3_text", "mixtral", "gpt_oss"])
def test_packed_equals_padded_in_fp32(kind, lengths):
    stock, examples = small_model(small_config(kind)).cuda(), make_examples(lengths)
    ours = fit_out(copy.deepcopy(stock), packed=True)
    loss = our_loss(ours, send_to_device(Collator(True, 1)(examples), "cuda"))
    assert distance(ours, loss, stock, stock_loss(stock, examples, balanced=kind in ("mixtral", "gpt_oss"))) < TOLERANCE


@needs_flash
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gemma3_text"])
def test_bf16_is_as_near_the_true_gradient_as_the_stock_model_in_bf16(kind, checkpointed):
    mine, theirs = half_precision_errors(kind, LONG, "cuda", checkpointed=checkpointed)
    assert mine < 1.5 * theirs


@needs_flash
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gemma3_text"])
def test_a_pass_never_waits_for_the_gpu(kind):
    ours = fit_out(small_model(small_config(kind)), packed=True).cuda()
    batch = send_to_device(Collator(True, 1)(make_examples(LONG)), "cuda")
    try:
        for mode in ("default", "error"):  # The first pass tries the kernel out.
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda", torch.bfloat16):
                loss = our_loss(ours, batch)
            loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
