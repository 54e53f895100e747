"""FSDP2, for real on CPUs: it must be indistinguishable from replicas."""

from dataclasses import dataclass

import pytest
from harness import assert_close, assert_identical, exported, on_ranks, result_of
from torch import nn
from toys import StopAt, Toy, fit

SETTINGS = {"epochs": 3, "batch_size": 7, "micro_batch_size": 3, "lr": 0.02, "ema_decay": 0.8, "weight_decay": 0.1}
SETTINGS |= {"eval_every": 4, "best_metric": "min:eval/loss", "save_every": 5}


@dataclass
class Deep(Toy):
    size: int = 29  # the last batch has one example

    def build_model(self):
        model = nn.Sequential(
            nn.Linear(5, 7), nn.Linear(7, 7), nn.Dropout(0.2), nn.Linear(7, 7), nn.Linear(7, 1), nn.Linear(1, 2)
        )
        model[3].weight = model[1].weight
        return model


def sharded(folder):
    whole = fit(Deep(), folder / "sharded", **SETTINGS)
    fit(Deep(), folder / "paused", StopAt(6), **SETTINGS)
    fit(Deep(), folder / "paused", **SETTINGS)
    fit(Deep(), folder / "there and back", StopAt(9), **SETTINGS)
    fit(Deep(eval_size=1), folder / "one example", **SETTINGS)
    return whole.model[0].weight.to_local().shape


def test_sharding_changes_nothing_but_the_memory(tmp_path):
    fit(Deep(), tmp_path / "plain", **SETTINGS)
    fit(Deep(), tmp_path / "there and back", StopAt(3), **SETTINGS)
    assert on_ranks(2, sharded, tmp_path, how="fsdp") == [(4, 5), (3, 5)]
    fit(Deep(), tmp_path / "there and back", **SETTINGS)

    assert_identical(exported(tmp_path / "paused"), exported(tmp_path / "sharded"))
    for name in ("sharded", "there and back"):
        assert_close(exported(tmp_path / name), exported(tmp_path / "plain"))
        assert result_of(tmp_path / name)["metrics"] == pytest.approx(
            result_of(tmp_path / "plain")["metrics"], rel=1e-4
        )
    assert result_of(tmp_path / "one example")["metrics"]["eval/count"] == 1
