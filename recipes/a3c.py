"""Advantage actor-critic (Mnih et al., 2016) on a Gymnasium environment.

acctrain train recipes/a3c.py --hogwild.workers 2    # A3C: each worker updates the shared model on its own clock
acctrain train recipes/a3c.py --processes 2          # A2C: one update from all the processes' rollouts
"""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from acctrain import Data, Mean, Recipe, TrainConfig, UsageError
from acctrain.errors import require

gym = require("gymnasium", "rl")

# Three separate ranges, so that the reported return owes nothing to training or to the choice of the best weights.
TEST_SEEDS, SELECTION_SEEDS, FIRST_TRAINING_SEED = range(100), range(100, 150), 150


class ActorCritic(nn.Module):
    """Two separate networks: in a shared one, the critic's large errors would drown the actor's gradient."""

    def __init__(self, observations: int, actions: int, width: int) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(observations, width), nn.Tanh(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
            )
            for outputs in (actions, 1)
        )

    def forward(self, observations: Any) -> Tensor:
        """The actions' logits."""
        return self.actor(self._tensor(observations))

    def value(self, observations: Any) -> Tensor:
        return self.critic(self._tensor(observations)).squeeze(-1)

    def _tensor(self, observations: Any) -> Tensor:
        return torch.as_tensor(observations, dtype=torch.float32, device=next(self.parameters()).device)


def n_step_returns(rewards: Tensor, next_values: Tensor, terminated: Tensor, truncated: Tensor, gamma: float) -> Tensor:
    """Discounted rewards to the end of the rollout or the episode, for tensors of [step, environment].

    Nothing follows a termination. A truncation only stops the clock, so the critic estimates what would have followed.
    """
    returns, following = torch.empty_like(rewards), next_values[-1]
    for t in reversed(range(len(rewards))):
        following = torch.where(truncated[t], next_values[t], following)
        following = returns[t] = rewards[t] + gamma * following.masked_fill(terminated[t], 0)
    return returns


@dataclass
class A3C(Recipe):
    """Reinforcement learning, for any environment with vector observations and discrete actions."""

    env: str = "CartPole-v1"
    """A Gymnasium id. Write `module:id` for one that a module registers."""
    envs: int = 8
    """Environments that each worker or process plays side by side."""
    n_steps: int = 64
    """Steps of each environment in an update."""
    gamma: float = 0.99
    """The discount."""
    entropy_bonus: float = 0.01
    """The weight of the policy's entropy, which keeps it exploring."""
    width: int = 64
    """Units in each hidden layer."""
    max_episode_steps: int | None = None
    """Where episodes are truncated. The default is the environment's own limit, or 1000 if it has none."""

    defaults: ClassVar[dict[str, Any]] = {
        "steps": 3000,
        "batch_size": 100,  # Episodes that evaluation plays side by side. Training takes a rollout at a time.
        "lr": 1e-3,
        "max_grad_norm": 0.0,
        "precision": "fp32",
        "eval_every": "5s",
        "best_metric": "max:eval/selection/return",
        "patience": 6,  # Enough for CartPole. Raise it for a task whose return stays flat for longer.
    }

    def __post_init__(self) -> None:
        if min(self.envs, self.n_steps, self.width) < 1 or not 0 <= self.gamma <= 1:
            raise UsageError("envs, n_steps and width must be 1 or more, and gamma between 0 and 1.")
        if self.max_episode_steps is not None and self.max_episode_steps < 1:
            raise UsageError("max_episode_steps must be 1 or more, so that every evaluation ends.")

    def make_env(self) -> Any:
        try:
            env = gym.make(self.env, max_episode_steps=self.max_episode_steps)
        except (gym.error.Error, ImportError) as error:
            raise UsageError(f"Cannot make --recipe.env {self.env}: {error}") from None
        sees, does = env.observation_space, env.action_space
        if not (isinstance(sees, gym.spaces.Box) and len(sees.shape) == 1 and isinstance(does, gym.spaces.Discrete)):
            env.close()
            raise UsageError(
                f"{self.env} has the observations {sees} and the actions {does}. This recipe needs a one-dimensional "
                "Box and Discrete actions: choose another --recipe.env, or wrap this one in make_env."
            )
        return env if env.spec.max_episode_steps else gym.wrappers.TimeLimit(env, 1000)

    def build_data(self) -> Data:
        return Data(None, eval={"selection": list(SELECTION_SEEDS), "": list(TEST_SEEDS)})

    def build_model(self) -> nn.Module:
        with self.make_env() as env:
            return ActorCritic(env.observation_space.shape[0], int(env.action_space.n), self.width)

    def build_optimizer(self, model: Any, config: TrainConfig) -> torch.optim.Optimizer:
        """The critic gets three times the rate: it has to keep up with the actor, and its outputs are far larger."""
        groups = [{"params": model.actor.parameters()}, {"params": model.critic.parameters(), "lr": 3 * config.lr}]
        return torch.optim.AdamW(groups, config.lr, weight_decay=config.weight_decay, fused=True)

    def rollouts(self, model: ActorCritic, seed: int) -> "Player":
        return Player(model, [self.make_env() for _ in range(self.envs)], self.n_steps, seed)

    def loss(self, model: ActorCritic, batch: Any) -> dict[str, Any]:
        if not model.training:
            return {"loss": Mean(0, 0), "return": Mean(self.play(model, batch.tolist()), len(batch))}
        with torch.no_grad():
            next_values = model.value(batch["reached"]).float()
            returns = n_step_returns(batch["rewards"], next_values, batch["terminated"], batch["truncated"], self.gamma)
        errors = returns - model.value(batch["observations"])
        # Standardised, or a critic that lags behind would praise every action, and the policy would collapse onto one.
        advantages = (errors - errors.mean()).detach() / (errors.detach().std(correction=0) + 1e-8)
        log_policy = F.log_softmax(model(batch["observations"]), dim=-1)
        log_chosen = log_policy.gather(-1, batch["actions"].unsqueeze(-1)).squeeze(-1)
        entropy = -(log_policy.exp() * log_policy).sum(-1)
        losses = 0.5 * errors.square() - log_chosen * advantages - self.entropy_bonus * entropy
        return {"loss": Mean(losses.sum(), losses.numel()), "entropy": Mean(entropy.detach().sum(), entropy.numel())}

    def play(self, model: ActorCritic, seeds: list[int]) -> float:
        """The summed return of one episode for each seed, always taking the likeliest action."""
        with ExitStack() as stack:
            envs = [stack.enter_context(self.make_env()) for _ in seeds]
            observations = np.array([env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)])
            total = 0.0
            while envs:
                reached, rewards, terminated, truncated = step_all(envs, model(observations).argmax(-1).cpu().numpy())
                total += float(rewards.sum())
                going = np.flatnonzero(~(terminated | truncated))
                envs, observations = [envs[i] for i in going], reached[going]
        return total


class Player:
    """Plays on, handing over `n_steps` of every environment at a time. Its state makes a resume exact."""

    def __init__(self, model: ActorCritic, envs: list[Any], n_steps: int, seed: int) -> None:
        self.model = model
        self.envs = envs
        self.n_steps = n_steps
        self.random = np.random.default_rng(seed)
        self.episodes: list[list[int]] = [[] for _ in envs]  # Each has its seed, and then its actions so far.
        self.observations = np.array([self.begin(i) for i in range(len(envs))])
        for env in envs:
            weakref.finalize(self, env.close)

    def __iter__(self) -> "Player":
        return self

    def __next__(self) -> dict[str, Tensor]:
        steps = []
        for _ in range(self.n_steps):
            with torch.no_grad():
                logits = self.model(self.observations).float().cpu().numpy()
            actions = (logits + self.random.gumbel(size=logits.shape)).argmax(-1)  # A sample of the softmax.
            reached, rewards, terminated, truncated = step_all(self.envs, actions)
            steps.append((self.observations, actions, rewards, reached, terminated, truncated))
            self.observations = reached.copy()
            for episode, action in zip(self.episodes, actions.tolist(), strict=True):
                episode.append(action)
            for i in np.flatnonzero(terminated | truncated):
                self.observations[i] = self.begin(i)
        names = "observations", "actions", "rewards", "reached", "terminated", "truncated"
        return {name: torch.from_numpy(np.stack(column)) for name, *column in zip(names, *steps, strict=True)}

    def begin(self, i: int) -> Any:
        self.episodes[i] = [int(self.random.integers(FIRST_TRAINING_SEED, 2**31))]
        return self.envs[i].reset(seed=self.episodes[i][0])[0]

    def state_dict(self) -> dict[str, Any]:
        return {"random": self.random.bit_generator.state, "episodes": [np.array(one) for one in self.episodes]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Gymnasium cannot save an environment, so each episode is played again from its seed."""
        self.random.bit_generator.state = state["random"]
        for i, (env, episode) in enumerate(zip(self.envs, state["episodes"], strict=False)):
            self.episodes[i] = episode.tolist()
            self.observations[i] = env.reset(seed=self.episodes[i][0])[0]
            for action in episode[1:]:
                self.observations[i] = step_all([env], action[None])[0][0]


def step_all(envs: list[Any], actions: Any) -> list[Any]:
    """Arrays of the observations reached, the rewards, and which episodes were terminated and truncated."""
    results = [
        env.step(action)[:4] for env, action in zip(envs, (actions + envs[0].action_space.start).tolist(), strict=True)
    ]
    kinds = np.float32, np.float32, bool, bool
    return [np.array(column, dtype=kind) for kind, *column in zip(kinds, *results, strict=True)]
