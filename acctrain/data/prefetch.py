"""Making batches ahead of time, in loader workers."""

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
    def __init__(self, batcher: Batcher, make: Callable[[int], Batch]) -> None:
        self._batcher, self._make = batcher, make

    def __getitem__(self, key: int) -> Batch:
        batch = self._batcher.collated(self._make(key))
        for micro in batch.micro_batches:
            micro.examples = None
        batch.dataset = None
        return batch


def _start_worker(_number: int) -> None:
    gc.freeze()  # to free the parent's garbage may be to call CUDA, which aborts a fork
    die_with_parent()
    if (parent := multiprocessing.parent_process()) and parent.pid != os.getppid():  # it was gone before that
        os._exit(0)
    own_read_positions()


def prefetched(
    batcher: Batcher, dataset: Any, make: Callable[[int], Batch], keys: Iterable[int], workers: int
) -> Generator[Batch, None, None]:
    """`make(key)` for each key. Close the generator to end its workers."""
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
    """Left to itself, a loader waits 5 s for each busy worker, which cannot hear its SIGTERM."""
    with suppress(AttributeError):  # It then stops them when it is freed.
        with replaced(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.1):
            loading._shutdown_workers()
        for worker in loading._workers:
            worker.kill()
