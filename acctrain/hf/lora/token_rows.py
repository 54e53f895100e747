"""This module trains the rows of a few tokens in a language model's frozen input and output tables.

peft's `trainable_token_indices` does this by copying the whole table in each pass, and gives it a whole gradient. So
only its file format is used.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acctrain.hf.losses.chunked_loss import weight_slices
from acctrain.hf.stored import values_of

# Rows count as duplicates within this share of the median row's norm. In SmolLM2, the nearest row is at 0.02 from an
# untrained marker's, at 0.12 or more once the marker has been tuned, and at 0.9 from an ordinary token's.
_DUPLICATE_DISTANCE = 0.07


class TokenRows(nn.Module):
    """Token rows are trainable rows that replace some of a frozen table's. Tied tables share one such module."""

    ids: Tensor

    def __init__(self, ids: Sequence[int], values: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(values.to(torch.float32, copy=True))
        self.register_buffer("ids", torch.tensor(ids), persistent=False)
        self._dtype = dtype

    def values(self) -> Tensor:
        """Return the rows rounded to the table's type, in which it can then be exported. The gradient is unrounded."""
        exact = self.weight.detach()
        return exact.to(self._dtype).float() + (self.weight - exact)

    def replace(self, ids: Tensor, embeddings: Tensor) -> Tensor:
        """Return the `embeddings` of a flat tensor of `ids`, with the trained rows in the places of their tokens."""
        is_trained, places = (ids[:, None] == self.ids).max(1)
        return torch.where(is_trained[:, None], F.embedding(places, self.values()), embeddings)

    def shifts(self, states: Tensor, head_weight: Tensor) -> Tensor:
        """Return what has to be added to the frozen head's logits of the trained tokens."""
        return F.linear(states, self.values() - head_weight.index_select(0, self.ids))


def rows_of(table: nn.Module) -> TokenRows | None:
    return getattr(table, "token_rows", None)


def tables_of(model: Any) -> list[Any]:
    """Return the input table, and the head unless it is tied to that."""
    table = model.get_input_embeddings()
    head = model.get_output_embeddings()
    return [table] if head.weight is table.weight else [table, head]


def add_token_rows(model: Any, ids: Sequence[int], dtype: torch.dtype | None) -> None:
    """Make these tokens' rows trainable. `dtype` is the type that the tables are held in, if not that of the files."""
    for table in tables_of(model):
        values = values_of(table.weight)
        rows = TokenRows(ids, values[list(ids)], dtype or values.dtype)
        table.token_rows = rows
    head = model.get_output_embeddings()
    head.token_rows = rows
    head.register_forward_hook(_shift_logits)


def untrained(model: Any, ids: Sequence[int]) -> list[int]:
    """Return the tokens whose row, in either table, is almost zero or almost that of another token.

    Tokens that never occurred in pretraining all got the same updates. No adapter can make the model tell them apart.
    """
    if not ids:
        return []
    found = torch.zeros(len(ids), dtype=torch.bool)
    for table in tables_of(model):
        found |= _has_near_duplicate(values_of(table.weight), torch.tensor(ids))
    return [token for token, is_untrained in zip(ids, found.tolist(), strict=True) if is_untrained]


def _has_near_duplicate(table: Tensor, ids: Tensor) -> Tensor:
    rows = table[ids].float().cpu()
    nearest = rows.norm(dim=1)  # The zero vector counts as a neighbour too.
    norms = []
    for span in weight_slices(table):
        part = table[span].float().cpu()
        is_itself = ids[:, None] == span.start + torch.arange(len(part))
        nearest = nearest.minimum(torch.cdist(rows, part).masked_fill(is_itself, torch.inf).amin(1))
        norms.append(part.norm(dim=1))
    return nearest < _DUPLICATE_DISTANCE * torch.cat(norms).median()


def _shift_logits(head: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    rows = head.token_rows
    return logits.index_add(-1, rows.ids, rows.shifts(inputs[0], head.weight).to(logits.dtype))
