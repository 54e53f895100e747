"""The answers in docs/questions.md that no other test backs."""

import time

import pytest
import torch
from harness import assert_identical, exported, on_ranks, result_of
from toys import Toy, fit, rank

from acctrain import Callback


class MainAlone(Callback):
    def on_step(self, trainer, metrics):
        if trainer.accelerator.is_main_process:
            model = trainer.model.eval()
            kept = {name: value.clone() for name, value in model.state_dict().items()}
            model.load_state_dict({name: torch.ones_like(value) for name, value in kept.items()})
            model(torch.ones(3, 5))
            torch.save(model.state_dict(), self.path)
            model.load_state_dict(kept)
            model.train()


class Cached(Toy):
    def build_data(self):
        if rank() == 0:
            time.sleep(0.5)
            self.cache.touch()
        assert self.cache.exists()
        return super().build_data()


def alone(folder):
    MainAlone.path, Cached.cache = folder / "swapped.pt", folder / "cache"
    fit(Toy(batch_norm=True), folder / "meddled", MainAlone(), steps=5)
    trainer = fit(Cached(batch_norm=True), folder / "plain", steps=5)
    trainer.save_model(folder / "saved/model")
    return exported(folder / "plain"), exported(folder / "saved")


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("questions")
    return folder, on_ranks(2, alone, folder)[1]


def test_the_main_process_may_evaluate_swap_and_save_alone(ran):
    assert_identical(exported(ran[0] / "meddled"), exported(ran[0] / "plain"))
    assert (ran[0] / "swapped.pt").exists()


def test_what_the_main_process_wrote_is_there_for_the_others(ran):
    assert_identical(*ran[1])


class EvaluatesAlone(Callback):
    def on_step(self, trainer, metrics):
        if rank() == 0:
            trainer.evaluate()


def test_a_rank_that_calls_evaluate_alone_is_named(tmp_path):
    on_ranks(2, lambda: fit(Toy(), tmp_path, EvaluatesAlone(), steps=5, hang_timeout=2), ok=False)
    assert (result_of(tmp_path)["stop_reason"], result_of(tmp_path)["rank"]) == ("hang", 0)
