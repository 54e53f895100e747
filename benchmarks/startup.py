"""What the start-up checks add to a small job: the seconds that `digits` spends in them, on 1 and 2 processes."""

import argparse
import tempfile
import time
from collections.abc import Callable
from typing import Any

from figures import spread

import acctrain
from acctrain.job import opening
from acctrain.launching.elastic import run_on_processes
from acctrain.recipes import Digits


def seconds_in_checks(folder: str) -> float:
    spent = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent.append(time.perf_counter() - start)
            return result

        return wrapper

    opening.DataCheck.run = timed(opening.DataCheck.run)
    opening.refuse_split_dependence = timed(opening.refuse_split_dependence)
    acctrain.train(Digits(), acctrain.TrainConfig(output_dir=folder, steps=1))
    return sum(spent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    for processes in (1, 2):
        seconds = []
        for _ in range(runs):
            with tempfile.TemporaryDirectory() as folder:
                seconds.append(run_on_processes(seconds_in_checks, (folder,), processes, time.monotonic()))
        print(f"{processes} process(es): {spread([1000 * value for value in seconds])} ms", flush=True)


if __name__ == "__main__":
    main()
