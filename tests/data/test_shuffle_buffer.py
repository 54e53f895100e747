"""A shuffled Hugging Face stream keeps its own order, and resumes without reading its epoch again."""

import copy
import json
import math
import random

import datasets
import pytest

from acctrain.checkpoint.upgrade import _feed
from acctrain.data.stream import Stream

ROWS, BATCH = 3000, 7


def generated(folder, touch):
    def rows(shards):
        for shard in shards:
            yield from ({"n": n} for n in range(shard, ROWS, 3))

    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1, 2]}).map(touch)


def tabled(folder, touch):
    rows = [{"n": n, "ids": [n] * (n % 3), "nested": {"text": str(n)}} for n in range(ROWS)]
    return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=4)


def filed(folder, touch):
    for shard in range(2):
        (folder / f"{shard}.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in range(shard, ROWS, 2)))
    return datasets.load_dataset("json", data_files=str(folder / "*.jsonl"), streaming=True, split="train")


PIPELINES = {
    "shuffled": lambda stream, size: stream.shuffle(seed=1, buffer_size=size),
    "then mapped": lambda stream, size: stream.shuffle(seed=1, buffer_size=size).map(dict, batched=True, batch_size=10),
    "filtered": lambda stream, size: stream.filter(lambda row: row["n"] % 5).shuffle(seed=2, buffer_size=size),
    "twice": lambda stream, size: stream.shuffle(seed=1, buffer_size=size).shuffle(seed=2, buffer_size=9),
    "formatted": lambda stream, size: stream.shuffle(seed=1, buffer_size=size).with_format("numpy"),
}


@pytest.mark.parametrize("source", [generated, tabled, filed])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_the_order_is_the_library_s_and_any_place_is_found_without_a_replay(tmp_path, monkeypatch, source, pipeline):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    draw = random.Random(f"{source.__name__} {pipeline}")
    size = draw.choice([5, 40, 333, 5000])

    def dataset():
        return PIPELINES[pipeline](source(tmp_path, dict), size)

    def numbers(stream):
        return [int(row["n"]) for row in stream.place.batch]

    (stream := Stream(dataset(), BATCH, 0)).start()
    batches, states = [], []
    while stream.place.epoch < 2:
        batches.append(numbers(stream))
        states.append(copy.deepcopy(stream.state_dict()))
        stream.advance()
    plain, expected = dataset(), []
    for epoch in range(2):
        plain.set_epoch(epoch)
        expected += [int(row["n"]) for row in plain]
    assert [number for batch in batches for number in batch] == expected

    monkeypatch.delattr(Stream, "_replay")
    for place in [len(batches) // 2 - 1, *draw.sample([at for at, state in enumerate(states) if state["position"]], 3)]:
        resumed = Stream(dataset(), BATCH, 0)
        assert resumed.seek(states[place], exact=True, seconds=math.inf)
        for batch in batches[place : place + 60]:
            assert numbers(resumed) == batch
            state = resumed.state_dict()
            resumed.advance()
        if state["position"]:  # and again, from a resumed stream's state
            assert Stream(dataset(), BATCH, 0).seek(state, exact=True, seconds=math.inf)


def test_a_resume_reads_a_few_buffers_and_leaves_the_dataset_as_it_was(tmp_path):
    read = []
    dataset = generated(tmp_path, lambda row: read.append(row) or row).shuffle(seed=0, buffer_size=20)
    before = next(iter(dataset))
    (stream := Stream(dataset, BATCH, 0)).start()
    for _ in range(400):
        stream.advance()
    read.clear()
    assert Stream(dataset, BATCH, 0).seek(stream.state_dict(), exact=True, seconds=math.inf)
    assert len(read) < 200
    assert next(iter(dataset)) == before


def test_a_place_that_holds_the_library_s_own_state_is_still_found(tmp_path):
    def dataset():
        return tabled(tmp_path, None).shuffle(seed=0, buffer_size=20)

    (stream := Stream(dataset(), BATCH, 0)).start()
    for _ in range(9):
        stream.advance()
    state = stream.state_dict()
    released = {name: state[name] for name in ("epoch", "position", "next")} | {"bookmark": dataset().state_dict()}
    assert Stream(dataset(), BATCH, 0).seek(_feed(released), exact=True, seconds=math.inf)
