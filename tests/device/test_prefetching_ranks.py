"""Prefetching on several ranks, as CPU processes that are made to prefetch."""

import pytest
from harness import assert_identical, exported, on_ranks
from test_stand_in import SETTINGS, Augmented
from toys import fit, prefetching

WAYS = {"indexed": {}, "stream": {}, "workers": {"loader_workers": 1}, "skipping": {"max_skipped_examples": 1}}


def train_each(folder):
    orders = {}
    for prefetches in (False, True):
        with prefetching(prefetches):
            for way, settings in WAYS.items():
                recipe = Augmented(streams=way == "stream", trouble="raise" * (way == "skipping"), dropout=0.2)
                fit(recipe, folder / f"{way}-{prefetches}", **SETTINGS | settings)
                orders[way, prefetches] = [what for what, _ in recipe.events]
    return orders


@pytest.mark.long
@pytest.mark.parametrize("how", ["torchrun", "fsdp"])
def test_prefetching_changes_no_bit(tmp_path, how):
    orders = on_ranks(2, train_each, tmp_path, how=how)[0]
    for way in WAYS:
        assert_identical(exported(tmp_path / f"{way}-True"), exported(tmp_path / f"{way}-False"))
        assert way == "workers" or orders[way, True] != orders[way, False]
