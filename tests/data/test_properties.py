"""Seeded property tests of the pure parts."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acctrain import TrainConfig, UsageError
from acctrain.config.units import parse_duration
from acctrain.data.cutting import assign, cost, cut_by_length, cut_evenly
from acctrain.data.order import shuffled
from acctrain.update.schedule import rate_factor

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@seeded
@given(st.integers(0, 2**40), st.integers(0, 9), st.integers(1, 20_000), st.integers(50, 9000))
def test_an_epoch_is_a_permutation_however_it_is_cut(seed, epoch, size, batch):
    order = [
        index
        for start in range(0, size, batch)
        for index in shuffled(seed, epoch, size, start, min(start + batch, size))
    ]
    assert order == shuffled(seed, epoch, size, 0, size)
    assert sorted(order) == list(range(size))


def test_each_example_is_as_likely_as_any_to_come_first():
    counts = Counter(shuffled(0, epoch, 10, 0, 1)[0] for epoch in range(1000))
    assert sum((counts[index] - 100) ** 2 / 100 for index in range(10)) < 27.9  # chi-squared at 0.1%


@seeded
@given(
    st.lists(st.integers(1, 600), min_size=1, max_size=70),
    st.integers(1, 5),
    st.none() | st.integers(1, 9),
    st.none() | st.integers(50, 2000),
    st.booleans(),
)
def test_cuts_keep_each_example_once_and_both_caps(lengths, processes, cap, max_tokens, packed):
    pieces = cut_by_length(lengths, processes, cap, max_tokens, packed)
    assert all(len(piece) == 1 or cost(piece, lengths, packed) <= (max_tokens or 10**9) for piece in pieces)
    for cut in (pieces, cut_evenly(len(lengths), processes, cap)):
        assert sorted(place for piece in cut for place in piece) == list(range(len(lengths)))
        assert all(0 < len(piece) <= (cap or 70) for piece in cut)
    if cap:
        assert pieces == cut_by_length(lengths, processes + 1, cap, max_tokens, packed)


@seeded
@given(st.lists(st.integers(1, 100), min_size=1, max_size=30), st.integers(1, 6))
def test_no_process_waits_for_more_than_one_micro_batch(costs, processes):
    assigned = assign(costs, processes)
    loads = [sum(costs[number] for number in own) for own in assigned]
    assert sorted(number for own in assigned for number in own) == list(range(len(costs)))
    assert assigned[0]
    assert max(loads) - min(loads) <= max(costs)


@seeded
@given(st.sampled_from(["linear", "cosine", "constant", "wsd"]), st.floats(0, 0.9), st.integers(1, 200))
def test_rates_rise_then_fall_and_no_update_is_wasted(schedule, warmup, steps):
    factors = [rate_factor(schedule, warmup, step / steps, (step + 1) / steps) for step in range(steps)]
    peak = factors.index(max(factors))
    assert all(0 < factor <= 1 for factor in factors)
    assert factors == sorted(factors[:peak]) + sorted(factors[peak:], reverse=True)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("20m", 1200),
        ("1h30m", 5400),
        ("1H 30 min", 5400),
        ("02:00:00", 7200),
        ("1-12:00:00", 129600),
        ("5:30", 330),
        ("1.5h", 5400),
        (45, 45),
        ("45", 45),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(TrainConfig(time_limit=text).time_limit) == seconds


@pytest.mark.parametrize("text", ["", "soon", "-5m", "0", "1h30", "5ms", "1:99:00", "nan", "inf", True])
def test_bad_durations(text):
    with pytest.raises(UsageError, match="time_limit"):
        TrainConfig(time_limit=text)
