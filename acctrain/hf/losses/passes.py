"""This module runs forward passes that compute only what the loss needs, with the result of the ordinary pass."""

import logging
import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from torch import Tensor, nn

from acctrain import Mean
from acctrain.errors import UsageError
from acctrain.files.prepared.splits import Split
from acctrain.hf.lora.adapters import base_of
from acctrain.hf.lora.token_rows import rows_of
from acctrain.hf.losses.balancing import balancing_coefficient, with_balancing
from acctrain.hf.losses.chunked_loss import TiedTable, chunked_cross_entropy, chunked_predictions, chunked_token_losses
from acctrain.hf.packing.attention import IMPLEMENTATION
from acctrain.hf.packing.batches import Collator
from acctrain.hf.packing.families import DECODERS, ENCODER_TAILS, logit_cap, logit_scale
from acctrain.hf.packing.stream import Stream, take_rows
from acctrain.launching.cpu import release_freed_pages
from acctrain.patching import replaced

_EXAMPLES_AT_ONCE = 32

log = logging.getLogger(__name__)
_warn_once = cache(log.warning)


def class_logits(model: Any, batch: dict[str, Any]) -> Tensor:
    """Return a sequence classifier's logits, with a row for each example of a `Collator`'s batch."""
    model = base_of(model)
    if not _is_packed(batch):
        return model(**batch["inputs"]).logits
    if model.config.model_type in DECODERS:
        return _decoder_logits(model, batch)
    if model.config.model_type == "modernbert":
        return _modernbert_logits(model, batch)

    def first_tokens(module: nn.Module, streams: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(stream[0].index_select(0, batch["starts"])[:, None] for stream in streams)

    # Only each example's first token is pooled. Cutting the stream to a batch of one-token sequences spares most
    # of the last block, and lets the model's own pooler and head run unchanged.
    blocks, tail = ENCODER_TAILS[model.config.model_type]
    last = model.base_model.get_submodule(blocks)[-1]
    uncompiled = torch.compiler.disable(last.forward)  # It would get the other blocks' code, which has no hook.
    with last.get_submodule(tail).register_forward_pre_hook(first_tokens), replaced(last, "forward", uncompiled):
        return model(**batch["inputs"]).logits


def logits_by_batch(model: Any, examples: Split, collate: Collator) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield a classifier's logits and the labels, for batches of examples of similar lengths."""
    order = np.argsort(examples.records.lengths[examples.rows])
    for part in np.array_split(order, math.ceil(len(order) / _EXAMPLES_AT_ONCE)):
        batch = send_to_device(collate([examples[index] for index in part]), model.device)
        yield class_logits(model, batch).detach().float(), batch["labels"]
    release_freed_pages()  # With many labels, these passes leave the heap full of holes.


def _decoder_logits(model: Any, batch: dict[str, Any]) -> Tensor:
    """Score each example's last token that is not the padding token, as the model's own forward does for a row."""
    states = model.base_model(**batch["inputs"], use_cache=False).last_hidden_state.squeeze(0)
    ids = batch["inputs"]["input_ids"].flatten()
    places = torch.arange(len(ids), device=ids.device) * (ids != model.config.get_text_config().pad_token_id)
    last = F.pad(batch["starts"], (0, 1)).scatter_reduce(0, batch["owners"], places, "amax")[:-1]
    return model.score(states.index_select(0, last))


def _modernbert_logits(model: Any, batch: dict[str, Any]) -> Tensor:
    """Return ModernBERT's logits, pooled within each example. Its own forward would pool over the whole stream."""
    states = model.base_model(**batch["inputs"]).last_hidden_state.squeeze(0)
    if model.config.classifier_pooling == "cls":
        pooled = states.index_select(0, batch["starts"])
    else:
        examples = len(batch["starts"])
        lengths = batch["inputs"]["attention_mask"].bounds.diff()
        sums = states.new_zeros(examples + 1, states.shape[1], dtype=torch.float32)
        sums = sums.index_add(0, batch["owners"], states.float())
        pooled = (sums[:examples] / lengths[:examples, None]).to(states.dtype)
    return model.classifier(model.drop(model.head(pooled)))


def language_model_loss(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """Return the mean `loss` of the marked tokens. In training, a mixture of experts adds its balancing loss."""
    model = base_of(model)
    if not (model.training and balancing_coefficient(model)):
        return {"loss": Mean(summed_token_loss(model, batch), len(batch["marked"]))}
    total, output = token_loss(model, batch, output_router_logits=True)
    if not output.router_logits:  # Its config may have made every layer dense.
        _warn_once("The model gives no router logits, so it trains without a balancing loss.")
        return {"loss": Mean(total, len(batch["marked"]))}
    return with_balancing(model, total, output.router_logits, batch)


def token_log_probs(model: Any, batch: dict[str, Any], temperature: float = 1.0) -> Tensor:
    """Return the log-probability of each marked token of a batch, without ever holding all the logits."""
    return -token_loss(base_of(model), batch, summed=False, temperature=temperature)[0]


def token_logits(model: Any, batch: dict[str, Any]) -> Tensor:
    """Return the logits that predict each marked token of a batch, in fp32, with a row for each."""
    return _model_logits(base_of(model), batch)[0]


def summed_token_loss(model: Any, batch: dict[str, Any]) -> Tensor:
    """Return the summed negative log-likelihood of the marked tokens. No other token gets logits."""
    return token_loss(model, batch)[0]


def token_loss(
    model: Any, batch: dict[str, Any], *, summed: bool = True, temperature: float = 1.0, **options: Any
) -> tuple[Tensor, Any]:
    """Return the loss of the marked tokens, and the model's output. `options` go to the model."""
    if not _is_packed(batch):
        logits, output = _model_logits(model, batch, **options)
        if temperature != 1:
            logits = logits / temperature
        return F.cross_entropy(logits, _targets(batch), reduction="sum" if summed else "none"), output
    chunked = chunked_cross_entropy if summed else chunked_token_losses
    return _through_chunked_head(model, batch, chunked, options, temperature)


def token_predictions(model: Any, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the loss of each marked token, and the token that the model finds likeliest in its place."""
    model = base_of(model)
    if _is_packed(batch):
        return _through_chunked_head(model, batch, chunked_predictions, {})[0]
    logits, _ = _model_logits(model, batch)
    return F.cross_entropy(logits, _targets(batch), reduction="none"), logits.argmax(1)


def _targets(batch: dict[str, Any]) -> Tensor:
    return batch["inputs"]["input_ids"].flatten().index_select(0, batch["marked"])


def _through_chunked_head(
    model: Any, batch: dict[str, Any], chunked: Callable[..., Any], options: dict[str, Any], temperature: float = 1.0
) -> tuple[Any, Any]:
    """Run a packed batch up to the head. Return what `chunked` makes of the states, and the model's output."""
    inputs = _inputs_for(model, batch, options)
    head = model.get_output_embeddings()
    table = model.get_input_embeddings()
    weight = head.weight
    only_looks_up = type(table).forward is nn.Embedding.forward and not rows_of(table)  # Gemma's also scales.
    is_plain = weight.requires_grad and weight.is_cpu and weight.dtype == torch.float32
    if weight is table.weight and is_plain and only_looks_up:
        inputs["inputs_embeds"], weight = TiedTable.apply(weight, inputs.pop("input_ids"), table.padding_idx)
    output = model.base_model(**inputs)
    states = _predicting_states(output.last_hidden_state, batch)
    scale = logit_scale(model.config) / temperature
    if scale != 1:
        states = states * scale
    bias = head.bias if head.bias is None or temperature == 1 else head.bias / temperature
    cap = logit_cap(model.config)
    rows = rows_of(head)
    shifts = (rows.ids, rows.shifts(states, weight)) if rows else ()
    return chunked(states, weight, _targets(batch), bias, cap and cap / temperature, *shifts), output


def _model_logits(model: Any, batch: dict[str, Any], **options: Any) -> tuple[Tensor, Any]:
    """Run the model's own forward to the end, so that it applies its own scaling or capping of the logits."""

    def only_predicting(head: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
        return _predicting_states(args[0], batch)[None] if args[0].ndim == 3 else None

    with model.get_output_embeddings().register_forward_pre_hook(only_predicting):
        output = model(**_inputs_for(model, batch, options))
    logits = output.logits
    if logits.shape[:2] != (1, len(batch["marked"])):  # It did not call the head on a row for each token.
        logits = _predicting_states(logits, batch)
    return logits.flatten(0, -2).float(), output


def _inputs_for(model: Any, batch: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    inputs = {**batch["inputs"], "use_cache": False, **options}
    if not _is_packed(batch):
        return inputs
    if model.config._attn_implementation != IMPLEMENTATION:
        raise UsageError(
            f"This batch is packed, and {type(model).__name__} cannot keep its examples apart. Load the model with "
            "acctrain.hf.TextModel, and choose one of a family that is packed too."
        )
    if model.config.model_type.startswith("gemma4"):
        inputs["logits_to_keep"] = None  # Given a number, even 0, it would cut rows out of the mask.
    return inputs


def _predicting_states(states: Tensor, batch: dict[str, Any]) -> Tensor:
    """Return the states of the tokens that come before the marked ones."""
    positions = batch["before"] if "before" in batch else batch["marked"] - 1
    return take_rows(states.flatten(0, 1), positions)


def _is_packed(batch: dict[str, Any]) -> bool:
    return isinstance(batch["inputs"]["attention_mask"], Stream)
