"""The choice of legs, against simulated trials."""

import math

from hypothesis import given
from hypothesis import strategies as st

from acctrain.folder.sweep import Score, Sweep, Trial
from acctrain.monitor.sweep import verdict
from acctrain.sweep.candidates import parse_candidates
from acctrain.sweep.halving import SEARCH_SHARE, next_leg


def simulate(qualities, budget, pace, overhead, length=math.inf, failing=(), larger=None):
    trials = [Trial(number=number, settings={"lr": number}) for number in range(1, len(qualities) + 1)]
    sweep = Sweep(recipe={}, tried=[], metric="max:q", time_budget=budget, trials=trials, larger_models=larger or {})
    while leg := next_leg(sweep):
        trial = sweep.trial(leg.trial)
        if leg.trial in failing:
            trial.failure = "diverged"
            continue
        own_pace = pace * sweep.larger_models.get(trial.settings.get("recipe.model"), 1)
        step = first = trial.step
        seconds = overhead
        while not leg.is_over(step, step * own_pace, length) and not trial.finish_reason:
            step += 1
            seconds = overhead + (step - first) * own_pace
            if step >= length or trial.elapsed + seconds + own_pace > leg.budget:
                trial.finish_reason = "completed" if step >= length else "time_budget"
        sweep.elapsed += seconds
        trial.elapsed += seconds
        trial.step, trial.overhead, trial.length = step, overhead, length if length < math.inf else None
        quality = [*qualities, 100][leg.trial - 1]
        trial.scores.append(
            Score(rung=leg.rung, step=step, seconds=step * own_pace, metrics={"q": quality}, intervals={})
        )
    return sweep


@given(
    st.integers(1, 16).flatmap(lambda count: st.permutations(range(count))),
    st.floats(0.05, 1),
    st.floats(0.01, 10),
    st.sampled_from([50, 1000, math.inf]),
    st.sets(st.integers(1, 16), max_size=3),
)
def test_the_best_survivor_wins_at_equal_steps_and_with_time_to_spare(qualities, pace, overhead, length, failing):
    sweep = simulate(qualities, 900, pace, overhead, length, failing)
    survivors = [number for number in range(1, len(qualities) + 1) if not sweep.trial(number).failure]
    leaders = [trial.number for trial in sweep.ranking()[:1]]
    assert leaders == sorted(survivors, key=lambda number: -qualities[number - 1])[:1]
    for rung in range(1, len(sweep.rungs) + 1):
        assert len({score.step for trial in sweep.trials if (score := trial.score_at(rung))}) <= 1
    assert sweep.elapsed <= SEARCH_SHARE * 900 + len(qualities) * (overhead + pace)


def test_the_winner_keeps_its_time_when_each_leg_is_slow_to_load():
    sweep = simulate(range(16), 600, pace=0.25, overhead=35)
    assert sweep.seconds_left > 120 and not sweep.trials[-1].scores
    sweep.winner = sweep.ranking()[0].number
    assert f"no time for {sum(not trial.scores for trial in sweep.trials)} of the 16 candidates" in verdict(sweep)


def test_a_larger_model_enters_only_if_it_and_the_leader_can_both_finish():
    def entered(budget):
        sweep = simulate([1, 2, 3], budget, pace=0.25, overhead=3, length=1500, larger={"medium": 2, "large": 7})
        assert sweep.elapsed < budget
        return [trial.settings["recipe.model"] for trial in sweep.trials[3:]]

    assert [entered(60 * minutes) for minutes in (10, 20, 45)] == [[], ["medium"], ["large"]]


def test_values_are_typed_merged_and_may_be_quoted():
    tried = ["lr=1e-3, 0.001,", "--batch-size=8", "lr=1e-2", 'recipe.sizes="1,2"']
    assert parse_candidates(tried) == [{"lr": lr, "batch_size": 8, "recipe.sizes": "1,2"} for lr in (0.001, 0.01)]
