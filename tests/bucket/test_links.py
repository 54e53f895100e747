"""Slow links, long histories, and stores other than Amazon's."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

import pytest
from fsspec.callbacks import Callback
from harness import TOY, assert_identical, exported, rows_of
from test_bucket import SETTINGS, At, command, wait_for
from toys import StopAt, Toy, fit, told, weights_of

from acctrain.bucket import client, lease
from acctrain.bucket.client import Bucket, BucketError
from acctrain.bucket.history import RemoteHistory
from acctrain.config.url import Url
from acctrain.errors import CutShort
from acctrain.folder.layout import RunFolder

MB = 10**6


@pytest.fixture(params=["store", "gcs"])
def either(request):
    return request.getfixturevalue(request.param)


def new_machine(store, monkeypatch):
    monkeypatch.setenv(*store.machine().popitem())


def noise(folder, count, size):
    (folder / "noise").write_bytes(os.urandom(size))
    return {f"checkpoints/{number}": folder / "noise" for number in range(count)}


def test_an_upload_does_not_starve_the_lease(store, tmp_path, monkeypatch):
    """Sixteen parts are under way, and the first of them takes longer than the lease lasts."""
    monkeypatch.setattr(lease, "SECONDS", 3.0)
    held = lease.Lease(bucket := Bucket(Url(store.url)))
    held.acquire("", lambda: None)
    held.keep(lambda names: None, lambda error: None)
    store.link.bytes_per_second, start = 15 * MB, time.monotonic()

    def watch():
        held.check_fresh()
        if time.monotonic() > start + 2 * lease.SECONDS:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        bucket.upload(noise(tmp_path, 4, 32 << 20), watch, 60)
    held.release(lambda: None)


@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_checkpoint_that_takes_minutes_arrives_at_the_first_try(store):
    store.link.bytes_per_second, start = 12.5 * MB, time.monotonic()  # 100 Mbit/s
    toy = Toy(width=10_000_000, eval_size=0, size=2)
    assert told(toy, store.url, StopAt(1), steps=2, batch_size=1) == ""
    size = store.fs.du(store.url)
    print(f"{size / MB:.0f} MB in {time.monotonic() - start:.0f} s; {store.link.sent / MB:.0f} MB were sent")
    assert store.checkpoints() == [1] and store.fs.du(f"{store.url}/checkpoints") > 60 * store.link.bytes_per_second
    assert store.link.sent < 1.02 * size and not store.unfinished_uploads()


def test_no_unfinished_upload_is_left_of_a_killed_job_or_an_outage(store):
    for key in ("run/checkpoints/step-1/left", "run/mine/left"):
        store.fs.call_s3("create_multipart_upload", Bucket=store.bucket, Key=key)

    def cut_in_the_middle():
        wait_for(lambda: any("rank" in key for key in store.unfinished_uploads()))
        store.link.mode = "down"
        time.sleep(1)
        store.link.mode, store.link.bytes_per_second = "up", None

    store.link.bytes_per_second = 10 * MB
    toy = Toy(width=200_000, eval_size=0)
    assert "Trying again" in told(toy, store.url, At(2, cut_in_the_middle), steps=2, save_every=1)
    assert store.checkpoints()[-1] == 2 and store.unfinished_uploads() == ["run/mine/left"]


def test_files_that_have_arrived_are_not_sent_again(store, tmp_path):
    bucket, files, arrived = Bucket(Url(store.url)), noise(tmp_path, 8, MB), set()

    def watch():
        if len(arrived) >= 4:
            raise BucketError("cut")

    store.link.bytes_per_second = 8 * MB
    with suppress(BucketError):
        bucket.upload(files, watch, 10, arrived=arrived)
    bucket.upload(files, lambda: None, 10, moved := Callback(), arrived)
    assert moved.value <= 4 * MB and bucket.sizes("checkpoints") == dict.fromkeys(files, MB)


def test_an_upload_counts_every_byte_once(either, tmp_path):
    Bucket(Url(either.url)).upload(noise(tmp_path, 2, 17 * MB), lambda: None, 10, moved := Callback())
    assert moved.value == 34 * MB


def test_a_store_that_is_silent_at_first_is_waited_for(store, monkeypatch):
    monkeypatch.setattr(Bucket._run, "__defaults__", (0.5, None))
    monkeypatch.setattr(Bucket._if_there, "__defaults__", (0.5,))
    store.link.mode = "silent"
    monkeypatch.setattr(client.logger, "filters", [lambda warning: setattr(store.link, "mode", "up") or True])
    assert "Trying again" in told(Toy(), store.url, steps=2)
    assert store.checkpoints() == [2]


def test_a_signal_during_a_slow_read_does_not_make_a_lease_look_free(store):
    def signalled():
        raise CutShort

    store.link.mode = "silent"
    with pytest.raises(CutShort):
        lease.read_lease(Bucket(Url(store.url)), {".lease-1"}, signalled)


def test_a_new_run_does_not_list_its_neighbours(store):
    store.fs.pipe({f"{store.bucket}/{number:0200d}": b"" for number in range(100)})
    assert Bucket(Url(store.url)).names() == set() and store.link.received < 5000


def test_any_store_s_412_is_a_race_that_was_lost(store):
    store.link.mode = "raced"
    assert Bucket(Url(store.url)).create(".lease-1", b"", lambda: None) is None


# Long histories


def with_history(store, monkeypatch, megabytes):
    """Pause a run at step 5, and put many lines before its own. Return them."""
    fit(Toy(), store.url, StopAt(5), **SETTINGS)
    line = json.dumps({"step": 0, "elapsed": 0.0, "train/loss": 1.0, "note": "x" * 900}).encode() + b"\n"
    earlier = line * int(megabytes * MB / len(line))
    store.fs.pipe(f"{store.url}/metrics.jsonl", earlier + store.fs.cat(f"{store.url}/metrics.jsonl"))
    new_machine(store, monkeypatch)
    store.link.sent = store.link.received = 0
    return earlier


def steps_after(earlier, data):
    assert data.startswith(earlier)
    return [json.loads(line)["step"] for line in data.removeprefix(earlier).splitlines()]


def test_a_job_moves_only_the_end_of_a_long_history(either, monkeypatch):
    earlier = with_history(either, monkeypatch, 8)
    assert fit(Toy(), either.url, save_every=2, **SETTINGS).result.status == "finished"
    assert either.link.sent + either.link.received < MB
    assert steps_after(earlier, either.fs.cat(f"{either.url}/metrics.jsonl")) == [2, 4, 5, 6, 8, 10, 12]
    assert not either.fs.exists(f"{either.url}/.metrics.recent")


def test_a_job_that_goes_back_drops_the_lines_of_lost_updates(either, monkeypatch):
    """They are more than a job fetches at first."""
    earlier, path = with_history(either, monkeypatch, 6), f"{either.url}/metrics.jsonl"
    either.fs.pipe(path, either.fs.cat(path) + earlier[:MB].replace(b'"step": 0', b'"step": 7'))
    fit(Toy(), either.url, **SETTINGS)
    assert steps_after(earlier, either.fs.cat(path)) == [2, 4, 5, 6, 8, 10, 12]


def test_the_lines_of_a_killed_job_reach_a_report_another_machine_and_a_copy(store, monkeypatch, tmp_path, capsys):
    earlier = with_history(store, monkeypatch, 0.5)
    monkeypatch.setattr("acctrain.bucket.uploads.Uploads.tidy_up", lambda *_: None)
    fit(Toy(), store.url, StopAt(9), **SETTINGS)
    assert steps_after(earlier, store.fs.cat(f"{store.url}/metrics.jsonl")) == [2, 4, 5]
    assert "eval/accuracy" in command(capsys, "status", store.url)
    command(capsys, "report", store.url, "--output", tmp_path / "report.html")
    fit(Toy(), copy := store.copy(), **SETTINGS)
    assert steps_after(earlier, (copy / "metrics.jsonl").read_bytes()) == [2, 4, 5, 6, 8, 9, 10, 12]


def test_a_job_that_logs_much_joins_its_lines_up_as_it_goes(store):
    class Wordy(At):
        def on_step(self, trainer, metrics):
            trainer.log({f"value {number:0100d}": 1 for number in range(1000)})
            super().on_step(trainer, metrics)

    def is_joined():
        path = f"{store.url}/metrics.jsonl"
        return store.fs.exists(path) and store.fs.size(path) > 300_000

    fit(Toy(), store.url, Wordy(7, lambda: wait_for(is_joined)), steps=8, save_every=5)
    assert [row["step"] for row in rows_of(store.copy())] == list(range(1, 9))


def test_a_kill_right_after_a_splice_loses_no_line(store, tmp_path, monkeypatch):
    def history(name):
        (folder := RunFolder(tmp_path / name)).path.mkdir()
        return folder, RemoteHistory(folder, 10)

    bucket, (folder, ours), (other, theirs) = Bucket(Url(store.url)), history("ours"), history("theirs")
    folder.metrics.write_text("".join(json.dumps({"step": step, "note": "x" * 90}) + "\n" for step in range(4001)))
    ours.send(bucket, lambda: None)
    monkeypatch.setattr(ours, "send", lambda *_: None)
    ours.settle(bucket, 4000, lambda: None, final=False)
    theirs.fetch_end(bucket, bucket.names(), lambda: None)
    theirs.fetch_all(bucket, lambda: None)
    assert bucket.size("metrics.jsonl") and other.metrics.read_bytes() == folder.metrics.read_bytes()


# Other stores


def test_a_run_in_gcs_resumes_on_a_new_machine(gcs, monkeypatch, tmp_path, capsys):
    toy, settings = Toy(dropout=0.2), SETTINGS | {"save_every": 4}
    fit(toy, gcs.url, StopAt(5), time_limit="1h", **settings)
    new_machine(gcs, monkeypatch)
    assert "paused" in command(capsys, "status", gcs.url)
    assert told(toy, gcs.url, **settings) == ""
    assert_identical(exported(gcs.copy()), weights_of(fit(toy, tmp_path / "unbroken", **settings).model))
    fit(toy, gcs.url, steps=2, resume=False)
    assert gcs.checkpoints() == [2] and gcs.fs.exists(f"{gcs.url}/previous-1/metrics.jsonl")


def test_gcs_keeps_a_second_job_out(gcs):
    bucket = Bucket(Url(gcs.url))
    for text in (b"first", b"second"):
        bucket.create("file", text, lambda: None)
    assert bucket.read("file") == b"first"
    (holder := lease.Lease(bucket)).acquire("", lambda: None)
    holder.keep(lambda names: None, lambda error: None)
    assert "Another job is already running" in told(Toy(), gcs.url, steps=2)
    holder.release(lambda: None)


@pytest.mark.parametrize(
    ("fault", "words"), [("up", "does not exist"), ("forbidden", "objects.list access"), ("anonymous", "Anonymous")]
)
def test_gcs_that_cannot_be_used_fails_in_one_line(gcs, fault, words, capsys, caplog):
    gcs.link.mode = fault
    output = command(capsys, "train", TOY, "--output-dir", "gs://missing/run", code=2)
    assert words in output and output.count("\n") == 1 and not caplog.records


@pytest.mark.parametrize("url", ["hf://buckets/me/run", "sftp://127.0.0.1/run", "http://127.0.0.1/run"])
def test_a_protocol_that_cannot_hold_a_run_is_refused_before_any_request(url, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(client, "protocol_of", None)
    assert "cannot hold a run safely" in command(capsys, "train", TOY, "--output-dir", url, code=2)
    assert not list(Path(tmp_path).iterdir())
