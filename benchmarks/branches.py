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

SIZES = ["2x32x64", "4x32x64", "8x32x64", "16x32x64", "64x32x64", "256x32x64", "64x8x32", "64x32x256"]


class Cell(nn.Module):
    """A gated recurrent unit written in Python, as a custom cell is. `nn.GRUCell` does the same in one C++ call."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.from_input, self.from_state = nn.Linear(inputs, 3 * width), nn.Linear(width, 3 * width)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        seen, kept = self.from_input(x).chunk(3, dim=1), self.from_state(state).chunk(3, dim=1)
        reset, update = (seen[0] + kept[0]).sigmoid(), (seen[1] + kept[1]).sigmoid()
        new = (seen[2] + reset * kept[2]).tanh()
        return new + update * (state - new)


class Scan(nn.Module):
    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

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


def measure(cell: type[nn.Module], size: str, repeats: int, seconds: float) -> str:
    steps, batch, width = map(int, size.split("x"))
    cores = len(os.sched_getaffinity(0))
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    branches = ParallelBranches(Scan(cell(width, width)) for _ in range(4)).to(device)
    x = torch.randn(steps, batch, width, device=device, requires_grad=True)
    pool = ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,))

    def backward(outputs: list[Tensor]) -> None:
        torch.cat(outputs, dim=1).square().mean().backward()

    def threaded() -> None:
        """The least that a threaded module would do: all forward passes, the loss, then all backward passes."""
        outputs = list(pool.map(lambda branch: branch(x.detach().requires_grad_()), branches))
        leaves = [output.detach().requires_grad_() for output in outputs]
        backward(leaves)
        list(pool.map(lambda output, leaf: output.backward(leaf.grad), outputs, leaves))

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
    parser.add_argument("--builtin-cell", action="store_true")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.1, help="the length of each timing")
    args = parser.parse_args()
    torch.manual_seed(0)
    print("| Steps | Batch | Width | Loop's threads | Loop, ms | Thread pool, ms | ParallelBranches, ms | Speed-up |")
    print("|---" * 8 + "|")
    for size in args.sizes:
        print(measure(nn.GRUCell if args.builtin_cell else Cell, size, args.repeats, args.seconds), flush=True)


if __name__ == "__main__":
    main()
