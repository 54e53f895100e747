"""Forward plus backward of four recurrent branches: a plain loop, a thread pool and ParallelBranches.

python benchmarks/branches.py [--sizes STEPSxBATCHxWIDTH ...]
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from acctrain import ParallelBranches

SIZES = ["2x32x64", "4x32x64", "8x32x64", "16x32x64", "64x32x64", "256x32x64", "64x32x256", "32x64x512"]


class Scan(nn.Module):
    """A GRU cell, stepped from Python."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    def forward(self, sequence: Tensor) -> Tensor:
        state = torch.zeros_like(sequence[0])
        for x in sequence:
            state = self.cell(x, state)
        return state


def seconds_per_call(work: Callable[[], object], threads: int, seconds: float) -> float:
    torch.set_num_threads(threads)
    work()
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        work()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        calls += 1
    return (time.perf_counter() - start) / calls


def measure(size: str, repeats: int, seconds: float) -> str:
    steps, batch, width = map(int, size.split("x"))
    cores = len(os.sched_getaffinity(0))
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    branches = ParallelBranches(Scan(width) for _ in range(4)).to(device)
    x = torch.randn(steps, batch, width, device=device, requires_grad=True)
    pool = ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,))

    def backward(outputs: list[Tensor]) -> None:
        torch.cat(outputs, dim=1).square().mean().backward()

    def threaded() -> None:
        """The best case for threads: each takes a branch both ways, with no join in between and no shared leaf."""
        list(pool.map(lambda branch: backward([branch(x.detach().requires_grad_())]), branches))

    loops = {f"loop {n}": (lambda: backward([b(x) for b in branches]), n) for n in sorted({1, cores // 2 or 1, cores})}
    contenders = loops | {"threads": (threaded, 1), "processes": (lambda: backward(branches(x)), cores)}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, (work, threads) in contenders.items():
            times[name].append(1000 * seconds_per_call(work, threads, seconds))
    branches.close()
    pool.shutdown()

    median = {name: statistics.median(values) for name, values in times.items()}
    best = min(loops, key=median.__getitem__)
    cells = [f"{median[n]:.1f} ({min(times[n]):.1f} to {max(times[n]):.1f})" for n in (best, "threads", "processes")]
    row = [steps, batch, width, loops[best][1], *cells, f"{median[best] / median['processes']:.2f}"]
    return f"| {' | '.join(map(str, row))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=SIZES)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of each timing")
    args = parser.parse_args()
    torch.manual_seed(0)
    print("| Steps | Batch | Width | Loop's threads | Loop, ms | Thread pool, ms | ParallelBranches, ms | Speed-up |")
    print("|---" * 8 + "|")
    for size in args.sizes:
        print(measure(size, args.repeats, args.seconds), flush=True)


if __name__ == "__main__":
    main()
