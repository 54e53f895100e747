"""When the launcher of a user's own loop has exited, timed from outside: 0.7 s steps, 2 processes, a 30 s limit.

Each run resumes from the checkpoint of the one before. The loops are those of tests/own_loop/loops.py.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
LAUNCH = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", f"{ROOT}/accelerate_configs/cpu.yaml"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["accelerate", "trainer", "trl"])
    parser.add_argument("--runs", type=int, default=10)
    args = parser.parse_args()
    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as folder:
            command, before = [*LAUNCH, f"{ROOT}/tests/own_loop/loops.py", kind, folder, "1000", "0.7", "30s"], 0
            for _ in range(args.runs):
                start = time.monotonic()
                subprocess.run(
                    command, check=True, capture_output=True, env=os.environ | {"PYTHONPATH": f"{ROOT}/tests"}
                )
                seconds = time.monotonic() - start
                ends = [json.loads(Path(folder, f"end-{rank}").read_text()) for rank in (0, 1)]
                step, reason, _ = ends[0]
                print(
                    f"{kind}: {seconds:.1f} s, steps {before} to {step}, {reason}, alike: {ends[0] == ends[1]}",
                    flush=True,
                )
                before = step


if __name__ == "__main__":
    main()
