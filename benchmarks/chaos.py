"""Take one 2-process run through random faults, and compare its weights, bit for bit, with an unbroken run's."""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

import acctrain

ROOT = Path(__file__).parent.parent
STEPS_A_FAULT = 14
FAULTS = [
    *((name, "a rank") for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGKILL")),
    *((name, "the launcher") for name in ("SIGTERM", "SIGINT", "SIGKILL")),
    ("SIGKILL", "everything"),
    *((damage, "the newest checkpoint") for damage in ("truncate", "flip", "delete")),
]


@dataclass
class Noisy(acctrain.Recipe):
    """Dropout and BatchNorm, and slow enough for a fault to land anywhere in a step, an evaluation or a save."""

    pause: float = 0.02

    def build_data(self) -> acctrain.Data:
        rows = [(row, (row[0] * row[1] > 0).long()) for row in torch.randn(260, 8)]
        return acctrain.Data(rows[:204], eval=rows[204:])

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(8, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(0.2), nn.Linear(512, 2))

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        time.sleep(self.pause)
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def start(folder: Path, steps: int, *flags: str) -> psutil.Popen:
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command += [f"{ROOT}/recipes/train.py", __file__, f"--output-dir={folder}", f"--steps={steps}", "--ema-decay=0.9"]
    command += ["--save-every=4", "--eval-every=7", "--log-every=1", "--keep-checkpoints=3", *flags]
    with folder.with_suffix(".log").open("a") as log:
        return psutil.Popen(command, stdout=log, stderr=log, start_new_session=True)


def jobs(folder: Path) -> int:
    with suppress(FileNotFoundError):
        return len(json.loads((folder / "run.json").read_text())["jobs"])
    return 0


def interrupt(folder: Path, steps: int, name: str, target: str, draw: random.Random) -> None:
    before, job = jobs(folder), start(folder, steps)
    while jobs(folder) == before:
        assert job.poll() is None, f"A job did not start. See {folder}.log."
        time.sleep(0.01)
    time.sleep(draw.uniform(0, 0.6))
    workers = job.children()
    for process in {"a rank": [draw.choice(workers)], "the launcher": [job], "everything": [job, *workers]}[target]:
        process.send_signal(getattr(signal, name))
    job.wait(60)
    deadline = time.monotonic() + 30
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{name} to {target} left an orphan."
                time.sleep(0.02)
    if name != "SIGKILL" or target == "the launcher":
        result = json.loads((folder / "result.json").read_text())
        assert result["stop_reason"] == "signal", f"{name} to {target} ended in {result}."


def damage(checkpoint: Path, how: str, draw: random.Random) -> None:
    file = draw.choice(sorted(checkpoint.iterdir()))
    data = bytearray(file.read_bytes())
    data[draw.randrange(32, len(data))] ^= 1 << draw.randrange(8)  # past the format version, which would mean "newer"
    if how == "delete":
        file.unlink()
    else:
        file.write_bytes(data[: len(data) // 2] if how == "truncate" else data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    draw, steps, dealt = random.Random(args.seed), STEPS_A_FAULT * args.faults + 100, Counter[str]()
    home = Path(tempfile.mkdtemp(prefix="chaos-"))
    broken, unbroken, can_damage = home / "broken", home / "unbroken", False
    while dealt.total() < args.faults:
        name, target = draw.choice(FAULTS)
        if name.startswith("SIG"):
            interrupt(broken, steps, name, target, draw)
            can_damage = len(list(broken.glob("checkpoints/step-*"))) > 1
        elif can_damage:
            damage(max(broken.glob("checkpoints/step-*")), name, draw)
            can_damage = False
        else:
            continue
        dealt[f"{name}: {target}"] += 1
    for folder in (broken, unbroken):
        assert start(folder, steps, "--recipe.pause=0").wait(600) == 0, f"See {folder}.log."

    ours, theirs = ((folder / "model/model.safetensors").read_bytes() for folder in (broken, unbroken))
    logged = [json.loads(line)["step"] for line in (broken / "metrics.jsonl").read_text().splitlines()]
    print(*(f"{count:3} {fault}" for fault, count in sorted(dealt.items())), sep="\n")
    print(f"{jobs(broken)} jobs, in {home}. Identical weights: {ours == theirs}.")
    logged_once = logged == list(range(1, steps + 1))
    print(f"Each step logged once: {logged_once}.")
    sys.exit(ours != theirs or not logged_once)


if __name__ == "__main__":
    main()
