"""Compute the norm of gradients, of which a rank may hold only a part."""

from collections.abc import Iterable

import torch
from torch import Tensor

from acctrain.shards import local

_FEW = 1 << 14  # values; below this, the number of calls matters more than their speed


def squared_norm(parameters: Iterable[Tensor]) -> float:
    """Return the squared norm of the parameters' gradients. This is where a step waits for the device."""
    values = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            values.append(parameter.grad.values())
        else:
            values.append(gradient if type(gradient) is Tensor else local(gradient))
    return sum_of_squares(values)


def sum_of_squares(tensors: list[Tensor]) -> float:
    if not tensors:
        return 0.0
    if not tensors[0].is_cpu:
        return sum(norm * norm for norm in torch.stack(_norms_on_device(tensors)).tolist())
    if sum(map(Tensor.numel, tensors)) < _FEW:
        norms = torch._foreach_norm([tensor if tensor.itemsize >= 4 else tensor.float() for tensor in tensors])
        return sum(norm * norm for norm in torch.stack(norms).tolist())
    total = 0.0
    for tensor in tensors:  # on a CPU, `dot` is several times faster than `norm`
        flat = tensor.reshape(-1) if tensor.itemsize >= 4 else tensor.reshape(-1).float()
        total += abs(torch.vdot(flat, flat).item())
    return total


def _norms_on_device(tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors' norms, with one kernel for each type. It sums half precision in fp32 without a copy."""
    norms: list[Tensor] = []
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        norms += torch._foreach_norm(alike, 2, dtype=torch.float32 if dtype.itemsize < 4 else None)
    return norms
