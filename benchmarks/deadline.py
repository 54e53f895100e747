"""When the launcher has exited, timed from outside: 0.7 s steps, a 3 s evaluation and a 30 s limit."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor, nn

import acctrain

ROOT = Path(__file__).parent.parent


class Sleepy(acctrain.Recipe):
    def build_data(self) -> acctrain.Data:
        return acctrain.Data(list(torch.ones(64, 4)), eval=list(torch.ones(96, 4)))

    def build_model(self) -> nn.Module:
        return nn.Linear(4, 1)

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        time.sleep(0.7 if model.training else 1.0)  # the evaluation has three batches
        return model(batch).square().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    for run in range(parser.parse_args().runs):
        processes = 1 + run % 2
        config = ["--config_file", f"{ROOT}/accelerate_configs/cpu.yaml"] if processes == 2 else []
        launcher = [sys.executable, "-m", "accelerate.commands.launch", *config]
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--steps", "1000", "--time-limit", "30s", "--output-dir", folder]
            start = time.monotonic()
            subprocess.run([*launcher, f"{ROOT}/recipes/train.py", __file__, *flags], check=True, capture_output=True)
            seconds = time.monotonic() - start
            result = json.loads(Path(folder, "result.json").read_text())
        print(
            f"{processes} process(es): {seconds:.1f} s, {result['step']} steps, dropped {result['dropped']}", flush=True
        )


if __name__ == "__main__":
    main()
