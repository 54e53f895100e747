"""This module holds the signs of life that a rank's main thread gives its watchdog."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import torch.distributed as dist

from acctrain.errors import PeerLost, RunFailed
from acctrain.folder.growth import bytes_in

PEER_LOST = (
    "Another process of this job is gone: it may have been killed, as for lack of memory. "
    "The same command resumes from the last checkpoint."
)


_recipe_beats = 0


def heartbeat() -> None:
    """Say that a long piece of work, such as sampling, is advancing. `hang_timeout` then counts from now."""
    global _recipe_beats
    _recipe_beats += 1


@dataclass
class Heartbeat:
    """A heartbeat tells the watchdog that the main thread is making progress, or why it is not."""

    rank: int
    size: int
    _beats: int = 0
    is_waiting: bool = False
    is_untimed: bool = False
    seconds_waited: float = 0.0
    is_cut_off: bool = False
    """This says whether the collectives have been aborted, so that their results are garbage."""
    rescue_by: float | None = None
    """Saving must begin at this `time.monotonic()` for the job to exit in time. It is None outside training."""
    can_rescue: bool = False
    """Giving up on a silent rank would save an update. Otherwise it is waited for as long as the job may last."""

    @property
    def beats(self) -> int:
        return self._beats + _recipe_beats

    def beat(self) -> None:
        self._beats += 1

    def is_late(self, margin: float = 0.0) -> bool:
        """Return whether saving has to begin within `margin` seconds."""
        rescue_by = self.rescue_by
        return rescue_by is not None and monotonic() + margin > rescue_by

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a wait for the others: however long it lasts, this rank is not the one that hangs."""
        start = monotonic()
        outermost = not self.is_waiting
        self.is_waiting = True
        try:
            self._check_connected()
            yield
            self._check_connected()
        except PeerLost:
            raise
        except (RuntimeError, EOFError, ConnectionError) as error:
            if isinstance(error, RuntimeError) and "gloo" not in str(error) and not isinstance(error, dist.DistError):
                raise
            raise PeerLost(PEER_LOST) from error
        finally:
            self.beat()
            if outermost:
                self.is_waiting = False
                self.seconds_waited += monotonic() - start

    @contextmanager
    def blaming_lost_peers(self) -> Iterator[None]:
        """Report any error that follows aborted collectives as the loss of a peer, which has caused it."""
        try:
            yield
        except Exception as error:
            if self.is_cut_off and not isinstance(error, RunFailed):
                raise PeerLost(PEER_LOST) from error
            raise

    @contextmanager
    def writing(self, folder: Path) -> Iterator[None]:
        """Mark work that is alive for as long as `folder` grows. A thread checks, as a dead disk would block it."""
        done = threading.Event()

        def poll() -> None:
            size = 0
            while not done.wait(0.25):
                new_size = bytes_in(folder)
                if new_size != size:
                    self.beat()
                size = new_size

        threading.Thread(target=poll, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self.beat()

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Mark work that may rightly take any time, such as preparing data."""
        before = self.is_untimed
        self.is_untimed = True
        try:
            yield
        finally:
            self.beat()
            self.is_untimed = before

    def _check_connected(self) -> None:
        if self.is_cut_off:
            raise PeerLost(PEER_LOST)
