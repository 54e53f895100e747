"""Move a batch to the device, without waiting for the work that is still queued there."""

import copy
from collections.abc import MutableMapping
from typing import Any

import torch
from accelerate.utils import honor_type, send_to_device
from torch import Tensor

from acctrain.shards import is_dense


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    return send_to_device(pinned(batch, device), device, non_blocking=_pins(device))


def pinned(batch: Any, device: torch.device) -> Any:
    """Return the batch with its tensors in pinned memory, since a copy from other memory may block the host."""
    return _pinned(batch) if _pins(device) else batch


def _pins(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps")  # an Apple GPU shares the host's memory


def _pinned(batch: Any) -> Any:
    if isinstance(batch, Tensor):
        if not (type(batch) is Tensor and is_dense(batch) and batch.is_cpu) or batch.is_pinned():
            return batch
        return torch.empty_like(batch, pin_memory=True).copy_(batch)  # `pin_memory()` refuses an expanded tensor
    if isinstance(batch, MutableMapping):
        other = copy.copy(batch)
        other.update({key: _pinned(value) for key, value in batch.items()})
        return other
    if isinstance(batch, list | tuple):
        return honor_type(batch, map(_pinned, batch))
    return batch
