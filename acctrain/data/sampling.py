"""Choose an epoch's examples when they have weights. Like the order, this depends on the seed and the position alone.

An epoch is a row of slots, which is shuffled. Each example or dataset owns its share of the slots, so the shares hold
in every epoch, and not only on average.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from acctrain.data.digest import digest
from acctrain.data.order import derive, permuted, shuffled
from acctrain.errors import UsageError

_BLOCK = 8192
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fill the unit interval most evenly


class Mix(ConcatDataset[Any]):
    """A mix is several named datasets, end to end."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        super().__init__(parts.values())
        self.sizes = {name: len(part) for name, part in parts.items()}


class Sampler:
    """A sampler gives the indices of an epoch's examples. This one gives every example once."""

    identity: str | None = None  # a digest of what must stay the same for the order to stay the same

    def __init__(self, size: int) -> None:
        self.size = size  # the number of examples in an epoch

    def indices(self, seed: int, epoch: int, start: int, stop: int) -> list[int]:
        return shuffled(seed, epoch, self.size, start, stop)


class _ByExample(Sampler):
    """This sampler is systematic: an example comes up as often as its weight asks, rounded up or down."""

    def __init__(self, weights: np.ndarray) -> None:
        super().__init__(len(weights))
        ends = np.cumsum(weights)
        self._ends = ends / ends[-1]
        self.identity = digest(weights.astype(np.float32))

    def indices(self, seed: int, epoch: int, start: int, stop: int) -> list[int]:
        offset = (derive(seed, "weights") / 2**63 + epoch * _GOLDEN) % 1
        points = (np.array(super().indices(seed, epoch, start, stop)) + offset) / self.size
        return np.searchsorted(self._ends, np.minimum(points, np.nextafter(1, 0)), side="right").tolist()


class _ByDataset(Sampler):
    """This sampler goes through each dataset in its own shuffled order, which carries on from epoch to epoch."""

    def __init__(self, sizes: Sequence[int], weights: np.ndarray) -> None:
        self._sizes = sizes
        self._slots = np.maximum(np.rint(weights / weights.sum() * sum(sizes)), weights > 0).astype(np.int64).tolist()
        super().__init__(sum(self._slots))
        self.identity = digest([list(sizes), self._slots])
        self._block = lru_cache(maxsize=2)(self._make_block)

    def indices(self, seed: int, epoch: int, start: int, stop: int) -> list[int]:
        return [self._block(seed, epoch, place // _BLOCK)[place % _BLOCK] for place in range(start, stop)]

    def _make_block(self, seed: int, epoch: int, block: int) -> list[int]:
        slots = permuted(seed, epoch, self.size, np.arange(block * _BLOCK, min((block + 1) * _BLOCK, self.size)))
        indices = np.empty_like(slots)
        first_slot = 0
        first_index = 0
        for number, (size, count) in enumerate(zip(self._sizes, self._slots, strict=True)):
            own = np.flatnonzero((first_slot <= slots) & (slots < first_slot + count))
            rounds, places = np.divmod(epoch * count + slots[own] - first_slot, size)
            whole = (rounds * size >= epoch * count) & ((rounds + 1) * size <= (epoch + 1) * count)
            for round_ in np.unique(rounds[~whole]).tolist():  # a round that lies within the epoch needs no order
                chosen = rounds == round_
                places[chosen] = permuted(derive(seed, "mix", number), round_, size, places[chosen])
            indices[own] = first_index + places
            first_slot += count
            first_index += size
        return indices.tolist()


def make_sampler(dataset: Any, weights: Any) -> Sampler:
    if weights is None:
        return Sampler(len(dataset))
    if not isinstance(dataset, Mix):
        return _ByExample(_checked(weights, len(dataset), "example"))
    if weights.keys() != dataset.sizes.keys():
        raise UsageError(f"Data has weights for {list(weights)}, and the training datasets {list(dataset.sizes)}.")
    sizes = dataset.sizes
    return _ByDataset(list(sizes.values()), _checked([weights[name] for name in sizes], len(sizes), "dataset"))


def _checked(weights: Any, count: int, unit: str) -> np.ndarray:
    try:
        values = np.asarray(weights.tolist() if hasattr(weights, "detach") else weights, dtype=np.float64)
    except (TypeError, ValueError):
        raise UsageError(
            f"Data(weights=...) takes a number for each training {unit}. To mix datasets, give train and weights as "
            "dicts with the same keys."
        ) from None
    if values.shape != (count,):
        raise UsageError(
            f"Data has {count:,} training {unit}s, and weights of the shape {values.shape}. Give one each."
        )
    if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise UsageError("Data's weights must be finite, 0 or more, and not all 0.")
    return values
