"""Train with FSDP2: each rank holds a slice of every parameter, and so of its gradient, optimizer state and average."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from acctrain.config.settings import TrainConfig
from acctrain.errors import Abandoned, RunFailed, UsageError
from acctrain.launching.cpu import release_freed_pages, return_large_blocks
from acctrain.metrics import Mean, Scores, Totals
from acctrain.parallel.blocks import choose_blocks, repeated_layers
from acctrain.parallel.collectives import making_groups
from acctrain.parallel.connect import FOREVER
from acctrain.parallel.group import ProcessGroup
from acctrain.parallel.options import ShardingOptions
from acctrain.parallel.spill import Spill
from acctrain.parallel.strategy import Step, Strategy, Sum, Workload, threads_each
from acctrain.shards import checksum, checksums_of, is_distributed, local, own_rows, replace_data, whole
from acctrain.weights import plain_name, substituted, unwrap

logger = logging.getLogger(__name__)

_LARGE = 1 << 30  # bytes of weights


class Sharded(Strategy):
    """This strategy shards the model across the ranks with FSDP2."""

    lockstep = True
    holds_slices = True

    def __init__(self, config: TrainConfig, group: ProcessGroup, options: ShardingOptions) -> None:
        super().__init__(config, group)
        self._options = options
        self.checkpoint_writers = options.shards
        self._shard_device = torch.device("cpu") if options.offloads else group.device  # where the shards are kept
        self._rows: dict[Tensor, Tensor] = {}  # this rank's rows of each parameter on the meta device
        self._edited: set[str] = set()  # the parameters that a pass has edited
        self._is_updating = False  # Any other pass, such as an evaluation's, gets the weights as they are.
        return_large_blocks()

    def take(self, tensor: Tensor, values: Tensor) -> None:
        if isinstance(tensor, nn.Parameter) and tensor.ndim:
            rows = own_rows(len(values), self.group.rank % self._options.shards, self._options.shards)
            self._rows[tensor] = values[rows].to(self._shard_device, tensor.dtype, copy=True)
        else:
            super().take(tensor, values)

    def _move(self, model: nn.Module, precision: str) -> None:
        if scalars := [name for name, parameter in model.named_parameters() if not parameter.ndim]:
            raise UsageError(
                f"The parameter {scalars[0]} has no dimension, so it cannot be sharded. Give it the shape (1,), "
                "or train without sharding."
            )
        self._warn_if_built_whole(model)
        rows = {name: self._rows.pop(parameter) for name, parameter in model.named_parameters() if parameter.is_meta}
        try:
            self._shard(model, precision)
        except RuntimeError as error:
            if "can require gradients" not in str(error):
                raise
            raise UsageError(
                f"torch {torch.__version__} cannot shard parameters that hold integers, as nf4 weights do. "
                "Install torch 2.13 or later, or train without sharding."
            ) from error
        for name in list(rows):
            parameter = model.get_parameter(name)
            shard = torch.empty_like(parameter.detach(), device=self._shard_device)
            local(shard).copy_(rows.pop(name))
            replace_data(parameter, shard)

    def _shard(self, model: nn.Module, precision: str) -> None:
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

        from acctrain.parallel.mixed_precision import MixedPrecision

        options = self._options
        device = self.group.device
        self._root = _Root(model)
        blocks = choose_blocks(model, options)
        self._units: list[Any] = [*blocks, self._root]
        policies: dict[str, Any] = {"mesh": _mesh(self.group, options.shards)}
        if options.offloads:
            policies["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type != "cpu")
        self._mixed = MixedPrecision(model) if precision != "fp32" else None
        if options.recomputes:
            layers: list[Any] = repeated_layers(model)
            for layer in layers:
                _checkpoint(layer)
            if not layers:
                logger.warning("fsdp_activation_checkpointing has no effect: the model has no list of layers.")
        for block in blocks:
            fully_shard(block, reshard_after_forward=options.reshards, **policies)
            block.register_forward_hook(self._refuse_second_derivatives)
        fully_shard(self._root, reshard_after_forward=options.reshards, **policies)
        asked = self.group.accelerator.mixed_precision
        if asked not in ("no", precision):
            logger.warning("Accelerate's mixed_precision %s has no effect, since precision is %s.", asked, precision)

    def _warn_if_built_whole(self, model: nn.Module) -> None:
        size = sum(parameter.nbytes for parameter in model.parameters() if not parameter.is_meta)
        if size > _LARGE or (self._options.loads_slices and not self._rows):
            logger.warning(
                "Every process has built the whole model, whatever fsdp_cpu_ram_efficient_loading says. To load only "
                "its slices, build it on the meta device, and give the recipe a build_weights method."
            )

    def start(self, workload: Workload, step: Step, wants_pause: Callable[[], Any]) -> None:
        return_large_blocks()  # FSDP's buffers come and go in many sizes, and their holes would double the heap
        super().start(workload, step, wants_pause)

    def forward(self, loss: Callable[[nn.Module], Scores]) -> Scores:
        self._trains = torch.is_grad_enabled()
        if self._mixed:
            device = self.group.device.type
            is_narrow = self._is_updating and torch.is_autocast_enabled(device)
            self._mixed.gather_in(torch.get_autocast_dtype(device) if is_narrow else torch.float32, self._units)
            self._mixed.keeps_edits = self._is_checking
        total = self._root(loss)
        scores = self._root.scores
        self._root.scores = {}
        if isinstance(mean := scores["loss"], Mean):
            mean.total = total
        if not self._trains:
            self._reshard()
        return scores

    def _reshard(self) -> None:
        """Free the gathered weights, which would go stale if they waited for a backward pass that never comes."""
        if not self._options.reshards:
            for unit in self._units:
                unit.reshard()

    def _refuse_second_derivatives(self, _block: nn.Module, _inputs: Any, output: Any) -> None:
        """Refuse `create_graph=True` through a block.

        FSDP takes the first backward pass through a block for the last, and silently loses part of the gradient.
        """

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
            self._is_updating = True
            hooks.callback(setattr, self, "_is_updating", False)
            if self._is_checking:
                for unit in self._units:
                    self._watch(unit, hooks)
            yield

    def _watch(self, unit: nn.Module, hooks: ExitStack) -> None:
        """Record which of a unit's parameters a pass edits. It works on a gathered copy, so its edits are lost."""
        prefix = next((path for path, module in self._weights.modules.items() if module is unit), "")
        owner = unit if prefix else self._weights.model
        before: dict[str, int] = {}

        @torch.compiler.disable
        def checksums() -> dict[str, int]:
            named = ((prefix + plain_name(name), parameter) for name, parameter in owner.named_parameters())
            return {name: checksum(parameter) for name, parameter in named if not is_distributed(parameter)}

        def compare(*_: Any) -> None:
            self._edited |= {name for name, value in checksums().items() if value != before.get(name, value)}

        hooks.enter_context(unit.register_forward_pre_hook(lambda *_: before.update(checksums())))
        hooks.enter_context(unit.register_forward_hook(compare, prepend=True))

    def sum_gradients(self, totals: Totals | None) -> Sum | None:
        """Gather the ranks' totals and norms. FSDP has already averaged the gradients during the backward passes."""
        self._reshard()
        with self.group.heartbeat.waiting():  # a GPU's queue holds the collectives
            norm = self._local_squared_norm()
        own = totals, norm, self._shared_buffers.changed_layout(), self._renorms.rows, self._edited
        parts, norms, layouts, rows, edited = zip(*self.group.all_gather(own), strict=True)
        if None in parts:
            return None
        if lost := set.union(*edited) - self._renorms.tables.keys():
            raise UsageError(
                f"The forward pass edits the parameter {min(lost)}, and a sharded model would lose the edit. Make it "
                "in a callback's on_step, keep the tensor in a buffer (register_buffer), or train without sharding."
            )
        self._shared_buffers.broadcast(layouts, check=self._is_checking)
        self._renorms.apply(rows)
        return Sum(Totals.of(parts), sum(norms[: self._options.shards]), 1 / self.group.size)

    def check_replicas(self) -> None:
        shards = self._options.shards
        if shards < self.group.size:
            sums = self.group.all_gather(checksums_of(self._weights.parameters.values()))
            for rank in range(shards, self.group.size):
                if sums[rank] != sums[rank % shards]:
                    raise RunFailed(
                        f"The weights differ between ranks {rank % shards} and {rank}, which hold the same shard. "
                        "Code that makes or edits weights must do the same on every process.",
                        "drift",
                    )

    def whole_model(self, build: Callable[[], nn.Module], folder: Path) -> AbstractContextManager[nn.Module]:
        """Gather the model for rank 0, which writes each tensor to disk as it arrives and so holds one at a time."""
        spill = Spill(folder) if self.group.is_main else None

        def keep(name: str, tensor: Tensor) -> None:
            if self.group.interrupts.overdue:
                raise Abandoned
            if spill:
                spill.add(name, tensor)
            release_freed_pages()

        for name, tensor in self._weights.all().items():
            self.group.all_or_none(partial(keep, name, whole(tensor)))

        @contextmanager
        def assembled() -> Iterator[nn.Module]:
            assert spill
            with self.group.heartbeat.untimed():
                model = unwrap(build())
            for name, buffer in model.named_buffers():  # one that is left out of the state dict may lack values too
                if buffer.is_meta:
                    replace_data(buffer, self._weights.model.get_buffer(name).to("cpu", copy=True))
            with substituted(model, spill.tensors()):
                yield model

        return assembled()

    def describe(self) -> str:
        replicas = self.group.size // self._options.shards
        sharded = f"sharded in {replicas} replicas" if replicas > 1 else "sharded"
        return f"{self.group.size}, {sharded}, {threads_each()}"


class _Root(nn.Module):
    """This is the root module that FSDP hooks into.

    Its forward is the whole loss, which may thus call any submodule.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.scores: Scores = {}

    def forward(self, loss: Callable[[nn.Module], Scores]) -> Any:
        self.scores = loss(self.model)
        return getattr(self.scores["loss"], "total", None)


def _mesh(group: ProcessGroup, shards: int) -> Any:
    """Return a device mesh in which neighbouring ranks, which share a machine, share a copy of the model.

    Every rank must call it.
    """
    from torch.distributed.device_mesh import DeviceMesh

    ranks = torch.arange(group.size).view(-1, shards)
    with making_groups() as made:
        if shards == group.size:
            everyone = dist.new_group(timeout=FOREVER)
            made.append(everyone)
            return DeviceMesh.from_group(everyone, group.device.type)
        groups = [dist.new_subgroups_by_enumeration(one.tolist(), timeout=FOREVER)[0] for one in (ranks.T, ranks)]
        made += groups
    return DeviceMesh.from_group(groups, group.device.type, ranks, mesh_dim_names=("replicas", "shards"))


def _checkpoint(layer: Any) -> None:
    """Have a layer's activations recomputed.

    A compiled layer is wrapped from outside. Within a checkpoint, the compiler gives up on code with side effects, and
    mixed precision has some.
    """
    name = "_compiled_call_impl" if layer._compiled_call_impl else "forward"
    setattr(layer, name, partial(checkpoint, getattr(layer, name), use_reentrant=False))
