"""Ways of acting that gather data worth learning from."""

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.envs.recorder import Behaviour
from torchwfa.planning.agent import Agent
from torchwfa.planning.factored import FactoredDynamics

_MOST_GOALS, _GOAL_DISCOUNT, _GOAL_SWEEPS = 64, 0.95, 50
# Chances at each step of a tour: of a random action on the way, of giving up, and of ending a wander.
_SLIP, _GIVE_UP, _MOVE_ON = 0.1, 1 / 30, 1 / 3


class Following(Behaviour):
    """An agent's policy. Each episode draws, from `slips`, its own chance of a random action."""

    def __init__(self, agent: Agent, slips: tuple[float, ...], rng: np.random.Generator) -> None:
        super().__init__(len(agent.actions), rng)
        self._agent, self._slips = agent, slips

    def begin(self, first: NDArray) -> None:
        super().begin(first)
        self._state, self._slip = (
            self._agent._dynamics.start(first),
            self._rng.choice(self._slips, len(first)),
        )

    def act(self) -> tuple[NDArray, NDArray]:
        intended = self._intended()
        action = np.where(self._rng.random(len(intended)) < self._slip, super().act()[0], intended)
        return action, self._slip / self._num_actions + (1 - self._slip) * (action == intended)

    def observe(self, action: NDArray, observation: NDArray) -> None:
        self._state = self._agent._dynamics.update(self._state, action, observation)

    def _intended(self) -> NDArray:
        return self._agent.act(torch.from_numpy(self._state)).numpy()


class Touring(Following):
    """Travel to a learned state, wander from there, and pick another; the seldom visited, most often.

    That reaches the edge of what is known. It also brings a cue and its payoff close enough in time for
    the likelihood to link them, where a random walk would put hundreds of steps between the two.
    """

    def __init__(
        self, agent: Agent, model: FactoredDynamics, visits: NDArray, rng: np.random.Generator
    ) -> None:
        """visits: [k, actions], in the agent's own model."""
        super().__init__(agent, (_SLIP,), rng)
        novelty = ((visits + 1) ** -0.5).mean(axis=1)
        self._goals = rng.choice(len(novelty), _MOST_GOALS, p=novelty / novelty.sum())
        self._routes = routes(model.transitions, self._goals)

    def begin(self, first: NDArray) -> None:
        super().begin(first)
        self._goal = self._rng.integers(_MOST_GOALS, size=len(first))

    def observe(self, action: NDArray, observation: NDArray) -> None:
        super().observe(action, observation)
        wandering, rows = self._slip == 1, np.arange(len(action))
        arrival = self._state[rows, self._goals[self._goal]] + _GIVE_UP
        changes = self._rng.random(len(rows)) < np.where(wandering, _MOVE_ON, arrival)
        self._slip = np.where(wandering != changes, 1.0, _SLIP)
        self._goal = np.where(changes, self._rng.integers(_MOST_GOALS, size=len(rows)), self._goal)

    def _intended(self) -> NDArray:
        return (self._routes[self._goal] @ self._state[:, :, None])[:, :, 0].argmax(axis=1)


def routes(transitions: NDArray, goals: NDArray) -> NDArray:
    """[goals, actions, k]: the discounted chance of reaching each goal, were the state seen from then on."""
    value = np.zeros((transitions.shape[1], len(goals)))
    for _ in range(_GOAL_SWEEPS):
        value[goals, np.arange(len(goals))] = 1
        q = _GOAL_DISCOUNT * transitions @ value
        value = q.max(axis=0)
    return np.ascontiguousarray(q.transpose(2, 0, 1))
