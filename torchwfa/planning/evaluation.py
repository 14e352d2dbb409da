"""What a policy really earns in a known model."""

import math
from typing import NamedTuple

import numpy as np
import torch

from torchwfa.checks import check_count, check_discount
from torchwfa.envs.pomdp import POMDP
from torchwfa.envs.simulator import Simulator
from torchwfa.planning.agent import Agent
from torchwfa.planning.dynamics import Dynamics
from torchwfa.planning.greedy import plan_greedy

# Episodes run until this share of the discounted weight is left.
_TAIL = 1e-4
MAX_HORIZON = 100_000


class Evaluation(NamedTuple):
    mean: float
    """The agent's mean discounted return."""
    stderr: float
    random: float
    """The uniform policy's discounted return, which is exact."""


def evaluate(agent: Agent, pomdp: POMDP, *, episodes: int = 2000, seed: int = 0) -> Evaluation:
    """Simulate an agent from the model's start, at the agent's discount, with the rewards hidden from it.

    Actions and observations are matched by name. Each step is credited with its expected reward given
    the history, which has the same mean as the reward itself and far less noise.
    """
    gamma, episodes = agent.gamma, check_count("episodes", episodes, least=2)
    steps = horizon(gamma)
    if unknown := set(agent.actions) - set(pomdp.actions):
        raise ValueError(f"the agent has an action {min(unknown)!r} that this model lacks")
    true_action = np.array([pomdp.actions.index(name) for name in agent.actions])
    index = {name: i for i, name in enumerate(agent.observations)}
    own_observation = torch.tensor([index.get(name, -1) for name in pomdp.observations])
    if (own_observation < 0).all():
        raise ValueError("the agent and this model have no observation's name in common")

    state = agent.reset(episodes)
    truth, simulator = Dynamics.of(pomdp), Simulator(pomdp, seed=seed)
    simulator.reset(episodes)
    belief, returns = truth.start(np.full(episodes, -1)), np.zeros(episodes)
    for t in range(steps):
        own_action = agent.act(state)
        action = true_action[own_action.numpy()]
        returns += gamma**t * np.einsum("bs,bs->b", belief, pomdp.R.T[action])
        observation, _ = simulator.step(action)
        belief = truth.update(belief, action, observation)
        state = agent.update(state, own_action, own_observation[observation])
    random = plan_greedy(truth, gamma)[0].mean(axis=0) @ pomdp.start
    return Evaluation(float(returns.mean()), float(returns.std(ddof=1) / math.sqrt(episodes)), float(random))


def horizon(gamma: float) -> int:
    steps = math.ceil(math.log(_TAIL) / math.log(gamma)) if check_discount(gamma) else 1
    return check_count(f"the episode length needed to evaluate at gamma={gamma}", steps, most=MAX_HORIZON)
