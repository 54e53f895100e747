"""Seeded property tests of the order of examples, and of cutting batches."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from acctrain.data.cutting import assign, cost, cut_by_length, cut_evenly
from acctrain.data.order import shuffled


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


@given(st.lists(st.integers(1, 100), min_size=1, max_size=30), st.integers(1, 6))
def test_no_process_waits_for_more_than_one_micro_batch(costs, processes):
    assigned = assign(costs, processes)
    loads = [sum(costs[number] for number in own) for own in assigned]
    assert sorted(number for own in assigned for number in own) == list(range(len(costs)))
    assert assigned[0]
    assert max(loads) - min(loads) <= max(costs)
