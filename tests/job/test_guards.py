"""What would give a wrong model is refused with the line that mends it, and what is harmless is not."""

from dataclasses import asdict, dataclass

import pytest
import torch
import yaml
from harness import on_ranks, result_of
from test_same_data import Stream
from torch import nn
from torch.nn import functional as F
from toys import StopAt, Toy, fit, points, rank, sleep_for_ever, told

from acctrain import Callback, Data, TrainConfig, Trainer, UsageError, progress
from acctrain.readers import children_read
from acctrain.shards import checksum, joint_checksum


@dataclass
class Spoilt(Toy):
    """Some of its rows give NaN."""

    bad: tuple = ()

    def build_data(self):
        rows = points(600, 1)
        return Data([(x * torch.nan if index in self.bad else x, label, index) for x, label, index in rows])


def test_a_run_that_skips_many_updates_fails_early_and_names_a_bad_row(tmp_path):
    recipe = Spoilt(bad=tuple(range(7, 600, 60)))
    said = told(recipe, tmp_path, epochs=5)
    assert (result := result_of(tmp_path))["stop_reason"] == "non_finite"
    assert result["step"] < 40
    named = said.partition("not finite for the training example")[2].partition(".")[0]
    assert named and all(int(word) in recipe.bad for word in named.replace(",", "").split() if word.isdigit())
    assert fit(recipe, tmp_path, epochs=5, max_skipped_updates=1).result.metrics["train/skipped"] > 30


def test_a_rare_skip_is_accepted(tmp_path):
    assert fit(Spoilt(bad=(7,)), tmp_path, epochs=3, batch_size=16).result.metrics["train/skipped"] == 3


class Named(Toy):
    """Its loss numbers the labels by a list or a dict, whose order is `flipped` or not."""

    def __init__(self, form, flipped):
        super().__init__()
        names = ["ham", "spam"][:: -1 if flipped else 1]
        self.unused = list(names) if form == "unused" else ["a", "b"]
        self.classes = {"list": names, "tuple": tuple(names), "unused": ["ham", "spam"]}.get(form)
        self.numbers = {name: number for number, name in enumerate(names)} if form == "dict" else None

    def loss(self, model, batch):
        names = [("ham", "spam")[label] for label in batch[1]]
        labels = [self.numbers[name] if self.numbers else self.classes.index(name) for name in names]
        return F.cross_entropy(model(batch[0]), torch.tensor(labels))

    def summarize(self, metrics):
        return {}


@pytest.mark.parametrize("form", ["list", "tuple", "dict"])
def test_labels_in_another_order_are_refused_on_a_resume_and_in_scoring(tmp_path, form):
    fit(Named(form, False), tmp_path, StopAt(2), steps=4)
    said = told(Named(form, True), tmp_path, steps=4)
    assert said.startswith("Refusal: The order of the recipe's")
    assert "sorted(set(...))" in said
    with pytest.raises(UsageError, match="The order of"):
        Trainer(Named(form, True), TrainConfig(output_dir=tmp_path)).evaluate()
    assert fit(Named(form, False), tmp_path, steps=4).step == 4


def test_an_order_that_the_loss_does_not_use_is_accepted(tmp_path):
    fit(Named("unused", False), tmp_path, StopAt(2), steps=4)
    assert fit(recipe := Named("unused", True), tmp_path, steps=4).step == 4
    assert recipe.unused == ["spam", "ham"]


class Curriculum(Toy):
    """Its collate function follows its own state or the run's progress, and its loss weighs by running counts."""

    def __init__(self):
        super().__init__()
        self.seen = {"ham": 7, "spam": 3}

    def build_data(self):
        return Data(points(50, 1), collate=self.collate)

    def collate(self, rows):
        features, labels, indices = torch.utils.data.default_collate(rows)
        return features * self.difficulty(), labels, indices

    def difficulty(self):
        return 1 + progress().fraction

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) * self.seen["ham"] / self.seen["spam"]


class Counting(Curriculum):
    def difficulty(self):
        return self.seen["spam"]

    def loss(self, model, batch):
        self.seen["spam"] += 5
        return super().loss(model, batch)

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state


@pytest.mark.parametrize("kind", [Curriculum, Counting])
def test_batches_and_counts_that_change_as_a_run_goes_on_do_not_stop_its_resume(tmp_path, kind):
    fit(kind(), tmp_path, StopAt(2), steps=4)
    assert fit(kind(), tmp_path).step == 4


def test_a_password_in_a_fingerprint_is_not_recorded(tmp_path):
    class Remote(Toy):
        def build_data(self):
            return Data(points(50, 1), fingerprint=f"postgres://reader:{self.password}@db/rows")

    for Remote.password, stop in (("first-pw", 2), ("second-pw", None)):
        assert fit(Remote(), tmp_path, StopAt(stop), steps=4).step == (stop or 4)
    assert not any(b"-pw" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(5))

    def forward(self, features):
        if self.training:
            self.centre.lerp_(features.mean(0), 0.1)
        return features - self.centre


@dataclass
class Buffered(Toy):
    learns: bool = True

    def build_model(self):
        first = Centring() if self.learns else nn.utils.spectral_norm(nn.Linear(5, 5))
        return nn.Sequential(first, nn.BatchNorm1d(5), nn.Linear(5, 2))


def on_two(folder):
    return {
        "learns": told(Buffered(), folder / "learns", steps=3, batch_size=12, micro_batch_size=4),
        "accepted": told(Buffered(), folder / "accepted", steps=3, check_splitting=False),
        "uneven passes": told(Buffered(learns=False), folder / "norm", steps=3, batch_size=12, micro_batch_size=4),
        "labels": told(Named("list", bool(rank())), folder / "labels", steps=3),
    }


def test_two_processes_refuse_a_buffer_that_learns_from_one_s_share_and_labels_in_two_orders(tmp_path):
    for said in on_ranks(2, on_two, tmp_path):
        assert said["learns"].startswith("UsageError: The forward pass leaves the buffer 0.centre different")
        assert "--check-splitting false" in said["learns"]
        assert said["accepted"] == said["uneven passes"] == ""
        assert said["labels"].startswith("Refusal: The order of the recipe's classes differs between ranks 0 and 1")


def test_a_callback_that_could_not_take_its_state_back_is_refused(tmp_path):
    class Forgetful(Callback):
        def state_dict(self):
            return {"seen": 1}

    assert "UsageError: The callback Forgetful has a state_dict but no" in told(Toy(), tmp_path, Forgetful())


@pytest.mark.parametrize("shape", [(2, 2), (7, 6), (64, 64), (300, 1021), (5, 2042)])
def test_a_checksum_changes_with_the_order_of_rows_and_of_tensors(shape):
    table, other = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    assert len({checksum(one) for one in (table, table.clone(), table.flip(0), table.roll(1, 1))}) == 3
    one, two = checksum(table), checksum(other)
    assert joint_checksum({"a": one, "b": two}) != joint_checksum({"a": two, "b": one})


def test_a_default_config_can_be_written_as_yaml():
    assert TrainConfig(**yaml.safe_load(yaml.safe_dump(asdict(TrainConfig())))) == TrainConfig()


def test_a_method_that_only_has_tie_within_a_word_counts_as_a_forward_pass():
    class Reading(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Linear(2, 2)

        def forward_probabilities(self, values):
            return values @ self.table.weight

    assert children_read(module := Reading()) == [module.table]


@dataclass
class Fingerprinted(Toy):
    step: int = 1

    def build_data(self):
        return Data(Stream(points(50, 1)[:: self.step]), fingerprint="v1")


def test_a_fingerprint_does_not_vouch_for_the_order_of_a_replayed_stream(tmp_path):
    fit(Fingerprinted(), tmp_path, StopAt(2), steps=4, batch_size=8)
    assert "The stream has another batch at its place" in told(Fingerprinted(step=-1), tmp_path)
    assert fit(Fingerprinted(), tmp_path).step == 4


def test_a_slow_download_of_init_from_ends_at_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr("acctrain.job.initial.view_folder", lambda *_, **__: sleep_for_ever())
    assert "too short" in told(Toy(), tmp_path / "run", init_from="s3://bucket/first", time_limit=1)
