"""This module registers the attention and the mask for a packed stream, in which each example sees only itself."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from acctrain import UsageError
from acctrain.hf.packing.plain_attention import Weighting, attend, plain_attention
from acctrain.hf.packing.stream import Stream, take_rows
from acctrain.hf.packing.varlen import can_use_varlen, varlen_attention

IMPLEMENTATION = "acctrain_stream"

_WIDEST_PADDED_BY_HAND = 1500  # Whisper's window, which is twice as fast that way in bf16.

# Eager attention ignores these arguments too. It takes the window from the mask, since some models do not pass it.
_IGNORED_ARGUMENTS = {
    "cache_position",
    "deterministic",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "sliding_window",
    "use_cache",
}


def _mask(*, attention_mask: Any = None, **options: Any) -> Any:
    """Return the stream with the direction and the window that the model asks for, or else an SDPA mask."""
    if not isinstance(attention_mask, Stream):
        if attention_mask is not None and not attention_mask.is_cpu:  # Looking for padding would wait for the device.
            options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return AttentionMaskInterface()["sdpa"](attention_mask=attention_mask, **options)
    # transformers allows one of these shortcuts unless the model has added a pattern of its own.
    causal = options["allow_is_causal_skip"]
    window = options.get("local_size")
    if not (causal or options.get("allow_is_bidirectional_skip")):
        raise _unsupported(options["config"].model_type, "a mask of its own")
    # A causal window counts the token itself. A bidirectional one is the distance to either side.
    return attention_mask._replace(causal=causal, reach=window - 1 if causal and window else window)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Stream | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attend over (rows, heads, tokens, size), and return (rows, tokens, heads, size) as transformers expects."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    weighting = Weighting(scale, dropout, softcap, s_aux)
    device = value.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    is_padded = not isinstance(attention_mask, Stream)
    if is_padded and weighting.is_plain_softmax and not (query.is_cpu and (dropout or dtype == torch.bfloat16)):
        sdpa = AttentionInterface()["sdpa"]
        return sdpa(module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **others)
    # Rotary embeddings and norms leave some of the three in fp32. One cast here serves all examples.
    query, key, value = (tensor.transpose(1, 2).to(dtype) for tensor in (query, key, value))
    if not isinstance(attention_mask, Stream):
        causal = attention_mask is None and query.shape[1] > 1 and bool(module.is_causal)
        weighting = weighting._replace(bias=others.get("position_bias"))
        return attend(query, key, value, attention_mask, causal, None, weighting, _WIDEST_PADDED_BY_HAND), None
    if unknown := {name for name, given in others.items() if given is not None} - _IGNORED_ARGUMENTS:
        raise _unsupported(type(module).__name__, f"the argument {min(unknown)}")
    return _within_examples(query.squeeze(0), key.squeeze(0), value.squeeze(0), attention_mask, weighting)[None], None


@torch.compiler.disable  # Each stream has other lengths, and would be compiled anew.
def _within_examples(query: Tensor, key: Tensor, value: Tensor, stream: Stream, weighting: Weighting) -> Tensor:
    copies = stream.copies
    if copies is not None:
        query, key, value = (take_rows(tensor, copies.spread) for tensor in (query, key, value))
        return _within_examples(query, key, value, stream._replace(copies=None), weighting).index_select(0, copies.kept)
    if stream.attention:
        return stream.attention(query, key, value, stream, weighting)
    if can_use_varlen(query, key, value, stream, weighting):
        return varlen_attention(query, key, value, stream, weighting.scale)
    return plain_attention(query, key, value, stream, weighting)


def _unsupported(who: str, what: str) -> UsageError:
    return UsageError(
        f"In transformers {transformers.__version__}, {who} gives attention {what}, which acctrain does not know how "
        "to apply to packed examples. Update acctrain, or install an earlier transformers."
    )


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
