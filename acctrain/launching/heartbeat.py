"""The signs of life that a rank's main thread gives its watchdog."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

import torch.distributed as dist

from acctrain.errors import RunFailed


@dataclass
class Heartbeat:
    rank: int
    size: int
    beats: int = 0
    is_waiting: bool = False
    is_untimed: bool = False
    seconds_waited: float = 0.0

    def beat(self) -> None:
        self.beats += 1

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a wait for the others: however long it lasts, this rank is not the one that hangs."""
        outermost, self.is_waiting, start = not self.is_waiting, True, monotonic()
        try:
            yield
        except (RuntimeError, EOFError, ConnectionError) as error:
            if isinstance(error, RuntimeError) and "gloo" not in str(error) and not isinstance(error, dist.DistError):
                raise
            raise RunFailed(
                "Another process of this job is gone: it may have been killed, as for lack of memory. "
                "The same command resumes from the last checkpoint."
            ) from error
        finally:
            self.beat()
            if outermost:
                self.is_waiting = False
                self.seconds_waited += monotonic() - start

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Mark work that may rightly take any time, such as preparing data."""
        before, self.is_untimed = self.is_untimed, True
        try:
            yield
        finally:
            self.beat()
            self.is_untimed = before
