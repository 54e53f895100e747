"""Cross-entropy over a large vocabulary that never holds all the logits."""

from typing import Any

import torch
from torch import Tensor

_LOGITS_AT_ONCE = 2**25
# The softmax makes several passes over its rows. On a CPU they are taken few enough to stay in the cache.
_CACHED_LOGITS = 2**19


def chunked_cross_entropy(states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """`F.cross_entropy(states @ weight.T, targets, reduction="sum")`."""
    return _ChunkedCrossEntropy.apply(states, weight, targets, torch.is_grad_enabled())


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Makes each chunk's gradients while its logits exist, so that none is stored or computed twice."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, targets: Tensor, training: bool) -> Tensor:
        device = states.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype
        head = weight.to(dtype)
        total = states.new_zeros((), dtype=torch.float32)
        states_grad = torch.empty_like(states) if training else None
        weight_grad = None
        rows = max(1, _LOGITS_AT_ONCE // len(head))
        for start in range(0, len(states), rows):
            chunk = states[start : start + rows].to(dtype)
            logits = chunk @ head.T
            total += _loss_leaving_gradient(logits, targets[start : start + rows])
            if states_grad is not None:
                states_grad[start : start + rows] = logits @ head
            if training and ctx.needs_input_grad[1]:
                part = logits.T @ chunk
                weight_grad = part.to(weight.dtype) if weight_grad is None else weight_grad.add_(part)
        ctx.save_for_backward(states_grad, weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad.mul_(upstream) for grad in ctx.saved_tensors), None, None


def _loss_leaving_gradient(logits: Tensor, targets: Tensor) -> Tensor:
    """The summed loss. The logits are overwritten with its gradient, softmax minus one-hot."""
    rows = max(1, _CACHED_LOGITS // logits.shape[1]) if logits.device.type == "cpu" else len(logits)
    picked = []
    for block, wanted in zip(logits.split(rows), targets[:, None].split(rows), strict=True):
        log_probabilities = block.log_softmax(1, dtype=torch.float32)
        picked.append(log_probabilities.gather(1, wanted))
        block.copy_(log_probabilities.exp_().scatter_(1, wanted, picked[-1].expm1()))
    return -torch.cat(picked).sum()
