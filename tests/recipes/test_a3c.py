"""recipes/a3c.py: its returns against a direct computation, its seeds and its refusals."""

import runpy
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_identical, exported
from toys import StopAt, fit

from acctrain import TrainConfig, Trainer, UsageError

gym = pytest.importorskip("gymnasium")
a3c = runpy.run_path(str(Path(__file__).parents[2] / "recipes" / "a3c.py"))
A3C = a3c["A3C"]


class Corridor(gym.Env):
    """The observation and the reward count the steps. Action 6 ends the episode, and action 5 goes on."""

    observation_space = gym.spaces.Box(0, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        SEEDS.append(seed)
        self.position = np.zeros(1)
        return self.position, {}

    def step(self, action):
        assert action in self.action_space
        self.position = self.position + 1
        return self.position, self.position[0], action == 6, False, {}


SEEDS = []
gym.register("Corridor-v0", Corridor)


def test_loss_equals_a_direct_computation():
    torch.manual_seed(0)
    recipe = A3C("Corridor-v0", envs=4, n_steps=13, gamma=0.9, entropy_bonus=0.3, max_episode_steps=3)
    model = recipe.build_model()
    batch = next(recipe.rollouts(model, 1))
    ends = set(zip(batch["terminated"].flatten().tolist(), batch["truncated"].flatten().tolist(), strict=True))
    assert len(ends) == 4

    errors, log_chosen, entropy = [], [], 0
    for actions in batch["actions"].T.tolist():
        positions = [0]
        for action in actions:
            positions.append(0 if action == 1 else (positions[-1] + 1) % 3)
        for t, action in enumerate(actions):
            target = 0.0
            for k in range(t, 13):
                target += 0.9 ** (k - t) * (positions[k] + 1)
                if actions[k] == 1:
                    break
                if positions[k] == 2 or k == 12:
                    target += 0.9 ** (k - t + 1) * model.value([positions[k] + 1]).item()
                    break
            policy = torch.distributions.Categorical(logits=model([positions[t]]))
            errors.append(target - model.value([positions[t]]))
            log_chosen.append(policy.log_prob(torch.tensor(action)))
            entropy = entropy + policy.entropy()
    raw = np.array([error.item() for error in errors])
    actor = -sum(log * advantage for log, advantage in zip(log_chosen, (raw - raw.mean()) / raw.std(), strict=True))
    expected = actor + sum(error**2 / 2 for error in errors) - 0.3 * entropy

    loss = recipe.loss(model, batch)["loss"]
    assert loss.count == 4 * 13
    ours, direct = ([total, *torch.autograd.grad(total, list(model.parameters()))] for total in (loss.total, expected))
    torch.testing.assert_close(ours, direct, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("action", "expected"), [(0, 1000 * 1001 / 2), (1, 1)])
def test_evaluation_plays_the_likeliest_action_until_the_end_or_a_default_limit(action, expected):
    recipe = A3C("Corridor-v0")
    model = recipe.build_model().eval()
    with torch.no_grad():
        model.actor[-1].weight.zero_()
        model.actor[-1].bias.copy_(torch.eye(2)[action] / 10)
        score = recipe.loss(model, torch.tensor([3, 4]))["return"]
    assert (score.total, score.count) == (2 * expected, 2)


def test_episodes_side_by_side_score_as_they_do_alone():
    torch.manual_seed(0)
    recipe = A3C()
    model = recipe.build_model().eval()
    alone = [recipe.play(model, [seed]) for seed in range(8)]
    assert len(set(alone)) > 1 and recipe.play(model, list(range(8))) == sum(alone)


def test_training_selection_and_test_seeds_are_apart():
    recipe = A3C("Corridor-v0", n_steps=4)
    sets, model = recipe.build_data().eval, recipe.build_model()
    assert len(set(sets[""])) == 100
    seeds = [*sets[""], *sets["selection"]]
    for worker in (0, 1):
        SEEDS.clear()
        list(islice(recipe.rollouts(model, worker), 2))
        assert min(SEEDS) > max(*sets[""], *sets["selection"])
        seeds += SEEDS
    assert len(set(seeds)) == len(seeds)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"env": "NoSuchThing-v0"}, "Cannot make"),
        ({"env": "no_such_module:Thing-v0"}, "Cannot make"),
        ({"env": "Pendulum-v1"}, "Discrete actions"),
        ({"env": "FrozenLake-v1"}, "one-dimensional"),
        ({"n_steps": 0}, "1 or more"),
        ({"max_episode_steps": -1}, "1 or more"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(UsageError, match=message):
        A3C(**fields).build_model()


@pytest.mark.parametrize("workers", [0, 2])
def test_it_learns_under_the_trainer(tmp_path, workers):
    recipe = A3C("Corridor-v0", n_steps=8, max_episode_steps=4)
    config = TrainConfig(output_dir=tmp_path, steps=60, hogwild={"workers": workers})
    build = recipe.build_model

    def starts_out_wrong():
        model = build()
        model.actor[-1].bias.data = torch.tensor([0.0, 1.0])
        assert recipe.play(model, [0]) == 1
        return model

    recipe.build_model = starts_out_wrong
    assert Trainer(recipe, config).fit().metrics["eval/return"] == 1 + 2 + 3 + 4


def test_a_resume_carries_the_episodes_on_bit_for_bit(tmp_path):
    settings = {"steps": 8, "eval_every": "never", "best_metric": "none", "patience": 0}
    fit(A3C(envs=3, n_steps=7), tmp_path / "whole", **settings)
    for callbacks in ([StopAt(4)], []):
        fit(A3C(envs=3, n_steps=7), tmp_path / "paused", *callbacks, **settings)
    assert_identical(exported(tmp_path / "paused"), exported(tmp_path / "whole"))
