"""Cross-entropy over a large vocabulary that never holds all the logits."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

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
        head = weight if weight.dtype == dtype else _large(weight.shape, dtype, weight.device).copy_(weight)
        total = states.new_zeros((), dtype=torch.float32)
        states_grad = torch.empty_like(states) if training else None
        weight_grad = None
        rows = max(1, _LOGITS_AT_ONCE // len(head))
        for start in range(0, len(states), rows):
            chunk = states[start : start + rows].to(dtype)
            logits = torch.mm(chunk, head.T, out=_large((len(chunk), len(head)), dtype, head.device))
            total += _loss_leaving_gradient(logits, targets[start : start + rows])
            if states_grad is not None:
                states_grad[start : start + rows] = logits @ head
            if training and ctx.needs_input_grad[1]:
                part = torch.mm(logits.T, chunk, out=_large(head.shape, dtype, head.device))
                if weight_grad is None:
                    weight_grad = _large(weight.shape, weight.dtype, weight.device).copy_(part)
                else:
                    weight_grad += part
        ctx.save_for_backward(states_grad, weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad.mul_(upstream) for grad in ctx.saved_tensors), None, None


def _large(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`. Torch asks glibc for aligned blocks, and before 2.38 a freed one is too small for the next
    request of its own size, so the heap grows by a table at a time. NumPy's plain blocks are reused."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    block = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    aligned = torch.frombuffer(block, dtype=dtype, count=math.prod(shape), offset=-block.ctypes.data % 64)
    return aligned.resize_(shape)


def _loss_leaving_gradient(logits: Tensor, targets: Tensor) -> Tensor:
    """The summed loss. The logits are overwritten with its gradient, softmax minus one-hot."""
    rows = max(1, _CACHED_LOGITS // logits.shape[1]) if logits.device.type == "cpu" else len(logits)
    picked = []
    for block, wanted in zip(logits.split(rows), targets[:, None].split(rows), strict=True):
        log_probabilities = block.log_softmax(1, dtype=torch.float32)
        picked.append(log_probabilities.gather(1, wanted))
        block.copy_(log_probabilities.exp_().scatter_(1, wanted, picked[-1].expm1()))
    return -torch.cat(picked).sum()


class TiedTable(torch.autograd.Function):
    """Returns the embeddings of `ids`, and the table for the head that shares it.

    The rows' gradients are added into the head's. Autograd would make a second whole table to hold them.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding_id: int | None) -> tuple[Tensor, Tensor]:
        ctx.ids, ctx.padding_id = ids.flatten(), -1 if padding_id is None else padding_id
        return nn.functional.embedding(ids, weight), weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, rows_grad: Tensor, head_grad: Tensor) -> tuple[Tensor | None, ...]:
        learns = ctx.ids != ctx.padding_id
        return head_grad.index_add_(0, ctx.ids[learns], rows_grad.flatten(0, -2)[learns]), None, None
