"""This module implements `max_restarts`: it runs as a process that restarts a job's workers after a kill or a hang.

The launcher's own count is not used, since it would also repeat errors that are sure to come back. Without a GPU, the
workers are forks of this process, which has the libraries imported and has run nothing, so they start at once.
"""

import atexit
import json
import multiprocessing.util
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from acctrain.errors import PeerLost, RunFailed, with_notes
from acctrain.folder.atomic import write_text
from acctrain.launching.elastic import RESTARTS, launch_once, run_worker, unignored_signals, write_outcome
from acctrain.launching.imports import importing_libraries
from acctrain.launching.launcher import follow_parent

_ALWAYS_PRELOADED = ("acctrain.trainer", "torch._dynamo", "torch.distributed.launcher.api")
_SAFE_TO_FORK = ("torch", "accelerate", "transformers", "datasets", "peft", "sklearn", "scipy", "s3fs", "acctrain")
_READ_ON_IMPORT = ("HF_", "TRANSFORMERS_")


def supervise(folder: Path, processes: int, start: float, max_restarts: int) -> None:
    """Launch the workers, and restart them up to `max_restarts` times. Leave a result or an error in `folder`.

    While there are workers, torch's launcher passes signals on to them. At any other time a signal ends this process.
    """
    _die_of_signals()
    os.environ[RESTARTS] = str(max_restarts)
    if forks := _can_fork():
        _watch_forks_by_exit_code()
    failed_at: set[int | None] = set()
    for restarts in range(max_restarts + 1):
        for outcome in ("result", "error"):
            (folder / outcome).unlink(missing_ok=True)
        with _Preloading(folder / "modules", enabled=forks):
            failure = launch_once(folder, processes, start, _run_forked_worker if forks else None)
        was_signalled = isinstance(failure, KeyboardInterrupt)
        if (folder / "error").exists():
            failure = pickle.loads((folder / "error").read_bytes())
        elif (folder / "result").exists():
            return
        if was_signalled or not _is_worth_a_restart(failure, failed_at):
            break
        if restarts == max_restarts:
            failure.add_note(
                f"The job has been restarted {max_restarts} time(s), which is all that max_restarts allows."
            )
        else:
            with suppress(OSError):
                print(
                    f"error: {with_notes(failure)}\nRestart {restarts + 1} of {max_restarts}.",
                    file=sys.stderr,
                    flush=True,
                )
    write_outcome(folder, "error", failure)


def _die_of_signals() -> None:
    for number in unignored_signals():
        signal.signal(number, signal.SIG_DFL)


def _is_worth_a_restart(failure: BaseException, failed_at: set[int | None]) -> bool:
    """Return whether a restart may get past `failure`. `failed_at` collects the steps of earlier errors."""
    if not isinstance(failure, RunFailed) or failure.lasting or failure.reason in ("non_finite", "drift"):
        return False
    if isinstance(failure, PeerLost) or failure.reason == "hang":
        return True
    step = getattr(failure, "_acctrain_step", None)
    if step in failed_at:
        failure.add_note("An error has come twice at the same step, so the job is not restarted again.")
        return False
    failed_at.add(step)
    return True


@importing_libraries()
def _can_fork() -> bool:
    """Return whether the workers can be forks of this process. If so, import what they all need."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # asking CUDA itself would start it
    import torch

    if sys.platform != "linux" or torch.accelerator.is_available():
        return False
    for name in _ALWAYS_PRELOADED:
        import_module(name)
    return True


class _Preloading(threading.Thread):
    """This thread imports the libraries that the workers turn out to need. It ends before the next fork."""

    def __init__(self, listing: Path, *, enabled: bool) -> None:
        super().__init__(daemon=True)
        self._listing = listing
        self._enabled = enabled
        self._ended = threading.Event()

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self.join()

    def run(self) -> None:
        while self._enabled and not self._ended.wait(1.0):
            with suppress(FileNotFoundError):
                names, variables = json.loads(self._listing.read_bytes())
                self._listing.unlink()
                os.environ.update(variables)
                for name in names:
                    with suppress(Exception):
                        if name not in sys.modules and not self._ended.is_set():
                            import_module(name)


def _run_forked_worker(folder: Path, start: float, parent: int) -> None:
    """Run a forked worker. Rank 0 also lists the modules that it has imported, for `_Preloading`."""

    def list_modules() -> None:
        known = 0
        while True:
            time.sleep(2.0)
            loaded = list(sys.modules)
            if len(loaded) == known:
                continue
            known = len(loaded)
            names = [name for name in loaded if name.partition(".")[0] in _SAFE_TO_FORK and "__main__" not in name]
            variables = {name: value for name, value in dict(os.environ).items() if name.startswith(_READ_ON_IMPORT)}
            with suppress(FileNotFoundError):
                write_text(folder / "modules", json.dumps([names, variables]), durable=False)

    _die_of_signals()  # The fork has inherited the launcher's handlers.
    if os.environ["RANK"] == "0":
        threading.Thread(target=list_modules, daemon=True).start()
    try:
        with _ending_as_an_interpreter():
            code: str | int | None = run_worker(folder, start, parent)
    except SystemExit as error:
        code = error.code
    except KeyboardInterrupt:
        traceback.print_exc(limit=-1)
        code = 128 + signal.SIGINT  # Older versions of torch would report a success.
    # Torch takes a code of 0 for a return, after which a worker waits for an event that may never be set.
    sys.exit(code or None)


@contextmanager
def _ending_as_an_interpreter() -> Iterator[None]:
    """Stop process pools and run exit handlers, which a fork does not do before it waits for its children."""
    atexit._clear()  # These belong to the parent.
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()


def _watch_forks_by_exit_code() -> None:
    """Make torch's launcher judge its forks by their exit codes alone.

    By itself, it waits for each to return a value, and overlooks the death of one whose child is still alive.
    """
    from torch.distributed.elastic.multiprocessing.api import MultiprocessContext, RunProcsResult
    from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

    def poll(context: Any) -> RunProcsResult | None:
        codes = [process.exitcode for process in context._pc.processes]
        failures = {
            rank: ProcessFailure(rank, context.pids()[rank], code, context.error_files[rank])
            for rank, code in enumerate(codes)
            if code
        }
        if not failures and None in codes:
            return None
        context.close()
        return RunProcsResult(return_values=dict.fromkeys(context.pids()), failures=failures)

    MultiprocessContext._poll = poll  # type: ignore[assignment]


if __name__ == "__main__":
    follow_parent(int(sys.argv[5]))
    supervise(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
    sys.stderr.flush()
    os._exit(0)  # the time limit has no room for a second interpreter's slow exit
