"""Examples become a model's inputs: one stream without padding where that is proven exact, padded rows elsewhere."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from acctrain.files.prepared.splits import Example
from acctrain.hf.packing.stream import Copies, stream_of

# A CPU compiles a kernel for each new shape of matrix product, so streams are filled up to a few recurring lengths.
STREAM_STEP = 16
_WORTH_SHARING = 0.03  # of a stream's tokens; attention has to copy each example together again


def token_count(example: Example) -> int:
    return len(example.ids)


@dataclass(frozen=True)
class Collator:
    """Builds `inputs` for the model, and says where in them, flattened, each example lies."""

    packed: bool
    pad_id: int
    token_types: bool = False
    """Whether the model takes the marks as `token_type_ids`."""
    positions_follow_padding: bool = False
    """RoBERTa numbers positions from the padding id upwards, and skips padding."""
    pad_left: bool = False
    causal: bool = False
    """Whether a token sees only those before it, so that what several examples begin with is needed only once."""

    only_lays_out = True  # so a release that lays batches out otherwise has not changed a run's data

    def __call__(self, examples: list[Example]) -> dict[str, Any]:
        lengths = np.array([len(example.ids) for example in examples])
        originals, spared = None, 0
        if self.packed:
            starts = lengths.cumsum() - lengths
            if self.causal and (originals := _originals(examples, starts)) is not None:
                spared = len(originals) - len(np.unique(originals))
            shape = (1, lengths.sum() + (spared - lengths.sum()) % STREAM_STEP)
        else:
            shape = (len(examples), lengths.max())
            starts = np.arange(len(examples)) * shape[1] + (shape[1] - lengths) * self.pad_left
        places = np.concatenate([np.arange(start, start + size) for start, size in zip(starts, lengths, strict=True)])

        def lay_out(pieces: list[np.ndarray], filler: int = 0) -> torch.Tensor:
            laid = np.full(shape, filler, np.int64)
            laid.flat[places] = np.concatenate(pieces)
            return torch.from_numpy(laid)

        marks = lay_out([example.marks for example in examples])
        owners = lay_out([np.repeat(np.arange(len(examples)), lengths)], len(examples))
        inputs: dict[str, Any] = {"input_ids": lay_out([example.ids for example in examples], self.pad_id)}
        if self.token_types:
            inputs["token_type_ids"] = marks
        if self.packed:
            filler = int(shape[1] - lengths.sum())
            inputs["position_ids"] = lay_out([self._positions(example.ids) for example in examples])
            inputs["attention_mask"] = stream_of(lengths.tolist() + [filler] * (filler > 0))
        else:
            inputs["attention_mask"] = (owners < len(examples)).long()
        batch = {
            "inputs": inputs,
            "starts": torch.from_numpy(starts),
            "owners": owners.flatten(),  # each token's example; padding has the number after the last
            "marked": marks.flatten().nonzero()[:, 0],
            "labels": torch.tensor([example.label for example in examples]),
        }
        return batch if originals is None else _without_copies(batch, originals)

    def _positions(self, ids: np.ndarray) -> np.ndarray:
        if self.positions_follow_padding:
            return (ids != self.pad_id).cumsum() * (ids != self.pad_id) + self.pad_id
        return np.arange(len(ids))


def _originals(examples: list[Example], starts: np.ndarray) -> np.ndarray | None:
    """For each token of the stream, the one that stands for all with the same text up to there. None if few share."""
    originals, shared = np.arange(starts[-1] + len(examples[-1].ids)), 0
    for one, other in pairwise(sorted(range(len(examples)), key=lambda number: examples[number].ids.tolist())):
        size = min(len(examples[one].ids), len(examples[other].ids))
        count = int(np.append(examples[one].ids[:size] != examples[other].ids[:size], True).argmax())
        originals[starts[other] : starts[other] + count] = originals[starts[one] : starts[one] + count]
        shared += count
    return originals if shared >= _WORTH_SHARING * len(originals) else None


def _without_copies(batch: dict[str, Any], originals: np.ndarray) -> dict[str, Any]:
    """`starts` and `owners` go on counting every token. `before` has the token that predicts each marked one."""
    inputs, filler = batch["inputs"], np.arange(len(originals), len(batch["owners"]))
    kept, spread = map(torch.from_numpy, np.unique(np.append(originals, filler), return_inverse=True))
    stream = inputs.pop("attention_mask")._replace(copies=Copies(kept, spread))
    inputs = {name: tensor[:, kept] for name, tensor in inputs.items()} | {"attention_mask": stream}
    return batch | {"inputs": inputs, "marked": spread[batch["marked"]], "before": spread[batch["marked"] - 1]}
