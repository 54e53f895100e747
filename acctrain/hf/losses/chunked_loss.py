"""Cross-entropy over a large vocabulary that never holds all the logits."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LOGITS_AT_ONCE = 2**25
# The softmax makes several passes over its rows. On a CPU they are taken few enough to stay in the cache.
_CACHED_LOGITS = 2**19
_WEIGHTS_AT_ONCE = 2**22  # of a head that is cast in slices
_GPU_FACTOR = 4  # a GPU needs larger matrix products to stay busy


def chunked_cross_entropy(
    states: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    cap: float | None = None,
    shifted: Tensor | None = None,
    shifts: Tensor | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(states, weight, bias), targets, reduction="sum")`.

    `shifts` has a column for each token id in `shifted`, which is added to that token's logits. With a cap, the logits
    are then `cap * tanh(logits / cap)`.
    """
    return _ChunkedCrossEntropy.apply(states, weight, bias, shifts, shifted, targets, cap, torch.is_grad_enabled())


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Makes each chunk's gradients while its logits exist, so that none is stored or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        shifts: Tensor | None,
        shifted: Tensor | None,
        targets: Tensor,
        cap: float | None,
        training: bool,
    ) -> Tensor:
        head = _Head(weight, _product_type(states), bias, shifted, shifts)
        total = states.new_zeros((), dtype=torch.float32)
        states_grad = torch.zeros_like(states) if training else None
        bias_grad = torch.zeros_like(bias) if training and bias is not None and ctx.needs_input_grad[2] else None
        shifts_grad = torch.empty_like(shifts) if training and shifts is not None else None
        weight_grad = None
        for rows in _chunks(states, weight):
            chunk = states[rows].to(head.dtype)
            logits = head.logits(chunk, rows)
            total += _losses_leaving_gradient(logits, targets[rows], cap).sum()
            if states_grad is not None:
                head.add_states_gradient(states_grad[rows], logits)
            if shifts_grad is not None:
                shifts_grad[rows] = logits[:, shifted]
            if bias_grad is not None:
                bias_grad += logits.sum(0)
            if training and ctx.needs_input_grad[1]:
                weight_grad = _add_weight_gradient(weight_grad, weight, logits, chunk)
        ctx.save_for_backward(states_grad, weight_grad, bias_grad, shifts_grad)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if grad is None else grad.mul_(upstream) for grad in ctx.saved_tensors)
        return *gradients, None, None, None, None


def chunked_token_losses(
    states: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    cap: float | None = None,
    shifted: Tensor | None = None,
    shifts: Tensor | None = None,
) -> Tensor:
    """As `chunked_cross_entropy`, with `reduction="none"`."""
    return _ChunkedTokenLosses.apply(states, weight, bias, shifts, shifted, targets, cap, torch.is_grad_enabled())


class _ChunkedTokenLosses(torch.autograd.Function):
    """The head's gradient has to wait for each token's weight. For it, all chunks but the last get logits twice."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        shifts: Tensor | None,
        shifted: Tensor | None,
        targets: Tensor,
        cap: float | None,
        training: bool,
    ) -> Tensor:
        head, losses = _Head(weight, _product_type(states), bias, shifted, shifts), []
        shifts_grad = torch.empty_like(shifts) if training and shifts is not None else None
        states_grad = torch.zeros_like(states) if training else None
        for rows in _chunks(states, weight):
            logits = head.logits(states[rows].to(head.dtype), rows)
            losses.append(_losses_leaving_gradient(logits, targets[rows], cap, needed=training))
            if states_grad is not None:
                head.add_states_gradient(states_grad[rows], logits)
            if shifts_grad is not None:
                shifts_grad[rows] = logits[:, shifted]
        for_head = (states, weight, bias, shifted, shifts, targets, logits) if any(ctx.needs_input_grad[1:3]) else ()
        ctx.save_for_backward(states_grad, shifts_grad, *for_head)
        ctx.cap = cap
        return torch.cat(losses)[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states_grad, shifts_grad, *for_head = ctx.saved_tensors
        weight_grad = bias_grad = head = None
        if for_head:
            states, weight, bias, shifted, shifts, targets, gradient = for_head
            for number, rows in enumerate(reversed(_chunks(states, weight))):
                if number:
                    head = head or _Head(weight, gradient.dtype, bias, shifted, shifts)
                    gradient = head.logits(states[rows].to(head.dtype), rows)
                    _losses_leaving_gradient(gradient, targets[rows], ctx.cap)
                if ctx.needs_input_grad[1]:
                    weighted = (states[rows] * upstream[rows, None]).to(gradient.dtype)
                    weight_grad = _add_weight_gradient(weight_grad, weight, gradient, weighted)
                if ctx.needs_input_grad[2]:
                    part = (upstream[rows].to(gradient.dtype) @ gradient).to(bias.dtype)
                    bias_grad = part if bias_grad is None else bias_grad + part
        states_grad, shifts_grad = (
            None if grad is None else (grad * upstream[:, None]).to(grad.dtype) for grad in (states_grad, shifts_grad)
        )
        return states_grad, weight_grad, bias_grad, shifts_grad, None, None, None, None


def _product_type(states: Tensor) -> torch.dtype:
    device = states.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype


def _chunks(states: Tensor, weight: Tensor) -> list[slice]:
    rows = max(1, _LOGITS_AT_ONCE * (1 if states.is_cpu else _GPU_FACTOR) // len(weight))
    return [slice(start, start + rows) for start in range(0, len(states), rows)]


def _add_weight_gradient(total: Tensor | None, weight: Tensor, gradient: Tensor, chunk: Tensor) -> Tensor:
    if total is not None and total.dtype == chunk.dtype:
        return total.addmm_(gradient.T, chunk)
    part = torch.mm(gradient.T, chunk, out=_large(weight.shape, chunk.dtype, weight.device))
    if total is not None:
        return total.add_(part)
    return part if part.dtype == weight.dtype else _large(weight.shape, weight.dtype, weight.device).copy_(part)


class _Head:
    """The head's weight in the type that the products are made in.

    A weight that is held in 16 bits to save memory is cast a slice at a time, since a copy would undo the saving.
    """

    def __init__(
        self, weight: Tensor, dtype: torch.dtype, bias: Tensor | None, shifted: Tensor | None, shifts: Tensor | None
    ) -> None:
        self._bias = bias
        self._shifted = shifted
        self._shifts = shifts
        if weight.itemsize > dtype.itemsize:
            weight = _large(weight.shape, dtype, weight.device).copy_(weight)
        self._weight, self._buffer, self.dtype = weight, None, dtype
        if weight.dtype != dtype:
            rows = max(1, _WEIGHTS_AT_ONCE * (1 if weight.is_cpu else _GPU_FACTOR) // weight.shape[1])
            self._buffer = _large(weight[:rows].shape, dtype, weight.device)

    def logits(self, chunk: Tensor, rows: slice) -> Tensor:
        """Return the logits of `chunk`, which holds those `rows` of the states."""
        logits = _large((len(chunk), len(self._weight)), self.dtype, self._weight.device)
        for words, part in self._slices():
            torch.mm(chunk, part.T, out=logits[:, words])
        if self._shifted is not None and self._shifts is not None:
            logits.index_add_(1, self._shifted, self._shifts[rows].to(self.dtype))
        return logits if self._bias is None else logits.add_(self._bias)

    def add_states_gradient(self, total: Tensor, gradient: Tensor) -> None:
        for words, part in self._slices():
            total += gradient[:, words] @ part

    def _slices(self) -> Iterator[tuple[slice, Tensor]]:
        """Each range of the vocabulary with its rows, which the next one overwrites."""
        if self._buffer is None:
            yield slice(None), self._weight
            return
        for start in range(0, len(self._weight), len(self._buffer)):
            rows = self._weight[words := slice(start, start + len(self._buffer))]
            yield words, self._buffer[: len(rows)].copy_(rows)


def _large(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`. Torch asks glibc for aligned blocks, and before 2.38 a freed one is too small for the next
    request of its own size, so the heap grows by a table at a time. NumPy's plain blocks are reused."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    block = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    aligned = torch.frombuffer(block, dtype=dtype, count=math.prod(shape), offset=-block.ctypes.data % 64)
    return aligned.resize_(shape)


def _losses_leaving_gradient(logits: Tensor, targets: Tensor, cap: float | None, *, needed: bool = True) -> Tensor:
    """A column of losses. The logits become their gradient: softmax minus one-hot, times the cap's slope."""
    rows = max(1, _CACHED_LOGITS // logits.shape[1]) if logits.device.type == "cpu" else len(logits)
    picked = []
    for block, wanted in zip(logits.split(rows), targets[:, None].split(rows), strict=True):
        capped = block if cap is None else block.float().div_(cap).tanh_().mul_(cap)
        log_probabilities = capped.log_softmax(1, dtype=torch.float32)
        picked.append(log_probabilities.gather(1, wanted))
        if needed:
            gradient = log_probabilities.exp_().scatter_(1, wanted, picked[-1].expm1())
            block.copy_(gradient if cap is None else gradient.addcmul_(gradient, capped.square_(), value=-(cap**-2)))
    return -torch.cat(picked)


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
