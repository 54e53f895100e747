"""What each process of `harness.on_ranks` runs: one call, or else a fork for each of many.

Starting a launcher and importing torch take longer than most calls do. A fork has neither to do, and starts from the
same state each time, since this process never makes a call itself.
"""

import os
import pickle
import sys
import time
import traceback
from importlib import import_module
from itertools import count
from pathlib import Path

from acctrain.launching.imports import importing_libraries

PRELOADED = ("acctrain.trainer", "torch._dynamo", "torch.distributed.fsdp", "transformers.modeling_utils", "peft")
RANK = os.environ.get("RANK", "0")


def call(folder):
    with importing_libraries():
        function, arguments = pickle.loads((folder / "call").read_bytes())
    (folder / RANK).write_bytes(pickle.dumps(function(*arguments)))


def call_in_a_fork(folder):
    """Make the call in the test's folder and environment, and return the exit code."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    code = 1
    try:
        cwd, changes = pickle.loads((folder / "surroundings").read_bytes())
        os.chdir(cwd)
        for name, value in changes.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        call(folder)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        # A rank that hosts the store must outlast the others' use of it, as the launcher's own store would.
        (folder / f"done-{RANK}").touch()
        while not code and len(list(folder.glob("done-*"))) < int(os.environ.get("WORLD_SIZE", 1)):
            time.sleep(0.01)
        os._exit(code)


def serve(root):
    parent = os.getppid()
    with importing_libraries():
        for name in PRELOADED:
            import_module(name)
    for number in count():
        folder = root / str(number)
        while not folder.exists():
            if os.getppid() != parent or not root.exists():
                return
            time.sleep(0.02)
        (folder / f"exit-{RANK}-{call_in_a_fork(folder)}").touch()


if __name__ == "__main__":
    {"call": call, "serve": serve}[sys.argv[1]](Path(sys.argv[2]))
