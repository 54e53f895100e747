"""What a person sees of a run. All of it goes to standard error."""

import logging
import math
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from time import monotonic

from tqdm import tqdm

from acctrain.config.units import format_duration
from acctrain.folder.layout import RunFolder
from acctrain.folder.result import Result, format_value

_WHY = {
    "completed": "",
    "time_budget": ", within its time budget",
    "early_stopping": ", as the metric stopped improving",
    "time_limit": " for the time limit",
    "signal": " on a signal",
    "stop_file": " for the STOP file",
    "requested": " on request",
}


def say(text: str) -> None:
    with suppress(OSError):  # the pipe is gone when the launcher is, and there is still a checkpoint to write
        tqdm.write(text, file=sys.stderr)


class _Handler(logging.Handler):
    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank

    def emit(self, record: logging.LogRecord) -> None:
        if not self._rank or hasattr(record, "any_rank"):
            label = "warning" if record.levelno >= logging.WARNING else "note"
            say(f"{label}{f' on rank {self._rank}' if self._rank else ''}: {record.getMessage()}")


@contextmanager
def showing_warnings(rank: int = 0) -> Iterator[None]:
    """Show the package's log messages once, not once for each process."""
    logger = logging.getLogger("acctrain")
    handlers, level = logger.handlers, logger.level
    logger.handlers = [_Handler(rank), *(handler for handler in handlers if not isinstance(handler, _Handler))]
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


class ProgressDisplay:
    """A bar on a terminal or in a notebook; elsewhere plain lines, further apart as the job goes on."""

    def __init__(self, steps: float) -> None:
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
        now = monotonic()
        if self._bar is None and now - self._shown < min(max((now - self._start) / 10, 5), 60):
            return
        self._shown = now
        text = f"step {step}{self._total}  {format_metrics({k: v for k, v in metrics.items() if k == 'train/loss'})}"
        text += f"  {format_duration(seconds_left)} left" if seconds_left < math.inf else ""
        if self._bar is None:
            say(f"{progress:4.0%}  {text}")
        else:
            with suppress(OSError):
                self._bar.n = min(progress, 1.0)
                self._bar.set_description_str(text)

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {format_value(value)}" for name, value in metrics.items())


def say_table(title: str, rows: Mapping[str, str]) -> None:
    lines = (f"  {name:<10} {printable(text)}".replace("\n", "\n" + " " * 13) for name, text in rows.items() if text)
    say("\n".join([title, *lines]))


def printable(text: str) -> str:
    """Users' text, with the characters that a terminal would act on spelt out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def say_outcome(result: Result, folder: RunFolder, *, resumes: bool) -> None:
    """The last line: why the job stopped, where the model is, and how to go on."""
    why = _WHY[result.stop_reason] + (f" ({result.message})" if result.message else "")
    parts = [f"{result.status.capitalize()} at step {result.step}{why}, after {format_duration(result.elapsed)}."]
    if result.dropped:
        parts.append(f"Dropped for lack of time: the {' and the '.join(result.dropped)}.")
    if result.model_step is None:
        parts.append(f"For the model, run: acctrain export {shlex.quote(str(folder.shown))}.")
    else:
        of_step = f" of step {result.model_step}" if result.model_step != result.step else ""
        parts.append(f"The model{of_step} is in {folder.shown / 'model'}.")
    go_on = {"early_stopping": "patience", "time_budget": "time_budget"}.get(result.stop_reason, "epochs or steps")
    again = "Run the same command to resume." if resumes else "To resume, run the same command without --resume false."
    parts.append(again if result.status == "paused" else f"To train on, raise {go_on}.")
    say(" ".join(parts))
