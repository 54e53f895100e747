"""Keeping the passes within memory, and going on after running out of it."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
from torch import nn

from acctrain.data.batches import MicroBatch
from acctrain.errors import RunFailed
from acctrain.launching.cpu import release_freed_pages
from acctrain.parallel.blocks import repeated_layers
from acctrain.weights import Weights

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TRIMMED_FROM = 250_000_000  # With fewer parameters, faulting the pages in again would slow a step down.
_TOKENS_KEPT = 0.75  # If only half the tokens of a pass that did not fit were kept, its larger half would be cut again.


def layers_to_trim(weights: Weights, device: torch.device) -> list[nn.Module]:
    """Return the layers after which `trimming` pays off: the repeated ones of a large model on a CPU."""
    if device.type != "cpu" or weights.count() < _TRIMMED_FROM:
        return []
    return [layer for layer in repeated_layers(weights.model) if not isinstance(layer, torch.jit.ScriptModule)]


@contextmanager
def trimming(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Make each layer give back the pages of the holes that it leaves in the heap, which can double the activations.

    Torch asks for aligned blocks, and before glibc 2.38 a freed one is too small for the next request of its size.
    """

    def trim(*_: object) -> None:
        if not torch.compiler.is_compiling():
            release_freed_pages()

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(trim))
        yield


class MemoryGuard:
    """Halves micro-batches until they fit, and remembers the size that did: in tokens, where examples have lengths."""

    def __init__(self) -> None:
        self._most = math.inf
        self.current: MicroBatch | None = None

    def run(
        self, work: Callable[[Iterable[MicroBatch]], T], micro_batches: list[MicroBatch], undo: Callable[[], bool]
    ) -> T:
        """Call `work` with the micro-batches until they fit in memory. `undo` is as for `shrink`."""
        while True:
            try:
                return work(self.fitting(micro_batches))
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                self.shrink(error, undo)

    def shrink(self, error: Exception, undo: Callable[[], bool]) -> None:
        """Lower the size below that of the pass that ran out of memory, or fail the run if that cannot help.

        `undo` takes back what the failed try has done, or returns False if it cannot. Try again only outside the
        exception's handler, where its traceback has let go of the failed pass's tensors.
        """
        failed = self.current
        examples = len(failed.indices) if failed else 0
        if not failed or examples <= 1 or not undo():
            advice = "Lower micro_batch_size" if examples > 1 else "Use shorter examples or a smaller model"
            raise RunFailed(f"Out of memory with {examples} example(s) in a pass. {advice}. ({error})") from error
        self._most = int(failed.size * _TOKENS_KEPT) if failed.lengths else (failed.size + 1) // 2
        unit = " tokens" if failed.lengths else ""
        message = "Out of memory: going on with micro-batches of at most %d%s."
        logger.warning(message, self._most, unit, extra={"any_rank": True})

    def fitting(self, micro_batches: list[MicroBatch]) -> Iterable[MicroBatch]:
        """Yield the micro-batches, halved as often as needed, and keep the latest in `current`."""
        for micro in micro_batches:
            if micro.size > self._most and len(micro.indices) > 1:
                yield from self.fitting(micro.halves())
            else:
                self.current = micro
                yield micro


def is_out_of_memory(error: Exception) -> bool:
    """Return whether an allocation has failed.

    Accelerate's `should_reduce_batch_size` misses a `MemoryError` and CUDA's own error, and counts one of cuDNN's.
    """
    text = str(error).lower()
    return (
        isinstance(error, MemoryError | torch.OutOfMemoryError) or "out of memory" in text or "allocate memory" in text
    )
