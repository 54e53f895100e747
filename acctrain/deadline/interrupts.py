"""This module takes requests to pause, and abandons work that a signal or the deadline leaves no time for."""

import math
import os
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from acctrain.errors import Abandoned

T = TypeVar("T")

PAUSE_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
NUDGE = signal.SIGURG  # ignored by default, so a late one does no harm

_wakeup_sockets: list[socket.socket] = []


class Request(NamedTuple):
    """A request asks the job to pause."""

    stop_reason: str
    message: str | None = None


class Interrupts:
    """This class holds a process's request to pause, and interrupts the main thread's work once it is overdue."""

    def __init__(self) -> None:
        self.request: Request | None = None
        self._signalled_at = math.inf
        self.attempts = 0  # every rank makes the same attempts in the same order, so this number names one
        self.cutoff = math.inf
        self.too_late = -1  # the attempt that rank 0's clock has ended
        self._grace = math.inf
        self._interruptible = False
        self._was_interrupted = False
        self._unwinding: weakref.WeakSet[Abandoned] = weakref.WeakSet()  # empty again if the work has swallowed it
        self._error: Exception | None = None
        self._received: set[int] = set()  # the pause signals that came to this process
        self._wakeup: socket.socket | None = None

    def ask(self, request: Request) -> None:
        """Record a request to pause. The first request stands, except that a signal replaces any other."""
        if request.stop_reason == "signal":
            self.request = request
            self._signalled_at = min(self._signalled_at, monotonic())
        self.request = self.request or request

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        """Turn signals into requests. A second signal means nothing more: launchers send two for one Ctrl-C."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = _install(self._handle, NUDGE)
        try:
            with _wakeup_socket() as wakeup:
                self._wakeup = wakeup
                yield
        finally:
            restore_handlers(previous)
            if signal.SIGUSR2 in self._received:
                pass_on_sigusr2()

    def listen(self) -> None:
        """Handle, from the watchdog's thread, the signals whose handlers wait for a blocked main thread."""
        if not self._wakeup:
            return
        with suppress(OSError):
            for number in self._wakeup.recv(256):
                if number in PAUSE_SIGNALS and signal.getsignal(number) == self._handle:
                    self._handle(number, None)

    @property
    def was_signalled_itself(self) -> bool:
        """Return whether a signal came to this process itself, as opposed to being relayed from another rank."""
        return bool(self._received)

    def attempt(self, work: Callable[[], T], *, seconds: float, grace: float, interruptible: bool = True) -> T | None:
        """Run `work`, or return None if it outlasts `seconds`, or a signal by `grace`. Every rank must call it.

        Only rank 0's `seconds` counts. Work that holds collectives cannot be interruptible, but may ask
        `overdue` between them.
        """
        self.cutoff = math.inf
        self._grace = grace
        self.attempts += 1
        self.cutoff = monotonic() + seconds
        try:
            if not interruptible:
                return work()
            return None if self.overdue else self.allow(work)
        except Abandoned:
            return None

    def allow(self, work: Callable[[], T]) -> T:
        """Run a part of an attempt, and raise `Abandoned` in it once the attempt is overdue."""
        self._unwinding.clear()
        try:
            self._interruptible = True
            result = work()
            self.confirm_whole()
            return result
        finally:
            self._interruptible = self._was_interrupted = False

    def confirm_whole(self) -> None:
        """Raise `Abandoned` if the work under way has swallowed one, since it may then lack an example or a file."""
        if self._was_interrupted:
            raise Abandoned

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Keep a part of an attempt, such as a collective, from being abandoned halfway."""
        interruptible = self._interruptible
        self._interruptible = False
        try:
            yield
        finally:
            self._interruptible = interruptible

    @property
    def signalled(self) -> bool:
        return self._signalled_at < math.inf

    @property
    def overdue(self) -> bool:
        """Return whether the current attempt has run out of time, by rank 0's clock or after a signal."""
        return self.too_late == self.attempts or self.past_grace(self._grace)

    def past_grace(self, seconds: float) -> bool:
        """Return whether a signal came at least `seconds` ago."""
        return monotonic() >= self._signalled_at + seconds

    def nudge(self, error: Exception | None = None) -> None:
        """Make the main thread abandon overdue work, or raise `error`. The watchdog's thread calls it."""
        self._error = error
        if error or self._should_abandon:
            signal.pthread_kill(threading.main_thread().ident or 0, NUDGE)

    def give_up_on_nudge(self) -> None:
        """Let the parent of a forked worker, which has no watchdog, say when its work is overdue."""

        def handle(number: int, frame: object) -> None:
            self.too_late = self.attempts
            self._handle(number, frame)

        signal.signal(NUDGE, handle)

    def _handle(self, number: int, _frame: object) -> None:
        if number != NUDGE:
            self._received.add(number)
            self.ask(Request("signal", signal.Signals(number).name))
        elif error := self._error:
            self._error = None
            raise error
        elif self._should_abandon:
            raise self._abandoned()

    @property
    def _should_abandon(self) -> bool:
        """Return whether the work is overdue and not yet unwinding. A finalizer or a bare `except` can stop that."""
        return self._interruptible and self.overdue and not self._unwinding

    def _abandoned(self) -> Abandoned:
        """Return a new exception, which no frame of its traceback may hold: it has to go when it is swallowed."""
        abandoned = Abandoned()
        self._unwinding.add(abandoned)
        self._was_interrupted = True
        return abandoned


@contextmanager
def noting_signals(ask: Callable[[Request], None]) -> Iterator[None]:
    """Turn signals into requests between the jobs of several runs, each of which handles them itself."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = _install(lambda number, _: ask(Request("signal", signal.Signals(number).name)))
    try:
        yield
    finally:
        restore_handlers(previous)


def _install(handler: Callable[[int, object], None], *others: int) -> dict[int, Any]:
    """Handle the pause signals and some `others`, and return the handlers that they had."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in (*PAUSE_SIGNALS, *others) if not (under_nohup and number == signal.SIGHUP)]
    return {number: signal.signal(number, handler) for number in numbers}


def restore_handlers(handlers: Mapping[Any, Any]) -> None:
    """Give each signal its handler back. One that was not set from Python becomes the default."""
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def pass_on_sigusr2() -> None:
    """Call the program's own SIGUSR2 handler, if it has one, after a pause. submitit's queues the job again."""
    if callable(signal.getsignal(signal.SIGUSR2)):
        signal.raise_signal(signal.SIGUSR2)


@contextmanager
def _wakeup_socket() -> Iterator[socket.socket | None]:
    """Yield a socket that gets each signal's number as it arrives, unless an event loop has asked for them."""
    reading, writing = socket.socketpair()
    with reading, writing:
        reading.setblocking(False)
        writing.setblocking(False)
        previous = signal.set_wakeup_fd(writing.fileno(), warn_on_full_buffer=False)
        if previous != -1:
            signal.set_wakeup_fd(previous)
            yield None
            return
        _wakeup_sockets.append(reading)
        try:
            yield reading
        finally:
            _unset_wakeup_fd()


def _unset_wakeup_fd() -> None:
    if _wakeup_sockets:
        _wakeup_sockets.clear()
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_unset_wakeup_fd)  # A fork's signals are not this job's.


def deaf_children(*others: int) -> AbstractContextManager[None]:
    """Block pause signals in the processes forked in the block. Launchers signal them, but we still need them."""
    return blocking(*PAUSE_SIGNALS, *others)


@contextmanager
def blocking(*numbers: int) -> Iterator[None]:
    """Hold these signals back from this thread until the block ends, and from what it forks for good."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # It may raise what a handler that was due raises.
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
