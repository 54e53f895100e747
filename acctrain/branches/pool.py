"""This module forks workers that answer requests, survive every signal but SIGKILL, and never outlive their parent.

Forking needs no `__main__` guard, copies classes that could not be imported, and takes milliseconds. So whenever the
workers are in doubt they are simply replaced.
"""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, NoReturn

import torch

from acctrain.branches.transport import Channel
from acctrain.deadline.interrupts import blocking

Handler = Callable[[Any], Any]

_pause_openmp = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)


class Pool:
    """A pool has a process for each handler. They end with `close`, with its last reference, or with this process."""

    def __init__(self, handlers: Sequence[Handler]) -> None:
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._channels: list[Channel] = []
        self._pids: list[int] = []
        self.close = weakref.finalize(self, _kill, self._owner, self._pids)
        threads = max(1, torch.get_num_threads() // len(handlers))
        for handler in handlers:
            self._fork(handler, threads)

    @property
    def alive(self) -> bool:
        return self.close.alive and self._owner == os.getpid()

    def exchange(self, requests: Mapping[int, Any]) -> dict[int, Any]:
        """Hand each numbered worker its request, and wait for all the replies."""
        if _pause_openmp and torch.get_num_threads() > 1:
            _pause_openmp(1)  # After an operation, idle OpenMP threads spin for milliseconds on the workers' cores.
        with self._lock:
            try:
                # Copy everything before waking anyone: a woken worker may take this process's core.
                staged = {worker: self._channels[worker].stage(request) for worker, request in requests.items()}
                for worker, pickled in staged.items():
                    self._channels[worker].connection.send_bytes(pickled)
                return {worker: self._channels[worker].receive() for worker in requests}
            except BaseException as error:
                self.close()  # A reply that is still on its way would be taken for the next one.
                if isinstance(error, EOFError | ConnectionError):
                    message = "A worker of ParallelBranches died, perhaps out of memory. To debug it, set workers=1."
                    raise RuntimeError(message) from None
                raise

    def _fork(self, handler: Handler, threads: int) -> None:
        ours, theirs = Pipe()
        memory = Channel.new_memory()
        _flush()
        # The worker keeps this mask for life. Launchers and Ctrl-C signal the whole tree, and the parent may want to
        # finish its step first.
        with blocking(*signal.valid_signals()):
            pid = os.fork()
            if pid == 0:
                _worker_main(self._owner, lambda: _serve(Channel(theirs, memory), handler, threads))
            self._pids.append(pid)
        theirs.close()
        self._channels.append(Channel(ours, memory))


def _worker_main(parent: int, serve: Callable[[], None]) -> NoReturn:
    """Watch the parent, while a new thread does the work.

    The forking thread is unfit for it: it is inside the caller's autocast and gradient modes, and its OpenMP team
    did not survive the fork.
    """
    try:
        gc.freeze()  # The parent's garbage is not ours to finalize.
        threading.Thread(target=serve).start()
        while os.getppid() == parent:
            time.sleep(0.1)
    finally:
        os._exit(0)


def _serve(channel: Channel, handler: Handler, threads: int) -> NoReturn:
    try:
        torch.set_num_threads(threads)
        while True:
            reply = handler(channel.receive())
            _flush()
            channel.send(reply)
            del reply  # It would keep its graph alive through the next call.
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _flush() -> None:
    """Flush standard output, so that what a branch prints appears, and what the parent printed appears only once."""
    if sys.__stdout__:
        with suppress(OSError, ValueError):
            sys.__stdout__.flush()


def _kill(owner: int, pids: list[int]) -> None:
    if os.getpid() == owner:
        for pid in pids:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
