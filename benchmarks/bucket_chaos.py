"""Take a 2-process run in a bucket through random faults, and compare its weights with an unbroken run's, bit for bit.

The store is SeaweedFS on loopback, behind a link that can be cut. For its program: micromamba install seaweedfs.
"""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import chaos
import psutil
import torch
from torch import nn

from acctrain.bucket import lease

lease.SECONDS = 4.0  # the jobs import this file too, so that a new machine does not wait 20 s each time

URL = "s3://chaos/run"
STEPS_A_FAULT = 25
FAULTS = [
    *(f"{name} to a rank" for name in ("SIGTERM", "SIGUSR1", "SIGKILL", "SIGKILL")),
    *(f"{name} to the launcher" for name in ("SIGINT", "SIGKILL")),
    *["SIGKILL to a rank in mid-upload", "an outage"] * 2,
    "SIGKILL to everything in mid-upload",
    "SIGKILL to everything in mid-upload, and a wiped disk",
    "SIGKILL to everything, and a wiped disk",
    "SIGKILL to everything, a wiped disk and a damaged checkpoint",
    "SIGKILL to the server in mid-upload",
]


class Heavy(chaos.Noisy):
    """With a frozen tensor that makes each checkpoint a multipart upload."""

    def build_model(self) -> nn.Module:
        model = super().build_model()
        model.ballast = nn.Parameter(torch.randn(2_200_000), requires_grad=False)
        return model

    def checkpoints_frozen_weights(self) -> bool:
        return True


def wait_for(condition: Callable[[], object], what: str) -> None:
    end = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < end, f"Waited in vain for {what}."
        time.sleep(0.01)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Trial:
    def __init__(self, weed: str, steps: int, draw: random.Random) -> None:
        sys.path.append(str(chaos.ROOT / "tests"))
        import stores
        from harness import free_port

        self.home, self._steps, self._draw = Path(tempfile.mkdtemp(prefix="chaos-")), steps, draw
        ports = {
            f"{part}.port{kind}": free_port() for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        }
        self.link = stores.Link(ports["s3.port"])
        os.environ.update(
            stores.environment(self.link.port), OMP_NUM_THREADS="1", XDG_CACHE_HOME=str(self.home / "disk")
        )
        del os.environ["AWS_MAX_ATTEMPTS"]
        (self.home / "store").mkdir()
        self._weed = [weed, "server", "-s3", "-ip=127.0.0.1", f"-dir={self.home / 'store'}", "-master.telemetry=false"]
        self._weed += ["-s3.port.iceberg=0", "-volume.max=64", *(f"-{name}={port}" for name, port in ports.items())]
        self.fs, self.job, self._log = stores.client(ports["s3.port"]), None, self.home / "jobs.log"
        self._log.touch()
        self._damaged = ""
        self.start_server()

    def start_server(self) -> None:
        def answers() -> bool:
            with suppress(Exception):
                if not self.fs.exists("chaos"):
                    self.fs.mkdir("chaos")
                self.fs.pipe("chaos/ready", b"ready")
                return True
            return False

        with (self.home / "server.log").open("a") as log:
            self.server = psutil.Popen(self._weed, stdout=log, stderr=log, cwd=self.home)
        wait_for(answers, "the server")

    def start(self, folder: str, *flags: str) -> psutil.Popen:
        words = [sys.executable, "-m", "acctrain", "train", __file__, "--processes=2", "--max-restarts=1000"]
        words += [f"--output-dir={folder}", f"--steps={self._steps}", "--ema-decay=0.9", "--eval-every=7"]
        with self._log.open("a") as log:
            return psutil.Popen([*words, "--log-every=1", "--keep-checkpoints=3", *flags], stdout=log, stderr=log)

    def starts(self) -> int:
        return self._log.read_text().count("Training heavy")

    def deal(self, fault: str) -> bool:
        """False if its last part could not be dealt."""
        before, draw = self.starts(), self._draw
        if not self.job:
            self.job = self.start(URL, "--save-every=4", "--recipe.pause=0.15")
            wait_for(lambda: self.starts() > before, "a job to start")
            before += 1
        time.sleep(draw.uniform(0, 1.5))
        if "mid-upload" in fault:
            goal = self.link.sent + draw.uniform(1e6, 17e6)
            wait_for(lambda: self.link.sent > goal, "an upload")
        everything = [self.job, *self.job.children(recursive=True)]
        if "outage" in fault:
            self.link.mode = draw.choice(["down", "silent"])
            time.sleep(draw.uniform(0.5, 1.5 * lease.SECONDS))
            self.link.mode = "up"
        elif "server" in fault:
            self.server.kill()
            self.server.wait()
            self.start_server()
        elif fault.startswith("SIGKILL to a rank"):
            draw.choice(everything[1].children()).kill()
            wait_for(lambda: self.starts() > before, "a restart")
        else:
            targets = {"a": [draw.choice(everything[1].children())], "the": [self.job]}.get(
                fault.split()[2], everything
            )
            for process in targets:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(getattr(signal, fault.split()[0]))
            self.job.wait(120)
            wait_for(lambda: not any(map(is_alive, everything)), "the job's processes to end")
            self.job = None
            if targets is not everything:
                result = json.loads(self.fs.cat(f"{URL}/result.json"))
                assert result["stop_reason"] == "signal" and f"{result['step']:08d}" in self._checkpoints()[-1], result
        if "wiped" in fault:
            shutil.rmtree(self.home / "disk")
        return "damaged" not in fault or self._damage()

    def _damage(self) -> bool:
        """Only with whole ones to fall back on."""
        if len(checkpoints := self._checkpoints()) < 3 or checkpoints[-3] <= self._damaged:
            return False
        self._damaged = checkpoints[-1]
        file = self._draw.choice(sorted(self.fs.ls(self._damaged)))
        self.fs.pipe(file, self.fs.cat(file)[: self.fs.size(file) // 2])
        return True

    def _checkpoints(self) -> list[str]:
        return sorted(path.rpartition("/")[0] for path in self.fs.glob(f"{URL}/checkpoints/step-*/manifest.json"))

    def end_job(self) -> None:
        if self.job and self.job.poll() is None:
            self.job.terminate()
            self.job.wait(120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weed", default="weed", help="SeaweedFS's program")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    draw, steps, dealt = random.Random(args.seed), STEPS_A_FAULT * args.faults + 200, Counter[str]()
    trial = Trial(args.weed, steps, draw)
    try:
        while dealt.total() < args.faults:
            fault = draw.choice(FAULTS)
            dealt[fault if trial.deal(fault) else "SIGKILL to everything, and a wiped disk"] += 1
            print(dealt.total(), fault, file=sys.stderr)
        trial.end_job()
        for folder in (URL, str(trial.home / "unbroken")):
            assert trial.start(folder, "--recipe.pause=0").wait(900) == 0, f"See {trial.home}."
        ours, rows = (trial.fs.cat(f"{URL}/{name}") for name in ("model/model.safetensors", "metrics.jsonl"))
    finally:
        trial.end_job()
        trial.server.kill()
        shutil.rmtree(trial.home / "store")
    same = ours == (trial.home / "unbroken/model/model.safetensors").read_bytes()
    print(*(f"{count:3} {fault}" for fault, count in sorted(dealt.items())), sep="\n")
    print(f"{trial.starts() - 1} starts, in {trial.home}. Identical weights: {same}.")
    logged_once = [json.loads(row)["step"] for row in rows.splitlines()] == [*range(1, steps + 1)]
    print(f"Each step logged once: {logged_once}.")
    sys.exit(not (same and logged_once))


if __name__ == "__main__":
    main()
