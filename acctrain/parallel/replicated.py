"""Train with data parallelism, in which each rank holds the whole model.

The gradients are views of one buffer, which is summed in place: through shared memory on one machine's CPUs, and
elsewhere in buckets, during the last backward pass.

Unlike under DDP, no collective depends on a pass. A rank may thus run any number of passes, leave parameters unused,
give a step up, or start again after running out of memory, and nobody waits for it in vain.
"""

import logging
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor

from acctrain.config.settings import TrainConfig
from acctrain.errors import RunFailed, UsageError
from acctrain.metrics import Totals
from acctrain.parallel.group import ProcessGroup
from acctrain.parallel.norm import squared_norm, sum_of_squares
from acctrain.parallel.overlapped_sum import Bucket, OverlappedSum, Report, Slot
from acctrain.parallel.shared_sum import SharedSum
from acctrain.parallel.strategy import Strategy, Sum
from acctrain.shards import checksums_of, laid_out_like
from acctrain.weights import sparse_tables

logger = logging.getLogger(__name__)

_ALIGNMENT = 16
_ALWAYS_ON = ("find_unused_parameters", "gradient_as_bucket_view")  # DDP options whose effect the trainer always has


class Replicated(Strategy):
    """This strategy keeps a whole model on each rank, and sums the ranks' gradients."""

    def __init__(self, config: TrainConfig, group: ProcessGroup) -> None:
        super().__init__(config, group)
        self._trainable: list[bool] = []
        self._views: dict[str, Tensor] = {}
        self._buffers: list[tuple[Tensor, SharedSum | None]] = []
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._overlapped: OverlappedSum | None = None
        self._used: set[str] = set()
        self._dropped: set[str] = set()
        _warn_of_ddp_options(group.accelerator)

    def zero_gradients(self) -> None:
        parameters = self._weights.parameters
        trainable = [parameter.requires_grad for parameter in parameters.values()]
        if trainable != self._trainable:
            self._allocate()  # again when a callback has frozen or unfrozen layers
            self._trainable = trainable
        if self._overlapped:
            self._overlapped.begin()
        self._clear()

    def backward(self, loss: Tensor, *, last: bool) -> None:
        if last and self._overlapped:
            self._overlapped.last_backward(loss)
        else:
            loss.backward()

    def start_over(self) -> bool:
        if self._overlapped:
            self._overlapped.start_over()
        self._clear()
        return True

    def end_passes(self) -> None:
        if self._overlapped:
            self._overlapped.send_the_rest()

    def drop_gradients(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._views:
                self._used.discard(name)
                self._dropped.add(name)  # it may be on its way, so it is zeroed after the sum
            else:
                self._weights.parameters[name].grad = None

    def reading_weights(self) -> AbstractContextManager[None]:
        return self._renorms.recording(undo=True) if self._renorms.tables else nullcontext()

    def sum_gradients(self, totals: Totals | None) -> Sum | None:
        report = self._all_reduce()
        own = (
            totals,
            report,
            0.0 if report and report.late else self._part_of_norm(),
            self._views.keys() - self._used,
            self._shared_buffers.changed_layout(),
            self._renorms.rows,
            self._freezing_changes(),
        )
        parts, reports, norms, unused, layouts, rows, freezing = zip(*self.group.all_gather(own), strict=True)
        if None in parts:
            return None
        stray_norm = self._sync_freezing(freezing, parts)
        if self._overlapped:
            if any(report.spoiled for report in reports):
                return Sum(Totals(), 0.0, is_spoiled=True)
            self._overlapped.settle(reports)
            if any(report.late for report in reports):
                norms = tuple(self.group.all_gather(self._part_of_norm()))
        for name in set.intersection(*unused):  # so that the optimizer skips them
            self._weights.parameters[name].grad = None
        self._shared_buffers.broadcast(layouts, check=self._is_checking)
        self._renorms.apply(rows)
        if self._is_checking:
            self.check_replicas()
        return Sum(Totals.of(parts), sum((*norms, stray_norm)))

    def check_replicas(self) -> None:
        """Fail if the ranks' weights differ.

        Only gradients are exchanged, so an edit on one rank would go unnoticed.
        """
        names = self._weights.kept
        main, *others = self.group.all_gather(checksums_of(self._weights.parameters[name] for name in names))
        for rank, sums in enumerate(others, 1):
            for name, ours, theirs in zip(names, main, sums, strict=True):
                if ours != theirs:
                    raise RunFailed(
                        f"The parameter {name} differs between ranks 0 and {rank}. Code that edits weights must make "
                        "the same edit on every process. What a forward pass learns from its examples belongs in a "
                        "buffer (register_buffer), or on one process.",
                        "drift",
                    )

    def close(self) -> None:
        super().close()
        for hook in self._hooks:
            hook.remove()
        if self._overlapped:
            self._overlapped.close()
        self._trainable = []
        self._views = {}
        self._buffers = []
        self._hooks = []
        self._overlapped = None

    def _clear(self) -> None:
        self._used.clear()
        self._dropped.clear()
        for buffer, _ in self._buffers:
            buffer.zero_()
        for name, parameter in self._weights.parameters.items():
            view = self._views.get(name)
            if parameter.grad is not view:
                parameter.grad = view

    def _all_reduce(self) -> Report | None:
        with self.group.heartbeat.waiting():
            for _, shared in self._buffers:
                if shared:
                    shared.sum()
            for weight in self._sparse:
                self._sum_sparse(weight)
            report = self._overlapped.wait(self._dropped) if self._overlapped else None
        for name in self._dropped:
            self._views[name].zero_()
        return report

    def _part_of_norm(self) -> float:
        """Return the squared norm of this rank's slice of the summed gradient. On a GPU, this waits for the others."""
        group = self.group
        with group.heartbeat.waiting():
            total = sum_of_squares([buffer.tensor_split(group.size)[group.rank] for buffer, _ in self._buffers])
        return total + (squared_norm(self._sparse) if group.is_main else 0.0)

    def _freezing_changes(self) -> tuple[list[bool] | None, set[str]]:
        """Return the `requires_grad` flags if the loss has changed them, and the gradients outside the buffer by name.

        A GAN's loss may freeze and unfreeze parameters. The flags are None if it has not.
        """
        parameters = self._weights.parameters
        sparse = set(self._sparse)
        trainable = [parameter.requires_grad for parameter in parameters.values()]
        outside = parameters.keys() - self._views.keys()
        strays = {name for name in outside if parameters[name].grad is not None and parameters[name] not in sparse}
        changed = None if trainable == self._trainable else trainable
        return changed, strays

    def _sync_freezing(self, ranks: Sequence[tuple[list[bool] | None, set[str]]], totals: Sequence[Totals]) -> float:
        """Sum the gradients outside the buffer one by one, and return their squared norm.

        A rank that made no pass takes over the other ranks' `requires_grad` flags.
        """
        parameters = self._weights.parameters
        if any(trainable for trainable, _ in ranks):
            busy = [own or self._trainable for (own, _), scored in zip(ranks, totals, strict=True) if scored]
            for name, *wanted in zip(parameters, *busy, strict=True):
                if len(set(wanted)) > 1:
                    raise UsageError(
                        f"The loss has frozen or unfrozen {name} on only some processes. That must not depend on the "
                        "examples: go by acctrain.progress(), or do it in a callback."
                    )
                parameters[name].requires_grad_(wanted[0])
        strays = [parameters[name] for name in sorted(set().union(*(names for _, names in ranks)))]
        for parameter in strays:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            with self.group.heartbeat.waiting():
                dist.all_reduce(parameter.grad, group=self.group.tensors)
        return squared_norm(strays)

    def _allocate(self) -> None:
        self.close()
        self._sparse = [table.weight for table in sparse_tables(self._weights.model)]
        sparse = set(self._sparse)
        dense = {name: p for name, p in self._weights.parameters.items() if p.requires_grad and p not in sparse}
        unshared = []
        for dtype in dict.fromkeys(parameter.dtype for parameter in dense.values()):
            members = {name: parameter for name, parameter in dense.items() if parameter.dtype == dtype}
            sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in members.values()]
            shared = SharedSum.create(self.group, sum(sizes), dtype)
            buffer = shared.own if shared else torch.empty(sum(sizes), dtype=dtype, device=self.group.device)
            self._buffers.append((buffer, shared))
            for (name, parameter), room in zip(members.items(), buffer.split(sizes), strict=True):
                self._views[name] = laid_out_like(room, parameter)
                self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._mark_used, name)))
            if not shared:
                slots = [
                    Slot(name, dense[name], self._views[name], size) for name, size in zip(members, sizes, strict=True)
                ]
                unshared.append(Bucket(buffer, slots))
        self._overlapped = OverlappedSum(self.group, unshared) if unshared else None

    def _mark_used(self, name: str, _parameter: Tensor) -> None:
        self._used.add(name)

    def _sum_sparse(self, weight: Tensor) -> None:
        own = None if weight.grad is None else weight.grad.to_sparse(1).coalesce().cpu()
        parts = self.group.all_gather(None if own is None else (own.indices().numpy(), own.values().float().numpy()))
        if found := [part for part in parts if part is not None]:
            rows = torch.cat([torch.from_numpy(rows) for rows, _ in found], dim=1)
            values = torch.cat([torch.from_numpy(values) for _, values in found])
            weight.grad = (
                torch.sparse_coo_tensor(rows, values, weight.shape, check_invariants=False).to(weight).coalesce()
            )


def _warn_of_ddp_options(accelerator: Accelerator) -> None:
    if (given := accelerator.ddp_handler) is None:
        return
    usual = vars(type(given)())
    if names := [name for name, value in vars(given).items() if value != usual[name] and name not in _ALWAYS_ON]:
        logger.warning(
            "These of the Accelerator's DistributedDataParallelKwargs have no effect, since the trainer sums the "
            "gradients itself, without DDP: %s.",
            ", ".join(names),
        )
