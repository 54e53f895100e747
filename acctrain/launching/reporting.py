"""This module settles which process prints an error, so that it is printed once."""

import os
import sys
import time
import traceback
from typing import Any

from acctrain.redaction import safe_text

_HEAD_START = 5.0  # the launcher ends everyone once one process exits, so the one that reports has to be first
_HURRIED_HEAD_START = 0.2  # at the deadline


def assign_reporter(error: BaseException, *, reports: bool, is_late: bool) -> None:
    """Mark `error` so that, if uncaught, it is printed only if this process `reports` it. It can be caught as usual."""
    error._acctrain_reports = reports  # type: ignore[attr-defined]
    error._acctrain_is_late = is_late  # type: ignore[attr-defined]
    if reports:
        print_tracebacks_safely()
    else:
        previous = sys.excepthook

        def hook(kind: type[BaseException], value: BaseException, trace: Any) -> None:
            if value is not error or not stay_quiet(value):
                previous(kind, value, trace)

        sys.excepthook = hook


def in_place_of(error: BaseException, other: Exception) -> Exception:
    """Return `other`, marked to be reported by the process that would have reported `error`."""
    vars(other).update({name: value for name, value in vars(error).items() if name.startswith("_acctrain_")})
    return other


def print_tracebacks_safely() -> None:
    """Keep secrets and escape codes out of an uncaught error's traceback, unless the program has a hook of its own."""

    def hook(kind: type[BaseException], value: BaseException, trace: Any) -> None:
        sys.stderr.write(safe_text("".join(traceback.format_exception(kind, value, trace))))

    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = hook


def stay_quiet(error: BaseException) -> bool:
    """Return whether another process reports `error`. If one may, first sleep to give it the time."""
    reports = getattr(error, "_acctrain_reports", None)
    # An error from before the processes met is mostly the same on all: the first one's exit then ends the others' wait.
    if reports is False or (reports is None and os.environ.get("LOCAL_RANK", "0") != "0"):
        time.sleep(_HURRIED_HEAD_START if getattr(error, "_acctrain_is_late", False) else _HEAD_START)
    return reports is False
