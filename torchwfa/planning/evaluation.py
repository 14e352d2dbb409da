"""What a policy really earns in an environment."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.checks import check_count, check_discount
from torchwfa.data.names import positions
from torchwfa.envs.environment import Environment
from torchwfa.envs.pomdp import POMDP
from torchwfa.envs.simulator import Simulator
from torchwfa.planning.agent import Agent
from torchwfa.planning.dynamics import Dynamics
from torchwfa.planning.greedy import plan_greedy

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


class _Referee(Simulator):
    _averaged = True


def evaluate(agent: Agent, env: Environment, *, episodes: int = 2000, seed: int = 0) -> Evaluation:
    """Simulate an agent from the start, at the agent's discount, with the rewards hidden from it.

    Actions, sensors and observations are matched by name. Where the model is known, each step is credited
    with its expected reward given the history, which has the same mean and far less noise.
    """
    gamma, episodes = agent.gamma, check_count("episodes", episodes, least=2, most=MAX_EPISODES)
    steps, simulator = horizon(gamma), _Referee(env, seed=seed)
    if unknown := set(agent.actions) - set(env.actions):
        raise ValueError(f"the agent has an action {min(unknown)!r} that this environment lacks")
    true_action, translate = positions(agent.actions, env.actions), _Translation(env, agent)

    first, returns = simulator.reset(episodes), np.zeros(episodes)
    state = agent.reset(episodes, None if first is None else translate(first))
    for t in range(steps):
        action = agent.act(state)
        observation, reward, ended = simulator.step(true_action[action.numpy()])
        returns += gamma**t * reward
        if ended.all():
            break
        state = agent.update(state, action, translate(observation))

    if isinstance(env, POMDP):
        random = plan_greedy(Dynamics.of(env), gamma)[0].mean(axis=0) @ env.start
    else:
        simulator.reset(episodes)
        actions = np.random.default_rng([seed, 1]).integers
        random = sum(
            gamma**t * simulator.step(actions(len(env.actions), size=episodes)).reward.mean()
            for t in range(steps)
        )
    return Evaluation(float(returns.mean()), float(returns.std(ddof=1) / math.sqrt(episodes)), float(random))


def horizon(gamma: float) -> int:
    steps = math.ceil(math.log(_TAIL) / math.log(gamma)) if check_discount(gamma) else 1
    return check_count(f"the episode length needed to evaluate at gamma={gamma}", steps, most=MAX_HORIZON)


class _Translation:
    """From an environment's observations to an agent's."""

    def __init__(self, env: Environment, agent: Agent) -> None:
        self._columns = positions(agent.sensors or [""], env.sensors or [""])
        if (self._columns < 0).any():
            raise ValueError(
                f"the agent's sensors are {list(agent.sensors)}, but this one's are {list(env.sensors)}"
            )
        pairs = zip(self._columns, agent._names.readings, strict=True)
        # The last entry takes a missing reading, −1, to itself.
        self._tables = [np.append(positions(env._names.readings[column], own), -1) for column, own in pairs]
        self._shape = agent._names.observation_shape
        if all((table < 0).all() for table in self._tables):
            raise ValueError("the agent and this environment have no observation's name in common")

    def __call__(self, observation: NDArray) -> Tensor:
        readings = observation.reshape(len(observation), -1).T[self._columns]
        own = np.column_stack([table[seen] for table, seen in zip(self._tables, readings, strict=True)])
        return torch.from_numpy(own.reshape(-1, *self._shape))
