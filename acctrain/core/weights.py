"""A model's tensors by their plain names, whatever wraps or ties them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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


def named_weights(model: nn.Module, *, frozen: bool = True) -> dict[str, Tensor]:
    """Parameters and persistent buffers, each once even when tied."""
    parameters = {name: p for name, p in model.named_parameters() if frozen or p.requires_grad}
    return {plain_name(name): tensor for name, tensor in parameters.items()} | named_buffers(model)


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that belong to the model's state."""
    persistent = model.state_dict(keep_vars=True)
    return {plain_name(name): buffer for name, buffer in model.named_buffers() if name in persistent}


def local(tensor: Tensor) -> Tensor:
    """This process's part of a tensor that may be sharded, outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def laid_out_like(memory: Tensor, tensor: Tensor) -> Tensor:
    """A view of flat `memory` with the shape and order of `tensor`. Fused optimizers need their tensors to match."""
    return memory.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())


def sparse_tables(model: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    """The embeddings whose gradients are sparse."""
    return [
        module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    ]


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
