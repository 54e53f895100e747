"""The cache: written once and whole, a block at a time and over several jobs, and kept within its size."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from tiny_models import write_csv
from toys import fit

from acctrain import UsageError
from acctrain.cli import main
from acctrain.files import write_table
from acctrain.files.prepared import encoding
from acctrain.files.prepared.cache import cached_records
from acctrain.files.prepared.records import Notes, Record, as_batch, write_records
from acctrain.hf.labelled import encode_labelled
from acctrain.monitor import console
from acctrain.recipes import TextClassification

ROWS = [("text", "label"), *((f"text {number}", "" if number % 700 == 5 else number % 3) for number in range(6000))]


def writing(ids, calls=None):
    def write(path):
        (calls if calls is not None else []).append(path)
        write_records(path, [as_batch([Record(ids, [1] * len(ids), 7)], [0])], Notes())

    return write


def all_ids(recipe):
    train = recipe.build_data().train
    return [train[index].ids.tolist() for index in range(len(train))]


@pytest.fixture
def make(encoder, tmp_path):
    source = write_csv(tmp_path / "a.csv", ROWS)
    return lambda: TextClassification(model=encoder, train=source)


@pytest.fixture
def on_each_block(monkeypatch):
    """Have a function called with the first text of each block that is encoded, in whichever process."""

    def install(function):
        def encode(rows, notes, **options):
            function(rows[0].values[0])
            return encode_labelled(rows, notes, **options)

        monkeypatch.setattr("acctrain.hf.text_model.encode_labelled", encode)

    monkeypatch.setattr(encoding, "usable_cores", lambda: 1)
    return install


def test_the_cache_is_written_once_and_whole(cache):
    def failing():
        yield as_batch([Record([1], [0], 7)], [0])
        raise UsageError("bad row")

    with pytest.raises(UsageError, match="bad row"):
        cached_records("key", lambda path: write_records(path, failing(), Notes()))
    assert not list(cache.glob("*.tmp"))
    write = writing([1, 2], calls := [])
    with ThreadPoolExecutor(4) as pool:
        files = list(pool.map(lambda _: cached_records("key", write), range(4)))
    assert ([file[0][0].tolist() for file in files], len(calls)) == ([[1, 2]] * 4, 1)
    path = files[0].path
    del files
    path.write_bytes(path.read_bytes()[:-9])
    assert (cached_records("key", write)[0][0].tolist(), len(calls)) == ([1, 2], 2)


def test_the_cache_drops_what_was_used_longest_ago_and_never_what_is_in_use(cache, monkeypatch):
    def tokens(key):
        time.sleep(0.02)  # a file's time is no finer
        return cached_records(key, writing([1] * 20_000))

    monkeypatch.setenv("ACCTRAIN_CACHE_LIMIT", "350KB")
    in_use, paths = tokens("in use"), {key: tokens(key).path for key in ("again", "old")}
    (draft := cache / "killed.tmp").touch()
    os.utime(draft, (0, 0))
    tokens("again")
    assert {*cache.glob("*.arrow"), *cache.glob("*.tmp")} ^ {in_use.path, paths["again"]} == {paths["old"], draft}
    new = tokens("new")
    assert {*cache.glob("*.arrow"), *cache.glob("*.tmp")} == {in_use.path, paths["again"], new.path}
    monkeypatch.setenv("ACCTRAIN_CACHE_LIMIT", "lots")
    with pytest.raises(UsageError, match="ACCTRAIN_CACHE_LIMIT"):
        tokens("new")


def test_what_killed_jobs_leave_counts_towards_the_limit(cache, monkeypatch):
    monkeypatch.setenv("ACCTRAIN_CACHE_LIMIT", "250KB")
    cache.mkdir(parents=True)
    for name in ("one.1a2b.tmp", "two.0-1a2b.part", "three.0-1a2b.part"):
        (cache / name).write_bytes(bytes(100_000))
        time.sleep(0.02)
    kept = cached_records("new", writing([1] * 20_000))
    assert {path.name for path in cache.iterdir() if path.suffix != ".lock"} == {kept.path.name, "three.0-1a2b.part"}


def test_each_job_gets_further_and_the_last_has_what_one_job_makes(make, on_each_block, cache, tmp_path, monkeypatch):
    encoded = []

    def slowly(first):
        if len(encoded) == limit:
            time.sleep(60)
        encoded.append(first)

    on_each_block(slowly)
    for limit in (2, 4):
        result = fit(make(), tmp_path / "run", steps=1, time_limit="4s").result
        assert (result.status, result.stop_reason, len(encoded)) == ("paused", "time_limit", limit)
    limit = None
    resumed = all_ids(recipe := make())
    assert encoded == [f"text {number}" for number in range(0, 6000, 1024)]
    assert (recipe.describe()["dropped"], [*cache.glob("*.part")]) == (9, [])
    monkeypatch.setenv("HF_HOME", str(tmp_path / "other"))
    assert resumed == all_ids(make())


@pytest.mark.parametrize(
    ("name", "helper_dies"), [("a.csv", True), ("a.csv", False), ("a.xlsx", False), ("a.parquet", False)]
)
def test_all_cores_share_the_blocks(encoder, on_each_block, tmp_path, monkeypatch, capsys, name, helper_dies):
    write_table(tmp_path / name, ROWS[0], [(text, str(label)) for text, label in ROWS[1:]])
    make = partial(TextClassification, model=encoder, train=name)
    alone, main_pid = all_ids(make()), os.getpid()

    def note(first):
        (tmp_path / f"{os.getpid()}-{first}.block").touch()
        if helper_dies and os.getpid() != main_pid:
            os.kill(os.getpid(), signal.SIGKILL)

    on_each_block(note)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "other"))
    monkeypatch.setattr(encoding, "usable_cores", lambda: 3)
    monkeypatch.setattr(encoding, "_SECONDS_ALONE", 0)
    monkeypatch.setattr(encoding, "_PATIENCE", 0.5 if helper_dies else 30)
    monkeypatch.setattr(console, "monotonic", iter(np.arange(0, 1e4, 10)).__next__)
    assert all_ids(make()) == alone
    workers = [path.name.partition("-")[0] for path in tmp_path.glob("*.block")]
    assert (len({*workers}), len(workers)) == (3, 8 if helper_dies else 6)
    assert f"{name}: 1,024 of 6,000 rows" in capsys.readouterr().err


def test_a_job_without_a_step_only_pauses_if_it_has_prepared_data(make, tmp_path, monkeypatch):
    monkeypatch.setattr(TextClassification, "loss", lambda *_: time.sleep(60))
    settings = {"time_limit": "5s", "eval_at_start": False}
    assert fit(make(), tmp_path / "run", **settings).result.status == "paused"
    with pytest.raises(UsageError, match="too short for a single step"):
        fit(make(), tmp_path / "run", **settings)


@pytest.mark.parametrize("is_killed", [False, True])
def test_rows_that_are_appended_meanwhile_never_reach_a_later_run(
    make, on_each_block, tmp_path, monkeypatch, is_killed
):
    content = (tmp_path / "a.csv").read_bytes()
    on_each_block(lambda _: (tmp_path / "a.csv").write_bytes(content + b"late,9\r\n"))
    with monkeypatch.context() as patch, pytest.raises((UsageError, KeyboardInterrupt)) as error:
        if is_killed:
            patch.setattr(encoding.Table, "check_unchanged", Mock(side_effect=KeyboardInterrupt))
        make().build_data()
    assert is_killed or "a.csv changed while it was read" in str(error.value)
    (tmp_path / "a.csv").write_bytes(content)
    on_each_block(lambda _: None)
    (recipe := make()).build_data()
    assert [*recipe.describe()["labels"]] == ["0", "1", "2"]


def test_data_in_a_bucket_is_copied_once_and_again_when_it_changes(encoder, store, tmp_path, cache, capsys):
    def check(name):
        (recipe := TextClassification(model=encoder, train=f"{bucket}/{name}")).build_data()
        return recipe.describe()["rows"]

    bucket = store.url.removesuffix("/run")
    for name, size in {"train.csv": 30, "dev.csv": 4, "test.csv": 5}.items():
        store.fs.put_file(write_csv(tmp_path / "a.csv", ROWS[: size + 1]), f"{bucket}/data/{name}")
    assert [*map(check, ("data/train.csv", "data", "data/", "data/t*.csv"))] == [30, 34, 34, 35]
    copies = {path: path.stat().st_mtime_ns for path in cache.rglob("*.csv")}
    assert (check("data"), {path: path.stat().st_mtime_ns for path in cache.rglob("*.csv")}) == (34, copies)
    store.fs.put_file(write_csv(tmp_path / "a.csv", ROWS[:41]), f"{bucket}/data/train.csv")
    assert check("data/train.csv") == 40
    with pytest.raises(UsageError, match=r"There is no file or folder s3://.*/data/tra"):
        check("data/tra")

    run = str(tmp_path / "run")
    fields = ["--recipe.model", encoder, "--recipe.train", f"{bucket}/data"]
    assert main(["train", "text-classification", *fields, "--steps", "1", "--output-dir", run]) == 0
    assert main(["evaluate", run, f"{bucket}/data"]) == 0
    capsys.readouterr()
    assert main(["predict", run, f"{bucket}/data/test.csv"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 6
