"""Runs trainers in turn, each in a fresh process, and prints their throughput and peak memory."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from acctrain.folder.history import read_history

KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
"""Stops glibc from returning freed memory. acctrain asks for this by itself, so the peers are also tried with it."""
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Trial:
    data: Path
    folder: Path
    seed: int
    warmup: int
    steps: int
    """Steps in all, the untimed warm-up included."""
    precision: str

    def record_step(self) -> None:
        """Note the time and this process's peak memory."""
        import torch

        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self._record(time.perf_counter(), _peak_bytes(os.getpid()))

    def _record(self, seconds: float, peak: int) -> None:
        with (self.folder / "steps.jsonl").open("a") as file:
            print(json.dumps([seconds, peak]), file=file)

    def record_batch_size(self, examples: float) -> None:
        """For a peer whose steps hold another number of examples than the contest's."""
        (self.folder / "batch_size").write_text(str(examples))

    def peer_arguments(self) -> dict[str, Any]:
        import torch

        return {
            "output_dir": self.folder / "run",
            "max_steps": self.steps,
            "seed": self.seed,
            "bf16": self.precision == "bf16",
            "use_cpu": not torch.cuda.is_available(),
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }

    def peer_callback(self) -> Any:
        from transformers import TrainerCallback

        callback = TrainerCallback()
        callback.on_step_end = lambda *args, **kwargs: self.record_step()
        return callback

    def command(
        self, recipe: str, batch_size: int, processes: int = 1, settings: Mapping[str, Any] | None = None, **fields: Any
    ) -> None:
        """Time `acctrain train` by its own log, and end it after the last timed step. It is not evaluated."""
        run = self.folder / "run"
        flags = {"output-dir": run, "seed": self.seed, "batch-size": batch_size, "processes": processes, "log-every": 1}
        flags |= {"best-metric": "none", "eval-at-start": False, "eval-every": "never"}  # No peer evaluates either.
        flags |= {"precision": self.precision}
        flags |= {**(settings or {}), **{f"recipe.{name}": value for name, value in fields.items()}}
        words = [sys.executable, "-m", "acctrain", "train", recipe, *(f"--{key}={one}" for key, one in flags.items())]
        with psutil.Popen(words) as job:
            while len(rows := list(read_history(run / "metrics.jsonl"))) < self.steps:
                if job.poll() is not None:
                    sys.exit(f"The job ended after {len(rows)} steps.")
                time.sleep(1)
            members = [job, *job.children(recursive=True)]
            peak = max(_peak_bytes(member.pid) for member in members)
            for member in members:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        for row in rows[: self.steps]:
            self._record(row["elapsed"], peak)


@dataclass(frozen=True)
class Contender:
    train: Callable[[Trial], None]
    warmup: int
    timed: int
    environment: Mapping[str, str] = field(default_factory=dict)


def main(
    contenders: Mapping[str, Contender], batch_size: int, flops_per_example: Callable[[Path], float] | None
) -> None:
    """Where the work of an example is not known beforehand, there is no ceiling to compare with."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, required=True, help="the folder with the publisher's files")
    parser.add_argument("--only", nargs="+", choices=contenders, default=list(contenders))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="one repeat for each")
    parser.add_argument("--precision", choices=["bf16", "fp32"], help="by default, bf16 where the hardware has it")
    parser.add_argument("--trial-folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    precision = args.precision or ("bf16" if _has_bf16() else "fp32")
    if args.trial_folder:
        chosen = contenders[args.only[0]]
        steps = chosen.warmup + chosen.timed
        chosen.train(Trial(args.data, args.trial_folder, args.seeds[0], chosen.warmup, steps, precision))
        return

    trials: dict[str, list[tuple[float, float]]] = {name: [] for name in args.only}
    for seed in args.seeds:
        for name in args.only:
            speed, peak = _measure(name, contenders[name], args.data, seed, batch_size, precision)
            trials[name].append((speed, peak / 1e9))
            print(f"{name}, seed {seed}: {speed:.2f}/s, {peak / 1e9:.2f} GB", file=sys.stderr)

    print(f"Precision: {precision}")
    ceiling = None
    if flops_per_example:
        flops, rate = flops_per_example(args.data), _matrix_product_rate(precision)
        ceiling = rate / flops
        print(f"Ceiling: {flops / 1e9:.2f} GFLOP an example at {rate / 1e9:.0f} GFLOP/s is {ceiling:.1f} examples/s")
    print("\n| | Examples/s, median (range) | Peak memory | Share of the ceiling |\n|---|---|---|---|")
    for name, rows in trials.items():
        speeds, peaks = zip(*rows, strict=True)
        speed = statistics.median(speeds)
        share = f"{speed / ceiling:.0%}" if ceiling else ""
        print(
            f"| {name} | {speed:.3g} ({min(speeds):.3g} to {max(speeds):.3g}) "
            f"| {statistics.median(peaks):.1f} GB | {share} |"
        )


def _measure(
    name: str, contender: Contender, data: Path, seed: int, batch_size: float, precision: str
) -> tuple[float, float]:
    """The examples a second, and the largest process's peak bytes."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, sys.argv[0], "--precision", precision]
        command += ["--data", str(data), "--only", name, "--seeds", str(seed), "--trial-folder", folder]
        done = subprocess.run(command, env={**os.environ, **contender.environment}, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr[-4000:]}")
        times, peaks = zip(*map(json.loads, Path(folder, "steps.jsonl").read_text().splitlines()), strict=True)
        if (recorded := Path(folder, "batch_size")).exists():
            batch_size = float(recorded.read_text())
    return batch_size * contender.timed / (times[-1] - times[contender.warmup - 1]), peaks[-1]


def _peak_bytes(pid: int) -> int:
    """Resident on the host."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def _has_bf16() -> bool:
    """Every contender uses it where the hardware has it, as the built-in recipes do by default."""
    import torch

    from acctrain.update.precision import has_native_bf16

    return has_native_bf16(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def _matrix_product_rate(precision: str) -> float:
    """The best FLOP/s of a large matrix product on this device, in the contenders' precision."""
    import torch
    from torch.utils.benchmark import Timer

    from acctrain.hf.packing.linear import linear  # In fp32 on AMD's cores, it is twice as fast as torch's own.

    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    timer = Timer("linear(one, one)", globals={"linear": linear, "one": matrix}, num_threads=torch.get_num_threads())
    return 2 * size**3 / min(timer.blocked_autorange(min_run_time=1).times)
