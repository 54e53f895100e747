"""The weights that a run started from. Once it has trained, they are swapped back in to score more examples."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from acctrain.errors import UsageError
from acctrain.shards import Blocks, checksum, fill, joint_checksum, refilled, same_weights, whole
from acctrain.update.state import TrainState

Rebuild = Callable[[str | None], Iterable[tuple[str, Tensor | Blocks]]]
"""Reads the weights that a new run would start from, given its `init_from`."""


class StartingWeights:
    """Keeps copies of the trained weights if checkpoints hold only those. Otherwise it reads all of them again."""

    def __init__(self, state: TrainState, rebuild: Rebuild) -> None:
        self._state = state
        self._rebuild = rebuild
        self.start(None)

    def start(self, init_from: Path | str | None) -> None:
        """Forget the weights of any earlier run."""
        self.source = str(init_from) if init_from else None
        self.checksum: list[int] | None = None  # Weights that are read again must match it.
        self.copies: dict[str, Tensor] = {}  # A rank may hold a part of each.

    def restore(self, checksum: list[int] | None, copies: Mapping[str, Tensor | Blocks]) -> None:
        """Take back what a checkpoint holds."""
        self.checksum = checksum
        for name, values in copies.items():
            self.copies[name] = refilled(self._state.weights.parameters[name].detach().clone(), values)

    def extend(self) -> None:
        """Copy the parameters that have just been unfrozen, if copies are kept. Call it before those change."""
        if self.copies:
            self._state.weights.copy_trained_into(self.copies)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Let the model hold the starting weights. Every rank must call it."""
        state = self._state
        if not state.progress.step:
            if not state.recipe.checkpoints_frozen_weights():
                state.weights.copy_trained_into(self.copies)
            elif self.checksum is None:
                self.checksum = self._current_checksum()
            yield
            return
        state.weights.free_gradients()  # They are spent, and make room for the trained weights' copy.
        with state.swapped(self.copies or state.weights.saved()):
            if not self.copies:
                self._read_again()
            yield

    def _read_again(self) -> None:
        """Fill the model with the starting weights from their source, and refuse any others."""
        state = self._state
        tensors = state.weights.saved()
        source = str(state.config.init_from or self.source) if self.source else None  # It may have moved.
        need = "The weights that this run started from are its reference, and are needed to score more examples"
        try:
            with state.group.heartbeat.untimed():
                for name, values in self._rebuild(source):
                    if name in tensors:
                        fill(tensors[name], values)
        except UsageError as error:
            raise UsageError(f"{need}. {error}") from None
        if not same_weights(self.checksum or [], self._current_checksum()):
            where = f"init_from, {source}, now has" if source else "the recipe's model now has"
            raise UsageError(f"{need}, but {where} other weights. Put the first ones back; nothing was lost.")

    def _current_checksum(self) -> list[int]:
        return joint_checksum({name: checksum(whole(tensor)) for name, tensor in self._state.weights.saved().items()})
