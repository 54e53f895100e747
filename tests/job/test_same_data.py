"""Data that differs between ranks or jobs is named, augmentation is not, and looking leaves no mark."""

import random
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from harness import BIN, ROOT, assert_close, assert_identical, exported, on_ranks, run
from torch.utils.data import default_collate
from toys import Recorder, StopAt, Toy, batches_of, fit, plain_training, points, rank, told

from acctrain import Data, TrainConfig, Trainer, UsageError
from acctrain.data.order import shuffled
from acctrain.data.sample import differences, sample_examples


class Augmenting(list):
    """With a generator of its own."""

    def __init__(self, rows, chance, seed=None):
        super().__init__(rows)
        self.chance, self.generator = chance, random.Random(seed)

    def __getitem__(self, index):
        features, label, index = super().__getitem__(index)
        return -features if self.generator.random() < self.chance else features, label, index


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@dataclass
class Varying(Toy):
    """`what` depends on `variant`, as a set's order or an unseeded generator's draws depend on the process."""

    what: str = ""
    variant: int = 0
    chance: float = 0.0

    def build_data(self):
        rows, held_out, flip = points(64, 1), points(16, 2), self.variant % 2
        if self.what == "labels":
            rows = [(features, label ^ flip, index) for features, label, index in rows]
        if self.what == "split":
            random.Random(self.variant).shuffle(rows)
            rows, held_out = rows[:48], rows[48:]
        if self.what.endswith("eval"):
            held_out = points(16, 2 + self.variant)
        self.classes = ["spam", "ham"][:: -1 if flip and self.what == "attribute" else 1]

        def collate(examples):
            features, labels, indices = default_collate(examples)
            return features, labels ^ flip if self.what.endswith("collate") else labels, indices

        train = Stream(rows) if self.what == "streamed collate" else Augmenting(rows, self.chance)
        return Data(train, eval=Stream(held_out) if self.what == "streamed eval" else held_out, collate=collate)


BETWEEN_RANKS = {
    "labels": r"UsageError: The training data differs.*field 1 alone. Likely causes: labels.*sorted\(set",
    "split": "UsageError: The training data differs.*Likely causes: a split.*unseeded",
    "eval": "UsageError: The evaluation data differs",
    "streamed eval": "UsageError: The evaluation data differs",
    "collate": "UsageError: The training data differs.*collated batches.*Likely causes: labels",
    "streamed collate": "UsageError: The training data differs.*collated batches",
    "attribute": "The order of the recipe's classes differs between ranks 0 and 1",
}


def by_rank(folder):
    said = {what: told(Varying(what=what, variant=rank()), folder / what, steps=2) for what in BETWEEN_RANKS}
    said["augmented labels"] = told(Varying(what="labels", variant=rank(), chance=0.5), folder / "both", steps=2)
    said["trusted"] = told(Varying(what="split", variant=rank()), folder / "trusted", steps=2, check_data=False)
    return said | {chance: told(Varying(chance=chance), folder / str(chance), steps=2) for chance in (0, 0.01, 0.5)}


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    return on_ranks(2, by_rank, tmp_path_factory.mktemp("ranks"))[0]


@pytest.mark.parametrize("what", BETWEEN_RANKS)
def test_data_that_differs_between_ranks_is_named_with_its_likely_cause(said, what):
    assert re.match(BETWEEN_RANKS[what], said[what])


def test_augmentation_is_told_from_a_fixed_difference(said):
    assert [said[name] for name in (0, 0.01, 0.5, "trusted")] == [""] * 4
    assert "The training data differs" in said["augmented labels"]


SET_ORDER = """
import torch, acctrain

class Names(acctrain.Recipe):
    def build_data(self):
        names = list(set(f"class {number}" for number in range(20)))
        return acctrain.Data([(torch.eye(20)[n], names.index(f"class {n}")) for n in range(20)])
    def build_model(self):
        return torch.nn.Linear(20, 20)
    def loss(self, model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


def test_labels_in_the_order_of_a_real_set_are_refused_in_one_line(tmp_path):
    (tmp_path / "names.py").write_text(SET_ORDER)
    command = BIN / "acctrain", "train", "names.py", "--processes", 2
    done = run(*command, cwd=tmp_path, ok=False, env={"PYTHONHASHSEED": "random"})
    assert (done.returncode, done.stdout.count("sorted(set("), "Traceback" in done.stdout) == (2, 1, False)


@pytest.mark.parametrize("size", [1, 3, 40, 300])
@pytest.mark.parametrize("chance", [0.001, 0.03, 0.5])
def test_no_augmentation_passes_for_a_change(size, chance):
    rows = [(np.float32(index + 1), index % 2, index) for index in range(size)]
    samples = [sample_examples(Augmenting(rows, chance, seed), 60) for seed in range(30)]
    assert not any(map(differences, samples, samples[1:]))


@pytest.mark.parametrize(
    ("what", "pattern"),
    [
        ("labels", r"Refusal: The training data has changed.*sorted\(set.*--check-data false"),
        ("split", "Refusal: The training data has changed.*unseeded"),
        ("collate", "Refusal: The training data has changed.*collated batches"),
        ("attribute", "The order of the recipe's classes differs from the checkpoint's"),
    ],
)
def test_data_that_differs_between_jobs_is_named(tmp_path, what, pattern):
    recipe = Varying(what=what)
    fit(recipe, tmp_path, StopAt(2), steps=4)
    recipe.variant = 1
    assert re.search(pattern, told(recipe, tmp_path, steps=4))


def test_scoring_refuses_labels_that_are_numbered_otherwise_and_only_warns_of_other_rows(tmp_path, capsys):
    fit(Varying(what="labels"), tmp_path, steps=2)
    with pytest.raises(UsageError, match="in the field 1 alone"):
        Trainer(Varying(what="labels", variant=1), TrainConfig(output_dir=tmp_path)).evaluate()
    fit(Varying(what="split"), tmp_path / "split", steps=2)
    Trainer(Varying(what="split", variant=1), TrainConfig(output_dir=tmp_path / "split")).evaluate()
    assert "not what the checkpoint's weights were trained on" in capsys.readouterr().err


@pytest.mark.parametrize("chance", [0.002, 0.02])
def test_augmentation_that_seldom_fires_never_blocks_a_resume(tmp_path, chance):
    assert [told(Varying(chance=chance), tmp_path, StopAt(step), steps=20) for step in range(1, 13)] == [""] * 12


def test_augmentation_that_seldom_fires_does_not_block_a_released_checkpoint(tmp_path):
    from test_release import SETTINGS, Stored

    class Seldom(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            features, target = super().__getitem__(index)
            return features + (self.reads % 500 == 3), target

    class Changed(Stored):
        kind = staticmethod(lambda rows: rows[::-1])

        def build_data(self):
            return Data(self.kind((data := super().build_data()).train), eval=data.eval)

    folder = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "run")
    recipe = Changed()
    assert "training data has changed" in told(recipe, folder, **SETTINGS)
    recipe.kind = Seldom
    assert fit(recipe, folder, **SETTINGS).step == 12


@pytest.mark.parametrize("fingerprints", [(None, None), ("one", "other")])
def test_a_user_who_knows_better_resumes_and_need_say_so_only_once(tmp_path, fingerprints):
    def recipe(number):
        class Printed(Toy):
            def build_data(self):
                return Data(points(50, number), fingerprint=fingerprints[number])

        return Printed()

    fit(recipe(0), tmp_path, StopAt(2), steps=6)
    assert "--check-data false" in told(recipe(1), tmp_path, steps=6)
    assert fit(recipe(1), tmp_path, StopAt(4), steps=6, check_data=False).step == 4
    assert fit(recipe(1), tmp_path, steps=6).step == 6


class OnDisk:
    def __init__(self, path, eagerly):
        self.path, self.file = path, None
        if eagerly:
            self[0]

    def __len__(self):
        return 512

    def __getitem__(self, index):
        self.file = self.file or self.path.open("rb", buffering=0)
        self.file.seek(8 * index)
        threading.Event().wait(0.0002)  # another worker gets its turn
        found = int.from_bytes(self.file.read(8), "little")
        return torch.full((5,), found / 512), torch.tensor(found % 2), found


@pytest.mark.parametrize("eagerly", [False, True])
@pytest.mark.parametrize("workers", [{"loader_workers": 2}, {"hogwild": {"workers": 2}}])
def test_workers_read_the_right_rows_of_an_open_file(tmp_path, eagerly, workers):
    np.arange(512, dtype="<i8").tofile(path := tmp_path / "rows")

    class Filed(Toy):
        def build_data(self):
            return Data(OnDisk(path, eagerly), eval=OnDisk(path, eagerly))

        def loss(self, model, batch):
            return super().loss(model, batch) | {"sum": batch[2].double().mean()}

    result = fit(Filed(eval_size=512), tmp_path / "run", recorder := Recorder(), time_limit="1h", **workers).result
    expected = [np.mean(batch) for batch in batches_of(512, 32, 16)]
    assert [metrics["train/sum"] for metrics in recorder.steps] == pytest.approx(expected)
    assert result.metrics["eval/in_order"]


class Counting(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


@dataclass
class Collecting(Toy):
    def build_data(self):
        self.seen, self.summaries, self.collated = [], [], 0
        self.data = Data(Counting(points(50, 1)), eval=Counting(points(23, 2)), collate=self.collate, length=len)
        return self.data

    def collate(self, examples):
        self.collated += len(examples)
        return default_collate(examples)

    def loss(self, model, batch):
        self.seen += [] if model.training else batch[2].tolist()
        return super().loss(model, batch)

    def summarize(self, metrics):
        self.summaries.append(1 / len(self.seen))
        return {"seen": len(self.seen)}


def test_the_checks_and_the_evaluation_s_timing_leave_no_mark(tmp_path):
    result = fit(recipe := Collecting(), tmp_path, epochs=1, time_limit="1h").result
    assert (recipe.data.train.reads, recipe.data.eval.reads, recipe.collated, recipe.calls) == (50, 23, 73, 2)
    assert (result.metrics["eval/seen"], len(recipe.summaries)) == (23, 1)


def test_a_seeded_generator_of_the_dataset_s_own_gives_the_plain_loop_s_draws(tmp_path):
    class Own(Toy):
        def build_data(self):
            return Data(Augmenting(points(50, 1), 0.5, seed=0))

    fit(Own(), tmp_path, steps=4, lr=0.01, schedule="constant")
    assert_close(exported(tmp_path), plain_training(Own(), batches_of(50, 32, 4), lr=0.01))


def test_data_that_a_fork_cannot_read_still_trains_and_is_still_checked(tmp_path):
    class Threaded(list):
        def __getitem__(self, index):
            return pool.submit(super().__getitem__, index).result()

    class Pooled(Toy):
        def build_data(self):
            return Data(Threaded(points(50, self.data_seed)))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        fit(Pooled(), tmp_path / "pooled", steps=2)
        assert "has changed" in told(Pooled(data_seed=2), tmp_path / "pooled", steps=3)
    fit(Toy(), tmp_path / "plain", steps=2)
    assert_identical(exported(tmp_path / "pooled"), exported(tmp_path / "plain"))


def test_a_model_is_scored_and_exported_when_its_training_files_are_gone(tmp_path):
    np.arange(512, dtype="<i8").tofile(path := tmp_path / "rows")

    class Filed(Toy):
        def build_data(self):
            return Data(OnDisk(path, eagerly=False), eval=points(23, 2))

    result = fit(Filed(), tmp_path / "run", steps=2).result
    path.unlink()
    assert (
        Trainer(Filed(), TrainConfig(output_dir=tmp_path / "run")).evaluate()["eval/loss"]
        == result.metrics["eval/loss"]
    )


def test_a_correction_that_the_sample_misses_still_reaches_the_best_score(tmp_path, monkeypatch):
    monkeypatch.setattr("acctrain.job.same_data._EVAL_SECONDS", 0)
    sampled, settings = shuffled(0, 0, 23, 0, 8), {"steps": 9, "eval_every": 2, "best_metric": "min:eval/loss"}

    class Corrected(Toy):
        def build_data(self):
            return Data(points(50, 1), eval=[(x, y ^ (n not in sampled), n) for x, y, n in points(23, 2)])

    fit(Toy(), tmp_path, StopAt(5), **settings)
    for stop in (6, None):
        trainer = fit(Corrected(), tmp_path, StopAt(stop), **settings)
        assert trainer.result.metrics["eval/loss"] == trainer.evaluate()["eval/loss"]
