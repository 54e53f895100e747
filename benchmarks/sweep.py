"""What a sweep gives, beside plain runs: the real commands, then each export on a test file that has chosen nothing.

python benchmarks/sweep.py banking77 --data FOLDER --rates 3e-5,1e-4,3e-4,1e-3,3e-3 --alone 3e-4
python benchmarks/sweep.py goemotions --data FOLDER --rates 3e-5,1e-4,3e-4,1e-3,3e-3 --alone 1e-4 3e-4
python benchmarks/sweep.py banking77 --data FOLDER --time-budget 45m    # with the recipe's own candidates
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import goemotions
import quality

TASKS = {
    "banking77": ("train.csv", [], quality.accuracy_on_test_file),
    "goemotions": (
        "train.tsv",
        goemotions.COLUMNS,
        lambda data, run: goemotions.pipeline_scores(run / "model", data / "test.tsv")["macro"],
    ),
}


def measure(task: str, data: Path, run: Path, command: str, *flags: str) -> None:
    file, columns, score = TASKS[task]
    words = [command, "text-classification", f"--recipe.train={data / file}", *columns, f"--output-dir={run}", *flags]
    start = time.monotonic()
    subprocess.run([*goemotions.ACCTRAIN, *words], check=True)
    seconds = time.monotonic() - start
    steps = json.loads((run / "result.json").read_text())["step"]
    print(f"{command} {' '.join(flags)}: {seconds:.0f} s, {steps} steps, test score {score(data, run):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the publisher's files")
    parser.add_argument("--rates", help="the rates to try, with commas")
    parser.add_argument("--time-budget", default="15m", help="the sweep's; none leaves the sweep out")
    parser.add_argument(
        "--alone", nargs="*", default=[], metavar="LR", help="rates to train alone, for 10 minutes each"
    )
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = args.keep or Path(name)
        if args.time_budget != "none":
            tried = [f"--try=lr={args.rates}"] if args.rates else []
            measure(args.task, args.data, folder / "sweep", "sweep", f"--time-budget={args.time_budget}", *tried)
        for rate in args.alone:
            measure(args.task, args.data, folder / rate, "train", "--time-budget=10m", f"--lr={rate}")


if __name__ == "__main__":
    main()
