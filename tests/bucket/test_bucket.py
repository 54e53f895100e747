"""Runs in a bucket, on an S3 server on loopback."""

import json
import os
import re
import shutil
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
from harness import BIN, TOY, TRAIN, Job, assert_close, assert_identical, exported, flags, free_port, result_of, rows_of
from toys import Recorder, StopAt, Toy, fit, told, weights_of

from acctrain import Callback, RunFailed, TrainConfig, Trainer, UsageError
from acctrain.bucket import lease
from acctrain.bucket.checkpoints import RemoteCheckpoints
from acctrain.bucket.client import Bucket, BucketError
from acctrain.checkpoint import manifest
from acctrain.cli import main
from acctrain.config.url import Url

SETTINGS = {"steps": 12, "batch_size": 8, "log_every": 2}


@pytest.fixture
def new_machine(store, monkeypatch):
    return lambda: monkeypatch.setenv(*store.machine().popitem())


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 2.0)


class At(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, trainer, metrics):
        if trainer.step == self.step:
            self.action()


def wait_for(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


def command(capsys, *words, code=0):
    capsys.readouterr()
    assert main([str(word) for word in words]) == code
    return "".join(capsys.readouterr())


def test_a_new_machine_resumes_bit_for_bit(store, new_machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy, settings = Toy(dropout=0.2), SETTINGS | {"save_every": 2, "ema_decay": 0.5}
    fit(toy, tmp_path / "unbroken", **settings)
    assert fit(toy, store.url, StopAt(5), **settings).result.status == "paused"
    new_machine()
    recorder = Recorder()
    assert fit(toy, store.url, recorder, **settings).result.status == "finished"
    assert list(recorder.weights) == list(range(6, 13))
    copy = store.copy()
    assert_identical(exported(copy), exported(tmp_path / "unbroken"))
    assert {2, 4, 6, 8, 10, 12} <= {row["step"] for row in rows_of(copy)}
    assert len(store.checkpoints()) == len(list(copy.glob("checkpoints/*"))) == 2
    assert not list(tmp_path.glob("s3*"))
    assert not any(b"made-up" in path.read_bytes() for path in copy.rglob("*") if path.is_file())
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).rglob("*.safetensors"))
    new_machine()
    assert fit(toy, store.url, **settings).result.reused
    assert_identical(
        weights_of(Trainer(toy, TrainConfig(output_dir=store.url, **settings)).model), recorder.weights[12]
    )
    assert fit(toy, copy, **settings).result.reused  # it is an ordinary run folder


def test_the_commands_take_the_url(store, new_machine, short_lease, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seen = []

    def stop():
        seen.extend(command(capsys, name, store.url) for name in ("status", "stop"))

    paused = fit(Toy(step_seconds=0.02), store.url, At(3, stop), steps=10**4)
    assert "running" in seen[0] and paused.result.stop_reason == "stop_file"
    assert not store.fs.exists(f"{store.url}/STOP")
    new_machine()
    status = command(capsys, "status", f"{store.url}/")
    assert "paused (stop_file)" in status and f"{store.url}/checkpoints/step-" in status and "goodput" in status
    assert command(capsys, "report", store.url).strip() == "run-report.html"
    assert "goodput" in Path("run-report.html").read_text()
    assert "eval/accuracy" in command(capsys, "evaluate", store.url)
    command(capsys, "export", store.url, "--output", "out/model")
    store.fs.rm(f"{store.url}/model", recursive=True)
    command(capsys, "export", store.url)
    for folder in (tmp_path / "out", store.copy()):
        assert_identical(exported(folder), weights_of(paused.model))
    for number, source in enumerate(("", "/model", "/model/model.safetensors")):
        started = fit(Toy(), tmp_path / f"next-{number}", steps=1, lr=0, init_from=store.url + source)
        assert_identical(weights_of(started.model), weights_of(paused.model))
    assert "cannot be a URL" in command(capsys, "export", store.url, "--output", store.url, code=2)
    assert "is not a run folder" in command(capsys, "status", f"{store.url}-other", code=2)
    assert "own folder" in told(Toy(), store.url, init_from=store.url)
    assert "does not exist" in told(Toy(), tmp_path / "last", init_from=f"{store.url}-other")


@pytest.mark.parametrize(
    ("fault", "words"),
    [("bucket", "does not exist"), ("denied", "key does not exist"), ("keys", "credentials"), ("extra", ".[s3]")],
)
def test_a_store_that_cannot_be_used_fails_in_one_line(store, fault, words, capsys, monkeypatch):
    store.link.mode = "denied" if fault == "denied" else "up"
    if fault == "keys":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    if fault == "extra":
        monkeypatch.setitem(sys.modules, "s3fs", None)
    url = "s3://missing/run" if fault == "bucket" else store.url
    output = command(capsys, "train", TOY, "--output-dir", url, code=2)
    assert words in output and output.count("\n") == 1
    assert not store.fs.exists("missing")


def test_a_strangers_files_are_left_alone(store):
    store.fs.pipe(f"{store.url}/model/mine.bin", b"mine")
    assert "is not a run folder" in told(Toy(), store.url, steps=1)
    assert len(store.fs.find(store.url)) == 1


def test_starting_afresh_keeps_the_earlier_run(store, new_machine):
    earlier = fit(Toy(), store.url, steps=4)
    new_machine()
    fit(Toy(), store.url, steps=2, resume=False)
    copy = store.copy()
    assert store.checkpoints() == [2] and result_of(copy)["step"] == 2
    assert_identical(exported(copy / "previous-1"), weights_of(earlier.model))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(store, new_machine, tmp_path):
    for step in (3, 6):
        fit(Toy(), store.url, StopAt(step), **SETTINGS)
    store.fs.pipe(f"{store.url}/checkpoints/step-00000006/rank-00000-0000.safetensors", b"torn")
    new_machine()
    assert "step-00000006 is damaged" in told(Toy(), store.url, **SETTINGS)
    assert_identical(exported(store.copy()), weights_of(fit(Toy(), tmp_path / "unbroken", **SETTINGS).model))
    assert store.checkpoints() == [3, 12]


def test_training_goes_on_through_an_outage(store):
    def link(mode):
        return lambda: setattr(store.link, "mode", mode)

    callbacks = At(2, link("down")), At(50, link("up"))
    assert "Trying again" in told(Toy(step_seconds=0.03), store.url, *callbacks, steps=55, save_every=5)
    assert result_of(store.copy())["status"] == "finished" and store.checkpoints()[-1] == 55


@pytest.mark.parametrize(("mode", "settings"), [("down", {"hang_timeout": 1}), ("silent", {"time_limit": 10})])
def test_a_job_whose_last_upload_failed_says_where_its_checkpoint_is(store, tmp_path, mode, settings):
    cut, start = At(1, lambda: setattr(store.link, "mode", mode)), time.monotonic()
    with pytest.raises(RunFailed, match="only on this machine") as failure:
        fit(Toy(), store.url, cut, StopAt(1), **SETTINGS | settings)
    assert time.monotonic() - start < settings.get("time_limit", 30) + 1
    assert manifest.find_damage(Path(re.search(r"in (/\S+step-00000001)", str(failure.value))[1])) is None
    assert not store.checkpoints() and not store.fs.exists(f"{store.url}/result.json")
    store.link.mode, recorder = "up", Recorder()
    fit(Toy(), store.url, recorder, **SETTINGS)
    assert min(recorder.weights) == 2
    assert_identical(exported(store.copy()), weights_of(fit(Toy(), tmp_path / "unbroken", **SETTINGS).model))


@pytest.mark.parametrize(("elsewhere", "first_step"), [({"batch_size": 3}, 8), ({"steps": 5}, 6)])
def test_an_unsent_checkpoint_counts_unless_another_machine_has_trained(
    store, new_machine, short_lease, monkeypatch, elsewhere, first_step
):
    fit(Toy(), store.url, StopAt(3), **SETTINGS)
    cut, home = At(4, lambda: setattr(store.link, "mode", "down")), os.environ["XDG_CACHE_HOME"]
    assert "only on this machine" in told(Toy(), store.url, cut, StopAt(7), hang_timeout=1, **SETTINGS)
    store.link.mode = "up"
    new_machine()
    told(Toy(), store.url, **SETTINGS | elsewhere)
    monkeypatch.setenv("XDG_CACHE_HOME", home)
    assert ("is dropped" in told(Toy(), store.url, recorder := Recorder(), **SETTINGS)) == (first_step == 6)
    assert min(recorder.weights) == first_step


def test_refused_jobs_leave_the_result(store):
    fit(Toy(), store.url, steps=2)
    for _ in range(2):
        assert "batch_size has changed" in told(Toy(), store.url, steps=4, batch_size=3)
    assert result_of(store.copy())["status"] == "finished"


def test_a_large_checkpoint_does_not_end_a_budget_before_the_link_is_timed(store):
    with patch("acctrain.job.job.expected_bytes", return_value=(10**8, 1)):
        assert fit(Toy(), store.url, steps=20, time_budget=12).result.stop_reason == "completed"


def test_a_slow_link_skips_checkpoints_and_keeps_the_time_limit(store):
    store.link.bytes_per_second, copies = 1e6, []  # a checkpoint takes 2 s

    class Watching(Recorder):
        def on_step(self, trainer, metrics):
            copies.append(len(list(Path(os.environ["XDG_CACHE_HOME"]).glob("*/*/*/*/*/manifest.json"))))

    toy, watching, start = Toy(width=20_000, eval_size=0, step_seconds=0.02), Watching(), time.monotonic()
    result = fit(toy, store.url, watching, steps=10**6, save_every=5, time_limit=14).result
    assert time.monotonic() - start < 14
    assert result.stop_reason == "time_limit" and store.checkpoints()[-1] == result.step
    assert len(watching.saves) > 10 and max(copies) <= 6


def test_a_second_job_is_refused_and_a_dead_jobs_lease_runs_out(store, new_machine, short_lease):
    holder = lease.Lease(Bucket(Url(store.url)))
    holder.acquire("", lambda: None)
    holder.keep(lambda names: None, lambda error: None)
    assert "Another job is already running" in told(Toy(), store.url, steps=2)
    holder._ended.set()  # as a kill would
    new_machine()
    assert fit(Toy(), store.url, steps=2).result.status == "finished"


def write_lease(store, **contents):
    store.fs.pipe(f"{store.url}/.lease-1", json.dumps(contents).encode())


def test_a_dead_jobs_renewal_that_arrives_out_of_order_is_no_sign_of_life(store, short_lease):
    write = partial(write_lease, store, token="dead", holder="a dead job", seconds=3)

    class Delaying(Bucket):
        def delete(self, names, *arguments):
            if names == [".clock"]:  # The new job has read the lease, and begins to wait.
                write(renewals=4)
            super().delete(names, *arguments)

    write(renewals=5)
    assert lease.Lease(Delaying(Url(store.url))).acquire("", lambda: None) == "dead"


def test_a_live_job_has_time_to_renew_a_lease_that_a_late_write_has_set_back(store):
    write = partial(write_lease, store, token="alive", holder="a live job", seconds=20)

    class AfterAnOutage(Bucket):
        def modified(self, name, *arguments):
            return super().modified(name, *arguments) + (60 if name == ".clock" else 0)

        def delete(self, names, *arguments):
            if names == [".clock"]:
                write(renewals=4)
            super().delete(names, *arguments)

        def read(self, name, *arguments):
            contents = super().read(name, *arguments)
            if json.loads(contents)["renewals"] == 4:
                write(renewals=8)
            return contents

    write(renewals=5)
    with pytest.raises(UsageError, match="a live job"):
        lease.Lease(AfterAnOutage(Url(store.url))).acquire("", lambda: None)


def test_of_jobs_that_start_together_one_gets_the_lease(store):
    holders, together = [], threading.Barrier(4)

    def contend():
        own = lease.Lease(bucket := Bucket(Url(store.url)))
        bucket.names()
        together.wait()
        try:
            own.acquire("", lambda: None)
        except UsageError:
            return
        own.keep(lambda names: None, lambda error: None)
        holders.append(own)

    threads = [threading.Thread(target=contend) for _ in range(together.parties)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for holder in holders:
        holder.release(lambda: None)
    assert len(holders) == 1


def test_a_job_that_has_lost_its_lease_writes_no_more(store, short_lease):
    before = {}

    def take_over():
        wait_for(lambda: store.checkpoints() == [2] and b"step-" in store.fs.cat(f"{store.url}/run.json"))
        store.fs.pipe(f"{store.url}/.lease-2", b"{}")
        time.sleep(0.3)  # for a write that was under way
        before.update(store.fs.cat(store.url, recursive=True, on_error="omit"))

    assert "has lost" in told(Toy(step_seconds=0.01), store.url, At(3, take_over), steps=10**4, save_every=2)
    assert store.fs.cat(store.url, recursive=True, on_error="omit") == before


def test_a_step_that_is_saved_again_is_whole_wherever_its_upload_is_cut(store, tmp_path):
    versions = []
    for number in range(3):
        (folder := tmp_path / str(number)).mkdir()
        texts = {"state.json": number, "rank-00000.json": number // 2, f"rank-0000{number + 1}.json": number}
        for name, text in texts.items():
            (folder / name).write_text(str(text))
        manifest.write_manifest(folder, {name: manifest.describe(folder / name) for name in texts})
        versions.append(folder)

    class Cut(Bucket):
        left = 10**6

        def _run(self, *arguments):
            self.left -= 1
            if self.left < 0:
                raise BucketError("cut")
            return super()._run(*arguments)

    def upload(folder, requests):
        bucket.left = requests
        with suppress(BucketError):
            RemoteCheckpoints(bucket, lambda: None, 10).upload(folder, "step-1", None, lambda: None, set())
        bucket.left = 10**6
        shutil.rmtree(tmp_path / "read", ignore_errors=True)
        RemoteCheckpoints(bucket, lambda: None, 10).download("step-1", tmp_path / "read")
        assert manifest.find_damage(tmp_path / "read") is None
        return (tmp_path / "read" / "state.json").read_text()

    bucket, found = Cut(Url(store.url)), set()
    for requests in range(2, 14):
        assert upload(versions[0], 10**6) == "0"
        found |= {upload(versions[1], requests), upload(versions[2], 7)}
    assert {"0", "1"} <= found
    assert upload(versions[2], 10**6) == "2" and len(store.fs.find(store.url)) == 4


@dataclass
class Pickling(Toy):
    def state_dict(self):
        return {"share": Fraction(1, 3)}

    def load_state_dict(self, state):
        self.loaded = state


def test_a_pickle_from_a_url_is_loaded_only_on_trust(store, new_machine):
    assert "--trust-checkpoint" in told(Pickling(), store.url, StopAt(2), steps=4)
    new_machine()
    assert "can run code" in told(Pickling(), store.url, steps=4)
    assert json.loads(store.fs.cat(f"{store.url}/result.json"))["status"] == "paused"
    fit(recipe := Pickling(), store.url, steps=4, trust_checkpoint=True)
    assert recipe.loaded == {"share": Fraction(1, 3)}
    assert b"trust" not in store.fs.cat(f"{store.url}/config.yaml")


@pytest.mark.parametrize("sharded", [False, True])
def test_several_machines_need_no_shared_folder(store, tmp_path, sharded):
    """Each machine's cache is at a path of its own, and the one of rank 0 is hidden from the other."""
    settings = SETTINGS | {"save_every": 4}
    (script := tmp_path / "apart.py").write_text(APART)

    def machines(steps):
        port, words = free_port(), flags(**settings | {"output_dir": store.url, "steps": steps, "schedule": "constant"})
        torchrun = BIN / "torchrun", "--nnodes=2", f"--master_port={port}", "--master_addr=127.0.0.1"
        variables = {"ACCELERATE_USE_FSDP": str(sharded).lower()}
        first, second = (
            Job(*torchrun, f"--node_rank={number}", script, TOY, *words, env=store.machine() | variables)
            for number in range(2)
        )
        with first, second:
            assert (first.wait().code, second.wait().code) == (0, 0), first.output + second.output
            return first.output

    machines(6)
    assert "from step 6" in machines(12)
    copy = store.copy()
    assert any(copy.glob("checkpoints/*/rank-00001*")) == sharded
    assert_close(exported(copy), weights_of(fit(Toy(), tmp_path / "alone", schedule="constant", **settings).model))


APART = f"""
import os, pathlib, runpy

exists, own = pathlib.Path.exists, os.environ["XDG_CACHE_HOME"]
pathlib.Path.exists = lambda path: ("machine-" not in str(path) or own in str(path)) and exists(path)
runpy.run_path({str(TRAIN)!r}, run_name="__main__")
"""
