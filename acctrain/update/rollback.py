"""Rolling the state in memory back to the last whole update. After a failure, it is saved only if that can be done."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from acctrain.errors import PeerLost


class Rollback:
    """Tracks whether the state is that of a whole update, can be brought back to one, or is being changed."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget the job that has ended."""
        self._undo: Callable[[], bool] | None = None
        self._has_rolled_back = False
        self.before_change: Callable[[], None] = lambda: None

    def mark_whole(self) -> None:
        """Note that the state is that of a whole update."""
        self._set_undo(_nothing_to_undo)

    def mark_undoable(self, undo: Callable[[], bool]) -> None:
        """Note that `undo` leads back to the last whole update. It returns False where it cannot take all back."""
        self._set_undo(undo)

    def mark_changing(self) -> None:
        """Note that the state is about to change in a way that cannot be undone."""
        self.before_change()
        self._set_undo(None)

    @contextmanager
    def suspended(self, *survives: type[BaseException]) -> Iterator[None]:
        """Allow no rollback during work that leaves the state as it was, also if it raises what that `survives`."""
        before = self._undo
        self.mark_changing()
        try:
            yield
        except survives:
            self._undo = before
            raise
        self._undo = before

    def roll_back(self) -> bool:
        """Bring the state back to the last whole update, and return whether that worked. Training may not go on."""
        self._has_rolled_back = True
        undo = self._undo
        return undo is not None and undo()

    def _set_undo(self, undo: Callable[[], bool] | None) -> None:
        # In this order, either `roll_back` in another thread sees the change, or the change sees `roll_back`.
        self._undo = undo
        if self._has_rolled_back:
            raise PeerLost("The job has failed, and its state is being saved.")


def _nothing_to_undo() -> bool:
    return True
