"""FSDP2: each rank holds a slice of every parameter, and so of its gradient, optimizer state and average."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch import nn

from acctrain.metrics import Scores, Totals
from acctrain.parallel.connect import FOREVER
from acctrain.parallel.strategy import Strategy, Sum, threads_each
from acctrain.weights import Weights, unwrap


class Sharded(Strategy):
    lockstep = True

    def _move(self, model: nn.Module) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        self._root, self.checkpoint_writers = _Root(model), self.group.size
        mesh = DeviceMesh.from_group(dist.new_group(timeout=FOREVER), self.group.device.type)
        for block in _blocks(model):
            fully_shard(block, mesh=mesh)
        fully_shard(self._root, mesh=mesh, reshard_after_forward=True)

    def forward(self, loss: Callable[[nn.Module], Scores]) -> Scores:
        total = self._root(loss)
        scores, self._root.scores = self._root.scores, {}
        scores["loss"].total = total  # type: ignore[union-attr]
        return scores

    def sum_gradients(self, totals: Totals | None) -> Sum | None:
        """FSDP has averaged the gradients during the backward passes."""
        parts, norms = zip(*self.group.all_gather((totals, self._local_squared_norm())), strict=True)
        self.group.broadcast_tensors(self._weights.buffers().values())
        return Sum(Totals.of(parts), sum(norms), 1 / self.group.size)

    def whole_model(self, build: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
        whole = {}
        for name, tensor in self._weights.all().items():
            tensor = tensor.detach()
            tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            if self.group.is_main:
                whole[name] = tensor.cpu()

        def assemble() -> nn.Module:
            model = unwrap(build())
            for name, tensor in Weights(model).all().items():
                tensor.data = whole[name]
            return model

        return assemble

    def describe(self) -> str:
        return f"{self.group.size}, sharded, {threads_each()}"


class _Root(nn.Module):
    """What FSDP hooks into. Its forward is the whole of the loss, which may thus call any submodule."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.scores: Scores = {}

    def forward(self, loss: Callable[[nn.Module], Scores]) -> Any:
        self.scores = loss(self.model)
        return self.scores["loss"].total  # type: ignore[union-attr]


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
