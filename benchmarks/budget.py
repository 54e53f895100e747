"""What a time budget buys: recipes/char_lm.py with a budget, against guessing the number of steps wrongly."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from figures import spread

RECIPE = Path(__file__).parent.parent / "recipes/char_lm.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds tinyshakespeare/input.txt")
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    found = defaultdict(list)

    def train(name: str, seed: int, *flags: str) -> int:
        with tempfile.TemporaryDirectory() as folder:
            command = [
                sys.executable,
                "-m",
                "acctrain",
                "train",
                RECIPE,
                f"--recipe.path={args.data}/tinyshakespeare/input.txt",
            ]
            start = time.monotonic()
            subprocess.run(
                [*command, f"--output-dir={folder}", f"--seed={seed}", "--eval-every=never", *flags], check=True
            )
            result = json.loads(Path(folder, "result.json").read_text())
        found[name].append((result["metrics"]["eval/loss"], result["step"], time.monotonic() - start))
        return result["step"]

    for seed in range(args.repeats):
        steps = train("time_budget", seed, f"--time-budget={args.seconds}")
        train("twice too long, cut off", seed, f"--steps={2 * steps}", f"--time-limit={args.seconds}")
        train("half as long", seed, f"--steps={steps // 2}")
    for name, runs in found.items():
        losses, steps_made, seconds = zip(*runs, strict=True)
        print(f"| {name} | {spread(losses, '.3f')} | {spread(steps_made)} | {spread(seconds, '.1f')} |")


if __name__ == "__main__":
    main()
