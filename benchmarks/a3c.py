"""The return that recipes/a3c.py reaches on CartPole-v1, seed by seed. The target is 475.

python benchmarks/a3c.py                    # A3C with two Hogwild workers
python benchmarks/a3c.py --processes 2      # any other flags replace `--hogwild.workers 2`
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RECIPE = Path(__file__).parents[1] / "recipes" / "a3c.py"
TARGET = 475


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", nargs="+", default=list("01234"))
    parser.add_argument("--time-budget", default="3m")
    args, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "acctrain", "train", str(RECIPE), "--time-budget", args.time_budget]
    command += flags or ["--hogwild.workers", "2"]

    print(f"| Seed | Return | Seconds to {TARGET} in selection | Whole process, seconds | Updates | Stopped by |")
    print("|---" * 6 + "|")
    returns = []
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            subprocess.run([*command, "--seed", seed, "--output-dir", folder], check=True, stdout=sys.stderr)
            seconds = time.perf_counter() - start
            result = json.loads(Path(folder, "result.json").read_text())
            lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        solved = next((f"{m['elapsed']:.0f}" for m in lines if m.get("eval/selection/return", 0) >= TARGET), "never")
        returns.append(result["metrics"]["eval/return"])
        row = [seed, f"{returns[-1]:.1f}", solved, f"{seconds:.0f}", result["step"], result["stop_reason"]]
        print("|", " | ".join(map(str, row)), "|", flush=True)
    reached = sum(value >= TARGET for value in returns)
    print(
        f"\n{reached} of {len(returns)} seeds reached {TARGET}. The median return is {statistics.median(returns):.1f}."
    )


if __name__ == "__main__":
    main()
