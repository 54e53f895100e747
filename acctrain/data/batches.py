"""Cut a batch into this rank's micro-batches, and collate them."""

import copy
import operator
from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from acctrain.data.cutting import assign, cost, cut_by_length, cut_evenly
from acctrain.data.datasets import Data
from acctrain.data.order import derive, seed_generators
from acctrain.data.transfer import to_device


@dataclass(slots=True)
class MicroBatch:
    """A micro-batch holds the examples of one forward pass."""

    indices: Sequence[int]
    seed: int
    examples: list[Any] | None = None  # set if they have been read already
    collated: Any = None
    counts: bool = True  # False for a filler, which only keeps the ranks' collectives in step
    places: Sequence[int] = ()  # the examples' positions within the whole batch
    lengths: Sequence[int] = ()  # the examples' lengths, if the data has a length function
    packed: bool = False

    @property
    def size(self) -> int:
        """Return the tokens of a forward pass, padding included, or the number of examples if they have no lengths."""
        return cost(range(len(self.indices)), self.lengths or None, self.packed)

    def halves(self) -> list["MicroBatch"]:
        middle = (len(self.indices) + 1) // 2
        return [
            MicroBatch(
                self.indices[part],
                derive(self.seed, number),
                self.examples and self.examples[part],
                places=self.places[part],
                lengths=self.lengths[part],
                packed=self.packed,
            )
            for number, part in enumerate((slice(middle), slice(middle, None)))
        ]

    def copy(self) -> "MicroBatch":
        """Return a copy for a pass that is not the last over these examples, since a loss may edit its batch."""
        return replace(self, collated=_copied(self.collated))


@dataclass(slots=True)
class Batch:
    """A batch holds one rank's micro-batches for an update."""

    micro_batches: list[MicroBatch]
    examples: int  # in the whole batch
    dataset: Any = field(default=None, repr=False)
    seed: int = 0


@dataclass(frozen=True)
class Batcher:
    """A batcher cuts and collates batches. Every rank cuts a batch the same way, then keeps its own pieces."""

    data: Data
    micro_batch_size: int | None
    rank: int = 0
    processes: int = 1
    in_lockstep: bool = False  # whether all ranks must make the same number of passes
    in_pairs: bool = False  # whether a lone example is to be avoided, as for BatchNorm

    def cut(self, dataset: Any, indices: Sequence[int], seed: int) -> Batch:
        data = self.data
        examples = lengths = None
        if not len(indices):  # all have been skipped
            return Batch([], 0, dataset, seed)
        if data.length is None:
            busy = min(self.processes, max(len(indices) // 2, 1)) if self.in_pairs else self.processes
            pieces = cut_evenly(len(indices), busy, self.micro_batch_size)
        else:
            seed_generators(seed)
            examples = read(dataset, indices)
            lengths = [max(int(data.length(example)), 1) for example in examples]
            pieces = cut_by_length(lengths, self.processes, self.micro_batch_size, data.max_tokens, data.packed)

        def micro_batch(piece: Sequence[int], counts: bool = True) -> MicroBatch:
            own = examples and [examples[place] for place in piece]
            sizes = [lengths[place] for place in piece] if lengths else ()
            chosen = [indices[place] for place in piece]
            return MicroBatch(chosen, derive(seed, piece[0]), own, None, counts, piece, sizes, data.packed)

        if self.processes == 1:
            return Batch([micro_batch(piece) for piece in pieces], len(indices), dataset, seed)
        assigned = assign([cost(piece, lengths, data.packed) for piece in pieces], self.processes)
        own = [micro_batch(pieces[number]) for number in assigned[self.rank]]
        if self.in_lockstep:
            own += [micro_batch(pieces[-1], counts=False) for _ in range(max(map(len, assigned)) - len(own))]
        return Batch(own, len(indices), dataset, seed)

    def uncut(self) -> "Batcher":
        """Return a batcher that gives each rank its share of a batch in one piece."""
        return replace(self, data=replace(self.data, length=None, packed=False, max_tokens=None), micro_batch_size=None)

    def collated(self, batch: Batch) -> Batch:
        """Return a copy of the batch in which every micro-batch has been read and collated."""
        done = [replace(micro, examples=micro.examples and list(micro.examples)) for micro in batch.micro_batches]
        for micro in done:
            micro.collated = self.collate(batch.dataset, micro)
        return replace(batch, micro_batches=done)

    def collate(self, dataset: Any, micro: MicroBatch) -> Any:
        if micro.collated is not None:
            return micro.collated
        if type(dataset) is TensorDataset and self.data.collate is None:  # one indexing, not one for each example
            rows = torch.from_numpy(np.array(micro.indices))
            return [
                tensor.index_select(0, rows if tensor.is_cpu else to_device(rows, tensor.device))
                for tensor in dataset.tensors
            ]
        seed_generators(micro.seed + 1)  # so that augmentation is the same in a loader worker and after a resume
        examples = micro.examples or read(dataset, micro.indices)
        if self.data.collate is None:
            return default_collate(examples)
        given = list(examples)
        collated = self.data.collate(examples)
        if any(map(operator.is_not, given, examples)):
            micro.indices = _reordered(micro.indices, given, examples)
            micro.places = micro.places and _reordered(micro.places, given, examples)
        return collated


def _reordered(indices: Sequence[int], before: list[Any], after: list[Any]) -> Sequence[int]:
    """Return the indices in the order in which a collate function has left its examples, if it sorted them in place."""
    if sorted(map(id, before)) != sorted(map(id, after)):
        return indices
    places = defaultdict[int, list[int]](list)
    for example, index in zip(before, indices, strict=True):
        places[id(example)].append(index)
    return [places[id(example)].pop(0) for example in after]


def _copied(batch: Any) -> Any:
    """Copy a batch's tensors, arrays and containers.

    `copy.deepcopy` would also copy the whole storage of a view, and whatever an object refers to.
    """
    if isinstance(batch, torch.Tensor):
        return batch.clone()
    if isinstance(batch, np.ndarray):
        return batch.copy()
    if isinstance(batch, MutableMapping):
        other = copy.copy(batch)
        other.update({key: _copied(value) for key, value in batch.items()})
        return other
    if type(batch) in (list, tuple):
        return type(batch)(map(_copied, batch))
    return batch


def read(dataset: Any, indices: Sequence[int]) -> list[Any]:
    if getitems := getattr(dataset, "__getitems__", None):
        return getitems(list(indices))
    return [dataset[index] for index in indices]
