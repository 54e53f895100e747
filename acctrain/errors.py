"""This module holds the errors that acctrain raises on purpose, and helpers for messages and warnings."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from types import ModuleType

from acctrain.redaction import safe_text


class UsageError(ValueError):
    """The settings or the input are bad. The message says what to do, and the command line shows no traceback."""

    def __init__(self, message: object = "", *details: object) -> None:
        super().__init__(safe_text(str(message)), *details)


class RunFailed(RuntimeError):
    """A run could not go on. `reason` is the `stop_reason` in its `result.json`."""

    lasting = False  # whether trying again is of no use, as with a wrong key

    def __init__(self, message: str, reason: str = "error") -> None:
        super().__init__(safe_text(str(message)))
        self.reason = reason


class PeerLost(RunFailed):
    """Another process of the job is gone."""


class Refusal(UsageError):
    """A job may not touch its run folder, so not even `result.json` records the error."""


class CutShort(Refusal):
    """A signal or the deadline came during start-up."""


class Abandoned(BaseException):
    """This unwinds work that there is no time to finish. As with KeyboardInterrupt, `except Exception` lets it pass."""


def with_notes(error: BaseException) -> str:
    """Return an error's message, followed by its notes."""
    return " ".join([str(error), *getattr(error, "__notes__", ())])


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def first_few(items: Iterable[object], shown: int) -> str:
    """Join the first `shown` items and count the rest, as in "a, b and 3 more"."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - shown:,} more" if len(texts) > shown else ""
    return ", ".join(texts[:shown]) + rest


def require(module: str, extra: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or name the command that installs it. Its `package` may have another name."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        package = package or error.name
        raise UsageError(
            f'This needs {package}. Run: pip install {package} (or, in a clone, pip install ".[{extra}]")'
        ) from None


def unsupported_release(package: str, deed: str) -> UsageError:
    """Return the error for a library whose internals have changed, so that going on would be silently wrong."""
    return UsageError(
        f"{package} {version(package)} {deed} in a way that acctrain does not know. Update acctrain, or install an "
        f"earlier {package}."
    )


@contextmanager
def collecting_warnings(logger: str) -> Iterator[list[str]]:
    """Yield a list that collects the warnings and errors that the named logger emits."""
    messages: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger(logger).addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger(logger).removeHandler(handler)


@contextmanager
def silenced(name: str) -> Iterator[None]:
    """Suppress all but the critical messages of a logger, and of the loggers that inherit its level."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
