"""Real processes and real launchers for the tests, each under a timeout."""

import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import cloudpickle
import psutil
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
TRAIN = ROOT / "recipes" / "train.py"
TOY = f"{ROOT / 'tests' / 'toys.py'}:Toy"
TEST_FOLDERS = sorted({path.parent for path in (ROOT / "tests").rglob("test_*.py")})
BIN = Path(sys.executable).parent
RANKS = ROOT / "tests" / "ranks.py"
TIMEOUT = 150
LAUNCHES = {}  # Those that wait for a call, by launcher and number of processes.


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def launcher(name, processes=2):
    """The words before a script."""
    accelerate = [BIN / "accelerate", "launch"]
    port = ["--main_process_port", free_port(), "--num_processes", processes]
    return {
        "python": [sys.executable],
        "accelerate-one": accelerate,
        "accelerate": [*accelerate, "--config_file", ROOT / "accelerate_configs/cpu.yaml", *port],
        "fsdp": [*accelerate, "--config_file", ROOT / "accelerate_configs/fsdp.yaml", *port],
        "torchrun": [BIN / "torchrun", "--nproc_per_node", processes, "--master_port", free_port()],
    }[name]


class Job:
    """A command in a session of its own. Leaving the block ends whatever is left of it."""

    def __init__(self, *command, env=None, cwd=None, gpu=False):
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self._seen = set()
        inherited = {key: value for key, value in os.environ.items() if key != "ACCELERATE_USE_CPU"}
        path = os.pathsep.join(filter(None, [*map(str, TEST_FOLDERS), os.environ.get("PYTHONPATH")]))
        ours = {"PYTHONPATH": path} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
        self.started = time.monotonic()
        self.process = psutil.Popen(
            [str(word) for word in command],
            env=inherited | ours | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | (env or {}),
            cwd=cwd,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [*self.survivors(0), self.process]:
            with suppress(psutil.Error):
                process.kill()
        self._log.close()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    @property
    def code(self):
        return self.process.poll()

    def descendants(self):
        with suppress(psutil.Error):
            self._seen.update(self.process.children(recursive=True))
        return self._seen

    def rank(self, number):
        return next(child for child in self.process.children() if child.environ().get("RANK", "0") == str(number))

    def until(self, condition):
        while not condition():
            assert self.code is None or condition(), self.output
            assert time.monotonic() - self.started < TIMEOUT, self.output
            self.descendants()
            time.sleep(0.05)
        self.descendants()
        return self

    def wait(self):
        self.until(lambda: self.code is not None)
        self.seconds = time.monotonic() - self.started
        return self

    def survivors(self, seconds=10):
        def alive(process):
            with suppress(psutil.Error):
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

        deadline = time.monotonic() + seconds
        while (left := list(filter(alive, self.descendants()))) and time.monotonic() < deadline:
            time.sleep(0.05)
        return left


def run(*command, ok=True, **options):
    """Run a command to its end, and return its exit code and output."""
    with Job(*command, **options) as job:
        job.wait()
        assert (job.code == 0) == ok, job.output
        assert not job.survivors(), job.output
        return subprocess.CompletedProcess(command, job.code, job.output)


def on_ranks(processes, function, *arguments, how="torchrun", ok=True, fresh=False, **options):
    """What `function` returns on each of a launcher's processes.

    One launch serves many calls, each in forks of its processes. A call gets a launch of its own if it is `fresh`, is
    to fail, or has `options`.
    """
    call = cloudpickle.dumps((function, arguments))
    if ok and not (fresh or options):
        launch = LAUNCHES.pop((how, processes), None) or SharedLaunch(how, processes)
        results = launch.call(call)
        LAUNCHES[how, processes] = launch
        return results
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(call)
        run(*launcher(how, processes), RANKS, "call", folder, ok=ok, **options)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(processes) if ok]


class SharedLaunch:
    """A launcher whose processes wait for calls. It ends with the first call that fails."""

    def __init__(self, how, processes):
        self._processes = processes
        self._root = tempfile.TemporaryDirectory()
        self._calls = count()
        self._environment = dict(os.environ)
        self._job = Job(*launcher(how, processes), RANKS, "serve", self._root.name, cwd=ROOT)
        # Each call has a store of its own, since the launcher's would remember the call before.
        self._has_store = how != "python"

    def call(self, call):
        names = {*os.environ, *self._environment} - {"PATH", "PYTHONPATH"}
        changes = {name: os.environ.get(name) for name in names if os.environ.get(name) != self._environment.get(name)}
        if self._has_store:
            changes |= {"MASTER_PORT": str(free_port()), "TORCHELASTIC_USE_AGENT_STORE": "False"}
        draft = Path(self._root.name, "draft")
        draft.mkdir()
        (draft / "call").write_bytes(call)
        (draft / "surroundings").write_bytes(pickle.dumps((os.getcwd(), changes)))
        job = self._job
        seen = len(job.output)
        job.started = time.monotonic()
        folder = draft.rename(draft.with_name(str(next(self._calls))))

        def codes():
            return [int(path.name.split("-", 2)[2]) for path in folder.glob("exit-*")]

        try:
            job.until(lambda: any(codes()) or len(codes()) == self._processes)
            assert not any(codes()), job.output[seen:]
        except BaseException:
            self.close()
            raise
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(self._processes)]

    def close(self):
        self._job.__exit__()
        self._root.cleanup()


def flags(**settings):
    return [f"--{name.replace('__', '.')}={value}" for name, value in settings.items()]


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def rows_of(folder):
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def exported(folder):
    return load_file(folder / "model" / "model.safetensors")


def assert_identical(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def assert_close(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=1e-4, atol=1e-5)


def assert_same_model(actual, expected):
    """As one that was trained on another CPU. A bias of BERT's keys cancels in the softmax, so its gradient is only
    rounding, which Adam scales up to steps that differ from one CPU to the next, and change no output."""
    assert actual.keys() == expected.keys()
    names = [name for name in expected if not name.endswith("attention.self.key.bias")]
    assert_close({name: actual[name] for name in names}, {name: expected[name] for name in names})
