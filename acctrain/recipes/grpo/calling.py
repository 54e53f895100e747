"""Call a user's function, which may be a coroutine function, and stop it if it takes too long."""

import asyncio
import inspect
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from time import monotonic
from typing import Any

_AGAIN_SECONDS = 0.5  # A bare `except` may swallow an interruption.


class TimedOut(BaseException):
    """This unwinds a function that is out of time. Reward functions often catch every `Exception`."""


def call_within(seconds: float, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Return the function's result, or raise `TimedOut`.

    It runs in this thread, since checkers such as math-verify set alarms of their own, which only the main one can.
    """
    with _time_limit(seconds):
        result = function(**arguments)
        if not inspect.iscoroutine(result):
            return result
        future = asyncio.run_coroutine_threadsafe(result, _event_loop(os.getpid()))
        try:
            return future.result()
        finally:
            future.cancel()


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise `TimedOut` in the block after `seconds`. Off the main thread, only the trainer's `hang_timeout` holds."""
    if not seconds or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise TimedOut

    start = monotonic()
    handler = signal.signal(signal.SIGALRM, interrupt)
    earlier, interval = signal.setitimer(signal.ITIMER_REAL, seconds, _AGAIN_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
        if earlier:  # The program had an alarm of its own.
            signal.setitimer(signal.ITIMER_REAL, max(earlier - (monotonic() - start), 1e-3), interval)
    if monotonic() - start > seconds:  # What it returned after swallowing the interruption is no reward.
        raise TimedOut


@cache
def _event_loop(_process: int) -> asyncio.AbstractEventLoop:
    """Return one loop for all of a process's calls, since a client that a function keeps is bound to its loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop
