"""What a policy really earns in an environment."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.checks import check_count, check_discount
from torchwfa.data.names import Named, Renumbering, positions
from torchwfa.envs.environment import Environment
from torchwfa.envs.gym_import import Source, opened
from torchwfa.envs.pomdp import POMDP
from torchwfa.envs.rollout import discounted_returns, rollout
from torchwfa.planning.greedy import uniform_q
from torchwfa.policies.exploration import Uniform
from torchwfa.policies.policy import Policy

# Episodes run until this share of the discounted weight is left.
_TAIL = 1e-4
MAX_HORIZON = 100_000
MAX_EPISODES = 1_000_000


class Evaluation(NamedTuple):
    mean: float
    """The agent's mean discounted return."""
    stderr: float
    random: float
    """The uniform policy's discounted return: exact for a POMDP, and otherwise simulated."""


def evaluate(
    agent: Policy, env: Source, *, episodes: int = 2000, seed: int = 0, gamma: float | None = None
) -> Evaluation:
    """Simulate an agent, or any `Policy`, from the start. Rewards are hidden unless it `sees_rewards`.

    env is anything that `learn` takes. An agent's actions, sensors and observations are matched by name; any
    other policy goes by the environment's indices. gamma is by default the agent's, or else the
    environment's. Where the model is known and rewards are hidden, each step is credited with its expected
    reward given the history, which has the same mean and far less noise.
    """
    if not isinstance(agent, Policy):
        raise ValueError(f"agent must be an Agent, or have reset, act and update; got {type(agent).__name__}")
    check_count("episodes", episodes, least=2, most=MAX_EPISODES)
    rng = np.random.default_rng(check_count("seed", seed, least=0))
    with opened(env) as world:
        offered = gamma, getattr(agent, "gamma", None), world.discount
        if (gamma := next((value for value in offered if value is not None), None)) is None:
            raise ValueError("neither this policy nor the environment gives a discount; pass gamma")
        policy = _Translated(agent, agent, world) if isinstance(agent, Named) else agent
        returns = simulated_returns(world, policy, episodes, gamma, rng)
        if isinstance(world, POMDP):
            random = uniform_q(world._operators, gamma).mean(axis=0) @ world.start
        else:
            uniform = Uniform(len(world.actions), np.random.default_rng([seed, 1]))
            random = simulated_returns(world, uniform, episodes, gamma, rng).mean()
    return Evaluation(float(returns.mean()), float(returns.std(ddof=1) / math.sqrt(episodes)), float(random))


def simulated_returns(
    env: Environment, policy: Policy, episodes: int, gamma: float, rng: np.random.Generator
) -> NDArray:
    """[episodes]"""
    averaged, steps = not getattr(policy, "sees_rewards", False), horizon(gamma)
    batches = np.diff([*range(0, episodes, env._most_at_once), episodes]).tolist()
    runs = (
        rollout(env, policy, episodes=count, horizon=steps, rng=rng, averaged=averaged) for count in batches
    )
    return np.concatenate([discounted_returns(moments, gamma) for moments in runs])


def horizon(gamma: float) -> int:
    steps = math.ceil(math.log(_TAIL) / math.log(gamma)) if check_discount(gamma) else 1
    return check_count(f"the episode length needed to evaluate at gamma={gamma}", steps, most=MAX_HORIZON)


class _Translated:
    """A policy with names of its own, in an environment that may number things otherwise."""

    def __init__(self, policy: Policy, named: Named, env: Environment) -> None:
        if unknown := set(named.actions) - set(env.actions):
            raise ValueError(f"the agent has an action {min(unknown)!r} that this environment lacks")
        self._policy, self._names, self.sees_rewards = policy, named._names.shown, named.sees_rewards
        self._to_env = torch.from_numpy(positions(named.actions, env.actions))
        self._from_env = torch.from_numpy(positions(env.actions, named.actions))
        self._columns = positions(self._names.sensors or [""], env.sensors or [""])
        if (self._columns < 0).any():
            raise ValueError(
                f"the agent's sensors are {list(named.sensors)}, but this one's are {list(env.sensors)}"
            )
        self._renumber = Renumbering([env._names.readings[j] for j in self._columns], self._names)
        if all((table < 0).all() for table in self._renumber.tables):
            raise ValueError("the agent and this environment have no observation's name in common")

    def reset(self, batch_size: int, observation: Tensor | None = None) -> Any:
        return self._policy.reset(batch_size, None if observation is None else self._seen(observation))

    def act(self, state: Any) -> Tensor:
        return self._to_env[self._policy.act(state)]

    def update(self, state: Any, action: Tensor, observation: Tensor, reward: Tensor | None = None) -> Any:
        return self._policy.update(state, self._from_env[action], self._seen(observation), reward)

    def _seen(self, observation: Tensor) -> Tensor:
        readings = self._renumber(observation.numpy().reshape(len(observation), -1)[:, self._columns])
        return torch.from_numpy(readings.reshape(-1, *self._names.observation_shape))
