"""Making shares ahead of time, in loader workers."""

from collections.abc import Callable, Generator, Iterable
from typing import Any

from torch.utils.data import DataLoader, Dataset

from acctrain.runtime.cpu import die_with_parent
from acctrain.runtime.interrupts import deaf_children
from acctrain.training.batches import Batcher, Share


class _Shares(Dataset[Share]):
    def __init__(self, batcher: Batcher, make: Callable[[int], Share]) -> None:
        self._batcher, self._make = batcher, make

    def __getitem__(self, key: int) -> Share:
        share = self._make(key)
        for micro in share.micro_batches:
            micro.batch, micro.examples = self._batcher.collate(share.dataset, micro), None
        share.dataset = None
        return share


def shares(
    batcher: Batcher, dataset: Any, make: Callable[[int], Share], keys: Iterable[int], workers: int
) -> Generator[Share, None, None]:
    """`make(key)` for each key. Close the generator to end its workers."""
    if not workers:
        yield from map(make, keys)
        return
    loader = DataLoader(
        _Shares(batcher, make),
        batch_size=None,
        sampler=keys,
        collate_fn=lambda share: share,
        num_workers=workers,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: die_with_parent(),
    )
    with deaf_children():
        loading: Any = iter(loader)
    try:
        for share in loading:
            share.dataset = dataset
            yield share
    finally:
        loading._shutdown_workers()
        for worker in loading._workers:  # one that is still busy cannot hear the loader's SIGTERM
            worker.kill()
