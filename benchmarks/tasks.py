"""Problems as Gymnasium environments, and one way to measure any policy on them."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from common import problems

import torchwfa

POPGYM = ("RepeatFirstEasy", "RepeatPreviousEasy", "HigherLowerEasy")

Policy = Callable[[np.ndarray], np.ndarray]
"""Observations [batch] → actions [batch]. It keeps its own memory, so each batch needs a new one."""


class Task(NamedTuple):
    name: str
    gamma: float
    pomdp: torchwfa.POMDP | None = None

    def make(self) -> gymnasium.Env:
        if self.pomdp is None:
            import popgym.envs

            return getattr(popgym.envs, self.name)()
        return gymnasium.wrappers.TimeLimit(
            torchwfa.GymnasiumEnv(self.pomdp), max(100, round(5 / (1 - self.gamma)))
        )

    def returns(self, policy: Policy, seed: int, count: int = 2000) -> np.ndarray:
        """[episodes]: discounted for a POMDP; for POPGym, the plain sum that its authors report."""
        total = np.zeros(count)
        if self.pomdp is None:
            copies = [self.make() for _ in range(count)]
            seen, ended = [env.reset(seed=seed * count + i)[0] for i, env in enumerate(copies)], [False]
            while not any(ended):  # all are equally long
                steps = (env.step(action) for env, action in zip(copies, policy(np.array(seen)), strict=True))
                seen, reward, ended, _, _ = zip(*steps, strict=True)
                total += reward
            return total
        episodes = self.pomdp._begin(count, np.random.default_rng(seed), averaged=True)
        seen = np.full(count, len(self.pomdp.observations))
        for t in range(math.ceil(math.log(1e-3, self.gamma))):
            seen, reward, _ = episodes.step(policy(seen))
            total += self.gamma**t * reward
        return total


def policy_of(agent: torchwfa.Agent) -> Policy:
    state = action = None

    def act(observation: np.ndarray) -> np.ndarray:
        nonlocal state, action
        seen = torch.from_numpy(observation)
        state = agent.reset(len(seen), seen) if state is None else agent.update(state, action, seen)
        action = agent.act(state)
        return action.numpy()

    return act


def tasks(folder: Path) -> list[Task]:
    suite = problems(folder, "small") + problems(folder, "hard")
    known = {problem.name: torchwfa.read_pomdp(problem.path) for problem in suite}
    return [Task(name, pomdp.discount, pomdp) for name, pomdp in known.items()] + [
        Task(name, 0.95) for name in POPGYM
    ]
