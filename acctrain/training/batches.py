"""From a batch's indices to this process's micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from acctrain.core.cutting import cost, cut_by_length, cut_evenly, deal
from acctrain.core.data import Data
from acctrain.core.order import derive, seed_generators


@dataclass(slots=True)
class MicroBatch:
    indices: Sequence[int]
    seed: int
    examples: list[Any] | None = None  # when they have been read already
    batch: Any = None  # when it has been collated already
    counts: bool = True  # False for a filler, which only keeps a sharded model's collectives in step

    def halves(self) -> list["MicroBatch"]:
        middle = (len(self.indices) + 1) // 2
        return [
            MicroBatch(self.indices[part], derive(self.seed, number), self.examples and self.examples[part])
            for number, part in enumerate((slice(middle), slice(middle, None)))
        ]


@dataclass(slots=True)
class Share:
    """One process's part of a batch."""

    micro_batches: list[MicroBatch]
    examples: int  # in the whole batch
    dataset: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class Batcher:
    """Every process cuts a batch the same way, then keeps its own pieces."""

    data: Data
    micro_batch_size: int | None
    rank: int = 0
    processes: int = 1
    in_lockstep: bool = False  # whether all processes must make the same number of passes
    in_pairs: bool = False  # whether a lone example is to be avoided, as for BatchNorm

    def share(self, dataset: Any, indices: Sequence[int], seed: int) -> Share:
        data, examples, lengths = self.data, None, None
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
            return MicroBatch([indices[place] for place in piece], derive(seed, piece[0]), own, counts=counts)

        if self.processes == 1:
            return Share([micro_batch(piece) for piece in pieces], len(indices), dataset)
        hands = deal([cost(piece, lengths, data.packed) for piece in pieces], self.processes)
        own = [micro_batch(pieces[number]) for number in hands[self.rank]]
        if self.in_lockstep:
            own += [micro_batch(pieces[-1], counts=False) for _ in range(max(map(len, hands)) - len(own))]
        return Share(own, len(indices), dataset)

    def collate(self, dataset: Any, micro: MicroBatch) -> Any:
        if micro.batch is not None:
            return micro.batch
        if type(dataset) is TensorDataset and self.data.collate is None:  # one indexing, not one for each example
            rows = torch.from_numpy(np.array(micro.indices))
            return [tensor.index_select(0, rows.to(tensor.device)) for tensor in dataset.tensors]
        seed_generators(micro.seed + 1)  # so that augmentation is the same in a loader worker and after a resume
        return (self.data.collate or default_collate)(micro.examples or read(dataset, micro.indices))


def read(dataset: Any, indices: Sequence[int]) -> list[Any]:
    if getitems := getattr(dataset, "__getitems__", None):
        return getitems(list(indices))
    return [dataset[index] for index in indices]
