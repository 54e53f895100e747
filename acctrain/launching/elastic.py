"""This module runs a function on new processes, through torch's elastic launcher.

Accelerate's `notebook_launcher` forks, which hangs after the parent has used threads, and it returns nothing. These
workers are fresh interpreters that run this module, so the caller's script needs no main guard either.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import cloudpickle

from acctrain.deadline.interrupts import PAUSE_SIGNALS, restore_handlers
from acctrain.errors import PeerLost, RunFailed, UsageError, silenced
from acctrain.launching.cluster import KEEP_APART, LAUNCHER, adopt_cluster_ranks
from acctrain.launching.launcher import declare_job, follow_parent
from acctrain.launching.reporting import stay_quiet

T = TypeVar("T")

RESTARTS = "ACCTRAIN_MAX_RESTARTS"  # tells the workers that they will be restarted
_LAUNCHER_LOGGERS = ("torch.distributed.elastic", "torch.distributed.elastic.agent.server.api", "torch.multiprocessing")


class _Pickler(cloudpickle.Pickler):
    """This pickler also appends each torch module that it meets to `modules`."""

    def __init__(self, file: IO[bytes], modules: list[Any]) -> None:
        super().__init__(file)
        self._modules = modules

    def reducer_override(self, value: Any) -> Any:
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module):
            self._modules.append(value)
        return super().reducer_override(value)


def run_on_processes(
    function: Callable[..., T],
    arguments: tuple[Any, ...],
    processes: int,
    start: float,
    max_restarts: int = 0,
    modules: list[Any] | None = None,
) -> T:
    """Run `function` on new processes, and return the main worker's result.

    `start` is the `time.monotonic()` that deadlines count from. `modules` is filled with the torch modules that get
    sent. If it is also the last of the `arguments`, it arrives holding their copies.
    """
    if not isinstance(processes, int) or processes < 1:
        raise UsageError(f"processes cannot be {processes!r}: it must be 1 or more.")
    adopt_cluster_ranks()
    if launcher := os.environ.get(LAUNCHER):
        raise UsageError(
            f"The tasks of {launcher} form one job by themselves. Leave out `processes`, and start a task for each "
            f"process. {KEEP_APART}"
        )
    if "LOCAL_RANK" in os.environ:
        raise UsageError("A launcher has already started this process. Leave out `processes`, or the launcher.")
    with tempfile.TemporaryDirectory(prefix="acctrain-") as name, _contained_launcher():
        folder = Path(name)
        try:
            with (folder / "call").open("wb") as file:
                _Pickler(file, [] if modules is None else modules).dump((function, arguments))
        except (TypeError, pickle.PicklingError) as error:
            raise UsageError(
                f"The recipe cannot be sent to other processes ({error}). Make that object in build_data."
            ) from None
        os.environ["PYTHONPATH"] = os.pathsep.join(path or os.getcwd() for path in sys.path)
        os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")  # a large checkpoint outlasts the usual 30 s
        if max_restarts:
            failure = _launch_with_restarts(folder, processes, start, max_restarts)
        else:
            failure = launch_once(folder, processes, start)
        if (folder / "error").exists():
            raise pickle.loads((folder / "error").read_bytes())
        if (folder / "result").exists():
            return pickle.loads((folder / "result").read_bytes())
        raise failure


def launch_once(folder: Path, processes: int, start: float, forked: Callable[..., None] | None = None) -> BaseException:
    """Run the workers once. Return the error to raise if they have left neither a result nor an error in `folder`."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        run_id=folder.name,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        start_method="fork",  # for a function; a program is always a new process
        logs_specs=DefaultLogsSpecs(log_dir=str(folder)),
        signals_to_handle=",".join(number.name for number in unignored_signals()),
    )
    try:
        with _contained_launcher():
            if forked:
                elastic_launch(config, forked)(folder, start, os.getpid())
            else:
                command = "-P", "-m", "acctrain.launching.elastic", folder, start, os.getpid()
                elastic_launch(config, sys.executable)(*map(str, command))
    except SignalException:
        return KeyboardInterrupt()  # unless the workers were ready to pause
    except ChildFailedError as error:
        rank, details = error.get_first_failure()
        cause = details.signal_name() if details.exitcode < 0 else f"exit code {details.exitcode}; its error is above"
        return PeerLost(f"Rank {rank} has ended ({cause}). The same command resumes from the last checkpoint.")
    return RunFailed("The processes exited without a result.")


def _launch_with_restarts(folder: Path, processes: int, start: float, max_restarts: int) -> BaseException:
    """Run the workers under a process that restarts them. Return an error, as `launch_once` does."""
    command = [sys.executable, "-P", "-m", "acctrain.launching.restarts"]
    arguments = folder, processes, start, max_restarts, os.getpid()
    with subprocess.Popen([*command, *map(str, arguments)]) as supervisor:
        if threading.current_thread() is threading.main_thread():
            for number in unignored_signals():
                signal.signal(number, lambda number, _: supervisor.send_signal(number))
    if -supervisor.returncode in PAUSE_SIGNALS:
        return KeyboardInterrupt()
    return RunFailed(f"The process that restarts the workers has ended (exit code {supervisor.returncode}).")


def unignored_signals() -> list[signal.Signals]:
    """Return the pause signals that this process does not ignore."""
    return [number for number in PAUSE_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def _contained_launcher() -> Iterator[None]:
    """Keep the launcher quiet, and afterwards restore the signal handlers and variables that it changes."""
    handlers = {number: signal.getsignal(number) for number in PAUSE_SIGNALS}
    variables = dict(os.environ)
    try:
        with ExitStack() as stack:
            for name in _LAUNCHER_LOGGERS:
                stack.enter_context(silenced(name))
            yield
    finally:
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)
        if threading.current_thread() is threading.main_thread():
            restore_handlers(handlers)


def write_outcome(folder: Path, name: str, value: Any) -> None:
    """Pickle a worker's "result" or "error" into `folder`, in one step. Several workers may do so at once."""
    with suppress(FileNotFoundError):  # the parent is gone, and its folder with it
        partial = folder / f"{name}-{os.getpid()}"
        partial.write_bytes(pickle.dumps(value))
        partial.replace(folder / name)


def run_worker(folder: Path, start: float, parent: int) -> int:
    """Run the pickled call as one worker, write its outcome into `folder`, and return the exit code."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # before training there is nothing to save, or to trace back
    follow_parent(parent)
    declare_job(start)
    try:
        function, arguments = pickle.loads((folder / "call").read_bytes())
        result = function(*arguments)
    except Exception as error:
        if not stay_quiet(error):
            sent: Any = error
            if not isinstance(error, UsageError | RunFailed):
                sent = RunFailed("".join(traceback.format_exception(error)).strip())
                sent._acctrain_step = getattr(error, "_acctrain_step", None)
                sent.lasting = getattr(error, "lasting", False)
            write_outcome(folder, "error", sent)
        return 1
    if os.environ["RANK"] == "0":
        write_outcome(folder, "result", result)
    return 0


if __name__ == "__main__":
    sys.exit(run_worker(Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])))
