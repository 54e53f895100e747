"""Running a function on new processes, through torch's elastic launcher.

Accelerate's `notebook_launcher` forks, which hangs after the parent has used threads, and it returns nothing. These
workers are fresh interpreters that run this module, so the caller's script needs no main guard either.
"""

import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar
from unittest.mock import patch

import cloudpickle

from acctrain.deadline.interrupts import PAUSE_SIGNALS
from acctrain.errors import RunFailed, UsageError
from acctrain.launching.launcher import declare_job, follow_parent
from acctrain.launching.reporting import stay_quiet

T = TypeVar("T")


class _Pickler(cloudpickle.Pickler):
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
    modules: list[Any] | None = None,
) -> T:
    """What `function` returns on the main worker. `start` is the `time.monotonic()` that deadlines count from.

    `modules` is filled with the torch modules that get sent. As the last argument, it arrives holding their copies.
    """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    if not isinstance(processes, int) or processes < 1:
        raise UsageError(f"processes cannot be {processes!r}: it must be 1 or more.")
    if "LOCAL_RANK" in os.environ:
        raise UsageError("A launcher has already started this process. Leave out `processes`, or the launcher.")
    with tempfile.TemporaryDirectory(prefix="acctrain-") as name, _as_found():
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
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=processes,
            run_id=folder.name,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir=name),
            signals_to_handle=",".join(
                number.name for number in PAUSE_SIGNALS if signal.getsignal(number) != signal.SIG_IGN
            ),
        )
        try:
            elastic_launch(config, sys.executable)("-P", "-m", __name__, name, str(start), str(os.getpid()))
        except SignalException:
            failure: BaseException = KeyboardInterrupt()  # unless the workers were ready to pause
        except ChildFailedError as error:
            rank, details = error.get_first_failure()
            cause = (
                details.signal_name() if details.exitcode < 0 else f"exit code {details.exitcode}; its error is above"
            )
            failure = RunFailed(f"Rank {rank} has ended ({cause}). The same command resumes from the last checkpoint.")
        else:
            failure = RunFailed("The processes exited without a result.")
        if (folder / "error").exists():
            raise pickle.loads((folder / "error").read_bytes())
        if (folder / "result").exists():
            return pickle.loads((folder / "result").read_bytes())
        raise failure


@contextmanager
def _as_found() -> Iterator[None]:
    """Keep the launcher quiet, and take back the signal handlers and variables that it leaves behind."""
    logger = logging.getLogger("torch.distributed.elastic")
    level, handlers = logger.level, {number: signal.getsignal(number) for number in PAUSE_SIGNALS}
    logger.setLevel(logging.CRITICAL)
    try:
        with patch.dict(os.environ):
            yield
    finally:
        logger.setLevel(level)
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _work(folder: Path, start: float, parent: int) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # before training there is nothing to save, or to trace back
    follow_parent(parent)
    declare_job(start)

    def leave(name: str, value: Any) -> None:
        with suppress(FileNotFoundError):  # the parent is gone, and its folder with it
            (partial := folder / f"{name}-{os.getpid()}").write_bytes(pickle.dumps(value))
            partial.replace(folder / name)

    try:
        function, arguments = pickle.loads((folder / "call").read_bytes())
        result = function(*arguments)
    except Exception as error:
        if not stay_quiet(error):
            expected = isinstance(error, UsageError | RunFailed)
            leave("error", error if expected else RunFailed("".join(traceback.format_exception(error)).strip()))
        return 1
    if os.environ["RANK"] == "0":
        leave("result", result)
    return 0


if __name__ == "__main__":
    sys.exit(_work(Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])))
