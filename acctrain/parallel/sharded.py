"""FSDP2: each rank holds a slice of every parameter, and so of its gradient, optimizer state and average."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves

from acctrain.errors import UsageError
from acctrain.metrics import Mean, Scores, Totals
from acctrain.parallel.connect import FOREVER
from acctrain.parallel.strategy import Strategy, Sum, threads_each
from acctrain.shards import checksum, is_distributed, whole
from acctrain.weights import Weights, plain_name, unwrap


class Sharded(Strategy):
    lockstep = True

    def _move(self, model: nn.Module) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        if scalars := [name for name, parameter in model.named_parameters() if not parameter.ndim]:
            raise UsageError(
                f"The parameter {scalars[0]} has no dimension, so it cannot be sharded. Give it the shape (1,), "
                "or train without sharding."
            )
        self._root, self.checkpoint_writers = _Root(model), self.group.size
        mesh = DeviceMesh.from_group(dist.new_group(timeout=FOREVER), self.group.device.type)
        self._edited: set[str] = set()  # by a pass
        self._units = [*_blocks(model), self._root]
        for block in self._units[:-1]:
            fully_shard(block, mesh=mesh)
            block.register_forward_hook(self._refuse_second_derivatives)
        fully_shard(self._root, mesh=mesh, reshard_after_forward=True)

    def forward(self, loss: Callable[[nn.Module], Scores]) -> Scores:
        self._trains = torch.is_grad_enabled()
        total = self._root(loss)
        scores, self._root.scores = self._root.scores, {}
        if isinstance(mean := scores["loss"], Mean):
            mean.total = total
        return scores

    def _refuse_second_derivatives(self, _block: nn.Module, _inputs: Any, output: Any) -> None:
        """FSDP takes the first backward pass through a block for the last, and silently loses part of the gradient."""

        def check(_gradient: torch.Tensor) -> None:
            if torch.is_grad_enabled() and self._trains:
                raise UsageError(
                    "The loss takes a gradient with create_graph=True, as a gradient penalty does, and a sharded "
                    "model cannot differentiate that. Train without sharding."
                )

        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and tensor.grad_fn:
                tensor.register_hook(check)

    @contextmanager
    def reading_weights(self) -> Iterator[None]:
        with ExitStack() as hooks, self._renorms.recording(undo=False):
            for unit in self._units if self._is_checking else ():
                self._watch(unit, hooks)
            yield

    def _watch(self, unit: nn.Module, hooks: ExitStack) -> None:
        """A pass works on a gathered copy of the weights, so whatever it does to them is thrown away."""
        prefix = next((path for path, module in self._weights.modules.items() if module is unit), "")
        owner, before = unit if prefix else self._weights.model, dict[str, int]()

        def checksums() -> dict[str, int]:
            named = ((prefix + plain_name(name), parameter) for name, parameter in owner.named_parameters())
            return {name: checksum(parameter) for name, parameter in named if not is_distributed(parameter)}

        def compare(*_: Any) -> None:
            self._edited |= {name for name, value in checksums().items() if value != before.get(name, value)}

        hooks.enter_context(unit.register_forward_pre_hook(lambda *_: before.update(checksums())))
        hooks.enter_context(unit.register_forward_hook(compare, prepend=True))

    def sum_gradients(self, totals: Totals | None) -> Sum | None:
        """FSDP has averaged the gradients during the backward passes."""
        own = totals, self._local_squared_norm(), self._shared_buffers.news(), self._renorms.rows, self._edited
        parts, norms, news, rows, edited = zip(*self.group.all_gather(own), strict=True)
        if None in parts:
            return None
        if lost := set.union(*edited) - self._renorms.tables.keys():
            raise UsageError(
                f"The forward pass edits the parameter {min(lost)}, and a sharded model would lose the edit. Make it "
                "in a callback's on_step, keep the tensor in a buffer (register_buffer), or train without sharding."
            )
        self._shared_buffers.broadcast(news, check=self._is_checking)
        self._renorms.apply(rows)
        return Sum(Totals.of(parts), sum(norms), 1 / self.group.size)

    def whole_model(self, build: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
        gathered = {}
        for name, tensor in self._weights.all().items():
            tensor = whole(tensor)
            if self.group.is_main:
                gathered[name] = tensor.cpu()

        def assemble() -> nn.Module:
            model = unwrap(build())
            weights = Weights(model)
            for name, tensor in gathered.items():
                if name in weights.parameters:
                    weights.parameters[name].data = tensor
                else:
                    weights.set_buffer(name, tensor)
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
        return getattr(self.scores["loss"], "total", None)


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
