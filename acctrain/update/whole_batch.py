"""Gradient caching, behind `WholeBatch`.

Each micro-batch gives its rows in a first pass. Inside a rank's last one, the ranks exchange their rows, and each
computes the function over all of them. That backward pass trains the last micro-batch, and leaves a gradient for the
rows of the others, which a second pass over each then hands to the model.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acctrain.data.batches import Batch, MicroBatch
from acctrain.data.order import derive, seed_generators
from acctrain.data.transfer import to_device
from acctrain.errors import Abandoned, UsageError
from acctrain.metrics import Mean, Scores, Totals, WholeBatch, read_mean
from acctrain.update.state import TrainState

_MOST_DRIFT = 0.01  # Two passes' rows may differ by this share of their norm. Kernels that add in any order stay below.
_UNEXPECTED = "\0unexpected WholeBatch"  # Under this name, the totals tell every rank of one.


class Rows(NamedTuple):
    """Some examples' rows of each of a `WholeBatch`'s tensors."""

    places: Sequence[int]
    tensors: Sequence[Tensor]

    def on_cpu(self) -> "Rows":
        """Return a detached copy on the CPU."""
        return Rows(self.places, [tensor.detach().to("cpu", copy=True) for tensor in self.tensors])


def rows_of(name: str, score: WholeBatch, places: Sequence[int], *, is_rollout: bool = False) -> Rows:
    """Return a `WholeBatch`'s rows with their places. A rollout counts as one example, and may have any number."""
    if is_rollout:
        places = [places[0]] * len(score.tensors[0])
    if shapes := [tuple(tensor.shape) for tensor in score.tensors if len(tensor) != len(places)]:
        raise UsageError(
            f"The WholeBatch for {name!r} has a tensor of shape {shapes[0]} for {len(places)} examples. Each needs a "
            "row for each example: reshape several to (examples, several, ...)."
        )
    return Rows(places, score.tensors)


def joined(name: str, parts: Sequence[Rows], device: torch.device) -> list[Tensor]:
    """Return each tensor with all its rows, in the order of their places."""
    shapes = {tuple(tuple(tensor.shape[1:]) for tensor in part.tensors) for part in parts}
    if len(shapes) > 1:
        raise UsageError(
            f"The rows of the WholeBatch for {name!r} differ in shape between passes: {sorted(shapes)[:2]}. "
            "Pool them, or pad them to a fixed length."
        )
    places = torch.tensor([place for part in parts for place in part.places], dtype=torch.int64)
    order = to_device(places.argsort(stable=True), device)
    columns = zip(*(part.tensors for part in parts), strict=True)
    return [torch.cat([piece.to(device) for piece in column])[order] for column in columns]


def compare(name: str, score: WholeBatch, tensors: Sequence[Tensor], examples: int) -> Mean:
    """Apply a `WholeBatch`'s function to the rows of the whole batch."""
    try:
        return read_mean(name, score.function(*tensors), examples)
    except (RuntimeError, IndexError, ValueError) as error:
        error.add_note(
            "The function of a WholeBatch sees the rows of the whole batch. Whatever else it needs for each example, "
            "such as labels, has to be among the WholeBatch's tensors too."
        )
        raise


Sent = dict[str, list[Rows]]
"""One rank's rows of each `WholeBatch`, by its name."""


class WholeBatches:
    """Makes a `GradientCache` when one loss returns a `WholeBatch`, and keeps the ranks agreed on exchanging rows.

    A rank that has no examples, or has given up, cannot know whether the others have rows and wait for it. So all
    ranks take part in the exchange, or none does, and they change over only on news that all of them have had:

    - A job begins with the exchange on. Once any rank has sent rows, it stays on.
    - It goes off after an exchange in which every rank finished its passes and had no rows.
    - A rank that meets a `WholeBatch` while it is off says so in its totals. All then turn it on, and try again.
    """

    def __init__(self, state: TrainState) -> None:
        self._state = state
        self._group = state.group
        self._is_on = True
        # One process exchanges for free. A user's own state would count the passes that are made again.
        self._stays_on = state.group.size == 1 or state.user_state.exists()
        self.has_exchanged = False
        self.cache: GradientCache | None = None

    def first_pass(self, batch: Batch, micro: MicroBatch, last: bool, scores: Scores) -> Scores:
        """Return a forward pass's scores, with a loss for the backward pass in place of any `WholeBatch`."""
        if self.cache is None:
            if not any(isinstance(score, WholeBatch) for score in scores.values()):
                return scores
            if not self._is_on:
                return _placeholder(scores)
            self.cache = GradientCache(self._state, batch, self._exchange)
        return self.cache.first_pass(micro, scores, last=last)

    def end_passes(self, *, gave_up: bool) -> None:
        """Drop the cache, and answer any ranks that may be waiting for this one's rows. Every rank must call it."""
        if self._is_on and not self.has_exchanged and self._group.size > 1:
            everyone: list[Sent | None] = self._group.all_gather(None if gave_up else {})
            if any(everyone):
                self._stays_on = True
            elif None not in everyone and not self._stays_on:
                self._is_on = False
        self.has_exchanged = False
        self.cache = None

    def came_unexpectedly(self, totals: Totals) -> bool:
        """Return whether all ranks' `totals` tell of a `WholeBatch` while the exchange was off, and turn it on."""
        if _UNEXPECTED not in totals:
            return False
        self._is_on = self._stays_on = True
        return True

    def _exchange(self, rows: Sent) -> list[Sent]:
        """Return every rank's rows, or raise `Abandoned` if a rank has given the step up."""
        if self._group.size == 1:
            return [rows]
        own = {name: [part.on_cpu() for part in parts] for name, parts in rows.items()}
        with self._group.interrupts.shielded():
            self.has_exchanged = self._stays_on = True
            everyone = self._group.all_gather(own)
        if None in everyone:
            raise Abandoned
        return everyone


def _placeholder(scores: Scores) -> Scores:
    """Return the scores of a pass that will be made again. Its backward pass keeps a sharded model's ranks in step."""
    loss = scores["loss"]
    if isinstance(loss, WholeBatch):
        loss = Mean(_zero_through(loss.tensors), 1)
    return {"loss": loss, _UNEXPECTED: Mean(1.0, 1.0)}


class GradientCache:
    """Holds the rows of one loss over one batch, and then their gradients, between the first and second passes."""

    def __init__(self, state: TrainState, batch: Batch, exchange: Callable[[Sent], list[Sent]]) -> None:
        self._group = state.group
        self._lockstep = state.strategy.lockstep
        self._batch = batch
        self._exchange = exchange
        self._rows: Sent = {}
        self._drift: list[Tensor] = []
        self.holds_the_loss = False
        """Whether the latest pass's loss is a `WholeBatch`, and not only one of its metrics."""
        self.waiting: list[tuple[MicroBatch, Sequence[Tensor]]] = []
        """The micro-batches that need a second pass, each with its rows."""
        self.means: Scores = {}
        """The values over the whole batch. Only rank 0 has them, so that they count once."""

    def first_pass(self, micro: MicroBatch, scores: Scores, *, last: bool) -> Scores:
        """Keep a micro-batch's rows. In the `last`, return the loss of the whole batch among the scores."""
        wholes = {name: score for name, score in scores.items() if isinstance(score, WholeBatch)}
        self.holds_the_loss = "loss" in wholes
        for name, score in wholes.items():
            rows = rows_of(name, score, micro.places, is_rollout=self._batch.dataset is None)
            if name != "loss" or not last:  # These are copied, since a view would keep its whole activation.
                leaves = [
                    row.detach().clone().requires_grad_(name == "loss" and row.requires_grad) for row in rows.tensors
                ]
                rows = rows._replace(tensors=leaves)
            if name == "loss" and not last:
                self.waiting.append((micro, rows.tensors))
            if not micro.counts:  # A filler gives no row, but its backward pass has to take the other ranks' way.
                rows = Rows([], [tensor[:0] for tensor in rows.tensors])
            self._rows.setdefault(name, []).append(rows)
        ordinary = {name: score for name, score in scores.items() if name not in wholes}
        return {"loss": Mean(0.0, 0)} | ordinary | (self._compare(wholes) if last else {})

    @staticmethod
    def other_means(scores: Scores) -> Scores:
        """Return the means beside the loss, detached, since no backward pass has freed what they were computed from."""
        return {name: mean.detached() for name, mean in scores.items() if isinstance(mean, Mean) and name != "loss"}

    def second_pass(self, leaves: Sequence[Tensor], scores: Scores) -> Scores:
        """Return a stand-in for the loss, whose gradient with respect to the rows is the cached one."""
        score = scores["loss"]
        if not isinstance(score, WholeBatch):
            raise _inconsistent("loss")
        total: Any = self._anchor(score.tensors)
        for rows, leaf in zip(score.tensors, leaves, strict=True):
            if leaf.grad is not None:
                total = total + (rows * leaf.grad).sum()
                then, now = (tensor.detach().float().nan_to_num(0, 0, 0) for tensor in (leaf, rows))
                self._drift.append((now - then).norm() > _MOST_DRIFT * then.norm())
        return {"loss": Mean(total, int(isinstance(total, Tensor)))}

    def check_second_passes(self) -> None:
        """Refuse a loss whose second passes gave other rows than its first."""
        if self._drift and torch.stack(self._drift).any():
            raise UsageError(
                "The loss gave other rows to WholeBatch when it ran again on the same examples, so their gradient "
                "would be wrong. Draw from torch's, NumPy's or Python's global generator, and keep what a pass changes "
                "in buffers. Or leave micro_batch_size out, so that each process makes one pass."
            )

    def _compare(self, wholes: dict[str, WholeBatch]) -> Scores:
        """Exchange the rows, apply each function to all of them, and return this rank's share of the loss."""
        group = self._group
        batch = self._batch
        everyone = self._exchange(self._rows)
        # Each rank's gradient for what the function itself uses, such as a temperature, is the whole one.
        sharers = sum(map(bool, everyone))
        loss: Scores = {}
        for name in self._rows:
            own = [_amplified(rows, sharers) for rows in self._rows[name]]
            parts = own + [
                rows for rank, sent in enumerate(everyone) if rank != group.rank for rows in sent.get(name, ())
            ]
            if name not in wholes or len({place for rows in parts for place in rows.places}) != batch.examples:
                raise _inconsistent(name)
            seed_generators(derive(batch.seed, name), group.device)
            mean = compare(name, wholes[name], joined(name, parts, group.device), batch.examples)
            if group.is_main:
                self.means[name] = mean.detached()
            if name == "loss":
                loss[name] = Mean(mean.total / sharers + self._anchor(wholes[name].tensors), mean.count)
        return loss

    def _anchor(self, tensors: Iterable[Tensor]) -> Tensor | float:
        """Return a zero to add to the loss.

        In lockstep, it makes every rank's backward pass reach the same parameters, whatever the function uses.
        """
        return _zero_through(tensors) if self._lockstep else 0.0


def _zero_through(tensors: Iterable[Tensor]) -> Tensor | float:
    """Return a zero whose backward pass reaches all that the tensors were computed from."""
    return sum(0 * tensor.sum() for tensor in tensors if tensor.requires_grad)


def _amplified(rows: Rows, factor: int) -> Rows:
    """Return the same rows, with their gradient multiplied by `factor` on its way back."""
    tensors = [tensor.view_as(tensor) for tensor in rows.tensors]
    for tensor in tensors:
        if tensor.requires_grad and factor > 1:
            tensor.register_hook(lambda gradient: gradient * factor)
    return rows._replace(tensors=tensors)


def _inconsistent(name: str) -> UsageError:
    return UsageError(f"loss() returned a WholeBatch for {name!r} in only some passes of one update. Return it in all.")
