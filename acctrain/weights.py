"""A model's tensors by their plain names, whatever wraps or ties them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any `torch.compile` and data-parallel wrappers."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (inner := model._modules.get("_orig_mod")) is not None:
            model = inner
        else:
            return model


class Weights:
    """Parameters and persistent buffers, each once even when tied."""

    def __init__(self, model: nn.Module, *, keep_frozen: bool = True) -> None:
        self.model = model
        parameters, persistent = dict(model.named_parameters()), model.state_dict(keep_vars=True)
        left_out = {name for name, p in parameters.items() if not (keep_frozen or p.requires_grad)}
        self.kept = [plain_name(name) for name in parameters if name not in left_out]
        self.frozen_checksum = sum(checksum(parameters[name]) for name in left_out)
        paths = {plain_name(name): name.rpartition(".") for name, _ in model.named_buffers() if name in persistent}
        self._buffers = {name: (model.get_submodule(path), key) for name, (path, _, key) in paths.items()}

    @cached_property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Looked up on first use, since placing the model may replace them."""
        return {plain_name(name): parameter for name, parameter in self.model.named_parameters()}

    def buffers(self) -> dict[str, Tensor]:
        """Looked up afresh, since a module may replace a buffer rather than update it."""
        return {name: getattr(module, key) for name, (module, key) in self._buffers.items()}

    def all(self) -> dict[str, Tensor]:
        return self.parameters | self.buffers()

    def saved(self) -> dict[str, Tensor]:
        """Those that a checkpoint holds."""
        return {name: self.parameters[name] for name in self.kept} | self.buffers()

    def count_trained(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters.values() if parameter.requires_grad)

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.saved()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        tensors = self.all()
        for name, value in saved["model"].items():
            fill(tensors[name], value)


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a DTensor, of which each rank holds some rows."""
    return hasattr(tensor, "to_local")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class Blocks(list[Tensor]):
    """A tensor, in the blocks of rows that several ranks held."""

    def rows(self, start: int, stop: int) -> Tensor:
        parts, offset = [], 0
        for block in self:
            parts.append(block[max(start - offset, 0) : max(stop - offset, 0)])
            offset += len(block)
        return torch.cat(parts)


def fill(target: Tensor, values: Tensor | Blocks) -> Tensor:
    """Copy this rank's part of `values` into `target`, however either is split."""
    part, start = local(target), 0
    if mesh := getattr(target, "device_mesh", None):
        start = -(-len(target) // mesh.size()) * mesh.get_local_rank()
    elif isinstance(values, Tensor):
        part.copy_(values)
        return target
    part.copy_((values if isinstance(values, Blocks) else Blocks([values])).rows(start, start + len(part)))
    return target


def laid_out_like(memory: Tensor, tensor: Tensor) -> Tensor:
    """A view of flat `memory` with the shape and order of `tensor`. Fused optimizers need their tensors to match."""
    return memory.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())


def sparse_tables(model: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    """The embeddings whose gradients are sparse."""
    return [
        module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    ]


def optimized(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def checksum(tensor: Tensor) -> int:
    """A cheap, exact digest of a tensor's bits, the same on every device."""
    raw = local(tensor).contiguous().reshape(-1).view(torch.uint8)
    raw = raw.clone() if raw.storage_offset() % 8 else raw
    whole = len(raw) // 8 * 8
    return int(raw[:whole].view(torch.int64).sum() + raw[whole:].sum())


@contextmanager
def swapped(weights: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> Iterator[None]:
    """Hold the values of `others` in `weights`, and put the exact originals back whatever happens."""
    originals = {name: local(weights[name]).to("cpu", copy=True) for name in others}
    try:
        for name, value in others.items():
            local(weights[name]).copy_(local(value))
        yield
    finally:
        for name, value in originals.items():
            local(weights[name]).copy_(value)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards each module has its own mode again."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def save_weights(model: Any, path: Path) -> None:
    """Write a Hugging Face model in its own format, and any other as `model.safetensors`."""
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(path)
        return
    # Each name of a tied weight gets a copy, so that a strict `load_state_dict` accepts the file.
    tensors, seen = {}, set()
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, Tensor):
            address = tensor.untyped_storage().data_ptr()
            tensors[plain_name(name)] = tensor.to("cpu", copy=address in seen).contiguous()
            seen.add(address)
    save_file(tensors, path / "model.safetensors", metadata={"format": "pt"})
