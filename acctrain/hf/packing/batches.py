"""This module collates examples: into one packed stream where that is proven exact, and into padded rows elsewhere."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from acctrain.files.prepared.splits import Example
from acctrain.hf.packing.stream import Copies, stream_of

# A CPU compiles a kernel for each new shape of matrix product, so streams are filled up to a few recurring lengths.
STREAM_STEP = 16
# Prefixes are shared only if that saves this share of a stream's tokens, since attention has to rebuild each example.
_MIN_SHARED = 0.03


@dataclass(frozen=True)
class Collator:
    """A collator builds a model's `inputs`, and says where each example lies in them once they are flattened."""

    packed: bool
    pad_id: int
    token_types: bool = False
    """True passes the marks to the model as `token_type_ids`."""
    positions_follow_padding: bool = False
    """RoBERTa numbers positions from the padding id upwards, and skips padding."""
    pad_left: bool = False
    causal: bool = False
    """True means that a token sees only those before it, so a prefix that examples share is computed once."""

    only_lays_out = True  # A release that lays batches out in another way has not changed a run's data.

    def __call__(self, examples: list[Example]) -> dict[str, Any]:
        lengths = np.array([len(example.ids) for example in examples])
        originals = None
        if self.packed:
            starts = lengths.cumsum() - lengths
            if self.causal:
                originals = _originals(examples, starts)
            shared = 0 if originals is None else len(originals) - len(np.unique(originals))
            # The model gets a multiple of STREAM_STEP tokens once the shared ones are taken out.
            shape = (1, lengths.sum() + (shared - lengths.sum()) % STREAM_STEP)
        else:
            shape = (len(examples), lengths.max())
            starts = np.arange(len(examples)) * shape[1]
            if self.pad_left:
                starts += shape[1] - lengths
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
            segments = lengths.tolist()
            if filler > 0:
                segments.append(filler)
            inputs["attention_mask"] = stream_of(segments)
        else:
            inputs["attention_mask"] = (owners < len(examples)).long()
        batch = {
            "inputs": inputs,
            "starts": torch.from_numpy(starts),
            "owners": owners.flatten(),  # This is each token's example. Padding has the number after the last.
            "marks": marks.flatten(),
            "marked": marks.flatten().nonzero()[:, 0],
            "labels": torch.tensor([example.label for example in examples]),
        }
        return batch if originals is None else _share_prefixes(batch, originals)

    def _positions(self, ids: np.ndarray) -> np.ndarray:
        if self.positions_follow_padding:
            is_token = ids != self.pad_id
            return is_token.cumsum() * is_token + self.pad_id
        return np.arange(len(ids))


def _originals(examples: list[Example], starts: np.ndarray) -> np.ndarray | None:
    """Return, for each token of the stream, the position of the one that stands for all with the same prefix.

    Return None if too few tokens are shared.
    """
    originals = np.arange(starts[-1] + len(examples[-1].ids))
    shared = 0
    order = sorted(range(len(examples)), key=lambda number: examples[number].ids.tolist())
    for one, other in pairwise(order):
        size = min(len(examples[one].ids), len(examples[other].ids))
        differs = examples[one].ids[:size] != examples[other].ids[:size]
        count = int(np.append(differs, True).argmax())  # This is the length of their common prefix.
        originals[starts[other] : starts[other] + count] = originals[starts[one] : starts[one] + count]
        shared += count
    return originals if shared >= _MIN_SHARED * len(originals) else None


def _share_prefixes(batch: dict[str, Any], originals: np.ndarray) -> dict[str, Any]:
    """Return the batch with each shared prefix only once in its inputs.

    `starts`, `owners` and `marks` still count every token. The new `before` has what predicts each marked token.
    """
    inputs = batch["inputs"]
    filler = np.arange(len(originals), len(batch["owners"]))
    kept, spread = map(torch.from_numpy, np.unique(np.append(originals, filler), return_inverse=True))
    stream = inputs.pop("attention_mask")._replace(copies=Copies(kept, spread))
    inputs = {name: tensor[:, kept] for name, tensor in inputs.items()} | {"attention_mask": stream}
    return batch | {"inputs": inputs, "marked": spread[batch["marked"]], "before": spread[batch["marked"] - 1]}
