"""Make all ranks scale the same rows of an `nn.Embedding(max_norm=...)`, which renormalizes its look-ups in place."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from acctrain.shards import first_row, local
from acctrain.weights import Weights, renormed_tables

Rows = dict[str, list[int]]


class Renorms:
    """This records the embedding rows that a rank looks up, and renormalizes those of all ranks."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.tables = renormed_tables(weights.model)
        self.rows: Rows = {}  # the rows that this rank looked up in its last passes

    @contextmanager
    def recording(self, *, undo: bool) -> Iterator[None]:
        """Record the rows that are looked up.

        With `undo`, restore them afterwards: scaling twice rounds differently.
        """
        looked_up: list[tuple[str, Tensor, Tensor]] = []

        def note(name: str, table: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            rows = (args[0] if args else kwargs["input"]).unique().long()
            looked_up.append((name, rows, table.weight.detach()[rows]))

        with ExitStack() as hooks:
            for name, table in self.tables.items():
                hooks.enter_context(table.register_forward_pre_hook(partial(note, name), with_kwargs=True))
            yield
        self.rows = {}
        for name, rows, before in reversed(looked_up):
            self.rows.setdefault(name, []).extend(rows.tolist())
            if undo:
                self.tables[name].weight.detach()[rows] = before

    def apply(self, ranks: Sequence[Rows]) -> None:
        """Scale the rows that any rank looked up, as one pass over the whole batch would have."""
        for name, table in self.tables.items():
            weight = self._weights.parameters[name]
            part = local(weight)
            start = first_row(weight)
            rows = {row - start for rank in ranks for row in rank.get(name, ()) if 0 <= row - start < len(part)}
            if rows:
                torch.embedding_renorm_(
                    part, torch.tensor([*rows], device=part.device), table.max_norm or 0.0, table.norm_type
                )
