"""A real Slurm of two nodes. Opt in with ACCTRAIN_TEST_SLURM=1; `slurm.py` says what that needs."""

import json
import os
import sys
import time

import pytest
import slurm
from harness import ROOT, TOY, assert_close, exported, flags, result_of
from toys import Toy, fit

pytestmark = [
    pytest.mark.skipif(not os.environ.get("ACCTRAIN_TEST_SLURM"), reason="opt-in; it takes minutes"),
    pytest.mark.timeout(900),
]

SCRIPT = ROOT / "recipes/slurm.sbatch"
SLOW_EXPORT = f"{__file__}:SlowExport"
SETTINGS = {"micro_batch_size": 2, "batch_size": 8, "lr": 1e-3}


class SlowExport(Toy):
    """A task that was killed soon after the signal would never get through it."""

    def export(self, model, path):
        time.sleep(8)
        super().export(model, path)


@pytest.fixture
def cluster(tmp_path_factory):
    with slurm.cluster(tmp_path_factory.mktemp("slurm")) as made:
        yield made


def jobs(folder):
    return [(job["num_processes"], job["stop_reason"]) for job in json.loads((folder / "run.json").read_text())["jobs"]]


def assert_unbroken(folder, steps):
    fit(Toy(dropout=0.2), unbroken := folder.with_name("unbroken"), steps=steps, **SETTINGS)
    assert_close(exported(folder), exported(unbroken))


def test_a_run_in_a_bucket_finishes_over_three_jobs_on_two_nodes(tmp_path, cluster):
    words = flags(steps=200, recipe__dropout=0.2, recipe__step_seconds=0.5, **SETTINGS)
    cluster.run("sbatch", "--time=1", "--nodes=2", SCRIPT, "s3://bucket/run", TOY, *words, PROCESSES="2")
    cluster.wait_for_jobs()
    print(cluster.logs())
    copy = f"import s3fs; s3fs.S3FileSystem().get('bucket/run', {str(tmp_path / 'run')!r}, recursive=True)"
    cluster.run(sys.executable, "-c", copy)
    assert jobs(tmp_path / "run") == [(4, "time_limit"), (4, "time_limit"), (4, "completed")]
    assert_unbroken(tmp_path / "run", 200)


def test_a_preempted_job_saves_and_a_failed_one_is_not_requeued(tmp_path, cluster):
    words = flags(steps=12, recipe__dropout=0.2, recipe__step_seconds=0.5, **SETTINGS)
    job = cluster.run("sbatch", "--parsable", "--nodes=2", SCRIPT, tmp_path / "run", SLOW_EXPORT, *words).strip()
    while "Training" not in cluster.logs():
        time.sleep(0.2)
    time.sleep(2)
    cluster.run("scontrol", "requeue", job)
    cluster.run("sbatch", SCRIPT, tmp_path / "failing", TOY, "--recipe.fault=raise", "--steps=9")
    cluster.wait_for_jobs()
    print(cluster.logs())
    assert jobs(tmp_path / "run") == [(2, "signal"), (2, "completed")]
    assert cluster.logs().count("The model is in") == 2
    assert (len(jobs(tmp_path / "failing")), result_of(tmp_path / "failing")["status"]) == (1, "failed")
    assert_unbroken(tmp_path / "run", 12)


def test_srun_forms_one_job(tmp_path, cluster):
    words = flags(output_dir=tmp_path / "run", steps=5, recipe__dropout=0.2, **SETTINGS)
    cluster.run("srun", "-N", 2, "--ntasks-per-node", 8, "acctrain", "train", TOY, *words)
    assert jobs(tmp_path / "run") == [(16, "completed")]
    assert_unbroken(tmp_path / "run", 5)
