"""The learning rate over a run."""

from hypothesis import given
from hypothesis import strategies as st

from acctrain.update.schedule import rate_factor


@given(st.sampled_from(["linear", "cosine", "constant", "wsd"]), st.floats(0, 0.9), st.integers(1, 200))
def test_rates_rise_then_fall_and_no_update_is_wasted(schedule, warmup, steps):
    factors = [rate_factor(schedule, warmup, step / steps, (step + 1) / steps) for step in range(steps)]
    peak = factors.index(max(factors))
    assert all(0 < factor <= 1 for factor in factors)
    assert factors == sorted(factors[:peak]) + sorted(factors[peak:], reverse=True)
