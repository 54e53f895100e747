"""Make the torch groups that carry tensors, and abort their collectives after a failure.

When a peer is gone, gloo raises. NCCL waits for ever, with the host blocked in a call where no signal handler runs, and
all later work on the device queued behind it. Another thread can abort it. The collective then returns as if it had
succeeded, with garbage, so from then on no wait may be trusted.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from time import monotonic
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import patch_environment

from acctrain.launching.heartbeat import Heartbeat
from acctrain.parallel.connect import FOREVER

_DRAINING_SECONDS = 2.0
_ABORTING_SECONDS = 5.0

_groups: list[Any] = []


def blocks_on_failure() -> bool:
    """Return whether the job's collectives wait for a lost peer, rather than raise."""
    return dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "gloo"


@contextmanager
def making_groups() -> Iterator[list[Any]]:
    """Yield a list for the groups that are made in here, so that they can be aborted.

    torchrun tells NCCL's own watchdog to end the process on an error, which would leave no time to save.
    """
    with patch_environment(TORCH_NCCL_ASYNC_ERROR_HANDLING="0"):
        yield _groups


@cache
def tensor_group(_world: object) -> Any:
    """Return the torch group for gradients and weights, which is made once. Every rank must call it."""
    with making_groups() as made:
        group = dist.new_group(timeout=FOREVER)
        made.append(group)
    return group


class Collectives:
    """This tracks one job's queued collectives, so that any thread can `abort` them."""

    def __init__(self, device: torch.device, heartbeat: Heartbeat) -> None:
        self._device = device
        self._heartbeat = heartbeat
        self._written: Any = None  # the event after the last work in which a collective wrote to the state
        self._is_intact = True
        self._lock = threading.Lock()

    def note_write(self) -> None:
        """Record that the state depends on the collectives that have been queued so far."""
        if self._device.type != "cpu" and self._heartbeat.size > 1:
            event = torch.get_device_module(self._device).Event()
            event.record()
            self._written = event
            self._is_intact &= not self._heartbeat.is_cut_off

    def abort(self, *, with_default_group: bool = False) -> bool:
        """Let every wait end. Return whether the state is intact, as it is once its own collectives have finished."""
        if not blocks_on_failure():
            return True
        with self._lock:
            if not self._heartbeat.is_cut_off:
                self._heartbeat.is_cut_off = True
                self._is_intact &= self._drain()
            groups = list(_groups)
            if with_default_group:
                groups.append(dist.group.WORLD)
            _groups.clear()
            tensor_group.cache_clear()
            _abort_together(groups)
        return self._is_intact

    def _drain(self) -> bool:
        end = monotonic() + _DRAINING_SECONDS
        while self._written and not self._written.query():
            if monotonic() > end:
                return False
            time.sleep(0.01)
        return True


def _abort_together(groups: list[Any]) -> None:
    """Abort the groups in parallel, since one communicator's abort may wait for another's kernels."""
    threads = [threading.Thread(target=group.abort, daemon=True) for group in groups]
    for thread in threads:
        thread.start()
    end = monotonic() + _ABORTING_SECONDS
    for thread in threads:
        thread.join(max(end - monotonic(), 0.0))
