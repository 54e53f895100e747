"""Forward passes that compute only what the loss needs, with the same result as the model's ordinary pass."""

import logging
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acctrain import Mean
from acctrain.patching import replaced
from acctrain.hf.losses.balancing import balancing_coefficient, with_balancing
from acctrain.hf.losses.chunked_loss import TiedTable, chunked_cross_entropy, chunked_token_losses
from acctrain.hf.packing.families import ENCODER_TAILS, logit_cap, logit_scale
from acctrain.hf.packing.stream import Stream, take_rows
from acctrain.hf.lora.token_rows import rows_of

log = logging.getLogger(__name__)
_warn_once = cache(log.warning)


def class_logits(model: Any, batch: dict[str, Any]) -> Tensor:
    """One row of logits for each example."""
    if not _is_packed(batch):
        return model(**batch["inputs"]).logits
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


def _modernbert_logits(model: Any, batch: dict[str, Any]) -> Tensor:
    """Its own forward would pool over the whole stream."""
    states = model.base_model(**batch["inputs"]).last_hidden_state.squeeze(0)
    if model.config.classifier_pooling == "cls":
        pooled = states.index_select(0, batch["starts"])
    else:
        examples, lengths = len(batch["starts"]), batch["inputs"]["attention_mask"].bounds.diff()
        sums = states.new_zeros(examples + 1, states.shape[1], dtype=torch.float32)
        sums = sums.index_add(0, batch["owners"], states.float())
        pooled = (sums[:examples] / lengths[:examples, None]).to(states.dtype)
    return model.classifier(model.drop(model.head(pooled)))


def language_model_loss(model: Any, batch: dict[str, Any]) -> Any:
    """The mean loss of the marked tokens. In training, a mixture of experts adds its balancing loss."""
    if not (model.training and balancing_coefficient(model)):
        return Mean(summed_token_loss(model, batch), len(batch["marked"]))
    total, output = token_loss(model, batch, output_router_logits=True)
    if not output.router_logits:  # as when its config has made every layer dense
        _warn_once("The model gives no router logits, so it trains without a balancing loss.")
        return Mean(total, len(batch["marked"]))
    return with_balancing(model, total, output.router_logits, batch)


def summed_token_loss(model: Any, batch: dict[str, Any]) -> Tensor:
    """The negative log-likelihood of the marked tokens. No other token gets logits."""
    return token_loss(model, batch)[0]


def token_loss(model: Any, batch: dict[str, Any], *, summed: bool = True, **options: Any) -> tuple[Tensor, Any]:
    """The loss of the marked tokens, and the output of the model. The batch may say which token comes `before` each."""
    inputs, head = {**batch["inputs"], "use_cache": False, **options}, model.get_output_embeddings()
    targets = inputs["input_ids"].flatten().index_select(0, batch["marked"])
    before = batch["before"] if "before" in batch else batch["marked"] - 1

    def scored(states: Tensor) -> Tensor:
        return take_rows(states.flatten(0, 1), before)

    if _is_packed(batch):
        weight, table = head.weight, model.get_input_embeddings()
        only_looks_up = type(table).forward is nn.Embedding.forward and not rows_of(table)  # Gemma's also scales
        is_plain = weight.requires_grad and weight.is_cpu and weight.dtype == torch.float32
        if weight is table.weight and is_plain and only_looks_up:
            inputs["inputs_embeds"], weight = TiedTable.apply(weight, inputs.pop("input_ids"), table.padding_idx)
        if model.config.model_type.startswith("gemma4"):
            inputs["logits_to_keep"] = None  # Given a number, even 0, it would cut rows out of the mask.
        output = model.base_model(**inputs)
        states, scale = scored(output.last_hidden_state), logit_scale(model.config)
        states = states if scale == 1 else states * scale
        loss = chunked_cross_entropy if summed else chunked_token_losses
        shifts = (rows.ids, rows.shifts(states, weight)) if (rows := rows_of(head)) else ()
        return loss(states, weight, targets, head.bias, logit_cap(model.config), *shifts), output
    # Any other model runs its own forward to the end, and so applies its own scaling or capping of the logits.
    with head.register_forward_pre_hook(lambda module, args: scored(args[0])[None] if args[0].ndim == 3 else None):
        output = model(**inputs)
    logits = output.logits
    if logits.shape[:2] != (1, len(targets)):  # It did not call the head on a row for each token.
        logits = scored(logits)
    return F.cross_entropy(logits.flatten(0, -2).float(), targets, reduction="sum" if summed else "none"), output


def _is_packed(batch: dict[str, Any]) -> bool:
    return isinstance(batch["inputs"]["attention_mask"], Stream)
