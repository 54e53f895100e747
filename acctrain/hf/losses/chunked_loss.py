"""This module computes cross-entropy over a large vocabulary without ever holding all the logits."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LOGITS_AT_ONCE = 2**25
# The softmax makes several passes over its rows. On a CPU they are taken few enough to stay in the cache.
_CACHED_LOGITS = 2**19
_WEIGHTS_AT_ONCE = 2**22
_GPU_FACTOR = 4  # A GPU needs larger matrix products to stay busy.


def chunked_cross_entropy(
    states: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    cap: float | None = None,
    shifted: Tensor | None = None,
    shifts: Tensor | None = None,
) -> Tensor:
    """Return `F.cross_entropy(F.linear(states, weight, bias), targets, reduction="sum")`, a chunk at a time.

    `shifts` has a column for each token id in `shifted`, which is added to that token's logits. With a cap, the logits
    are then `cap * tanh(logits / cap)`.
    """
    return _ChunkedCrossEntropy.apply(states, weight, bias, shifts, shifted, targets, cap, torch.is_grad_enabled())


class _ChunkedCrossEntropy(torch.autograd.Function):
    """This function computes each chunk's gradients while its logits exist, so no logit is stored or computed twice."""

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
        head = _Head(weight, _compute_dtype(states), bias, shifted, shifts)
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
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if grad is None else grad.mul_(output_grad) for grad in ctx.saved_tensors)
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
    """Return the loss of each token, as `chunked_cross_entropy` would with `reduction="none"`."""
    return _ChunkedTokenLosses.apply(states, weight, bias, shifts, shifted, targets, cap, torch.is_grad_enabled())


class _ChunkedTokenLosses(torch.autograd.Function):
    """This function returns a loss for each token, a chunk at a time.

    The head's gradient depends on each token's upstream gradient. So if the head trains, the backward pass recomputes
    the logits of all chunks but the last.
    """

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
        head = _Head(weight, _compute_dtype(states), bias, shifted, shifts)
        losses = []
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
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        states_grad, shifts_grad, *for_head = ctx.saved_tensors
        weight_grad = bias_grad = head = None
        if for_head:
            states, weight, bias, shifted, shifts, targets, gradient = for_head
            for number, rows in enumerate(reversed(_chunks(states, weight))):
                if number > 0:  # The last chunk's gradient was saved by the forward pass.
                    head = head or _Head(weight, gradient.dtype, bias, shifted, shifts)
                    gradient = head.logits(states[rows].to(head.dtype), rows)
                    _losses_leaving_gradient(gradient, targets[rows], ctx.cap)
                if ctx.needs_input_grad[1]:
                    weighted = (states[rows] * output_grad[rows, None]).to(gradient.dtype)
                    weight_grad = _add_weight_gradient(weight_grad, weight, gradient, weighted)
                if ctx.needs_input_grad[2]:
                    part = (output_grad[rows].to(gradient.dtype) @ gradient).to(bias.dtype)
                    bias_grad = part if bias_grad is None else bias_grad + part
        if states_grad is not None:
            states_grad = (states_grad * output_grad[:, None]).to(states_grad.dtype)
        if shifts_grad is not None:
            shifts_grad = (shifts_grad * output_grad[:, None]).to(shifts_grad.dtype)
        return states_grad, weight_grad, bias_grad, shifts_grad, None, None, None, None


@torch.no_grad()
def chunked_predictions(
    states: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    cap: float | None = None,
    shifted: Tensor | None = None,
    shifts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the loss of each token and the likeliest token in its place, without gradients."""
    head = _Head(weight, _compute_dtype(states), bias, shifted, shifts)
    losses = []
    guesses = []
    for rows in _chunks(states, weight):
        logits = head.logits(states[rows].to(head.dtype), rows)
        guesses.append(logits.argmax(1))
        losses.append(_losses_leaving_gradient(logits, targets[rows], cap, needed=False))
    return torch.cat(losses)[:, 0], torch.cat(guesses)


def _compute_dtype(states: Tensor) -> torch.dtype:
    device = states.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else states.dtype


def _chunks(states: Tensor, weight: Tensor) -> list[slice]:
    return _row_ranges(states, width=len(weight), at_once=_LOGITS_AT_ONCE)


def weight_slices(weight: Tensor) -> list[slice]:
    """Return the ranges of a large matrix's rows that are cast at a time, so that it is never copied whole."""
    return _row_ranges(weight, width=weight.shape[1], at_once=_WEIGHTS_AT_ONCE)


def _row_ranges(matrix: Tensor, *, width: int, at_once: int) -> list[slice]:
    """Return ranges of rows that each come to `at_once` values on a CPU, when a row stands for `width` of them."""
    rows = max(1, at_once * (1 if matrix.is_cpu else _GPU_FACTOR) // width)
    return [slice(start, start + rows) for start in range(0, len(matrix), rows)]


def _add_weight_gradient(total: Tensor | None, weight: Tensor, gradient: Tensor, chunk: Tensor) -> Tensor:
    if total is not None and total.dtype == chunk.dtype:
        return total.addmm_(gradient.T, chunk)
    part = torch.mm(gradient.T, chunk, out=_empty(weight.shape, chunk.dtype, weight.device))
    if total is not None:
        return total.add_(part)
    return part if part.dtype == weight.dtype else _empty(weight.shape, weight.dtype, weight.device).copy_(part)


class _Head:
    """A head computes logits from the output layer's weight, cast to the type of the matrix products.

    A weight that is held in 16 bits to save memory is cast a slice at a time, since a copy would undo the saving.
    """

    def __init__(
        self, weight: Tensor, dtype: torch.dtype, bias: Tensor | None, shifted: Tensor | None, shifts: Tensor | None
    ) -> None:
        self._bias = bias
        self._shifted = shifted
        self._shifts = shifts
        if weight.itemsize > dtype.itemsize:
            weight = _empty(weight.shape, dtype, weight.device).copy_(weight)
        self._weight = weight
        self._buffer: Tensor | None = None
        self.dtype = dtype
        if weight.dtype != dtype:
            self._buffer = _empty(weight[weight_slices(weight)[0]].shape, dtype, weight.device)

    def logits(self, chunk: Tensor, rows: slice) -> Tensor:
        """Return the logits of `chunk`, which holds those `rows` of the states."""
        logits = _empty((len(chunk), len(self._weight)), self.dtype, self._weight.device)
        for columns, part in self._slices():
            torch.mm(chunk, part.T, out=logits[:, columns])
        if self._shifted is not None and self._shifts is not None:
            logits.index_add_(1, self._shifted, self._shifts[rows].to(self.dtype))
        return logits if self._bias is None else logits.add_(self._bias)

    def add_states_gradient(self, total: Tensor, gradient: Tensor) -> None:
        for columns, part in self._slices():
            total += gradient[:, columns] @ part

    def _slices(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each range of the vocabulary with its rows of the weight, which the next range overwrites."""
        if self._buffer is None:
            yield slice(None), self._weight
            return
        for columns in weight_slices(self._weight):
            rows = self._weight[columns]
            yield columns, self._buffer[: len(rows)].copy_(rows)


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized tensor as `torch.empty` does, but from NumPy's allocator on a CPU.

    torch asks glibc for aligned blocks. Before glibc 2.38 a freed one is too small for the next request of its own
    size, so the heap grows by a table at a time. NumPy's plain blocks are reused.
    """
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    block = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    aligned = torch.frombuffer(block, dtype=dtype, count=math.prod(shape), offset=-block.ctypes.data % 64)
    return aligned.resize_(shape)


def _losses_leaving_gradient(logits: Tensor, targets: Tensor, cap: float | None, *, needed: bool = True) -> Tensor:
    """Return a column of losses and, if `needed`, overwrite the logits with their gradient.

    That gradient is the softmax minus the one-hot target, times the cap's slope.
    """
    rows = max(1, _CACHED_LOGITS // logits.shape[1]) if logits.device.type == "cpu" else len(logits)
    target_log_probs = []
    for block, block_targets in zip(logits.split(rows), targets[:, None].split(rows), strict=True):
        capped = block if cap is None else block.float().div_(cap).tanh_().mul_(cap)
        log_probabilities = capped.log_softmax(1, dtype=torch.float32)
        target_log_probs.append(log_probabilities.gather(1, block_targets))
        if needed:
            gradient = log_probabilities.exp_().scatter_(1, block_targets, target_log_probs[-1].expm1())
            if cap is not None:
                gradient.addcmul_(gradient, capped.square_(), value=-(cap**-2))
            block.copy_(gradient)
    return -torch.cat(target_log_probs)


class TiedTable(torch.autograd.Function):
    """This function returns the embeddings of `ids`, and the table itself for the head that is tied to it.

    The rows' gradients are added into the head's. Autograd would make a second whole table to hold them.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding_id: int | None) -> tuple[Tensor, Tensor]:
        ctx.ids = ids.flatten()
        ctx.padding_id = -1 if padding_id is None else padding_id
        return nn.functional.embedding(ids, weight), weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, rows_grad: Tensor, head_grad: Tensor) -> tuple[Tensor | None, ...]:
        is_token = ctx.ids != ctx.padding_id
        return head_grad.index_add_(0, ctx.ids[is_token], rows_grad.flatten(0, -2)[is_token]), None, None
