"""What wrote the sweeps' folders beside this file.

    ACCELERATE_USE_CPU=true PYTHONPATH=tests python tests/stored/1.2/make_sweeps.py

The same sweep is made three times. sweep-searching/ is paused within its second rung, and sweep-won/ while its winner
trains. The third is unbroken, and sweep.json has its command, its trials and its metrics.
"""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

from harness import rows_of
from tiny_models import _SIZES, save_encoder, write_jsonl

from acctrain.cli import main
from acctrain.job.job import Job

HERE = Path(__file__).resolve().parent
PLACE = Path("/tmp/sweep")  # A sweep records where its files are, and this path tells nothing of a machine.
COMMAND = (
    "sweep text-classification --try lr=1e-5,1e-3,1e-2 --output-dir run --max-restarts 0 --steps 12 --batch-size 4 "
    "--precision fp32 --log-every 1 --eval-every 3 --best-metric min:eval/loss "
    "--recipe.model base --recipe.train train.jsonl --recipe.eval eval.jsonl"
)


def sweep(folder, pause_at=None):
    train = Job.train

    def pausing(job, decision):
        if job.progress.step == pause_at:
            main(["stop", "run"])
        return train(job, decision)

    PLACE.mkdir()
    with chdir(PLACE), patch.object(Job, "train", pausing):
        save_encoder(Path("base"))
        rows = [{"text": f"{'ab'[n % 2] * 4} {n}", "label": "ab"[n % 2]} for n in range(18)]
        write_jsonl(Path("train.jsonl"), rows[6:])
        write_jsonl(Path("eval.jsonl"), rows[:6])
        assert main(COMMAND.split()) == 0
    shutil.move(PLACE, folder)


if __name__ == "__main__":
    _SIZES.update(hidden_size=16, num_hidden_layers=1)
    with tempfile.TemporaryDirectory() as scratch:
        sweep(whole := Path(scratch, "whole"))
        record = json.loads((whole / "run/sweep.json").read_text())
        trials = [{name: one[name] for name in ("settings", "status", "step", "metrics")} for one in record["trials"]]
        metrics = [{name: row[name] for name in row if "/" in name} for row in rows_of(whole / "run")]
    sweep(HERE / "sweep-searching", pause_at=4)
    sweep(HERE / "sweep-won", pause_at=8)
    expected = {"command": COMMAND, "trials": trials, "metrics": metrics}
    (HERE / "sweep.json").write_text(json.dumps(expected, indent=1) + "\n")
