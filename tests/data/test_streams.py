"""Iterable datasets give the same result on any number of processes, and a resume continues them."""

import random
import re
import time
from dataclasses import dataclass

import pytest
import torch
from harness import assert_close, assert_identical, exported, on_ranks, result_of
from toys import StopAt, Toy, fit, plain_training, points, told

from acctrain import Data, UsageError

SETTINGS = {"epochs": 2, "batch_size": 4, "lr": 0.01, "schedule": "constant"}


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows, self.read = rows, 0

    def __iter__(self):
        for row in self.rows:
            self.read += 1
            yield row


class Seekable(Rows):
    position = 0

    def __iter__(self):
        while self.position < len(self.rows):
            self.position, self.read = self.position + 1, self.read + 1
            yield self.rows[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@dataclass
class Streamed(Toy):
    size: int = 13
    kind: type = Rows

    def build_data(self):
        self.stream = self.kind(points(self.size, self.data_seed))
        return Data(self.stream, eval=Rows(points(self.eval_size, 2)))


def streamed(folder):
    fit(Streamed(eval_size=1), folder / "tiny", **SETTINGS)
    fit(Streamed(), folder / "paused", StopAt(2), **SETTINGS)
    fit(Streamed(), folder / "paused", **SETTINGS)


def test_uneven_and_empty_shares_train_as_one_process_would(tmp_path):
    on_ranks(3, streamed, tmp_path)
    batches = [range(start, min(start + 4, 13)) for start in range(0, 13, 4)] * 2
    for name, count in (("tiny", 1), ("paused", 23)):
        assert_close(exported(tmp_path / name), plain_training(Toy(size=13), batches, lr=0.01))
        metrics = result_of(tmp_path / name)["metrics"]
        assert (metrics["eval/count"], metrics["eval/in_order"]) == (count, 1)


def hugging_face(rows, buffer=0):
    from datasets import Dataset

    table = Dataset.from_list([{"x": x.tolist(), "y": int(y), "index": index} for x, y, index in rows])
    stream = table.to_iterable_dataset(num_shards=2)
    return stream.shuffle(seed=0, buffer_size=buffer) if buffer else stream


@dataclass
class FromHub(Toy):
    buffer: int = 0

    def build_data(self):
        def collate(rows):
            return [torch.tensor([row[key] for row in rows]) for key in ("x", "y", "index")]

        return Data(hugging_face(points(13, 1), self.buffer), collate=collate)


@pytest.mark.parametrize("pause", [2, 4, 6])
@pytest.mark.parametrize("recipe", [Streamed(), Streamed(kind=Seekable), FromHub(), FromHub(buffer=5)])
def test_a_resume_continues_the_stream(tmp_path, recipe, pause):
    fit(recipe, tmp_path / "whole", **SETTINGS)
    fit(recipe, tmp_path / "broken", StopAt(pause), **SETTINGS)
    assert fit(recipe, tmp_path / "broken", **SETTINGS).step == 8
    assert_identical(exported(tmp_path / "broken"), exported(tmp_path / "whole"))


def test_a_stream_with_state_is_not_read_again(tmp_path):
    fit(recipe := Streamed(size=1000, kind=Seekable), tmp_path, StopAt(100), steps=101, batch_size=4)
    fit(recipe, tmp_path, steps=101, batch_size=4)
    assert recipe.stream.read == 8


class Upgraded(Seekable):
    def state_dict(self):
        return {"row": self.position}

    def load_state_dict(self, state):
        self.position = state["row"]


def test_a_stream_whose_state_has_another_layout_is_read_again_to_its_place(tmp_path, caplog):
    fit(Streamed(kind=Seekable), tmp_path / "whole", **SETTINGS)
    fit(Streamed(kind=Seekable), tmp_path / "broken", StopAt(2), **SETTINGS)
    fit(Streamed(kind=Upgraded), tmp_path / "broken", **SETTINGS)
    assert "raised KeyError('row') when it was put back in its saved state" in caplog.text
    assert_identical(exported(tmp_path / "broken"), exported(tmp_path / "whole"))


class Fingerprinted(Streamed):
    def build_data(self):
        rows = points(self.size, self.data_seed)
        return Data(self.kind(rows[::-1] if self.kind is Upgraded else rows), fingerprint="v1")


def test_another_layout_with_another_order_is_refused_in_spite_of_a_fingerprint_and_has_a_way_on(tmp_path, caplog):
    fit(Fingerprinted(kind=Seekable), tmp_path, StopAt(2), **SETTINGS)
    with pytest.raises(UsageError, match="that the run began with"):
        fit(Fingerprinted(kind=Upgraded), tmp_path, **SETTINGS)
    assert fit(Fingerprinted(kind=Upgraded), tmp_path, exact_resume=False, **SETTINGS).step == 6
    assert "so it starts a new epoch" in caplog.text


def test_a_generator_ends_the_run_when_it_runs_dry(tmp_path):
    for _ in range(2):
        result = fit(Streamed(kind=iter), tmp_path, steps=100, batch_size=4).result
        assert (result.status, result.step) == ("finished", 4)


def test_an_empty_or_changed_stream_is_refused(tmp_path):
    with pytest.raises(UsageError, match="empty"):
        fit(Streamed(size=0), tmp_path, **SETTINGS)
    fit(Streamed(), tmp_path, StopAt(2), **SETTINGS)
    with pytest.raises(UsageError, match="training data has changed"):
        fit(Streamed(data_seed=9), tmp_path, **SETTINGS)


class Slow(Rows):
    def __iter__(self):
        for row in super().__iter__():
            time.sleep(self.seconds)
            yield row


def slow(seconds, size=2000):
    return Streamed(size=size, kind=type("Slow", (Slow,), {"seconds": seconds}))


def test_a_stream_whose_place_eats_the_job_says_so_and_offers_a_way_on(tmp_path):
    settings = {"steps": 400, "batch_size": 4}
    fit(slow(0), tmp_path, StopAt(100), **settings)
    assert re.search(
        r"took .* longer in each job.*--exact-resume false",
        told(slow(0.004), tmp_path, StopAt(101), time_limit=5, **settings),
    )
    assert re.search(
        r"UsageError: Reading the stream.*batch 101.*--exact-resume false",
        told(slow(0.1), tmp_path, time_limit=6, **settings),
    )
    steps = [101] + [fit(slow(0.02), tmp_path, time_limit=2, exact_resume=False, **settings).step for _ in range(3)]
    assert steps == sorted(set(steps))


def test_a_stream_that_starts_over_needs_a_length(tmp_path):
    assert "Give steps or a time_budget" in told(Streamed(), tmp_path, exact_resume=False, **SETTINGS)
    sized = Streamed(kind=type("Sized", (Rows,), {"__len__": lambda self: len(self.rows)}))
    for stop in (1, 2, 3, 99):
        trainer = fit(sized, tmp_path, StopAt(stop), exact_resume=False, **SETTINGS)
    assert (trainer.result.status, trainer.step) == ("finished", 8)


class Noisy(Rows):
    def __iter__(self):
        for features, label, index in super().__iter__():
            yield features + self.noise(random.Random()), label, index


@pytest.mark.parametrize("noise", [lambda own: own.random(), lambda own: own.random() < 0.05])
def test_a_stream_with_augmentation_of_its_own_resumes_but_not_with_other_labels(tmp_path, noise):
    kind = type("Noisy", (Noisy,), {"noise": staticmethod(noise)})
    settings = {"steps": 30, "batch_size": 8}
    assert [told(Streamed(size=400, kind=kind), tmp_path, StopAt(step), **settings) for step in range(1, 7)] == [""] * 6
    assert "has changed" in told(Streamed(size=400, kind=lambda rows: kind(rows[::-1])), tmp_path, **settings)


def test_a_changed_stream_resumes_on_the_user_s_word(tmp_path):
    fit(Streamed(), tmp_path, StopAt(2), **SETTINGS)
    assert fit(Streamed(data_seed=9), tmp_path, check_data=False, **SETTINGS).step == 8
