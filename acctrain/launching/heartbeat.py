"""The signs of life that a rank's main thread gives its watchdog."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import torch.distributed as dist

from acctrain.errors import PeerLost, RunFailed
from acctrain.folder.growth import bytes_in

_PEER_LOST = (
    "Another process of this job is gone: it may have been killed, as for lack of memory. "
    "The same command resumes from the last checkpoint."
)


@dataclass
class Heartbeat:
    rank: int
    size: int
    beats: int = 0
    is_waiting: bool = False
    is_untimed: bool = False
    seconds_waited: float = 0.0
    is_cut_off: bool = False
    """Whether the collectives have been aborted, so that their results are garbage."""
    rescue_by: float | None = None
    """The `time.monotonic()` at which saving has to begin for the job to be gone in time. None outside training."""
    can_rescue: bool = False
    """Whether giving up on a silent rank would save an update. If not, it is waited for as long as the job may last."""

    def beat(self) -> None:
        self.beats += 1

    def is_late(self, margin: float = 0.0) -> bool:
        """Return whether saving has to begin within `margin` seconds."""
        rescue_by = self.rescue_by
        return rescue_by is not None and monotonic() + margin > rescue_by

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a wait for the others: however long it lasts, this rank is not the one that hangs."""
        outermost, self.is_waiting, start = not self.is_waiting, True, monotonic()
        try:
            self._check_connected()
            yield
            self._check_connected()
        except PeerLost:
            raise
        except (RuntimeError, EOFError, ConnectionError) as error:
            if isinstance(error, RuntimeError) and "gloo" not in str(error) and not isinstance(error, dist.DistError):
                raise
            raise PeerLost(_PEER_LOST) from error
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
                raise PeerLost(_PEER_LOST) from error
            raise

    @contextmanager
    def writing(self, folder: Path) -> Iterator[None]:
        """Mark work that is alive for as long as `folder` grows. A thread looks, since a dead disk would hold it."""
        done = threading.Event()

        def look() -> None:
            size = 0
            while not done.wait(0.25):
                if size != (size := bytes_in(folder)):
                    self.beat()

        threading.Thread(target=look, daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self.beat()

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Mark work that may rightly take any time, such as preparing data."""
        before, self.is_untimed = self.is_untimed, True
        try:
            yield
        finally:
            self.beat()
            self.is_untimed = before

    def _check_connected(self) -> None:
        if self.is_cut_off:
            raise PeerLost(_PEER_LOST)
