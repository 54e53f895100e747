"""Make batches ahead of time, in loader workers."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from acctrain.data.batches import Batch, Batcher
from acctrain.deadline.interrupts import NUDGE, deaf_children
from acctrain.launching.cpu import die_with_parent
from acctrain.launching.fork import own_read_positions
from acctrain.patching import replaced


class _Batches(Dataset[Batch]):
    """This dataset's items are collated batches, so that a `DataLoader`'s workers can make them."""

    def __init__(self, batcher: Batcher, make: Callable[[int], Batch]) -> None:
        self._batcher = batcher
        self._make = make

    def __getitem__(self, key: int) -> Batch:
        batch = self._batcher.collated(self._make(key))
        for micro in batch.micro_batches:
            micro.examples = None
        batch.dataset = None
        return batch


def _start_worker(_number: int) -> None:
    gc.freeze()  # Freeing the parent's garbage may call CUDA, which aborts a forked process.
    die_with_parent()
    parent = multiprocessing.parent_process()
    if parent and parent.pid != os.getppid():  # The parent died before `die_with_parent` took effect.
        os._exit(0)
    own_read_positions()


def prefetched(
    batcher: Batcher, dataset: Any, make: Callable[[int], Batch], keys: Iterable[int], workers: int
) -> Generator[Batch, None, None]:
    """Yield `make(key)` for each key. Close the generator to end its workers."""
    if not workers:
        yield from map(make, keys)
        return
    loader = DataLoader(
        _Batches(batcher, make),
        batch_size=None,
        sampler=keys,
        collate_fn=lambda batch: batch,
        num_workers=workers,
        multiprocessing_context="fork",
        worker_init_fn=_start_worker,
    )
    loading: Any = None
    try:
        with deaf_children(NUDGE):  # a loader that is given up while it starts deadlocks on its own queues
            loading = iter(loader)
        for batch in loading:
            batch.dataset = dataset
            yield batch
    finally:
        if loading is not None:
            _stop_workers(loading)


def _stop_workers(loading: Any) -> None:
    """Stop a `DataLoader`'s workers at once. It would wait 5 s for each busy one, which ignores its SIGTERM."""
    with suppress(AttributeError):  # Without these private names, the loader stops them when it is freed.
        with replaced(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.1):
            loading._shutdown_workers()
        for worker in loading._workers:
            worker.kill()
