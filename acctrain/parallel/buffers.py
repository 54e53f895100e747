"""Keep the ranks' buffers alike. As under DDP, rank 0's values win."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from acctrain.config.settings import ACCEPT_SPLITTING
from acctrain.errors import UsageError
from acctrain.parallel.group import ProcessGroup
from acctrain.shards import checksums_of
from acctrain.weights import Weights

logger = logging.getLogger(__name__)

BufferLayout = dict[str, Any]

_SPECTRAL_NORM = re.compile(r"(^|[._])[uv]$")  # Its vectors differ only with the number of passes that a rank has made.


class SharedBuffers:
    """This broadcasts rank 0's buffers to the other ranks.

    A forward pass may add a buffer or change its shape on some ranks only. Each rank then keeps its own.
    """

    def __init__(self, weights: Weights, group: ProcessGroup, *, strict: bool) -> None:
        """With `strict`, refuse a buffer that would learn from rank 0's examples alone."""
        self._weights = weights
        self._group = group
        self._layouts: list[BufferLayout] = [{}] * group.size
        self._common: list[str] = []
        self._strict = strict
        self._warned = False

    def changed_layout(self) -> BufferLayout | None:
        """Return this rank's buffer shapes and types if they have changed, to be gathered for `broadcast`."""
        layout = {name: (buffer.shape, buffer.dtype) for name, buffer in self._weights.buffers().items()}
        return None if layout == self._layouts[self._group.rank] else layout

    def broadcast(self, changed: Sequence[BufferLayout | None], *, check: bool = False) -> None:
        """Copy rank 0's buffers to all ranks. Every rank must call it, with every rank's `changed_layout`."""
        if any(layout is not None for layout in changed):
            self._layouts = [old if new is None else new for old, new in zip(self._layouts, changed, strict=True)]
            main = self._layouts[0]
            self._common = [name for name in main if all(layout.get(name) == main[name] for layout in self._layouts)]
        if self._common:
            buffers = self._weights.buffers()
            own = {name: buffers[name].clone() for name in self._differing()} if check and self._strict else {}
            self._group.broadcast_tensors(buffers[name] for name in self._common)
            if own:
                self._check_against_main(own)

    def _differing(self) -> list[str]:
        """Return the buffers that differ between the ranks, except norm layers', which any share estimates well."""
        weights = self._weights
        buffers = self._weights.buffers()
        norms = {path for path, module in weights.modules.items() if hasattr(module, "track_running_stats")}
        names = [name for name in self._common if "".join(name.rpartition(".")[:2]) not in norms]
        names = [name for name in names if not _SPECTRAL_NORM.search(name)]
        sums = zip(*self._group.all_gather(checksums_of(buffers[name] for name in names)), strict=True)
        return [name for name, ranks in zip(names, sums, strict=True) if len(set(ranks)) > 1]

    def _check_against_main(self, own: dict[str, Tensor]) -> None:
        """Refuse values that differ from rank 0's by more than rounding. Whole numbers are taken for counters."""
        buffers = self._weights.buffers()
        values = {name: one for name, one in own.items() if one.is_floating_point()}
        apart = [name for name, one in values.items() if not one.allclose(buffers[name], rtol=1e-4, equal_nan=True)]
        if learned := sorted({name for rank in self._group.all_gather(apart) for name in rank}):
            raise UsageError(
                f"The forward pass leaves the buffer {', '.join(learned[:3])} different on each process, so it would "
                "learn from one process's share of the examples, and the result would change with the processes. "
                "Train on one process, or make it a parameter that the loss trains. To keep rank 0's values, as DDP "
                f"does, pass {ACCEPT_SPLITTING}."
            )
        counters = sorted(own.keys() - values.keys())
        if counters and not self._warned:
            self._warned = True
            logger.warning(
                "The forward pass leaves the buffer %s different on each process, and rank 0's is kept. If it counts "
                "examples or passes, it counts one process's share of them.",
                ", ".join(counters[:3]),
            )
