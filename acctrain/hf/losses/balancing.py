"""This module computes the load-balancing loss of a mixture of experts as transformers would on a whole batch.

It multiplies two means over all the batch's tokens: how often each expert is chosen, and the probability that it gets.
Taken pass by pass, it would change with the micro-batch size and the number of processes. Taken example by example, it
would push each text to use all experts alike, and so undo what they have specialised in.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from acctrain import Mean, WholeBatch
from acctrain.hf.packing.stream import take_rows


def balancing_coefficient(model: Any) -> float:
    """Return the weight of the balancing loss, or 0 for a model that transformers trains without it.

    Doge gets 0 too, since its loss is another one, over pairs of keys.
    """
    if getattr(model, "num_experts", 0) < 2 or model.config.model_type == "doge":
        return 0.0
    return getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", 0.0))


def with_balancing(
    model: Any, token_loss: Tensor, router_logits: Sequence[Tensor], batch: dict[str, Any], count: int | None = None
) -> dict[str, WholeBatch]:
    """Return the loss and the balancing loss of a pass, given its summed token loss and each layer's router logits.

    `count` is what the loss is a mean over, if not the marked tokens.
    """
    examples = len(batch["starts"])
    top_k = model.num_experts_per_tok
    routed = [logits.flatten(0, -2) for logits in router_logits]
    if copies := getattr(batch["inputs"]["attention_mask"], "copies", None):
        # The tokens of a shared prefix count once for each of their examples.
        routed = [take_rows(logits, copies.spread) for logits in routed]
    probabilities = torch.stack(routed).float().softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k).indices, 1.0)
    is_real = (batch["owners"] < examples)[:, None]

    def rows(total: Tensor) -> Tensor:
        """Return a row for each example, with the pass's `total` in the first. Only sums over the batch are needed."""
        return F.pad(total.reshape(1, -1), (0, 0, 0, examples - 1))

    routing = rows((chosen * is_real).sum((0, 1))), rows((probabilities * is_real).sum((0, 1)))
    scored = rows(token_loss.new_full((), len(batch["marked"]) if count is None else count))
    return {
        "loss": WholeBatch(partial(_loss, balancing_coefficient(model), top_k), rows(token_loss), scored, *routing),
        "balancing_loss": WholeBatch(partial(_imbalance, top_k), *(tensor.detach() for tensor in routing)),
    }


def _loss(coefficient: float, top_k: int, token_losses: Tensor, scored: Tensor, *routing: Tensor) -> Mean:
    count = scored.sum()
    return Mean(token_losses.sum() + count * coefficient * _imbalance(top_k, *routing), count)


def _imbalance(top_k: int, chosen: Tensor, probabilities: Tensor) -> Tensor:
    """Return `top_k` when all experts are used alike, and up to the number of experts when few are."""
    routed = chosen.sum() / top_k
    return chosen.shape[1] * (chosen.sum(0) / routed * probabilities.sum(0) / routed).sum()
