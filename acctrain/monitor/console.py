"""This module prints what a person sees of a run. Only a command's answer goes to standard output."""

import logging
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from time import monotonic

from tqdm import tqdm

from acctrain.config.units import format_duration
from acctrain.folder.result import format_value
from acctrain.redaction import safe_text


def show(text: object) -> None:
    """Print a command's answer on standard output, without secrets or escape codes."""
    print(safe_text(str(text)))


def say(text: str) -> None:
    """Print on standard error, without secrets or escape codes."""
    with suppress(OSError):  # the pipe is gone when the launcher is, and there is still a checkpoint to write
        tqdm.write(safe_text(text), file=sys.stderr)


class _Handler(logging.Handler):
    """This handler prints rank 0's log messages, and those of other ranks that are marked `any_rank`."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank

    def emit(self, record: logging.LogRecord) -> None:
        record.msg = safe_text(record.getMessage())  # also for the handlers that come after this one
        record.args = ()
        if not self._rank or hasattr(record, "any_rank"):
            label = "warning" if record.levelno >= logging.WARNING else "note"
            where = f" on rank {self._rank}" if self._rank else ""
            say(f"{label}{where}: {record.getMessage()}")


@contextmanager
def showing_warnings(rank: int = 0) -> Iterator[None]:
    """Show the package's log messages once, not once for each process."""
    logger = logging.getLogger("acctrain")
    handlers = logger.handlers
    level = logger.level
    logger.handlers = [_Handler(rank), *(handler for handler in handlers if not isinstance(handler, _Handler))]
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


class ProgressDisplay:
    """This display is a bar on a terminal or in a notebook. Elsewhere it prints lines, ever further apart."""

    def __init__(self, steps: float = math.inf) -> None:
        self._total = f"/{steps}" if steps < math.inf else ""
        self._start = self._shown = monotonic()
        self._bar = None
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            self._bar = tqdm(
                total=1.0,
                file=sys.stderr,
                leave=False,
                dynamic_ncols=True,
                bar_format="{percentage:3.0f}% |{bar:20}| {desc}",
            )

    def show(self, step: int, progress: float, seconds_left: float, metrics: Mapping[str, float]) -> None:
        shown = {name: value for name, value in metrics.items() if name in ("train/loss", "train/reward")}
        text = f"step {step}{self._total}  {format_metrics(shown)}"
        if seconds_left < math.inf:
            text += f"  {format_duration(seconds_left)} left"
        self.show_text(progress, text)

    def show_text(self, progress: float, text: str) -> None:
        now = monotonic()
        interval = min(max((now - self._start) / 10, 5), 60)
        if self._bar is None and now - self._shown < interval:
            return
        self._shown = now
        if self._bar is None:
            say(f"{progress:4.0%}  {text}")
        else:
            with suppress(OSError):
                self._bar.n = min(progress, 1.0)
                self._bar.set_description_str(safe_text(text))

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {format_value(value)}" for name, value in metrics.items())


def format_rows(rows: Sequence[Mapping[str, object]]) -> str:
    """Return rows as indented columns under their names. A column that is empty throughout is left out."""
    names = [name for name in rows[0] if any(row.get(name) not in (None, "") for row in rows)]
    lines = [names, *([" ".join(format_value(row.get(name, "")).split()) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def say_table(title: str, rows: Mapping[str, str]) -> None:
    """Print a title and the rows that are not empty on standard error."""
    lines = (f"  {name:<10} {text}".replace("\n", "\n" + " " * 13) for name, text in rows.items() if text)
    say("\n".join([title, *lines]))
