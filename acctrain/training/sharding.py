"""FSDP2: each process holds a slice of every parameter, and so of its gradient, optimizer state and average."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from acctrain.core.metrics import Gather, Mean, read_scores
from acctrain.core.recipe import Recipe
from acctrain.runtime.connect import FOREVER


class ShardedLoss(nn.Module):
    """The root that FSDP hooks into. Its forward is the whole of `Recipe.loss`, which may thus call any submodule."""

    def __init__(self, recipe: Recipe, model: nn.Module, device: torch.device) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        super().__init__()
        self.model, self._recipe = model, recipe
        self._scores: dict[str, Mean | Gather] = {}
        mesh = DeviceMesh.from_group(dist.new_group(timeout=FOREVER), device.type)
        for block in _blocks(model):
            fully_shard(block, mesh=mesh)
        fully_shard(self, mesh=mesh, reshard_after_forward=True)

    def score(self, batch: Any, examples: int) -> dict[str, Mean | Gather]:
        total = self(lambda: batch, examples)  # FSDP would rebuild a batch that it could see
        scores, self._scores = self._scores, {}
        scores["loss"].total = total  # type: ignore[union-attr]
        return scores

    def forward(self, batch: Any, examples: int) -> Any:
        self._scores = read_scores(self._recipe.loss(self.model, batch()), examples)
        return self._scores["loss"].total  # type: ignore[union-attr]


def gather_weights(weights: dict[str, Tensor], keep: bool) -> dict[str, Tensor]:
    """The whole weights on the CPU, where `keep` is set. Every process must call it."""
    whole = {}
    for name, tensor in weights.items():
        tensor = tensor.detach()
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        if keep:
            whole[name] = tensor.cpu()
    return whole


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The repeated layers, which are gathered one at a time. One with a weight tied to another stays with the root."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if not isinstance(module, nn.ModuleList | nn.Sequential) or isinstance(
                child, nn.ModuleList | nn.ModuleDict
            ):
                yield from search(child)
            elif (own := Counter(p for _, p in child.named_parameters(remove_duplicate=False))) and all(
                uses[parameter] == count for parameter, count in own.items()
            ):
                yield child

    return search(model)
